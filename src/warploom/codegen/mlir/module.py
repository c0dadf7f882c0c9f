"""A program as a `gpu.module`, with one kernel for each launch."""

from __future__ import annotations

from warploom.codegen.emitter import Backend, Emitter
from warploom.codegen.function import Operand
from warploom.codegen.mlir.function import MlirFunction
from warploom.codegen.mlir.spelling import Aliases, type_of
from warploom.codegen.module import SHARED_ALIGNMENT, entries, shared_array
from warploom.ir import Program, Value, ops
from warploom.targets import Target

_TENSOR_MAP = "{llvm.byval = !llvm.array<128 x i8>, llvm.align = 64 : i64}"
_CONSTANT = "{llvm.noalias, llvm.readonly}"


def write_module(program: Program, target: Target, backend: Backend) -> str:
    aliases, arrays, kernels = Aliases(), {}, []
    for name, launch in entries(program, backend).items():
        shared, size = shared_array(name, launch, backend)
        kind = f"memref<{size}xi8, 3>"
        array = f'"private" @{shared} : {kind} = uninitialized' if size else f"@{shared} : {kind}"
        arrays[shared] = f"memref.global {array} {{alignment = {SHARED_ALIGNMENT} : i64}}"

        code = MlirFunction(aliases, shared, kind)
        parameters = Emitter(launch, target, backend, code).kernel(program.location)
        kernels += [
            f"gpu.func @{name}({_parameters(launch, parameters, backend)}) kernel",
            f"    attributes {{{_attributes(backend.attributes(launch, target))}}} {{",
            *code.prologue,
            *code.lines,
            f"  gpu.return{code.location}",
            f"}}{code.spell(program.location)}",
        ]
    body = (f"    {line}" for line in (*arrays.values(), *kernels))
    header = ["module attributes {gpu.container_module} {", "  gpu.module @kernels {"]
    return "\n".join([*aliases.lines(), *header, *body, "  }", "}", ""])


def _parameters(launch: ops.Launch, parameters: dict[Value, Operand], backend: Backend) -> str:
    constant = _constant_tensors(launch) if backend.read_only_path else set()
    declared = []
    for value, parameter in parameters.items():
        notes = _TENSOR_MAP if parameter.type == "ptr" else _CONSTANT if value in constant else ""
        declared.append(f"{parameter.name}: {type_of(parameter.type)} {notes}".rstrip())
    return ", ".join(declared)


def _constant_tensors(launch: ops.Launch) -> set[Value]:
    """Those to mark as never written. In a loop, that makes ptxas load ahead until it spills."""
    loops = [op.body for op in launch.body.walk() if isinstance(op, ops.For | ops.While)]
    in_loops = {load.tensor for body in loops for load in body.find(ops.LoadGlobal)}
    return {load.tensor for load in launch.body.find(ops.LoadGlobal) if load.constant} - in_loops


def _attributes(own: dict[str, str]) -> str:
    pairs = "".join(f', ["{key}", "{value}"]' for key, value in own.items())
    return f'passthrough = ["convergent", "nounwind"{pairs}]'
