"""The routes from a thread-level program to a binary."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal

from warploom.codegen import amd, mlir, nvidia, worker
from warploom.codegen.amd.linker import link
from warploom.codegen.amd.usage import read_usage
from warploom.codegen.emitter import Backend
from warploom.codegen.module import entries, write_module
from warploom.codegen.nvidia import ptxas
from warploom.codegen.nvidia.inline import blame_inline_ptx
from warploom.codegen.nvidia.lines import with_callers
from warploom.errors import ToolError
from warploom.ir import Program, ops
from warploom.ir.rewrite import clone_program
from warploom.targets import Target
from warploom.toolchain import file_identity, find_tool

Route = Literal["llvm", "mlir"]
"""What the program is first written as."""

_BACKENDS = {"nvidia": nvidia.BACKEND, "amd": amd.BACKEND}
_ASSEMBLIES = {"nvidia": "ptx", "amd": "amdgcn"}
_FEW_SPILLED_BYTES = 64
"""A thread that spills no more loses less by it than by having fewer warps beside it."""


@dataclass(frozen=True)
class Resources:
    """What one kernel needs of the chip. `name` is its entry symbol."""

    name: str
    threads: int
    registers: int
    """For each thread. On AMD's chips these are the VGPRs, with any AGPRs."""
    spill_bytes: int
    """For each thread, the bytes that its code stores for want of registers."""
    stack_bytes: int
    shared_bytes: int
    """Shared memory, which AMD calls LDS."""
    cluster: int
    lanes: int = 32
    scalar_registers: int = 0
    """AMD's SGPRs, for each wave."""


@dataclass(frozen=True)
class Binary:
    """A compiled program, with one kernel for each of its launches, in order."""

    stages: dict[str, str]
    """The text of each of `stage_names`."""
    image: bytes
    """The cubin or the HSACO."""
    kernels: tuple[Resources, ...]
    notices: tuple[str, ...] = ()
    """ptxas's warnings, and its remarks that it held up wgmma or ignored `setmaxnreg`."""

    @property
    def assembly(self) -> str:
        """The PTX or the AMDGCN."""
        return next(reversed(self.stages.values()))


def stage_names(target: Target, via: Route = "llvm") -> tuple[str, ...]:
    """The texts that `build` goes through, in order."""
    return *(mlir.stage_names(target) if via == "mlir" else ()), "llvm", _ASSEMBLIES[target.vendor]


def to_llvm(program: Program, target: Target) -> str:
    """A program as LLVM IR, before LLVM has touched it."""
    return write_module(program, target, _BACKENDS[target.vendor])


def to_mlir(program: Program, target: Target) -> str:
    """A program as a `gpu.module`. Writing it needs no MLIR."""
    return mlir.write_module(program, target, _BACKENDS[target.vendor])


def build(program: Program, target: Target, via: Route = "llvm") -> Binary:
    """Compile a thread-level program. It needs no GPU."""
    if target.vendor == "nvidia":
        binary = _cubin(program, target, _to_llvm_via(program, target, nvidia.BACKEND, via))
        roomier = _with_more_registers(program, binary)
        return build(roomier, target, via) if roomier else binary
    binary = _hsaco(program, target, _to_llvm_via(program, target, amd.BACKEND, via))
    if _spilled(binary) and program.body.find(ops.LoadShared):
        frugal = _hsaco(program, target, _to_llvm_via(program, target, amd.FRUGAL, via))
        return min(binary, frugal, key=_spilled)
    return binary


def _with_more_registers(program: Program, binary: Binary) -> Program | None:
    """A copy with fewer resident blocks where their number has made ptxas spill much, if it has.

    A launch with matrix instructions keeps its number, which its tiles and stages were chosen for.
    """
    crowded = [
        launch.resident > 1
        and kernel.spill_bytes > _FEW_SPILLED_BYTES
        and not any(isinstance(op, ops.Mma | ops.Wgmma | ops.TmaLoad) for op in launch.body.walk())
        for launch, kernel in zip(program.body.find(ops.Launch), binary.kernels, strict=True)
    ]
    if not any(crowded):
        return None
    program = clone_program(program)
    for launch in compress(program.body.find(ops.Launch), crowded):
        launch.resident = 2 * launch.resident // 3
    return program


