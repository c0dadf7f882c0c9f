"""The NVIDIA back end: what LLVM's NVPTX target needs, and the ops that become PTX by name."""

from __future__ import annotations

import re
from collections.abc import Sequence

from warploom.codegen.common import all_rules, plain_name
from warploom.codegen.emitter import Backend
from warploom.codegen.function import Function, Operand, integer
from warploom.codegen.nvidia import (
    accesses,
    atomics,
    copies,
    inline,
    matrix,
    probes,
    ptxas,
    threads,
)
from warploom.ir import ops
from warploom.targets import TARGETS, Target
from warploom.targets.table import chips_up_to

PTX_FOR_FP8_MMA = (8, 4)
"""Only kernels that use it ask for so late a version, which older drivers lack."""
_NEWEST_IN_LLVM = (9, 0)
_RESERVED = re.compile(r"[\d_].*|A7|WARP_SZ|function_name|inlined_at|")
"""Names that PTX does not allow for a kernel, or that ptxas keeps for its own."""


def ptx_target(target: Target) -> Target:
    """The chip to write a target's PTX for: the nearest that both ptxas and LLVM know."""
    name = ptxas.nearest_chip(target.name)
    chips = [TARGETS[name]] if name in TARGETS else []
    return next(x for x in (*chips, *chips_up_to(name)) if x.ptx_version <= _NEWEST_IN_LLVM)


def _features(target: Target) -> str:
    return "+ptx{}{}".format(*target.ptx_version)


def _symbol(name: str) -> str:
    plain = plain_name(name)
    return f"kernel_{plain}" if _RESERVED.fullmatch(plain) else plain


def _attributes(launch: ops.Launch, target: Target) -> dict[str, str]:
    attributes = {"nvvm.reqntid": str(launch.warps * target.lanes)}
    if launch.resident:
        attributes["nvvm.minctasm"] = str(launch.resident)
    if launch.cluster > 1:
        attributes["nvvm.cluster_dim"] = f"{launch.cluster},1,1"
    return attributes


def _block_arguments(code: Function) -> list[Operand]:
    return [code.intrinsic("i32", f"nvvm.read.ptx.sreg.{name}.x") for name in ("ctaid", "nctaid")]


def _permute(code: Function, a: Operand, b: Operand, choices: Sequence[int]) -> Operand:
    selector = sum(choice << 4 * place for place, choice in enumerate(choices))
    return code.intrinsic("i32", "nvvm.prmt", a, b, integer(selector))


BACKEND = Backend(
    triple="nvptx64-nvidia-cuda",
    features=_features,
    convention="ptx_kernel",
    stack_space=0,
    static_shared=False,
    read_only_path=True,
    symbol=_symbol,
    attributes=_attributes,
    thread_number="nvvm.read.ptx.sreg.tid.x",
    block_arguments=_block_arguments,
    approximations={
        "exp2": "nvvm.ex2.approx.ftz.f32",
        "rsqrt": "nvvm.rsqrt.approx.f",
        "fastdiv": "nvvm.div.full",
        "fastlog2": "lg2.approx.ftz.f32 $0, $1;",
        "fastrcp": "nvvm.rcp.approx.ftz.f",
        "fastrsqrt": "nvvm.rsqrt.approx.ftz.f",
        "fasttanh": "tanh.approx.f32 $0, $1;",
    },
    permute=_permute,
    rules=all_rules(accesses, atomics, copies, inline, matrix, probes, threads),
)
