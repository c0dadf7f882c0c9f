"""AMDGCN, as LLVM prints it."""

from __future__ import annotations

import re

from warploom.errors import Location
from warploom.listing.model import Frames, Function, Line, Listing, split_lines

_REGISTER = re.compile(
    r"\b(?:([vsa])(?:(\d+)\b|\[(\d{1,3}):(\d{1,3})\])|(vcc|exec|m0)(?:_lo|_hi)?\b)"
)
_PLACE = re.compile(r"(?:; |@\[ )(.+?):(\d+)(?::\d+)?(?= @\[| \]|$)")
_BLOCK = re.compile(r"\.LBB\w+")
_NO_RESULT = re.compile(
    r"s_(cmp|bitcmp|waitcnt|c?branch|setpc|setreg|sendmsg)|v_cmpx|\w+_store|ds_write"
    r"|ds_(add|sub|min|max|and|or|xor|inc|dec)_(?!rtn)"
)
_TWO_RESULTS = re.compile(r"v_\w+_co_|v_mad_[iu]64|v_div_scale")
_KEEPS_PART = re.compile(r"v_\w*(fmac|mac|dot\dc|writelane)_|\w+_d16|s_(addk|mulk|cmov)")
_WIDTHS = {f"{bank}{number}": 1 for bank in "va" for number in range(512)}


def read_amdgcn(text: str, clean: bool = True) -> Listing:
    """Cleaning leaves the instructions, and the labels of blocks under short names."""
    functions = [Function()]
    frames: Frames = ()
    in_metadata = False
    for raw in split_lines(text):
        code = raw.partition(";")[0].strip()
        in_metadata |= code.startswith(".amdgpu_metadata")
        if found := re.fullmatch(r"\.type\s+(\S+),@function", code):
            functions.append(Function(found[1], is_kernel=True, widths=_WIDTHS))
        elif code.startswith(".loc"):
            places = (Location(file, int(line)) for file, line in _PLACE.findall(raw))
            frames = tuple(place for place in places if place.line)
        if in_metadata or not code or (code[0] == "." and not code.endswith(":")):
            line = Line(code, "directive" if code else "comment")
        elif code.endswith(":"):
            line = Line(code, "label", label=code[:-1])
        else:
            line = _instruction(code, frames)
        if not clean:
            line.text = raw.rstrip().expandtabs(8)
        elif not (line.opcode or _BLOCK.match(line.label) or code == f"{functions[-1].symbol}:"):
            continue
        functions[-1].lines.append(line)
    for function in functions if clean else ():
        _shorten_labels(function)
    return Listing("amdgcn", [function for function in functions if function.lines])


def _instruction(code: str, frames: Frames) -> Line:
    """A dual-issue instruction is two, joined by `::`."""
    reads: list[str] = []
    writes: list[str] = []
    for half in code.split(" :: "):
        opcode, _, rest = half.partition(" ")
        operands = rest.split(",")
        silent_atomic = "_atomic_" in opcode and not re.search(r"\b(glc|sc0)\b", rest)
        results = (
            0 if _NO_RESULT.match(opcode) or silent_atomic else 1 + bool(_TWO_RESULTS.match(opcode))
        )
        writes += _registers(",".join(operands[:results]))
        reads += _registers(",".join(operands[0 if _KEEPS_PART.match(opcode) else results :]))
    opcode = code.partition(" ")[0]
    line = Line(f"    {code}", "instruction", opcode, tuple(reads), tuple(writes), frames=frames)
    line.targets = tuple(_BLOCK.findall(code)) if "branch" in opcode else ()
    line.falls_through = opcode not in ("s_branch", "s_endpgm")
    return line


def _registers(text: str) -> list[str]:
    return [
        special or f"{bank}{number}"
        for bank, single, first, last, special in _REGISTER.findall(text)
        for number in (range(int(first), int(last) + 1) if first else [single])
    ]


def _shorten_labels(function: Function) -> None:
    blocks = (line.label for line in function.lines if _BLOCK.match(line.label))
    names = {label: f"L{number}" for number, label in enumerate(blocks)}
    for line in function.lines:
        line.text = _BLOCK.sub(lambda found: names.get(found[0], found[0]), line.text)
        line.label = names.get(line.label, line.label)
        line.targets = tuple(names.get(target, target) for target in line.targets)
