"""The registered syntaxes, and the directives that choose among them.

A master parser divides lines into statements. An instruction parser settles how operands are
spelt: it respells them for the target, as Fermi's encoder reads asfermi's and the others NVIDIA's.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from warploom.errors import Location
from warploom.sass.architectures import ARCHITECTURES
from warploom.sass.encoding.codec import codec_for
from warploom.sass.encoding.control import control_of
from warploom.sass.errors import AssemblyError, Refusal
from warploom.sass.source.statements import (
    Comments,
    MasterParser,
    Statement,
    asfermi_statements,
    lines,
)

T = TypeVar("T")
InstructionParser = Callable[[str, bool], str]
"""Takes an instruction, and whether the target is Fermi."""

_KERNEL_START = re.compile(r"\s*(?:\.section\s+\.text\.([^,\s]+)|Function : (\S+))")
_TARGET = re.compile(r"\s*(?:\.target|code for)\s+(sm_\w+)")
_CODE = re.compile(
    r"\s*/\*[0-9a-f]{4,}\*/\s*([^;]*?)\s*(?:\(\*.*\*\))?\s*;\s*(?:/\* (0x[0-9a-f]{16}) \*/)?"
)
_UPPER_HALF = re.compile(r"\s*/\* (0x[0-9a-f]{16}) \*/")
_LABEL_LINE = re.compile(r"(\S+):\s*(?://.*)?$")


class ListingParser:
    """Reads what nvdisasm and cuobjdump print, and skips all but the code.

    Where the listing shows the words in hex, what its text leaves out is taken from them.
    """

    def __init__(self) -> None:
        self.in_kernel, self.target, self.lower_half = False, "", 0
        self.waiting: Statement | None = None
        """An instruction whose upper half is on the next line."""

    def __call__(self, text: str, location: Location, comments: Comments) -> Iterator[Statement]:
        if waiting := self.waiting:
            self.waiting = None
            if upper := _UPPER_HALF.match(text):
                word = int(upper[1], 16) << 64 | self.lower_half
                waiting = waiting._replace(text=_completed(waiting.text, word, self.target))
            yield waiting
        start = _KERNEL_START.match(text)
        if start or text.lstrip().startswith(".section\t"):
            yield from self.finish(location)
        if start:
            self.in_kernel = True
            yield Statement(f"!Kernel {start[1] or start[2]}", location, False)
        elif target := _TARGET.match(text):
            self.target = target[1]
            yield Statement(f"!Arch {target[1]}", location, False)
        elif text.lstrip().startswith("!"):
            yield from asfermi_statements(text, location, comments)
        elif self.in_kernel and (label := _LABEL_LINE.match(text)):
            yield Statement(f"!Label {label[1]}", location, False)
        elif self.in_kernel and (code := _CODE.match(text)):
            statement = Statement(code[1], location._replace(column=code.start(1) + 1))
            if code[2]:
                self.waiting, self.lower_half = statement, int(code[2], 16)
            else:
                yield statement
        elif self.in_kernel and not re.match(r"\s*($|\.|//|/\*|Fatbin|=|\w+ =)", text):
            yield from asfermi_statements(text, location, comments)

    def finish(self, location: Location) -> Iterator[Statement]:
        if self.waiting:
            yield self.waiting
        if self.in_kernel:
            yield Statement("!EndKernel", location, False)
        self.in_kernel, self.waiting = False, None


def _completed(text: str, word: int, target: str) -> str:
    """Adds the control code, the bits of NaNs, and the descriptor register of sm_80 to sm_89."""
    decoded = codec_for(target).decode(word) if target in ARCHITECTURES else None
    full = decoded[1] if decoded else ""
    if (descriptor := re.search(r"mdesc\[\w+\]", full)) and "desc[" not in text:
        text = re.sub(r"(?=\[\w+\.64)", descriptor[0], text, count=1)
    payloads = iter(re.findall(r"NAN\(\w+\)", full))
    text = re.sub(r"NAN(?!\()", lambda found: next(payloads, found[0]), text)
    if not control_of(word).is_legal:
        return text
    if ".reuse" in full and full.replace(".reuse", "").split() == text.split():
        text = full
    return f"{text} {control_of(word)}"


def _asfermi_spelling(text: str, fermi: bool) -> str:
    if fermi:
        return text
    text = re.sub(r"(?<=[\s,|-])F(?=-?[0-9])", "", text)
    text = re.sub(r"(?<=[\s,])!(?!U?P[0-9T]\b|pt\b)([^\s,{]+)", r"`(\1)", text)
    text = re.sub(r"\bSR_(Tid|CTAid)_([XYZ])\b", lambda m: f"SR_{m[1].upper()}.{m[2]}", text)
    return re.sub(r"\b(pt|SR_LaneId|SR_ClockLo|SR_ClockHi)\b", lambda m: m[0].upper(), text)


def _nvidia_spelling(text: str, fermi: bool) -> str:
    if not fermi:
        return text
    text = re.sub(r"`\(([^()]+)\)", r"!\1", text)
    text = re.sub(r"\b(SR_\w+)\.([XYZ])\b", r"\1_\2", text)
    floats = r"[0-9]+" if re.match(r"(@\S+\s+)?(F[^2]|D)", text) else r"[0-9]+(?=[.e])"
    return re.sub(rf"(?<=[\s,])(-?{floats}[-+.e0-9]*)(?=\s*(,|$))", r"F\1", text)


MASTER_PARSERS: dict[str, Callable[[], MasterParser]] = {
    "asfermi": lambda: asfermi_statements,
    "nvidia": ListingParser,
}
INSTRUCTION_PARSERS: dict[str, InstructionParser] = {
    "asfermi": _asfermi_spelling,
    "nvidia": _nvidia_spelling,
}


def choose(registry: Mapping[str, T], name: str) -> T:
    if name.lower() not in registry:
        raise Refusal(f"there is no parser {name!r}", f"use {' or '.join(registry)}", name)
    return registry[name.lower()]


def capitalized(text: str) -> str:
    """An instruction in upper case, but for labels, hex, and words that NVIDIA writes otherwise."""
    kept = r"`\([^()]*\)|\{.*|!(?!u?p[0-9tz]\b)[^\s,]+|\b0x\w+|\b(?:[ca]|[gm]?desc)(?=\[)"
    kept += r"|\.reuse\b|\bgsb0\b|\.tnsp[AB]\b|\b\d+x\d+x\d+\b|\bSR_\w+"
    return re.sub(rf"({kept})|\w+", lambda found: found[1] or found[0].upper(), text)


def read_statements(source: str, file: str, syntax: str) -> Iterator[Statement]:
    """`syntax` names the master parser to start with."""
    comments, parser = Comments(), choose(MASTER_PARSERS, syntax)()
    for line, location in lines(source, file):
        for statement in parser(line, location, comments):
            if statement.text[0] != "!" or statement.text[:16].lower() != "!setmasterparser":
                yield statement
                continue
            if isinstance(parser, ListingParser):
                yield from parser.finish(location)
            try:
                parser = choose(MASTER_PARSERS, statement.text[16:].strip())()
            except Refusal as refusal:
                raise statement.error(refusal) from None
    if source and isinstance(parser, ListingParser):
        yield from parser.finish(location)
    if comments.opened:
        raise AssemblyError("this comment never ends", comments.opened, "close it with */")
