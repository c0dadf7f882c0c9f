"""PTX to a cubin, and what ptxas says on the way."""

from __future__ import annotations

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from warploom.toolchain import find_tool

_USAGE = re.compile(
    r"Function properties for (?P<name>\S+)\s+"
    r"(?P<stack>\d+) bytes stack frame, (?P<spills>\d+) bytes spill stores.*\n"
    r".*Used (?P<registers>\d+) registers"
)
_NOTICE = re.compile(r"^ptxas.*?(?:warning *: (.*)|info *: (\(C\d+\).*|Potential Perf.*))", re.M)


class Usage(NamedTuple):
    registers: int
    spill_bytes: int
    stack_bytes: int


class Assembled(NamedTuple):
    cubin: bytes
    usage: dict[str, Usage]
    """By entry symbol."""
    notices: tuple[str, ...]


def assemble(ptx: str, architecture: str) -> Assembled:
    ptxas = find_tool("ptxas")
    with TemporaryDirectory(prefix="warploom-") as name:
        # The cubin records the command line, so relative names keep it the same from run to run.
        directory = Path(name)
        (directory / "kernel.ptx").write_text(ptx, encoding="utf-8")
        options = [f"-arch={architecture}", "-lineinfo", "-v", "-o", "kernel.cubin"]
        finished = ptxas.run(*options, "kernel.ptx", directory=directory)
        cubin = (directory / "kernel.cubin").read_bytes()
    log = finished.stdout + finished.stderr
    usage = {
        found["name"]: Usage(*map(int, found.group("registers", "spills", "stack")))
        for found in _USAGE.finditer(log)
    }
    notices = dict.fromkeys(warning or remark for warning, remark in _NOTICE.findall(log))
    return Assembled(cubin, usage, tuple(notices))
