"""What every listing is made of, whatever its dialect."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from warploom.errors import ArgumentError, Location

MAX_LINES = 400_000

Kind = Literal["instruction", "label", "directive", "comment"]
Frames = tuple[Location, ...]
"""Where code came from: the innermost place, then each call that it was inlined at."""


class Control(NamedTuple):
    """The scheduling fields of a SASS instruction."""

    stall: int
    yields: bool
    write_barrier: int | None
    read_barrier: int | None
    waits_for: tuple[int, ...]


@dataclass(slots=True)
class Line:
    """One line as it is shown. Registers go by the names that `text` has for them."""

    text: str
    kind: Kind = "directive"
    opcode: str = ""
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    guard: str = ""
    """The condition, such as `!P0`, without which the instruction does nothing."""
    label: str = ""
    """The label that this line defines."""
    targets: tuple[str, ...] = ()
    """The labels that it may jump to."""
    falls_through: bool = True
    frames: Frames = ()
    ptx_line: int = 0
    """The line of the compiler's own PTX that this is, or was made from."""
    address: int | None = None
    control: Control | None = None
    exact: str = ""
    """The text that a tool needs, where it differs from the text that reads best."""

    def source_line(self, file: str) -> int:
        """The innermost line of `file` that this came from, or 0."""
        return next((frame.line for frame in self.frames if frame.file == file), 0)


@dataclass
class Function:
    """A kernel or a device function. Lines between functions form one that has no symbol."""

    symbol: str = ""
    lines: list[Line] = field(default_factory=list)
    is_kernel: bool = False
    mentions: set[str] = field(default_factory=set)
    """The symbols that it calls or takes the address of, and perhaps other words."""
    widths: dict[str, int] = field(default_factory=dict)
    """How many of a thread's 32-bit registers each register takes. Those left out take none."""
    reserved: tuple[str, ...] = ()
    """Registers that stay taken once they are written, as the stack pointer does."""
    outline: list[str] = field(default_factory=list, repr=False, compare=False)
    """What a diff compares, kept for the next diff."""


@dataclass
class Listing:
    """The text of one stage. `dialect` is `ptx`, `sass`, `amdgcn`, `ir` or `source`."""

    dialect: str
    functions: list[Function]

    @property
    def lines(self) -> list[Line]:
        return [line for function in self.functions for line in function.lines]

    def spans(self) -> Iterator[tuple[int, Function]]:
        """Each function, after the row of its first line."""
        start = 0
        for function in self.functions:
            yield start, function
            start += len(function.lines)

    def only(self, symbol: str) -> Listing:
        """One function, with those that it calls. An unknown symbol leaves the listing whole."""
        by_symbol = {function.symbol: function for function in self.functions}
        if not symbol or symbol not in by_symbol:
            return self
        needed = {"", symbol}
        waiting = [function for function in self.functions if function.symbol in needed]
        while waiting:
            for name in (waiting.pop().mentions & by_symbol.keys()) - needed:
                needed.add(name)
                waiting.append(by_symbol[name])
        return Listing(self.dialect, [each for each in self.functions if each.symbol in needed])


def split_lines(text: str) -> list[str]:
    """The lines of a stage's text, of which there may be `MAX_LINES`."""
    if (count := text.count("\n")) > MAX_LINES:
        raise ArgumentError(
            f"the listing has {count:,} lines, and the limit is {MAX_LINES:,}",
            hint="unroll less, or move some kernels to another file",
        )
    return text.removesuffix("\n").split("\n")
