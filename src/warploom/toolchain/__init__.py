"""Finding and running the vendor's tools."""

from warploom.toolchain.disassembly import disassemble
from warploom.toolchain.locator import PACKAGES, Tool, file_identity, find_tool

__all__ = ["PACKAGES", "Tool", "disassemble", "file_identity", "find_tool"]
