"""An architecture's encoding table, and the file that holds it: xz-compressed JSON."""

from __future__ import annotations

import json
import lzma
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from warploom.sass.encoding import control
from warploom.sass.encoding.fields import Field
from warploom.sass.encoding.words import GUARD_MASK
from warploom.sass.errors import AssemblyError

VERSION = 2
DIRECTORY = Path(__file__).parent.parent / "tables"


class Layout(NamedTuple):
    """Where the values and flags of a shape go. Many forms share one."""

    guard: str
    """The register file of the guard, or nothing if there can be none."""
    fields: tuple[Field, ...]
    flags: tuple[tuple[str, int], ...]
    """Each flag with the bit that it flips."""

    @property
    def fixed_bits(self) -> int:
        """Those that no value, flag, guard or control code takes."""
        return _fixed_bits(self)


class Entry(NamedTuple):
    """One form of one instruction, as nvdisasm confirmed it."""

    base: int
    """The word with every value 0 and no flag. Values and flags are XORed into it."""
    layout: Layout
    roles: str = ""
    """For each field, with commas between, what `Slot` calls its role."""
    bans: str = ""
    """Which of `wait`, `write` and `read` its control code cannot have."""
    unprinted: int = 0
    """The fixed bits that change nothing in nvdisasm's text."""
    proved: bool = False
    """Whether ptxas's code shows their values to be those in `base`."""


class Habits(NamedTuple):
    """How ptxas schedules one mnemonic."""

    signals: bool
    """It sometimes gets a write barrier."""
    holds: bool
    """It sometimes gets a read barrier."""
    least_stall: int
    least_delay: dict[str, int]
    """The fewest cycles before a result is read, by register file, and by `guard` as a guard."""


@dataclass(frozen=True)
class Table:
    entries: dict[str, Entry]
    """By the key of the shape."""
    habits: dict[str, Habits]
    tools: str
    """What it was learnt from."""

    def to_bytes(self) -> bytes:
        layouts: dict[Layout, int] = {}
        rows = [
            [
                key,
                f"{base:x}",
                layouts.setdefault(layout, len(layouts)),
                roles,
                bans,
                f"{mask:x}",
                proved,
            ]
            for key, (base, layout, roles, bans, mask, proved) in sorted(self.entries.items())
        ]
        document = {
            "version": VERSION,
            "tools": self.tools,
            "habits": dict(sorted(self.habits.items())),
            "layouts": list(layouts),
            "entries": rows,
        }
        return lzma.compress(json.dumps(document, separators=(",", ":")).encode())


@cache
def _fixed_bits(layout: Layout) -> int:
    free = GUARD_MASK | control.MASK | sum({1 << bit for _, bit in layout.flags})
    for field in layout.fields:
        free |= field.mask
    return 2**128 - 1 & ~free


def path_of(name: str) -> Path:
    return DIRECTORY / f"{name}.json.xz"


@cache
def load(name: str) -> Table:
    hint = "install Warploom again"
    try:
        document = json.loads(lzma.decompress(path_of(name).read_bytes()))
    except (OSError, ValueError, lzma.LZMAError) as error:
        raise AssemblyError(f"cannot read the table for {name}: {error}", hint=hint) from None
    if document["version"] != VERSION:
        problem = f"the table for {name} has version {document['version']}, not {VERSION}"
        raise AssemblyError(problem, hint=hint)
    layouts = [
        Layout(
            guard,
            tuple(Field(kind, tuple(map(tuple, runs)), fixed) for kind, runs, fixed in fields),
            tuple(map(tuple, flags)),
        )
        for guard, fields, flags in document["layouts"]
    ]
    entries = {
        key: Entry(int(base, 16), layouts[layout], roles, bans, int(mask, 16), proved)
        for key, base, layout, roles, bans, mask, proved in document["entries"]
    }
    habits = {mnemonic: Habits(*row) for mnemonic, row in document["habits"].items()}
    return Table(entries, habits, document["tools"])
