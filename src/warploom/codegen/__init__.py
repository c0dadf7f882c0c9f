"""Thread-level programs to LLVM IR, directly or through MLIR, and on to machine code."""

from warploom.codegen.binary import (
    Binary,
    Resources,
    Route,
    build,
    fingerprint,
    stage_names,
    to_llvm,
    to_mlir,
)
from warploom.codegen.worker import warm_up

__all__ = [
    "Binary",
    "Resources",
    "Route",
    "build",
    "fingerprint",
    "stage_names",
    "to_llvm",
    "to_mlir",
    "warm_up",
]
