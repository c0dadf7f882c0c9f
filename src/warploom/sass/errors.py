"""What the assembler raises, and what it warns of."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from warploom.elf import ElfError
from warploom.errors import Location, WarploomError


class AssemblyError(WarploomError):
    """Source does not assemble, or a cubin cannot be read or changed as asked."""


class Refusal(Exception):
    """A fault in one statement, raised by code that does not know where the statement is.

    `culprit` is the piece of the statement to point at.
    """

    def __init__(self, message: str, hint: str = "", culprit: str = "") -> None:
        super().__init__(message)
        self.message, self.hint, self.culprit = message, hint, culprit


class Notice(NamedTuple):
    """A warning, such as a hazard."""

    message: str
    location: Location

    def __str__(self) -> str:
        return f"{self.location}: {self.message}" if self.location.line else self.message


@contextmanager
def as_assembly_errors(source: str | None = None) -> Iterator[None]:
    """Gives every fault one class. With `source`, errors show their line even if it is no file."""
    try:
        yield
    except (AssemblyError, ElfError) as error:
        raise AssemblyError(error.message, error.location, error.hint, source) from None
    except Refusal as refusal:
        raise AssemblyError(refusal.message, hint=refusal.hint) from None
