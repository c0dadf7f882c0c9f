"""Thread-level programs to LLVM IR, PTX and machine code."""

from warploom.codegen.binary import Binary, Resources, build, fingerprint, to_llvm
from warploom.codegen.worker import warm_up

__all__ = ["Binary", "Resources", "build", "fingerprint", "to_llvm", "warm_up"]
