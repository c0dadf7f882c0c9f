"""MLIR's own passes, from a `gpu.module` to LLVM IR."""

from __future__ import annotations

import re

from warploom.codegen import worker
from warploom.codegen.module import TENSOR_MAP
from warploom.targets import Target

_DIALECTS = {"nvidia": "nvvm", "amd": "rocdl"}
_TO_BRANCHES = "canonicalize, cse, convert-scf-to-cf, gpu.module(mem2reg)"
_TO_LLVM = (
    "convert-vector-to-llvm, convert-arith-to-llvm, gpu.module({gpu}), "
    "convert-ub-to-llvm, reconcile-unrealized-casts, canonicalize, cse, "
    "ensure-debug-info-scope-on-llvm-func{{emission-kind=DebugDirectivesOnly}}"
)
_MAP_PARAMETER = re.compile(r"\bptr align 64(?= %)")
_ASSEMBLY = re.compile(r'( asm sideeffect ".*"\(.*\))')


def stage_names(target: Target) -> tuple[str, str, str]:
    """The module as written, with its loops as branches, and in the vendor's dialect."""
    return "mlir", "mlir-cf", f"mlir-{_DIALECTS[target.vendor]}"


def convert(module: str, target: Target) -> dict[str, str]:
    """The text of each stage, and then of `llvm`."""
    dialect = _DIALECTS[target.vendor]
    chip = f" chipset={target.name}" if dialect == "rocdl" else ""
    gpu = f"convert-gpu-to-{dialect}{{use-bare-ptr-memref-call-conv{chip}}}"
    *stages, llvm = worker.run_mlir(module, [_TO_BRANCHES, _TO_LLVM.format(gpu=gpu)])
    names = *stage_names(target), "llvm"
    return dict(zip(names, [module, *stages, _marked(llvm)], strict=True))


def _marked(llvm: str) -> str:
    """LLVM IR with the attributes that do not come through MLIR.

    Its inline assembly cannot be `convergent`, and its kernels lose `byval` when converted.
    """
    return _ASSEMBLY.sub(r"\1 convergent", _MAP_PARAMETER.sub(TENSOR_MAP, llvm))
