"""SASS, as nvdisasm prints it."""

from __future__ import annotations

import re

from warploom.errors import Location
from warploom.listing.model import Control, Frames, Function, Line, Listing, split_lines
from warploom.listing.sass_operands import registers_of
from warploom.sass.encoding import control
from warploom.toolchain.demangling import short_name

PTX_SECTION = ".nv_debug_ptx_txt"
"""What line information calls the PTX."""

_INSTRUCTION = re.compile(
    r"\s*/\*(?P<address>[0-9a-f]{4,})\*/\s+(?:@(?P<guard>!?\w+)\s+)?"
    r"(?P<opcode>[\w.]+)(?P<operands>[^;]*);"
)
_SECOND_WORD = re.compile(r"\s*/\* 0x([0-9a-f]{16}) \*/")
_PLACE = re.compile(r'\s*//## File "(.*?)", line (\d+)')
_SYMBOL = re.compile(r"`\(([^)]*)\)")
_ANNOTATION = re.compile(r'\(\*"(.*?)"\*\)')
_BRANCHES = ("BRA", "BRX", "BRXU", "JMP", "JMX")
_ENDINGS = (*_BRANCHES, "EXIT", "RET", "KILL")
_WIDTHS = {f"R{number}": 1 for number in range(255)}


def read_sass(text: str, clean: bool = True) -> Listing:
    """Cleaning drops directives, padding and labels that nothing names, and shortens the rest."""
    reader = _Reader(clean)
    for raw in split_lines(text):
        reader.read(raw)
    for function in reader.functions if clean else ():
        _clean(function)
    return Listing("sass", [function for function in reader.functions if function.lines])


def decode_control(word: int) -> Control:
    """The scheduling fields, which are in an instruction's second word."""
    fields = control.control_of(word << 64)
    written, read = (None if x == control.NO_BARRIER else x for x in (fields.write, fields.read))
    return Control(
        fields.stall, fields.yields, written, read, tuple(control.barriers_in(fields.wait))
    )


class _Reader:
    def __init__(self, clean: bool) -> None:
        self.clean, self.functions = clean, [Function()]
        self.frames: Frames = ()
        self.frames_are_used = False
        self.ptx_line = 0
        self.last = Line("")

    def read(self, raw: str) -> None:
        words = raw.split()
        if found := _INSTRUCTION.match(raw):
            self.last = self.instruction(found)
            self.functions[-1].lines.append(self.last)
            return
        if found := _SECOND_WORD.match(raw):
            self.last.control = decode_control(int(found[1], 16))
            return
        if found := _PLACE.match(raw):
            self.place(found[1], int(found[2]))
        elif words[:1] == [".section"] and words[-1].startswith(".text."):
            self.open(words[-1].removeprefix(".text.").partition(",")[0])
        elif words[:1] == [".type"] and re.fullmatch(r"\$.*,@function", words[-1]):
            owner = self.functions[-1]
            self.open(words[-1].partition(",")[0])
            owner.mentions.add(self.functions[-1].symbol)
        elif "STO_CUDA_ENTRY" in raw:
            self.functions[-1].is_kernel = True
        if len(words) == 1 and raw.rstrip().endswith(":"):
            self.functions[-1].lines.append(Line(words[0], "label", label=words[0][:-1]))
        elif not self.clean:
            is_comment = not words or words[0].startswith("//")
            line = Line(raw.rstrip().expandtabs(8), "comment" if is_comment else "directive")
            self.functions[-1].lines.append(line)

    def open(self, symbol: str) -> None:
        self.functions.append(Function(symbol, widths=_WIDTHS, reserved=("R1",)))
        self.frames, self.ptx_line = (), 0

    def place(self, file: str, line: int) -> None:
        if file.startswith(PTX_SECTION):
            self.ptx_line = line
            return
        outer = () if self.frames_are_used else self.frames
        self.frames, self.frames_are_used = (*outer, Location(file, line)), False

    def instruction(self, found: re.Match[str]) -> Line:
        guard, opcode, operands = found["guard"] or "", found["opcode"], found["operands"].strip()
        name, notes = opcode.partition(".")[0], " ".join(_ANNOTATION.findall(operands))
        operands = _ANNOTATION.sub("", operands).strip() if notes else operands
        symbols = _SYMBOL.findall(operands)
        self.functions[-1].mentions.update(symbols)
        reads, writes = registers_of(opcode, _SYMBOL.sub("", operands) if symbols else operands)
        if guard:
            reads = (*reads, guard.lstrip("!"))
        if self.clean:
            text = f"{guard and '@' + guard:>6} {opcode} {operands}".rstrip().replace(" ,", ",")
            text += f"  // {notes}" if notes else ""
        else:
            text = found[0]
        line = Line(text, "instruction", opcode, reads, writes, "" if guard == "PT" else guard)
        line.address, line.ptx_line = int(found["address"], 16), self.ptx_line
        line.frames, self.frames_are_used = self.frames, True
        if name == "CALL" and operands.startswith("`(.L"):
            name = "BRA"  # How ptxas leaves a long loop.
        if name in _BRANCHES:
            line.targets = (*symbols, *re.findall(r"\.L_\w+", notes))
        # `BRA P0, label` and `BRA.DIV label` have conditions of their own.
        conditional = line.guard or re.match(r"!?U?P\d", operands) or re.search("DIV|CONV", opcode)
        line.falls_through = name not in _ENDINGS or bool(conditional)
        return line


def _clean(function: Function) -> None:
    lines = function.lines
    while lines and (lines[-1].kind == "label" or lines[-1].opcode == "NOP"):
        lines.pop()
    if len(lines) > 2 and lines[-1].targets == (lines[-2].label,) and not lines[-1].guard:
        del lines[-2:]  # The endless loop that ends every section.
    named = function.mentions.union(*(line.targets for line in lines))
    lines[:] = [line for line in lines if not line.label or line.label in named]
    lines[:] = [line for line in lines if line.label != function.symbol or not line.label]
    names = {line.label: f"L{n}" for n, line in enumerate(each for each in lines if each.label)}

    def rename(symbol: str) -> str:
        return names.get(symbol) or short_name(symbol.rpartition("$")[2])

    for line in lines:
        if line.label:
            line.label = names[line.label]
            line.text = f"{line.label}:"
        elif "`" in line.text or line.targets:
            line.text = _SYMBOL.sub(lambda found: rename(found[1]), line.text)
            line.targets = tuple(map(rename, line.targets))
    if lines:
        lines.insert(0, Line(f"{rename(function.symbol)}:", "label"))
