"""PTX, from any compiler or from a person."""

from __future__ import annotations

import re
from collections.abc import Sequence

from warploom.errors import ArgumentError, Location
from warploom.listing.model import MAX_LINES, Frames, Function, Line, Listing, split_lines
from warploom.listing.ptx_cleanup import ParameterNames, clean_up
from warploom.listing.ptx_statements import NAME, WORD, Statement, instruction, statements

MAX_FRAMES = 64

_HEADER = re.compile(rf"\.(entry|func)\s*(?:\([^()]*\)\s*)?({NAME})")
_FILE = re.compile(r'^[ \t]*\.file\s+(\d+)\s+"([^"\n]*)"', re.M)
_LOC = re.compile(r"\.loc (\d{1,9}) (\d{1,9}) (\d{1,9})(?:.*inlined_at (\d+) (\d+) (\d+))?")
_REGISTERS = re.compile(r"\.reg ?(?:\.v(\d) ?)?\.(?:pred|[a-z]+(\d{1,3})(x2)?) (.*);")
_ENDINGS = ("bra", "brx", "ret", "exit", "trap")
_HIDDEN = re.compile(r"\.(loc|file)\b")


def read_ptx(text: str, clean: bool = True, parameters: ParameterNames | None = None) -> Listing:
    """Cleaning leaves one statement to a line, under short names, and it still assembles.

    `parameters` gives the names that the source has for the parameters of a symbol.
    """
    raw, reader = split_lines(text), _Reader(text)
    for count, statement in enumerate(statements(text), 1):
        if count > MAX_LINES:
            raise ArgumentError(f"the PTX has more than the limit of {MAX_LINES:,} statements")
        reader.read(statement)
    functions = [function for function in reader.functions if function.lines]
    for function in functions:
        _resolve_registers(function)
    if not clean:
        return Listing("ptx", _as_written(functions, raw, reader.last_lines))
    for function in functions:
        function.lines = [line for line in function.lines if line.kind != "comment"]
    clean_up(functions, parameters or (lambda symbol: ()))
    return Listing("ptx", [function for function in functions if function.lines])


class _Reader:
    """Makes a line of each statement. Those that only a debugger needs count as comments."""

    def __init__(self, text: str) -> None:
        self.files = {number: _unescape(name) for number, name in _FILE.findall(text)}
        self.functions = [Function()]
        self.last_lines: dict[int, int] = {}
        self.depth, self.in_debug_section = 0, False
        self.frames: Frames = ()
        self.chains: dict[tuple[str, ...], Frames] = {}
        self.tables: dict[str, tuple[str, ...]] = {}

    def read(self, statement: Statement) -> None:
        text = statement.text
        self.last_lines[statement.line] = statement.last_line
        line = Line(text, ptx_line=statement.line)
        header = None if self.depth else _HEADER.search(text)
        if header and not text.endswith(";"):
            self.functions.append(Function(header[2], is_kernel=header[1] == "entry"))
            self.frames = ()
        function = self.functions[-1]
        function.lines.append(line)
        self.in_debug_section |= text.startswith(".section") and "debug" in text
        if self.in_debug_section or _HIDDEN.match(text):
            line.kind = "comment"
            self.place(text)
        elif text.endswith(":"):
            line.kind, line.label = "label", text[:-1].strip()
        elif text.startswith(".branchtargets") and len(function.lines) > 1:
            self.tables[function.lines[-2].label] = tuple(WORD.findall(text))
        elif self.depth and text not in "{}":
            self.describe(line)
        if line.kind not in ("comment", "label") and not header:
            function.mentions.update(WORD.findall(text))
        self.depth = max(self.depth + (text == "{") - (text == "}"), 0)
        if text == "}" and not self.depth:
            self.in_debug_section = False
            self.functions.append(Function())

    def place(self, text: str) -> None:
        """A `.loc` names only its own caller, whose callers an earlier `.loc` has named."""
        if found := _LOC.match(text):
            here, caller = found.groups()[:3], found.groups()[3:]
            outer = self.chains.get(caller) or (self.location(caller),) if caller[0] else ()
            self.chains[here] = (self.location(here), *outer[-MAX_FRAMES:])
            self.frames = tuple(frame for frame in self.chains[here] if frame.line)

    def location(self, numbers: Sequence[str]) -> Location:
        return Location(self.files.get(numbers[0], ""), int(numbers[1][:9]))

    def describe(self, line: Line) -> None:
        if not (found := instruction(line.text)):
            return
        reads, writes = found.names
        line.kind, line.opcode, line.guard = "instruction", found.opcode, found.guard
        line.reads, line.writes, line.frames = tuple(reads), tuple(writes), self.frames
        name = found.opcode.partition(".")[0]
        line.falls_through = name not in _ENDINGS or bool(found.guard)
        if name == "bra":
            line.targets = tuple(WORD.findall(found.operands))
        elif name == "brx":
            line.targets = self.tables.get(found.operands.rpartition(" ")[2], ())


def _unescape(name: str) -> str:
    """Compilers write the bytes of a path that are not ASCII in octal."""
    data = re.sub(rb"\\([0-3][0-7]{2})", lambda found: bytes([int(found[1], 8)]), name.encode())
    return data.decode(errors="replace").replace("\\\\", "\\")


def _resolve_registers(function: Function) -> None:
    """Keep, of the names that instructions use, those that are declared as registers."""
    singles: dict[str, int] = {}
    families: dict[str, int] = {}
    for line in function.lines:
        if found := _REGISTERS.match(line.text):
            bits = int(found[1] or 1) * int(found[2] or 0) * (2 if found[3] else 1)
            for item in found[4].split(","):
                name, bracket, _ = item.strip().partition("<")
                (families if bracket else singles)[name] = -(-bits // 32)
    for name in function.mentions:
        width = singles.get(name, families.get(name.rstrip("0123456789")))
        if width is not None:
            function.widths[name] = width
    for line in function.lines:
        line.reads = tuple(name for name in line.reads if name in function.widths)
        line.writes = tuple(name for name in line.writes if name in function.widths)


def _as_written(functions: list[Function], raw: list[str], ends: dict[int, int]) -> list[Function]:
    """The text's own lines, each with the meaning of the statements that start on it."""
    done = 0
    for function in functions:
        by_line: dict[int, Line] = {}
        for line in function.lines:
            by_line[line.ptx_line] = _merged(by_line.get(line.ptx_line), line)
        stop = len(raw) if function is functions[-1] else ends[function.lines[-1].ptx_line]
        function.lines, continued = [], 0
        for number in range(done + 1, stop + 1):
            line = by_line.get(number) or Line(
                "", "directive" if number <= continued else "comment"
            )
            line.text, line.ptx_line = raw[number - 1].rstrip().expandtabs(4), number
            function.lines.append(line)
            continued = ends.get(number, continued)
        done = max(done, stop)
    return functions


def _merged(first: Line | None, second: Line) -> Line:
    if first is None:
        return second
    main = second if second.opcode and (second.targets or not first.opcode) else first
    fresh = tuple(name for name in second.reads if name not in first.writes)
    main.reads, main.writes = first.reads + fresh, first.writes + second.writes
    main.label = first.label or second.label
    return main
