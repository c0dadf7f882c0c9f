"""A program as an LLVM module, with one kernel for each launch.

A kernel's parameters are those of `ir.rewrite.parameters`. A tensor is its address, a scalar has
its own width, a bool is a byte, and a 16-bit float is its bits.
"""

from __future__ import annotations

from warploom.codegen.emitter import Backend, Emitter
from warploom.codegen.function import Function, Operand, llvm_type
from warploom.codegen.memory import GLOBAL
from warploom.codegen.metadata import Metadata
from warploom.errors import IRError
from warploom.ir import Handle, Program, Tensor, Value, ops
from warploom.ir.rewrite import captures
from warploom.targets import Target


def entry_names(program: Program, backend: Backend) -> list[str]:
    """The symbol of each launch. They are numbered if there are several."""
    name, count = backend.symbol(program.name), len(program.body.find(ops.Launch))
    return [name] if count == 1 else [f"{name}_{number}" for number in range(count)]


def write_module(program: Program, target: Target, backend: Backend) -> str:
    if program.level != "threads":
        message = f"{program.name} is at the tile level, and code is made from the thread level"
        raise IRError(message, program.location, hint="run the passes on it first")
    metadata = Metadata(program.location.file)
    structures: dict[str, str] = {}
    kernels = []
    launches = program.body.find(ops.Launch)
    for launch, name in zip(launches, entry_names(program, backend), strict=True):
        emitter = Emitter(launch, target, backend, Function(structures), metadata)
        kernels += _kernel(emitter, name, program)
    header = [f'target triple = "{backend.triple}"', "", backend.globals]
    header += [f"{name} = type {{{fields}}}" for fields, name in structures.items()]
    return "\n".join([*header, "", *kernels, *metadata.lines(), ""])


def _kernel(emitter: Emitter, name: str, program: Program) -> list[str]:
    launch, backend, code = emitter.launch, emitter.backend, emitter.code
    subprogram = emitter.metadata.open_kernel(name, program.location)
    code.location = emitter.metadata.location(
        launch.location if launch.location.line else program.location
    )
    parameters: list[str] = []
    for value in captures(launch.body):
        if isinstance(value.op, ops.Constant):
            emitter.op(value.op)
        else:
            parameters.append(_parameter(emitter, value, f"%p{len(parameters)}"))
    emitter.define_words(launch.body.arguments, backend.block_arguments(code))
    emitter.block(launch.body)
    code.do("ret void")
    attributes = " ".join(["convergent", "nounwind", *backend.attributes(launch, emitter.target)])
    header = f"define {backend.convention} void @{name}({', '.join(parameters)}) {attributes}"
    return [f"{header} !dbg {subprogram} {{", *code.lines, "}", ""]


def _parameter(emitter: Emitter, value: Value, name: str) -> str:
    """Bind a value to a parameter, and give the parameter's declaration."""
    if isinstance(value.type, Tensor):
        # Never `noalias`, which would let LLVM move accesses across barriers and atomics.
        emitter.pointers[value] = Operand(GLOBAL, name)
        return f"{GLOBAL} {name}"
    if isinstance(value.type, Handle):
        emitter.pointers[value] = Operand("ptr", name)
        return f"{emitter.backend.handles[value.type.kind]} {name}"
    if value.dtype.kind == "bool":
        emitter.define(value, [emitter.code.binary("icmp ne", Operand("i8", name), 0)])
        return f"i8 {name}"
    parameter = Operand(llvm_type(value.dtype), name)
    emitter.define(value, [parameter])
    return str(parameter)
