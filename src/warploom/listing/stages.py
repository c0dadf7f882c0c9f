"""The stages above the assembly: Warploom's IR, MLIR and LLVM IR."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from warploom.errors import Location
from warploom.listing.model import Frames, Function, Line, Listing, split_lines

_VALUE = re.compile(r"%[\w.$']+")
_RESULTS = re.compile(r"\s*((?:%[\w.$':]+(?:, )?)+) = ")
_OPCODE = re.compile(r"\s*([\w.]+)")
_IR_FILE = re.compile(r'file (\d+) (".*")')
_IR_PLACE = re.compile(r"(?<! ) +@(\d+):(\d{1,9}):\d+")
_LLVM_PLACE = re.compile(r",? !dbg !(\d+)")
_LLVM_NODE = re.compile(r"!(\d+) = (.*)")
_MLIR_PART = re.compile(r'"([^"]*)":(\d{1,9}):\d+|(#loc\d*)')
_MOST_FRAMES = 64

Placer = Callable[[str], tuple[str, Frames]]
"""Takes the source location off a line."""


def read_stage(text: str, clean: bool = True) -> Listing:
    """Cleaning drops the source locations, and the tables that they refer to."""
    raw = split_lines(text)
    if text.startswith("warploom-ir"):
        placer, table = _ir_placer(raw), ("file ",)
    elif "!DI" in text:
        placer, table = _llvm_placer(raw), ("!",)
    else:
        placer, table = _mlir_placer(raw), ("#loc",)
    lines = []
    for whole in raw:
        if not (clean and whole.startswith(table)):
            bare, frames = (whole, ()) if whole.startswith(table) else placer(whole)
            lines.append(_line(bare, frames))
            lines[-1].text = bare if clean else whole
    return Listing("ir", [Function(lines=lines)])


def _line(text: str, frames: Frames) -> Line:
    """Values are written once, so data flow needs no branches: only LLVM's are noted."""
    if found := re.fullmatch(r"([\w.$]+):", text):
        return Line(text, "label", label=found[1])
    results = _RESULTS.match(text)
    rest = text[results.end() :] if results else text
    reads, writes = _VALUE.findall(rest), _VALUE.findall(results[1]) if results else []
    if text.rstrip().endswith("{") and not results:
        reads, writes = [], reads
    opcode = _OPCODE.match(rest)
    if not (opcode and text.startswith(" ") and not text.endswith("{")):
        return Line(text, reads=tuple(reads), writes=tuple(writes), frames=frames)
    targets = tuple(re.findall(r"label %([\w.$]+)", rest))
    line = Line(text, "instruction", opcode[1], tuple(reads), tuple(writes), frames=frames)
    line.targets = targets
    return line


def _ir_placer(raw: list[str]) -> Placer:
    files = {}
    for found in filter(None, map(_IR_FILE.fullmatch, raw)):
        with suppress(ValueError):
            files[found[1]] = json.loads(found[2])

    def placer(text: str) -> tuple[str, Frames]:
        places = _IR_PLACE.findall(text)
        frames = tuple(Location(files.get(file, ""), int(line)) for file, line in places)
        return _IR_PLACE.sub("", text), frames

    return placer


def _llvm_placer(raw: list[str]) -> Placer:
    nodes = {found[1]: found[2] for line in raw if (found := _LLVM_NODE.match(line))}

    def field(node: str, name: str) -> str:
        found = re.search(rf'\b{name}: (?:!?(\d{{1,9}})|"([^"]*)")', nodes.get(node, ""))
        return (found[1] or found[2]) if found else ""

    def chain(node: str) -> Iterator[Location]:
        for _ in range(_MOST_FRAMES):
            if not (line := field(node, "line")).isdecimal():
                return
            file = field(field(field(node, "scope") or node, "file"), "filename")
            data = re.sub(rb"\\([0-9A-F]{2})", lambda x: bytes([int(x[1], 16)]), file.encode())
            yield Location(data.decode(errors="replace"), int(line))
            node = field(node, "inlinedAt")

    known: dict[str, Frames] = {}

    def placer(text: str) -> tuple[str, Frames]:
        if not (found := _LLVM_PLACE.search(text)):
            return text, ()
        if found[1] not in known:
            known[found[1]] = tuple(chain(found[1]))
        return text.replace(found[0], ""), known[found[1]]

    return placer


def _mlir_placer(raw: list[str]) -> Placer:
    aliases: dict[str, Frames] = {}

    def frames_of(text: str) -> Frames:
        frames: list[Location] = []
        for file, line, alias in _MLIR_PART.findall(text):
            frames += aliases.get(alias, ()) if alias else [Location(file, int(line))]
        return tuple(frames[:_MOST_FRAMES])

    for line in raw:
        if line.startswith("#loc"):
            name, _, value = line.partition(" = ")
            aliases[name] = frames_of(value)

    def placer(text: str) -> tuple[str, Frames]:
        head, word, tail = text.rpartition(" loc(")
        return (head, frames_of(tail)) if word and tail.endswith(")") else (text, ())

    return placer
