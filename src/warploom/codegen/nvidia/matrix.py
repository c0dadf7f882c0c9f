"""Tensor-core instructions, and the moves that feed them."""

from __future__ import annotations

from collections.abc import Sequence

from warploom.codegen.emitter import Emitter, Rules
from warploom.codegen.function import Operand, llvm_type
from warploom.codegen.nvidia.inline import Inline, braces
from warploom.codegen.nvidia.threads import local_address
from warploom.codegen.registers import from_words, to_words
from warploom.ir import DType, Value, ops
from warploom.ir.dtypes import float64

RULES = Rules()

_PTX_TYPES = {"f32": "tf32", "i8": "s8"}
"""Where they are not the IR's."""


def _operand_types(*dtypes: DType) -> str:
    return ".".join(_PTX_TYPES.get(dtype.short, dtype.short) for dtype in dtypes)


def _fragment(emitter: Emitter, value: Value) -> list[Operand]:
    """An operand as untyped 32-bit words, or as the float64s that it is."""
    words = to_words(emitter.code, emitter.flat(value))
    if value.dtype == float64:
        return words
    return [emitter.code.convert("bitcast", word, "i32") for word in words]


def _total(op: ops.Mma | ops.Wgmma) -> str:
    return op.result.dtype.short if op.result.dtype.is_float else "s32"


def _matrices(words: int, transpose: bool) -> str:
    return f"sync.aligned.m8n8.x{words}{'.trans' if transpose else ''}.shared.b16"


@RULES.of(ops.LoadMatrix)
def _load_matrix(emitter: Emitter, op: ops.LoadMatrix) -> None:
    code, dtype = emitter.code, op.result.dtype
    count = op.result.tile.elements * dtype.bytes // 4
    ptx = Inline(code, ["float" if dtype.short == "f32" else "i32"] * count)
    operands = f"{braces(ptx.outputs)}, {ptx.at(local_address(emitter, op.address))}"
    words = ptx.emit(f"ldmatrix.{_matrices(count, op.transpose)} {operands};")
    emitter.define(op.result, from_words(words, llvm_type(dtype)))


@RULES.of(ops.StoreMatrix)
def _store_matrix(emitter: Emitter, op: ops.StoreMatrix) -> None:
    ptx, words = Inline(emitter.code), _fragment(emitter, op.fragment)
    operands = f"{ptx.at(local_address(emitter, op.address))}, {ptx.vector(words)}"
    ptx.emit(f"stmatrix.{_matrices(len(words), op.transpose)} {operands};")


@RULES.of(ops.Mma)
def _mma(emitter: Emitter, op: ops.Mma) -> None:
    ptx = Inline(emitter.code, tied=emitter.words([op.accumulator], op.results))
    total = _total(op)
    types = f"{total}.{_operand_types(op.a.dtype, op.b.dtype)}.{total}"
    a, b = (ptx.vector(_fragment(emitter, value)) for value in (op.a, op.b))
    c = braces(ptx.outputs)
    text = f"mma.sync.aligned.{op.shape}.row.col.{types} {c}, {a}, {b}, {c};"
    emitter.define(op.result, ptx.emit(text))


@RULES.of(ops.Wgmma)
def _wgmma(emitter: Emitter, op: ops.Wgmma) -> None:
    count = op.result.tile.elements
    tied = emitter.words([op.accumulator], op.results) if op.accumulator else []
    ptx = Inline(emitter.code, [llvm_type(op.result.dtype)] * count, tied)
    if op.a.axes:
        a, transposes = ptx.vector(_fragment(emitter, op.a)), [op.transpose_b]
    else:
        a, transposes = ptx.use(emitter.scalar(op.a)), [op.transpose_a, op.transpose_b]
    bits = op.element.bits
    signs = [1, 1] if op.result.dtype.is_float else []  # Of a and b.
    flags = [
        bool(op.accumulator) and not op.overwrites,
        *signs,
        *(transposes if bits == 16 else []),
    ]
    operands = [braces(ptx.outputs), a, ptx.use(emitter.scalar(op.b))]
    operands += [str(int(flag)) for flag in flags]
    types = f"{_total(op)}.{_operand_types(op.element, op.element_b)}"
    opcode = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{256 // bits}.{types}"
    emitter.define(op.result, ptx.emit(f"{opcode} {', '.join(operands)};"))


@RULES.of(ops.WgmmaFence)
def _wgmma_fence(emitter: Emitter, op: ops.WgmmaFence) -> None:
    _pass_through(emitter, "wgmma.fence.sync.aligned;", op.tiles, op.results)


@RULES.of(ops.Await)
def _await(emitter: Emitter, op: ops.Await) -> None:
    _pass_through(emitter, f"wgmma.wait_group.sync.aligned {op.pending};", op.tiles, op.results)


def _pass_through(
    emitter: Emitter, text: str, tiles: Sequence[Value], results: Sequence[Value]
) -> None:
    """An instruction that LLVM thinks rewrites the tiles, so that it moves no use across it."""
    ptx = Inline(emitter.code, tied=emitter.words(tiles, results))
    emitter.define_words(results, ptx.emit(text))
