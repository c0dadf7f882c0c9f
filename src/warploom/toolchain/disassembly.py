"""Machine code as text."""

from __future__ import annotations

from warploom.files import scratch_directory
from warploom.toolchain.locator import find_tool


def disassemble(cubin: bytes, in_full: bool = False) -> str:
    """The SASS of a cubin, with its source lines. nvdisasm is slow to start, whatever the size.

    `in_full` adds each instruction's line of PTX and its encoding.
    """
    nvdisasm = find_tool("nvdisasm")
    options = ["--print-code", "--print-line-info-inline"]
    options += ["--print-line-info-ptx", "--print-instruction-encoding"] if in_full else []
    with scratch_directory({"kernel.cubin": cubin}) as directory:
        return nvdisasm.run(*options, "kernel.cubin", directory=directory).stdout
