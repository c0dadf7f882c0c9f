"""The kinds of Fermi operand. Each reads its text strictly and writes its fields."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from warploom.sass.errors import Refusal
from warploom.sass.fermi.suffixes import CONDITIONS, SPECIAL_REGISTERS, Setting, setting
from warploom.sass.source.constants import literal
from warploom.sass.source.statements import whole_number

ZERO, TRUE = 63, 7
WORD_BYTES = 8

_REGISTER = re.compile(r"R(?:Z|[0-9]+)")
_ADDRESS = re.compile(r"\[\s*(R\w+)?\s*(?:(?(1)(?:\+|(?=-)))\s*(-?\w+))?\s*\]")
_CONSTANT = re.compile(r"c\s*\[\s*(\w+)\s*\]\s*(\[.*)")
_DOUBLES = ("DADD", "DMUL", "DFMA", "DSETP")
_CONVERSIONS = ("F2I", "F2F", "I2F", "I2I")


@dataclass
class Word:
    """An instruction as it is being encoded."""

    mnemonic: str
    bits: int
    offset: int
    labels: Mapping[str, int]
    suffixes: list[str] = field(default_factory=list)
    registers: int = 0
    barriers: int = 0

    def apply(self, change: Setting) -> None:
        self.bits = self.bits & ~change.mask | change.bits

    def put(self, start: int, width: int, value: int) -> None:
        self.apply(setting(start, width, value % (1 << width)))

    def get(self, start: int, width: int) -> int:
        return self.bits >> start & (1 << width) - 1

    def register(self, start: int, text: str, count: int = 1) -> None:
        """`count` is the size of the group that the register starts."""
        if not _REGISTER.fullmatch(text):
            raise Refusal(f"this operand is a register, not {text!r}")
        number = ZERO if text == "RZ" else int(text[1:])
        if text != "RZ":
            if number + count > ZERO:
                what = text if count == 1 else f"group of {count} registers from {text}"
                raise Refusal(f"there is no {what}", "the last register is R62")
            if number % count:
                problem = f"{text} starts a group of {count} registers"
                raise Refusal(f"{problem}, so its number must be a multiple of {count}")
            self.registers = max(self.registers, number + count)
        self.put(start, 6, number)

    def pair_if_wide(self, size_field: int) -> int:
        """2 for a double's registers. A conversion has each side's size in a field."""
        is_wide = self.mnemonic in _CONVERSIONS and self.get(size_field, 2) == 3
        return 2 if is_wide or self.mnemonic in _DOUBLES else 1


def predicate_number(text: str) -> int:
    if not re.fullmatch(r"[pP][0-7tTzZ]", text):
        raise Refusal(f"this operand is a predicate, P0 to P7 or pt, not {text!r}")
    return int(text[1]) if text[1].isdigit() else TRUE


def _plain(start: int) -> Callable[[Word, str], None]:
    return lambda word, text: word.register(start, text, word.pair_if_wide(20))


def _data(word: Word, text: str, start: int = 14) -> None:
    sizes = {"64": 2, "U64": 2, "128": 4}
    word.register(start, text, max((sizes.get(name, 1) for name in word.suffixes), default=1))


def _predicate(word: Word, text: str, start: int) -> None:
    word.put(start, 3, predicate_number(text))


def _lock(word: Word, text: str) -> None:
    word.put(8, 2, predicate_number(text))
    word.put(58, 1, predicate_number(text) >> 2)


def _base_and_offset(word: Word, text: str, least: int, most: int) -> int:
    """Writes an address's register, and gives its offset."""
    found = _ADDRESS.fullmatch(text)
    if not found or not any(found.groups()):
        raise Refusal(f"this operand is an address such as [R2+0x10], not {text!r}")
    word.register(20, found[1] or "RZ", 2 if "E" in word.suffixes else 1)
    return whole_number(found[2] or "0", "this offset", most, least)


def _address(word: Word, text: str) -> None:
    word.put(26, 32, _base_and_offset(word, text, -(2**31), 2**32 - 1))


def _near_address(word: Word, text: str) -> None:
    word.put(26, 24, _base_and_offset(word, text, -(2**23), 2**23 - 1))


def _word_address(word: Word, text: str) -> None:
    offset = _base_and_offset(word, text, -(2**31), 2**32 - 1)
    if offset % 4:
        raise Refusal("this offset must be a multiple of 4")
    word.put(28, 30, offset >> 2)


def _atomic_address(word: Word, text: str) -> None:
    offset = _base_and_offset(word, text, -(2**19), 2**19 - 1)
    word.put(26, 17, offset)
    word.put(55, 3, offset >> 17)


def _bank_and_rest(text: str, banks: int = 32) -> tuple[int, str]:
    if not (found := _CONSTANT.fullmatch(text)):
        raise Refusal(f"this operand is a constant such as c[0x0][0x20], not {text!r}")
    return whole_number(found[1], "the bank", banks - 1), found[2]


def _constant_offset(text: str) -> int:
    found = _ADDRESS.fullmatch(text)
    if not found or found[1] or not found[2]:
        raise Refusal("this constant takes a number as its offset", "only LDC takes a register")
    return whole_number(found[2], "a constant's offset", 0xFFFF)


def _indexed_constant(word: Word, text: str) -> None:
    bank, rest = _bank_and_rest(text)
    word.put(26, 16, _base_and_offset(word, rest, 0, 0xFFFF))
    word.put(42, 5, bank)


