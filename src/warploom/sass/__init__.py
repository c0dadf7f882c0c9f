"""The assembler and disassembler of NVIDIA's machine code. docs/assembler.md is the manual."""

from warploom.sass.architectures import TARGETS
from warploom.sass.assembler import Assembly, assemble, patch
from warploom.sass.disassembler import Decoded, decode, disassemble, read_cubin
from warploom.sass.encoding.control import Control
from warploom.sass.errors import AssemblyError, Notice
from warploom.sass.kernel import Kernel, Parameter

__all__ = [
    "TARGETS",
    "Assembly",
    "AssemblyError",
    "Control",
    "Decoded",
    "Kernel",
    "Notice",
    "Parameter",
    "assemble",
    "decode",
    "disassemble",
    "patch",
    "read_cubin",
]
