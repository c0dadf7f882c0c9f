"""Finds which registers each form reads and writes, and how many, from nvdisasm's life ranges."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from tools.sass_tables.layouts import Numbers
from tools.sass_tables.oracle import PLAIN_CONTROL, Oracle
from warploom.sass.cubin import build
from warploom.sass.encoding import shapes
from warploom.sass.encoding.fields import FILE_STARTS, Field
from warploom.sass.encoding.table import Entry
from warploom.sass.encoding.words import ALWAYS, EXIT_OPCODE, INSTRUCTION_BYTES, to_bytes
from warploom.sass.kernel import Kernel
from warploom.sass.timing.classes import FLOW, TEXTURES
from warploom.toolchain import find_tool

_COLUMNS = {"GPR": "R", "PRED": "P", "UGPR": "UR", "UPRED": "UP"}
_SPACING = {"R": 16, "UR": 12, "P": 1, "UP": 1}
_ROLES = {"v": "r", "^": "w", "x": "x"}
_EXIT = 7 << 87 | ALWAYS | EXIT_OPCODE
_KERNEL_SIZE = 100
_ACCUMULATOR = 96
"""Where a warpgroup's matrix product keeps its up to 128 sums."""

Marks = dict[str, dict[int, str]]
"""By register file and number, the mark that nvdisasm draws."""


def with_roles(oracle: Oracle, entries: dict[str, Entry]) -> dict[str, Entry]:
    """For the forms that lack them. One that nvdisasm does not account for is left out."""
    numbers, rng = Numbers(oracle.architecture.uniform_zero), Random(0)
    keys = [key for key in entries if not (entries[key].roles or shapes.mnemonic_of(key) in FLOW)]
    chosen = {key: _spread_out(key, entries[key]) for key in keys}
    words = [_word(entries[key], numbers.sample(entries[key], rng), chosen[key]) for key in keys]
    legal = [(key, a.word) for key, a in zip(keys, oracle.ask(words), strict=True) if a.text]
    found = {
        key: entry._replace(roles=entry.roles or _flow_roles(key, entry))
        for key, entry in entries.items()
        if key not in chosen
    }
    marks = _life_ranges(oracle, [word for _, word in legal])
    for (key, _), row in zip(legal, marks, strict=True):
        fields = entries[key].layout.fields
        roles = [_role(row, field, n) for field, n in zip(fields, chosen[key], strict=True)]
        if "GMMA" in key:
            roles = [role.replace("w", "x") for role in roles]
        if _has_texture_mask(key):
            for index in [n for n, field in enumerate(fields) if field.kind == "R"][:2]:
                roles[index] = "w1"
        if key.startswith("LDGSTS"):  # Its predicate is drawn as written, but is only read.
            roles = [role.replace("x", "r") for role in roles]
        if not any(map(_is_odd_group, fields, roles)):
            found[key] = entries[key]._replace(roles=",".join(roles))
    return found


def _is_odd_group(field: Field, role: str) -> bool:
    """nvdisasm prints a pair that starts at an odd register, but no code may have one."""
    return field.fixed % 2 == 1 and int(role[1:] or 1) > 1


def _has_texture_mask(key: str) -> bool:
    """These are asked about one component. `Instruction` widens them by the mask in use."""
    return shapes.mnemonic_of(key) in TEXTURES and key.endswith(" #")


def _flow_roles(key: str, entry: Entry) -> str:
    """Life ranges follow branches, so cannot be asked about them. A code address is a pair."""
    wide = shapes.mnemonic_of(key) in ("BRX", "BRXU", "JMX", "JMXU", "CALL", "RET")
    register = "w2" if key.startswith("LEPC") else "r2" if wide else "r1"
    roles = {"R": register, "UR": register, "P": "r1", "UP": "r1"}
    return ",".join(roles.get(field.kind, "") for field in entry.layout.fields)


def _spread_out(key: str, entry: Entry) -> list[int | None]:
    """A register for each field, far enough from the others to tell their groups apart."""
    chosen: list[int | None] = []
    by_mask: dict[int, int] = {}
    used = dict.fromkeys(FILE_STARTS, 0)
    for field in entry.layout.fields:
        if field.kind in FILE_STARTS and field.runs:
            first = 8 if "R" in field.kind else 0
            chosen.append(
                by_mask.setdefault(field.mask, first + used[field.kind] * _SPACING[field.kind])
            )
            used[field.kind] += 1
        else:
            chosen.append(None)
    if _has_texture_mask(key):
        chosen[-1] = 1
    if "GMMA" in key:
        vectors = [n for n, field in enumerate(entry.layout.fields) if field.kind == "R"]
        for index in vectors[:1] + vectors[-1:]:
            chosen[index] = _ACCUMULATOR
    return chosen


def _word(entry: Entry, sample: int, chosen: list[int | None]) -> int:
    for field, number in zip(entry.layout.fields, chosen, strict=True):
        if number is not None:
            sample = sample & ~field.mask | (entry.base & field.mask) ^ field.scatter(number)
    return sample | ALWAYS | PLAIN_CONTROL


def _role(row: Marks, field: Field, chosen: int | None) -> str:
    if chosen is None or field.kind not in FILE_STARTS:
        return ""
    # The two halves of a pair may be printed as two operands, of which the second is odd.
    marks, number = row.get(field.kind, {}), chosen | field.fixed
    if number not in marks:
        return "r1"
    count = 1
    while "R" in field.kind and number + count in marks:
        count += 1
    return f"{_ROLES[marks[number]]}{count}"


def _life_ranges(oracle: Oracle, words: list[int]) -> Iterator[Marks]:
    end = _EXIT | PLAIN_CONTROL
    groups = [words[start : start + _KERNEL_SIZE] for start in range(0, len(words), _KERNEL_SIZE)]
    kernels = [
        Kernel(f"k{number}", to_bytes([*group, end]), registers=255, barriers=16)
        for number, group in enumerate(groups)
    ]
    with TemporaryDirectory() as directory:
        path = Path(directory, "forms.cubin")
        path.write_bytes(build.build(oracle.architecture, kernels))
        options = "--print-code", "--print-life-ranges", "--life-range-mode", "narrow"
        listing = find_tool("nvdisasm").run(*options, path, timeout=1800).stdout
    sections = re.split(r"\.section\s+\.text\.k(\d+),", listing)
    rows = dict(zip(map(int, sections[1::2]), map(_rows, sections[2::2]), strict=True))
    for number, group in enumerate(groups):
        yield from (rows[number][index * INSTRUCTION_BYTES] for index in range(len(group)))


def _rows(section: str) -> dict[int, Marks]:
    """The chart beside the code. Its heading spells each register's number downwards."""
    lines = [line.partition("// |") for line in section.splitlines() if "// |" in line]
    cells = [chart.split("|")[:-1] for _, _, chart in lines]
    last = next(index for index, row in enumerate(cells) if "#" in row[0])
    columns = []
    for column, title in enumerate(cells[0]):
        digits = [
            "".join(each).strip()
            for each in zip(*(row[column] for row in cells[1 : last + 1]), strict=True)
        ]
        columns.append((_COLUMNS[title.strip()], digits))
    rows = {}
    for (code, _, _), row in zip(lines, cells, strict=True):
        if address := re.match(r"\s*/\*([0-9a-f]+)\*/", code):
            rows[int(address[1], 16)] = {
                file: {int(digits[mark.start()]): mark[0] for mark in re.finditer(r"[v^x]", cell)}
                for (file, digits), cell in zip(columns, row, strict=True)
            }
    return rows
