"""Machine code as text."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory

from warploom.toolchain.locator import find_tool


def disassemble(cubin: bytes) -> str:
    """The SASS of a cubin, with its source lines. nvdisasm is slow to start, whatever the size."""
    nvdisasm = find_tool("nvdisasm")
    with TemporaryDirectory(prefix="warploom-") as directory:
        path = Path(directory, "kernel.cubin")
        path.write_bytes(cubin)
        return nvdisasm.run("--print-code", "--print-line-info-inline", path).stdout