def _spilled(binary: Binary) -> int:
    return sum(kernel.stack_bytes for kernel in binary.kernels)


def _to_llvm_via(program: Program, target: Target, backend: Backend, via: Route) -> dict[str, str]:
    if via == "mlir":
        return mlir.convert(mlir.write_module(program, target, backend), target)
    return {"llvm": write_module(program, target, backend)}


def _cubin(program: Program, target: Target, stages: dict[str, str]) -> Binary:
    chip = nvidia.ptx_target(target)
    if any(op.a.dtype.is_narrow for op in program.body.find(ops.Mma)):
        chip = replace(chip, ptx_version=max(chip.ptx_version, nvidia.PTX_FOR_FP8_MMA))
    machine = nvidia.BACKEND.triple, chip.name, nvidia.BACKEND.features(chip)
    ptx, _ = worker.compile_llvm(stages["llvm"], *machine, optimise=_needs_optimiser(program))
    ptx = with_callers(ptx)
    launches = entries(program, nvidia.BACKEND)
    places = {name: launch.location for name, launch in launches.items()}
    try:
        assembled, kernels = ptxas.assemble(ptx, target.name, places), []
    except ToolError as error:
        blame_inline_ptx(error.message, ptx, program)
        raise
    for name, launch in launches.items():
        threads, usage = launch.warps * target.lanes, assembled.usage[name]
        kernels.append(Resources(name, threads, *usage, launch.shared_bytes, launch.cluster))
    return Binary(stages | {"ptx": ptx}, assembled.cubin, tuple(kernels), assembled.notices)


def _hsaco(program: Program, target: Target, stages: dict[str, str]) -> Binary:
    # No assembler comes after LLVM to tidy up, so its optimiser always runs.
    machine = amd.BACKEND.triple, target.name, amd.BACKEND.features(target)
    assembly, code = worker.compile_llvm(stages["llvm"], *machine, optimise=True, assemble=True)
    usages, kernels = read_usage(assembly), []
    for name, launch in entries(program, amd.BACKEND).items():
        usage = usages[name]
        stack = usage["private_segment_fixed_size"]
        resources = Resources(
            name,
            threads=launch.warps * target.lanes,
            registers=usage["vgpr_count"],
            # What LLVM counts as spilled may only have moved to registers of another kind.
            spill_bytes=min(4 * usage["vgpr_spill_count"], stack),
            stack_bytes=stack,
            shared_bytes=usage["group_segment_fixed_size"],
            cluster=launch.cluster,
            lanes=usage["wavefront_size"],
            scalar_registers=usage["sgpr_count"],
        )
        kernels.append(resources)
    return Binary(stages | {"amdgcn": assembly}, link(code), tuple(kernels))


def fingerprint(target: Target, via: Route = "llvm") -> str:
    """Text that changes when a tool on the route does. It starts and loads none of them."""
    tools = [file_identity(worker.find_package("LLVM") / "__init__.py")]
    if via == "mlir":
        tools.append(file_identity(worker.find_package("MLIR") / "ir.py"))
    if target.vendor == "nvidia":
        tools.append(find_tool("ptxas").identity)
    return "\n".join(tools)


def _needs_optimiser(program: Program) -> bool:
    """LLVM's optimiser nearly doubles its time, and gains only on the addresses in a loop.

    A loop of wgmma has next to none.
    """
    loops = [op for op in program.body.walk() if isinstance(op, ops.For | ops.While)]
    return bool(loops) and not program.body.find(ops.Wgmma)
