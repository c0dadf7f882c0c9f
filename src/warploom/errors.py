"""The error classes, and the source locations that they point at."""

from __future__ import annotations

import linecache
from typing import NamedTuple


class Location(NamedTuple):
    """A place in a source file. Lines and columns count from 1, and line 0 means unknown."""

    file: str = ""
    line: int = 0
    column: int = 1
    caller: Location | None = None
    """Where the helper function that holds this place was called."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    def excerpt(self, source: str | None = None) -> str:
        """The line with a caret under the column, or nothing where it cannot be read."""
        lines = linecache.getlines(self.file) if source is None else source.split("\n")
        if not 0 < self.line <= len(lines):
            return ""
        text = lines[self.line - 1].rstrip()
        first = max(len(text) - len(text.lstrip()), self.column - _EXCERPT_WIDTH // 2)
        shown = text[first : first + _EXCERPT_WIDTH].replace("\t", " ")
        return f"    {shown}\n    {' ' * (self.column - 1 - first)}^"


UNKNOWN = Location()
_EXCERPT_WIDTH = 160


class WarploomError(Exception):
    """The base of every error that Warploom raises on purpose.

    `message` says what was asked and what stands in the way, and `hint` what would work.
    `source` is the text that `location` points into, where that is not a file on disk.
    """

    def __init__(
        self,
        message: str,
        location: Location = UNKNOWN,
        hint: str = "",
        source: str | None = None,
    ) -> None:
        super().__init__(message, location, hint, source)
        self.message, self.location, self.hint, self.source = message, location, hint, source

    def __str__(self) -> str:
        place = self.location
        lines = [f"{place}: {self.message}" if place.line else self.message]
        lines.append(place.excerpt(self.source))
        while place.caller:
            place = place.caller
            lines += [f"called from {place}", place.excerpt()]
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(filter(None, lines))


class KernelError(WarploomError):
    """A kernel's source asks for something that the language or the chip cannot do."""


class ScheduleError(WarploomError):
    """A schedule is malformed, or does not suit its kernel or target."""


class ArgumentError(WarploomError):
    """The arguments of a call do not suit the kernel."""


class LimitError(WarploomError):
    """A kernel needs more threads, registers, memory or blocks than the target has."""


class IRError(WarploomError):
    """IR text does not parse, or a program breaks a rule of the IR."""


class EmulationError(WarploomError):
    """The emulator saw a bad access, a race or a deadlock."""


class RunError(WarploomError):
    """An `assert` in a kernel failed, or one of its queues overflowed."""


class ToolError(WarploomError):
    """A tool such as ptxas or LLVM is missing, or it failed."""


class DeviceError(WarploomError):
    """The GPU driver reported a failure."""


class NoDeviceError(DeviceError):
    """The work needs a GPU that this machine does not have."""
