"""The matrix instructions of RDNA 3 and CDNA."""

from __future__ import annotations

from warploom.codegen.emitter import Emitter, Rules
from warploom.codegen.function import Operand, integer, vector_type
from warploom.codegen.registers import to_words
from warploom.ir import Value, ops
from warploom.ir.dtypes import bfloat16, float16

RULES = Rules()

_WMMA = {float16: "wmma.f32.16x16x16.f16", bfloat16: "wmma.f32.16x16x16.bf16"}
_MFMA = {float16: "mfma.f32.16x16x16f16", bfloat16: "mfma.f32.16x16x16bf16.1k"}


@RULES.of(ops.Wmma)
def _wmma(emitter: Emitter, op: ops.Wmma) -> None:
    _multiply(emitter, op, _WMMA[op.a.dtype])


@RULES.of(ops.Mfma)
def _mfma(emitter: Emitter, op: ops.Mfma) -> None:
    # The three modifiers would pass operands from lane to lane.
    _multiply(emitter, op, _MFMA[op.a.dtype], integer(0), integer(0), integer(0))


def _multiply(emitter: Emitter, op: ops.Wmma | ops.Mfma, name: str, *modifiers: Operand) -> None:
    code = emitter.code
    a, b = _fragment(emitter, op.a), _fragment(emitter, op.b)
    before = code.vector(emitter.words([op.accumulator], op.results))
    after = code.collective(before.type, f"amdgcn.{name}", a, b, before, *modifiers)
    emitter.define(op.result, [code.element(after, i) for i in range(op.result.tile.elements)])


def _fragment(emitter: Emitter, value: Value) -> Operand:
    """An operand as a vector. These intrinsics take bfloat16 as its bits."""
    code = emitter.code
    type_ = vector_type(value.tile.elements, "half" if value.dtype == float16 else "i16")
    return code.convert("bitcast", code.vector(to_words(code, emitter.flat(value))), type_)
