"""The NVIDIA back end: what LLVM's NVPTX target needs, and the ops that become PTX by name."""

from __future__ import annotations

import re

from warploom.codegen import control, values
from warploom.codegen.emitter import Backend
from warploom.codegen.function import Function, Operand
from warploom.codegen.nvidia import accesses, atomics, copies, matrix, probes, threads
from warploom.codegen.nvidia.inline import capability
from warploom.ir import ops
from warploom.targets import Target

_RESERVED = re.compile(r"[\d_].*|A7|WARP_SZ|function_name|inlined_at|")
"""Names that PTX does not allow for a kernel, or that ptxas keeps for its own."""


def features(target: Target) -> str:
    """The oldest PTX that has both the chip and every instruction that we use."""
    return "+ptx87" if capability(target) >= 100 else "+ptx81"


def _symbol(name: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9_]", lambda found: f"u{ord(found[0]):04x}", name)
    return f"kernel_{plain}" if _RESERVED.fullmatch(plain) else plain


def _attributes(launch: ops.Launch, target: Target) -> list[str]:
    attributes = [f'"nvvm.reqntid"="{launch.warps * target.lanes}"']
    if launch.resident:
        attributes.append(f'"nvvm.minctasm"="{launch.resident}"')
    if launch.cluster > 1:
        attributes.append(f'"nvvm.cluster_dim"="{launch.cluster},1,1"')
    return attributes


def _block_arguments(code: Function) -> list[Operand]:
    return [code.intrinsic("i32", f"nvvm.read.ptx.sreg.{name}.x") for name in ("ctaid", "nctaid")]


BACKEND = Backend(
    triple="nvptx64-nvidia-cuda",
    globals=f"{threads.SHARED_ARRAY} = external addrspace(3) global [0 x i8], align 1024",
    convention="ptx_kernel",
    symbol=_symbol,
    attributes=_attributes,
    handles={"tensor_map": 'ptr byval([128 x i8]) align 64 "nvvm.grid_constant"'},
    block_arguments=_block_arguments,
    approximations={
        "exp2": "nvvm.ex2.approx.ftz.f32",
        "rsqrt": "nvvm.rsqrt.approx.f",
        "fastdiv": "nvvm.div.full",
    },
    rules={
        kind: rule
        for module in (values, control, threads, accesses, atomics, copies, matrix, probes)
        for kind, rule in module.RULES.items()
    },
)
