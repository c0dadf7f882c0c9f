"""A program as an LLVM module, with one kernel for each launch."""

from __future__ import annotations

from warploom.codegen.emitter import Backend, Emitter
from warploom.codegen.function import Operand
from warploom.codegen.llvm import LlvmFunction
from warploom.codegen.metadata import Metadata
from warploom.errors import IRError
from warploom.ir import Program, ops
from warploom.targets import Target

SHARED_ALIGNMENT = 1024
TENSOR_MAP = 'ptr byval([128 x i8]) align 64 "nvvm.grid_constant"'


def entries(program: Program, backend: Backend) -> dict[str, ops.Launch]:
    """Each launch, by its symbol. They are numbered if there are several."""
    if program.level != "threads":
        message = f"{program.name} is at the tile level, and code is made from the thread level"
        raise IRError(message, program.location, hint="run the passes on it first")
    name, launches = backend.symbol(program.name), program.body.find(ops.Launch)
    if len(launches) == 1:
        return {name: launches[0]}
    return {f"{name}_{number}": launch for number, launch in enumerate(launches)}


def shared_array(name: str, launch: ops.Launch, backend: Backend) -> tuple[str, int]:
    """The symbol of a kernel's shared memory, and its size, or 0 if the launch gives that."""
    if backend.static_shared and launch.shared_bytes:
        return f"{name}$shared", launch.shared_bytes
    return "warploom$shared", 0


def write_module(program: Program, target: Target, backend: Backend) -> str:
    metadata = Metadata(program.location.file)
    structures: dict[str, str] = {}
    arrays, kernels = {}, []
    for name, launch in entries(program, backend).items():
        shared, size = shared_array(name, launch, backend)
        arrays[shared] = size
        subprogram = metadata.open_kernel(name, program.location)
        code = LlvmFunction(structures, metadata, shared)
        parameters = Emitter(launch, target, backend, code).kernel(program.location)
        attributes = (f'"{key}"="{x}"' for key, x in backend.attributes(launch, target).items())
        kernels += [
            f"define {backend.convention} void @{name}"
            f"({', '.join(map(_parameter, parameters.values()))}) "
            f"convergent nounwind {' '.join(attributes)} !dbg {subprogram} {{",
            *code.lines,
            f"  ret void{code.location}",
            "}",
            "",
        ]
    header = [f'target triple = "{backend.triple}"', "", *map(_array, arrays, arrays.values())]
    header += [f"{name} = type {{{fields}}}" for fields, name in structures.items()]
    return "\n".join([*header, "", *kernels, *metadata.lines(), ""])


def _parameter(parameter: Operand) -> str:
    # A tensor is never `noalias`, which would let LLVM move accesses across barriers and atomics.
    return f"{TENSOR_MAP} {parameter.name}" if parameter.type == "ptr" else str(parameter)


def _array(name: str, size: int) -> str:
    linkage, contents = ("internal", " poison") if size else ("external", "")
    array = f"addrspace(3) global [{size} x i8]{contents}"
    return f"@{name} = {linkage} {array}, align {SHARED_ALIGNMENT}"
