"""The AMD back end. llvmlite has no assembler for AMDGCN, so nothing here is inline assembly."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from warploom.codegen.amd import accesses, matrix, threads
from warploom.codegen.common import all_rules, plain_name
from warploom.codegen.emitter import Backend, Emitter
from warploom.codegen.function import Function, Operand, integer
from warploom.ir import ops
from warploom.targets import Target


def _features(target: Target) -> str:
    """RDNA pairs its compute units unless told not to, and the device table describes one."""
    return "+wavefrontsize32,+cumode" if target.lanes == 32 else "+wavefrontsize64"


def _symbol(name: str) -> str:
    plain = plain_name(name)
    return plain if plain[:1].isalpha() else f"kernel_{plain}"


def _attributes(launch: ops.Launch, target: Target) -> dict[str, str]:
    threads = launch.warps * target.lanes
    return {"amdgpu-flat-work-group-size": f"{threads},{threads}"}


def _block_arguments(code: Function) -> list[Operand]:
    # The runtime puts hidden arguments after the kernel's own, and the first counts the blocks.
    hidden = code.intrinsic("ptr addrspace(4)", "amdgcn.implicitarg.ptr")
    blocks = code.load("i32", hidden, 4, constant=True)
    return [code.intrinsic("i32", "amdgcn.workgroup.id.x"), blocks]


def _permute(code: Function, a: Operand, b: Operand, choices: Sequence[int]) -> Operand:
    selector = sum(choice << 8 * place for place, choice in enumerate(choices))
    return code.intrinsic("i32", "amdgcn.perm", b, a, integer(selector))


BACKEND = Backend(
    triple="amdgcn-amd-amdhsa",
    features=_features,
    convention="amdgpu_kernel",
    stack_space=5,
    static_shared=True,
    # LLVM would only use it to keep in registers what the kernel means to read again.
    read_only_path=False,
    symbol=_symbol,
    attributes=_attributes,
    thread_number="amdgcn.workitem.id.x",
    block_arguments=_block_arguments,
    # The chip's own reciprocal and root flush subnormals, so `fastdiv` and `rsqrt` stay exact.
    approximations={"exp2": "amdgcn.exp2", "fastlog2": "amdgcn.log", "fastrcp": "amdgcn.rcp"},
    permute=_permute,
    rules=all_rules(accesses, matrix, threads),
)


def _load_shared_in_place(emitter: Emitter, op: ops.LoadShared) -> None:
    emitter.code.collective("void", "amdgcn.sched.barrier", integer(0))
    BACKEND.rules[ops.LoadShared](emitter, op)


FRUGAL = replace(BACKEND, rules={**BACKEND.rules, ops.LoadShared: _load_shared_in_place})
"""For kernels that spill because LLVM's scheduler reads shared memory too far ahead."""
