"""What a rule may write, in LLVM's vocabulary. It comes out as LLVM IR or as MLIR."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

from warploom.errors import Location
from warploom.ir import DType

GLOBAL, SHARED = "ptr addrspace(1)", "ptr addrspace(3)"

_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}


@dataclass(frozen=True, slots=True)
class Operand:
    """An LLVM value or literal. It prints as `i32 %v7`."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


Words = Sequence[Operand]
Counting = tuple[Operand, Operand, Operand]
"""A loop's start, stop and positive step."""


def llvm_type(dtype: DType) -> str:
    """The type of a register. A shorter float is only ever moved or converted, so it is bits."""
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


def zero(type_: str) -> Operand:
    return Operand(type_, "zeroinitializer")


def vector_type(count: int, element: str) -> str:
    return element if count == 1 else f"<{count} x {element}>"


def element_type(vector: str) -> str:
    return vector[:-1].split()[-1]


def quoted(text: str) -> str:
    """A string literal, which LLVM and MLIR spell alike."""
    data = text.encode(errors="backslashreplace")
    spelt = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in data)
    return f'"{"".join(spelt)}"'


class Function(ABC):
    """The body of one kernel, an instruction at a time. It never repeats a pure one."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.location = ""
        """The source location that ends each new instruction."""
        self._numbers = count()
        self._known: dict[str, Operand] = {}

    def _fresh(self, type_: str) -> Operand:
        return Operand(type_, f"%v{next(self._numbers)}")

    def _do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}{self.location}")

    def _value(self, type_: str, instruction: str) -> Operand:
        result = self._fresh(type_)
        self._do(f"{result.name} = {instruction}")
        return result

    def _pure(self, type_: str, instruction: str) -> Operand:
        if instruction not in self._known:
            self._known[instruction] = self._value(type_, instruction)
        return self._known[instruction]

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """For code that may not run, whose values must not be reused after it."""
        known, location = self._known.copy(), self.location
        yield
        self._known, self.location = known, location

    @abstractmethod
    def spell(self, location: Location) -> str:
        """A value for `location`, or nothing if the place is unknown."""

    # Arithmetic

    @abstractmethod
    def binary(self, opcode: str, a: Operand, b: Operand | int) -> Operand:
        """Such as `add`, `fmul contract` or `icmp slt`."""

    @abstractmethod
    def negate(self, value: Operand) -> Operand:
        """A float with its sign flipped."""

    @abstractmethod
    def select(self, condition: Operand, a: Operand, b: Operand) -> Operand: ...

    @abstractmethod
    def convert(self, opcode: str, value: Operand, type_: str) -> Operand:
        """Such as `zext` or `bitcast`. A value that has the type already is left alone."""

    @abstractmethod
    def vector(self, elements: Words) -> Operand:
        """The vector of these elements, or the element if there is only one."""

    @abstractmethod
    def element(self, vector: Operand, index: int) -> Operand: ...

    # Calls

    @abstractmethod
    def intrinsic(self, type_: str, name: str, *arguments: Operand) -> Operand:
        """A pure intrinsic, named without `llvm.` and without the suffix for its types."""

    @abstractmethod
    def collective(self, type_: str, name: str, *arguments: Operand) -> Operand:
        """An intrinsic that several threads run together. Its type may be `void`."""

    @abstractmethod
    def thread_number(self, intrinsic: str, threads: int) -> Operand:
        """The int32 from the vendor's intrinsic, which is known to be below `threads`."""

    @abstractmethod
    def assembly(
        self, text: str, constraints: str, inputs: Words, results: Sequence[str]
    ) -> list[Operand]:
        """Inline assembly with side effects, which several threads may run together."""

    # Memory

    @abstractmethod
    def shared_base(self) -> Operand:
        """The int32 address of the block's shared memory."""

    @abstractmethod
    def advance(self, pointer: Operand, index: Operand, element_bytes: int = 1) -> Operand:
        """The pointer to an element further on, or further back."""

    @abstractmethod
    def load(self, type_: str, pointer: Operand, align: int, constant: bool = False) -> Operand:
        """Memory that is `constant` is not written while the kernel runs."""

    @abstractmethod
    def store(self, value: Operand, pointer: Operand, align: int) -> None: ...

    @abstractmethod
    def atomic(
        self, operation: str, type_: str, pointer: Operand, operands: Words, scope: str, order: str
    ) -> Operand:
        """The old value from `load`, `cmpxchg` or an operation of `atomicrmw`. `store` gives 0."""

    @abstractmethod
    def fence(self, scope: str, order: str) -> None: ...

    @abstractmethod
    def variable(self, type_: str, space: int) -> Operand:
        """A slot on the stack, which later becomes a register. It has its contents' type."""

    @abstractmethod
    def get(self, variable: Operand) -> Operand: ...

    @abstractmethod
    def set(self, variable: Operand, value: Operand) -> None: ...

    # Control. Each region is a function that writes it, and gives the words that leave it.

    @abstractmethod
    def count(
        self,
        counting: Counting,
        signed: bool,
        initial: Words,
        body: Callable[[Operand, Words], Words],
    ) -> Words:
        """A rolled loop, whose body takes the counter and the carried words."""

    @abstractmethod
    def repeat(
        self,
        initial: Words,
        test: Callable[[Words], tuple[Operand, Words]],
        body: Callable[[Words], Words],
    ) -> Words:
        """A loop whose test gives a condition, and words for the body or else for the result."""

    @abstractmethod
    def choose(
        self, condition: Operand, then: Callable[[], Words], otherwise: Callable[[], Words]
    ) -> Words: ...
