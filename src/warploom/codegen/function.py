"""The text of one LLVM function, an instruction at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

from warploom.ir import DType

_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}


@dataclass(frozen=True, slots=True)
class Operand:
    """An LLVM value or literal. It prints as `i32 %v7`."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def llvm_type(dtype: DType) -> str:
    """The type of a register. A 16-bit float is only ever moved or converted, so it is bits."""
    if dtype.kind == "bool":
        return "i1"
    if dtype.is_float and dtype.bytes > 2:
        return "float" if dtype.bytes == 4 else "double"
    return f"i{dtype.bits}"


def bits_of(type_: str) -> int:
    return _FLOAT_BITS.get(type_) or int(type_[1:])


def wrapped(number: int, type_: str) -> int:
    """The signed reading of a number's low bits."""
    half = 1 << (bits_of(type_) - 1)
    return (number + half) % (2 * half) - half


def integer(number: int, type_: str = "i32") -> Operand:
    if type_ == "i1":
        return Operand(type_, "true" if number else "false")
    return Operand(type_, str(wrapped(number, type_)))


def quoted(text: str) -> str:
    """An LLVM string literal."""
    data = text.encode(errors="backslashreplace")
    spelt = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in data)
    return f'"{"".join(spelt)}"'


class Function:
    """Appends instructions to the current basic block. It never repeats a pure one."""

    def __init__(self, structures: dict[str, str]) -> None:
        self.structures = structures
        """The module's names for structure types, which are too long to repeat."""
        self.lines = ["entry:"]
        self.label = "entry"
        self.location = ""
        """The debug location that ends each new instruction."""
        self._numbers = count()
        self._known: dict[str, Operand] = {}

    def fresh(self, type_: str) -> Operand:
        """A name for a value that is defined later."""
        return Operand(type_, f"%v{next(self._numbers)}")

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}{self.location}")

    def value(self, type_: str, instruction: str) -> Operand:
        result = self.fresh(type_)
        self.do(f"{result.name} = {instruction}")
        return result

    def pure(self, type_: str, instruction: str) -> Operand:
        if instruction not in self._known:
            self._known[instruction] = self.value(type_, instruction)
        return self._known[instruction]

    def binary(self, opcode: str, a: Operand, b: Operand | int) -> Operand:
        right = integer(b, a.type) if isinstance(b, int) else b
        result = "i1" if opcode.startswith(("icmp", "fcmp")) else a.type
        return self.pure(result, f"{opcode} {a}, {right.name}")

    def select(self, condition: Operand, a: Operand, b: Operand) -> Operand:
        return self.pure(a.type, f"select {condition}, {a}, {b}")

    def convert(self, opcode: str, value: Operand, type_: str) -> Operand:
        return value if value.type == type_ else self.pure(type_, f"{opcode} {value} to {type_}")

    def intrinsic(self, type_: str, name: str, *arguments: Operand) -> Operand:
        """A pure intrinsic. LLVM's parser declares it, and works out the suffix of its name."""
        return self.pure(type_, f"call {type_} @llvm.{name}({', '.join(map(str, arguments))})")

    def vector(self, elements: Sequence[Operand]) -> Operand:
        """The vector of these elements, or the element if there is only one."""
        if len(elements) == 1:
            return elements[0]
        whole = Operand(f"<{len(elements)} x {elements[0].type}>", "poison")
        for index, element in enumerate(elements):
            whole = self.pure(whole.type, f"insertelement {whole}, {element}, i32 {index}")
        return whole

    def element(self, vector: Operand, index: int) -> Operand:
        return self.pure(vector.type[:-1].split()[-1], f"extractelement {vector}, i32 {index}")

    def structure(self, types: Sequence[str]) -> str:
        return self.structures.setdefault(", ".join(types), f"%results{len(self.structures)}")

    def allocate(self, type_: str) -> Operand:
        """A stack slot. It goes in the entry block, where LLVM turns it into a register."""
        slot = self.fresh("ptr")
        self.lines[0] += f"\n  {slot.name} = alloca {type_}"
        return slot

    def labels(self, *roles: str) -> list[str]:
        number = next(self._numbers)
        return [f"{role}{number}" for role in roles]

    def start(self, label: str) -> int:
        """Begin a basic block, and give its place for `phi`."""
        self.label = label
        self.lines.append(f"{label}:")
        return len(self.lines) - 1

    def phi(self, place: int, result: Operand, sources: dict[str, Operand]) -> None:
        """Define `result` at the top of a block, by the block that control came from."""
        choices = ", ".join(f"[{value.name}, %{label}]" for label, value in sources.items())
        self.lines[place] += f"\n  {result.name} = phi {result.type} {choices}"

    def jump(self, label: str, note: str = "") -> None:
        self.do(f"br label %{label}{note}")

    def branch(self, condition: Operand, then: str, otherwise: str, note: str = "") -> None:
        self.do(f"br {condition}, label %{then}, label %{otherwise}{note}")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """For code that may not run, whose values must not be reused after it."""
        known, location = self._known.copy(), self.location
        yield
        self._known, self.location = known, location
