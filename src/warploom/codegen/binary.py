"""The route from a thread-level program to a binary."""

from __future__ import annotations

from dataclasses import dataclass

from warploom.codegen import nvidia, worker
from warploom.codegen.emitter import Backend
from warploom.codegen.module import entry_names, write_module
from warploom.codegen.nvidia import ptxas
from warploom.codegen.nvidia.lines import with_callers
from warploom.errors import ArgumentError
from warploom.ir import Program, ops
from warploom.targets import Target
from warploom.toolchain import file_identity, find_tool


@dataclass(frozen=True)
class Resources:
    """What one kernel needs of the chip. `name` is its entry symbol."""

    name: str
    threads: int
    registers: int
    spill_bytes: int
    """For each thread, the bytes that its code stores for want of registers."""
    stack_bytes: int
    shared_bytes: int
    """Dynamic shared memory, which the launch must ask for."""
    cluster: int


@dataclass(frozen=True)
class Binary:
    """A compiled program, with one kernel for each of its launches, in order."""

    llvm: str
    ptx: str
    cubin: bytes
    kernels: tuple[Resources, ...]
    notices: tuple[str, ...]
    """ptxas's warnings, and its remarks that it held up wgmma or ignored `setmaxnreg`."""


def to_llvm(program: Program, target: Target) -> str:
    """A program as LLVM IR, before LLVM has touched it."""
    return write_module(program, target, _backend(target))


def build(program: Program, target: Target) -> Binary:
    """Compile a thread-level program. It needs no GPU."""
    llvm = to_llvm(program, target)
    machine = nvidia.BACKEND.triple, target.name, nvidia.features(target)
    ptx = with_callers(worker.compile_llvm(llvm, *machine, optimise=_needs_optimiser(program)))
    assembled = ptxas.assemble(ptx, target.name)
    kernels = []
    launches = program.body.find(ops.Launch)
    for launch, name in zip(launches, entry_names(program, nvidia.BACKEND), strict=True):
        threads, usage = launch.warps * target.lanes, assembled.usage[name]
        kernels.append(Resources(name, threads, *usage, launch.shared_bytes, launch.cluster))
    return Binary(llvm, ptx, assembled.cubin, tuple(kernels), assembled.notices)


def fingerprint() -> str:
    """Text that changes when LLVM or ptxas does. It starts no process and loads no library."""
    return f"llvmlite {file_identity(worker.find_llvmlite())}\nptxas {find_tool('ptxas').identity}"


def _needs_optimiser(program: Program) -> bool:
    """LLVM's optimiser nearly doubles its time, and gains only on the addresses in a loop.

    A loop of wgmma has next to none.
    """
    loops = [op for op in program.body.walk() if isinstance(op, ops.For | ops.While)]
    return bool(loops) and not program.body.find(ops.Wgmma)


def _backend(target: Target) -> Backend:
    if target.vendor != "nvidia":
        raise ArgumentError(
            f"cannot generate machine code for {target.name}: there is no AMD back end",
            hint="choose an NVIDIA target such as sm_90a, or run this target on the emulator",
        )
    return nvidia.BACKEND