def _constant(word: Word, text: str, selector: int) -> None:
    """The fifth bit of the bank takes the place of the offset's lowest."""
    bank, rest = _bank_and_rest(text, 16 if word.mnemonic == "MOV" else 32)
    if (offset := _constant_offset(rest)) % 2:
        raise Refusal("a constant's offset must be even here")
    word.put(26, 16, offset | bank >> 4)
    word.put(42, 4, bank)
    word.put(46, 2, selector)


def _flexible(floats: bool, decimals: bool) -> Callable[[Word, str], None]:
    """A register, a constant or an immediate of 20 bits."""

    def encode(word: Word, text: str) -> None:
        if text.startswith("R"):
            return word.register(26, text, word.pair_if_wide(23))
        if text.startswith("c"):
            return _constant(word, text, 1)
        if text.startswith("F") and floats:
            if text[1:2] in ("H", "L"):
                raise Refusal("half of a double does not fit 20 bits", "write F and the number")
            value = literal(f"FH{text[1:]}" if word.pair_if_wide(23) == 2 else text) >> 12
        elif not decimals and not text.lower().startswith("0x"):
            raise Refusal(f"this operand is a float such as F1.5, or its bits in hex, not {text!r}")
        else:
            value = whole_number(text, "this immediate", 2**20 - 1, -(2**19))
        word.put(26, 20, value)
        return word.put(46, 2, 3)

    return encode


def _addend(word: Word, text: str) -> None:
    """A constant here takes the second source's field, which moves to this one's."""
    if not text.startswith("c"):
        return word.register(49, text)
    if word.get(46, 2):
        raise Refusal("with a constant last, the operand before it must be a register")
    word.put(49, 6, word.get(26, 6))
    return _constant(word, text, 2)


def _unsigned(start: int, width: int) -> Callable[[Word, str], None]:
    return lambda word, text: word.put(start, width, whole_number(text, "this", 2**width - 1))


def _target(is_relative: bool) -> Callable[[Word, str], None]:
    def encode(word: Word, text: str) -> None:
        if text.startswith("c"):
            bank, rest = _bank_and_rest(text)
            word.put(14, 1, 1)
            word.put(26, 16, _constant_offset(rest))
            return word.put(42, 5, bank)
        if text.startswith("!") and text[1:] not in word.labels:
            raise Refusal(f"this kernel has no label {text[1:]}")
        place = word.labels[text[1:]] if text[0] == "!" else whole_number(text, "a target", 2**32)
        distance = place - (word.offset + WORD_BYTES) * is_relative
        if abs(distance) >= 2**23:
            raise Refusal("this target is further than 24 bits reach")
        return word.put(26, 24, distance)

    return encode


def _special(word: Word, text: str) -> None:
    number = SPECIAL_REGISTERS.get(text.upper())
    if number is None and not re.fullmatch(r"SR[0-9]+", text):
        raise Refusal(f"there is no special register {text}", "write one such as SR_Tid_X or SR33")
    word.put(26, 8, whole_number(text[2:], "its number", 255) if number is None else number)


def _condition(word: Word, text: str) -> None:
    if not text.startswith("CC.") or text[3:] not in CONDITIONS:
        raise Refusal(f"this operand is a condition such as CC.EQ, not {text!r}")
    word.apply(CONDITIONS[text[3:]])


def _barrier(word: Word, text: str) -> None:
    if text.startswith("R"):
        word.barriers = int(text == "RZ")
        return word.register(20, text)
    number = whole_number(text, "a barrier", 63)
    word.barriers = number + 1
    word.put(20, 6, number)
    return word.put(47, 1, 1)


def _threads(word: Word, text: str) -> None:
    if text.startswith("R"):
        return word.register(26, text)
    word.put(26, 12, whole_number(text, "the count of threads", 4095))
    return word.put(46, 1, 1)


def _video_register(word: Word, text: str, start: int, selector: int) -> None:
    """`.B1` to `.B3` pick a byte of an 8-bit type, and `.H1` the upper half of a 16-bit one."""
    name, dot, part = text.partition(".")
    word.register(start, name)
    if dot:
        parts = {0: {"B1": 1, "B2": 2, "B3": 3}, 4: {"H1": 5}}.get(word.get(selector, 3), {})
        if part not in parts:
            raise Refusal(
                f".{part} does not suit this operand's type", "B1 to B3 suit 8 bits, H1 16"
            )
        word.put(selector, 3, parts[part])


def _video_b(word: Word, text: str) -> None:
    if not text.startswith("R"):
        return _unsigned(26, 16)(word, text)
    word.put(47, 1, 1)
    return _video_register(word, text, 26, 32)


KINDS: dict[str, Callable[..., None]] = {
    "d": _plain(14),
    "a": _plain(20),
    "c": _plain(49),
    "data": _data,
    "predicate": _predicate,
    "lock": _lock,
    "integer": _flexible(floats=False, decimals=True),
    "float": _flexible(floats=True, decimals=False),
    "any": _flexible(floats=True, decimals=True),
    "addend": _addend,
    "word": lambda word, text: word.put(26, 32, literal(text)),
    "shift": _unsigned(5, 5),
    "half_word": _unsigned(26, 16),
    "address": _address,
    "near_address": _near_address,
    "word_address": _word_address,
    "atomic_address": _atomic_address,
    "indexed_constant": _indexed_constant,
    "relative": _target(is_relative=True),
    "absolute": _target(is_relative=False),
    "special": _special,
    "condition": _condition,
    "barrier": _barrier,
    "threads": _threads,
    "video_a": lambda word, text: _video_register(word, text, 20, 44),
    "video_b": _video_b,
}
