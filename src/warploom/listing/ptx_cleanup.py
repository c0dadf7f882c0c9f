"""Short names and an even layout for PTX, which must still assemble to the same code."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import count

from warploom.listing.model import Function, Line
from warploom.listing.ptx_statements import WORD
from warploom.toolchain.demangling import short_name

ParameterNames = Callable[[str], Sequence[str]]

_KEYWORDS = frozenset(["_", "WARP_SZ", "function_name", "inlined_at"])
_DIGITS = "0123456789"


def clean_up(functions: list[Function], parameters: ParameterNames) -> None:
    """Rewrite lines that hold one statement each."""
    words = [_words(function) for function in functions]
    namer = _Namer(set().union(*words))
    for word in sorted(namer.words):
        if word.startswith("_Z") and "_param_" not in word:
            namer.symbols[word] = namer.fresh(_identifier(short_name(word)), namer.taken)
    for function, own in zip(functions, words, strict=True):
        names = namer.names_in(function, own, parameters(function.symbol))
        depth, lines = 0, []
        for line in _without_idle_labels(function):
            depth -= line.text == "}"
            _rename(line, names)
            lines += _laid_out(line, max(depth, 0))
            depth += line.text.strip() == "{"
        function.lines = [Line("", "comment"), *lines] if function.symbol else lines
        function.widths = {names.get(name, name): size for name, size in function.widths.items()}


def _words(function: Function) -> set[str]:
    """Every name but the opcodes."""
    texts = (line.text.replace(line.opcode, "", 1) for line in function.lines)
    return set(WORD.findall(" ".join(texts)))


class _Namer:
    """Gives out names that no other thing in the module has."""

    def __init__(self, words: set[str]) -> None:
        self.words, self.taken = words, words | _KEYWORDS
        self.symbols: dict[str, str] = {}
        self.bare_stems = {word.rstrip(_DIGITS) for word in words if word[-1] in _DIGITS}

    def fresh(self, wanted: str, taken: set[str]) -> str:
        """A name that is neither the module's nor among `taken`, to which it is added."""
        candidates = (f"{wanted}_{number}" if number > 1 else wanted for number in count(1))
        name = next(each for each in candidates if each not in taken and each not in self.taken)
        taken.add(name)
        return name

    def names_in(self, function: Function, words: set[str], given: Sequence[str]) -> dict[str, str]:
        names = {word: self.symbols[word] for word in words & self.symbols.keys()}
        stems = {name.rstrip(_DIGITS) for name in function.widths}
        declarations = " ".join(line.text for line in function.lines if not line.opcode)
        families = set(re.findall(r"(?<![%\w$])([%\w$]+)<", declarations))
        for word in words:
            stem = word.rstrip(_DIGITS)
            if word[0] == "%" and (stem in families or stem in stems):
                clash = stem[1:] in self.bare_stems if stem in families else word[1:] in self.taken
                if not clash and word[1:2].isalpha():
                    names[word] = word[1:]
        taken = set(names.values())
        for word in sorted(each for each in words if "_param_" in each):
            if found := re.fullmatch(r"(.+)_param_(\d{1,4})", word):
                number = int(found[2])
                own = given[number] if found[1] == function.symbol and number < len(given) else ""
                usable = own.isascii() and own and f"%{own.rstrip(_DIGITS)}" not in families
                plain = f"{own}_" if own.isascii() and own else f"param_{number}"
                names[word] = self.fresh(own if usable else plain, taken)
        labels = dict.fromkeys(each.label for each in _without_idle_labels(function))
        for number, label in enumerate(each for each in labels if each.startswith("$")):
            names[label] = self.fresh(f"L{number}", taken)
        return names


def _identifier(name: str) -> str:
    """`ns::sum<float, 4>` becomes `sum_float_4`."""
    stem, bracket, arguments = name.partition("<")
    words = re.findall(r"[A-Za-z0-9_]+", stem.rpartition("::")[2] + bracket + arguments)
    text = "_".join(words)[:48]
    return text if re.match("[A-Za-z_].|[A-Za-z]", text) else f"symbol_{text}"


def _without_idle_labels(function: Function) -> list[Line]:
    """Labels that only debug sections used are left out."""
    named = function.mentions
    return [
        line for line in function.lines if not line.label.startswith("$") or line.label in named
    ]


def _rename(line: Line, names: Mapping[str, str]) -> None:
    def renamed(words: Sequence[str]) -> tuple[str, ...]:
        return tuple(map(names.get, words, words))

    line.text = "".join(renamed(WORD.split(line.text)))
    line.reads, line.writes = renamed(line.reads), renamed(line.writes)
    if line.guard or line.targets or line.label:
        line.guard = "".join(renamed(WORD.split(line.guard)))
        line.targets, line.label = renamed(line.targets), names.get(line.label, line.label)


def _laid_out(line: Line, depth: int) -> list[Line]:
    text = line.text
    if '"' not in text:
        text = text.replace("( ", "(").replace(" )", ")").replace(" ,", ",").replace(" ;", ";")
    if text.startswith(".target"):
        text = text.replace(", debug", "")
    if not depth and re.search(r"\.(entry|func)\b", text) and not text.endswith(";"):
        head, *rest = re.split(r"(?<=\w\()(?=\.)|(?<=,) (?=\.(?:param|reg))|(?<=\)) (?=\.)", text)
        return [Line(part, ptx_line=line.ptx_line) for part in (head, *(f"    {x}" for x in rest))]
    line.text = text if line.label else "    " * min(depth, 8) + text
    if line.opcode and "%" in text:
        # Special registers read better without their sign, but ptxas needs it.
        kept = {*line.reads, *line.writes}
        shown = WORD.sub(
            lambda word: word[0] if word[0] in kept else word[0].lstrip("%"), line.text
        )
        line.text, line.exact = shown, line.text
    return [line]
