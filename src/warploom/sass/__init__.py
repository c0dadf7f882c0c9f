"""The assembler and disassembler of NVIDIA's machine code. docs/assembler.md is the manual."""

from warploom.sass.architectures import TARGETS
from warploom.sass.assembler import Assembly, assemble, patch
from warploom.sass.disassembler import Decoded, decode, disassemble, read_cubin
from warploom.sass.errors import AssemblyError
from warploom.sass.kernel import Kernel

__all__ = [
    "TARGETS",
    "Assembly",
    "AssemblyError",
    "Decoded",
    "Kernel",
    "assemble",
    "decode",
    "disassemble",
    "patch",
    "read_cubin",
]
