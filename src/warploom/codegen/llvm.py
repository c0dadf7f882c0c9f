"""A kernel's body as LLVM IR. Every word that a loop or a branch carries gets a phi."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from warploom.codegen.function import (
    SHARED,
    Counting,
    Function,
    Operand,
    Words,
    bits_of,
    element_type,
    integer,
    vector_type,
    zero,
)
from warploom.codegen.metadata import Metadata
from warploom.errors import Location

FAILURE_ORDERS = {"release": "monotonic", "acq_rel": "acquire"}
"""A compare-and-swap that fails writes nothing, so it cannot release."""


def _listed(operands: Words) -> str:
    return ", ".join(map(str, operands))


class LlvmFunction(Function):
    """Appends instructions to the current basic block."""

    def __init__(self, structures: dict[str, str], metadata: Metadata, shared: str) -> None:
        """`structures` has the module's names for structure types, which are too long to repeat."""
        super().__init__()
        self._structures, self._metadata, self._shared = structures, metadata, shared
        self._slots: dict[Operand, str] = {}
        self._start("entry")

    def spell(self, location: Location) -> str:
        return self._metadata.location(location)

    def binary(self, opcode: str, a: Operand, b: Operand | int) -> Operand:
        right = integer(b, a.type) if isinstance(b, int) else b
        result = "i1" if opcode.startswith(("icmp", "fcmp")) else a.type
        return self._pure(result, f"{opcode} {a}, {right.name}")

    def negate(self, value: Operand) -> Operand:
        return self._pure(value.type, f"fneg {value}")

    def select(self, condition: Operand, a: Operand, b: Operand) -> Operand:
        return self._pure(a.type, f"select {condition}, {a}, {b}")

    def convert(self, opcode: str, value: Operand, type_: str) -> Operand:
        return value if value.type == type_ else self._pure(type_, f"{opcode} {value} to {type_}")

    def vector(self, elements: Words) -> Operand:
        if len(elements) == 1:
            return elements[0]
        whole = Operand(vector_type(len(elements), elements[0].type), "poison")
        for index, element in enumerate(elements):
            whole = self._pure(whole.type, f"insertelement {whole}, {element}, i32 {index}")
        return whole

    def element(self, vector: Operand, index: int) -> Operand:
        return self._pure(element_type(vector.type), f"extractelement {vector}, i32 {index}")

    def intrinsic(self, type_: str, name: str, *arguments: Operand) -> Operand:
        # LLVM's parser declares it, and works out the suffix of its name.
        return self._pure(type_, f"call {type_} @llvm.{name}({_listed(arguments)})")

    def collective(self, type_: str, name: str, *arguments: Operand) -> Operand:
        return self._call(type_, f"@llvm.{name}({_listed(arguments)})")

    def _call(self, type_: str, rest: str) -> Operand:
        if type_ != "void":
            return self._value(type_, f"call {type_} {rest}")
        self._do(f"call void {rest}")
        return zero(type_)

    def thread_number(self, intrinsic: str, threads: int) -> Operand:
        return self._pure("i32", f"call range(i32 0, {threads}) i32 @llvm.{intrinsic}()")

    def assembly(
        self, text: str, constraints: str, inputs: Words, results: Sequence[str]
    ) -> list[Operand]:
        rest = f'asm sideeffect "{text}", "{constraints}"({_listed(inputs)}) convergent'
        if len(results) < 2:
            return [self._call(results[0] if results else "void", rest)][: len(results)]
        name = self._structures.setdefault(", ".join(results), f"%results{len(self._structures)}")
        whole = self._call(name, rest)
        return [self._value(part, f"extractvalue {whole}, {i}") for i, part in enumerate(results)]

    def shared_base(self) -> Operand:
        return self.convert("ptrtoint", Operand(SHARED, f"@{self._shared}"), "i32")

    def advance(self, pointer: Operand, index: Operand, element_bytes: int = 1) -> Operand:
        return self._pure(pointer.type, f"getelementptr i{8 * element_bytes}, {pointer}, {index}")

    def load(self, type_: str, pointer: Operand, align: int, constant: bool = False) -> Operand:
        note = ", !invariant.load !{}" if constant else ""
        return self._value(type_, f"load {type_}, {pointer}, align {align}{note}")

    def store(self, value: Operand, pointer: Operand, align: int) -> None:
        self._do(f"store {value}, {pointer}, align {align}")

    def atomic(
        self, operation: str, type_: str, pointer: Operand, operands: Words, scope: str, order: str
    ) -> Operand:
        how, align = f'syncscope("{scope}") {order}', f"align {bits_of(type_) // 8}"
        if operation == "load":
            return self._value(type_, f"load atomic {type_}, {pointer} {how}, {align}")
        if operation == "store":
            self._do(f"store atomic {operands[0]}, {pointer} {how}, {align}")
            return zero(type_)
        if operation != "cmpxchg":
            return self._value(type_, f"atomicrmw {operation} {pointer}, {operands[0]} {how}")
        swap = f"cmpxchg {pointer}, {_listed(operands)} {how} {FAILURE_ORDERS.get(order, order)}"
        return self._value(type_, f"extractvalue {self._value(f'{{{type_}, i1}}', swap)}, 0")

    def fence(self, scope: str, order: str) -> None:
        self._do(f'fence syncscope("{scope}") {order}')

    def variable(self, type_: str, space: int) -> Operand:
        slot = self._fresh(type_)
        self._slots[slot] = f"ptr addrspace({space}) {slot.name}"
        # Only in the entry block does LLVM turn it into a register.
        self.lines[0] += f"\n  {slot.name} = alloca {type_}, addrspace({space})"
        return slot

    def get(self, variable: Operand) -> Operand:
        return self._value(variable.type, f"load {variable.type}, {self._slots[variable]}")

    def set(self, variable: Operand, value: Operand) -> None:
        self._do(f"store {value}, {self._slots[variable]}")

    def count(
        self,
        counting: Counting,
        signed: bool,
        initial: Words,
        body: Callable[[Operand, Words], Words],
    ) -> Words:
        (start, stop, step), sign = counting, "s" if signed else "u"
        # The loop tests the counter before it steps, because the last step may wrap around.
        last = self.intrinsic(stop.type, f"{sign}sub.sat", stop, step)
        inside, done = self._labels("for", "done")
        before = self._label
        self._branch(self.binary(f"icmp {sign}lt", start, stop), inside, done)

        with self._scope():
            place = self._start(inside)
            counter, *carried = (self._fresh(word.type) for word in (start, *initial))
            yielded = body(counter, carried)
            again = self.binary(f"icmp {sign}lt", counter, last)
            following = [self.binary("add", counter, step), *yielded]
            self._phis(
                place, [counter, *carried], {before: [start, *initial], self._label: following}
            )
            self._branch(again, inside, done, self._metadata.loop())
        return self._join(done, {before: initial, self._label: yielded})

    def repeat(
        self,
        initial: Words,
        test: Callable[[Words], tuple[Operand, Words]],
        body: Callable[[Words], Words],
    ) -> Words:
        head, inside, done = self._labels("while", "body", "done")
        before = self._label
        self._jump(head)

        place = self._start(head)
        carried = [self._fresh(word.type) for word in initial]
        condition, passed = test(carried)
        self._branch(condition, inside, done)

        with self._scope():
            self._start(inside)
            yielded = body(passed)
            self._phis(place, carried, {before: initial, self._label: yielded})
            self._jump(head, self._metadata.loop())
        self._start(done)
        return passed

    def choose(
        self, condition: Operand, then: Callable[[], Words], otherwise: Callable[[], Words]
    ) -> Words:
        *labels, done = self._labels("then", "else", "done")
        self._branch(condition, *labels)
        arrivals = {}
        for label, region in zip(labels, (then, otherwise), strict=True):
            with self._scope():
                self._start(label)
                words = region()
                arrivals[self._label] = words
                self._jump(done)
        return self._join(done, arrivals)

    def _labels(self, *roles: str) -> list[str]:
        number = next(self._numbers)
        return [f"{role}{number}" for role in roles]

    def _start(self, label: str) -> int:
        """Begin a basic block, and give its place for `_phis`."""
        self._label = label
        self.lines.append(f"{label}:")
        return len(self.lines) - 1

    def _phis(self, place: int, results: Words, arrivals: dict[str, Words]) -> None:
        """Define `results` at the top of a block, by the block that control came from."""
        for index, result in enumerate(results):
            choices = (f"[{words[index].name}, %{label}]" for label, words in arrivals.items())
            self.lines[place] += f"\n  {result.name} = phi {result.type} {', '.join(choices)}"

    def _join(self, label: str, arrivals: dict[str, Words]) -> Words:
        """Begin a block where paths meet, and merge the words that each brings."""
        merged = [self._fresh(word.type) for word in next(iter(arrivals.values()))]
        self._phis(self._start(label), merged, arrivals)
        return merged

    def _jump(self, label: str, note: str = "") -> None:
        self._do(f"br label %{label}{note}")

    def _branch(self, condition: Operand, then: str, otherwise: str, note: str = "") -> None:
        self._do(f"br {condition}, label %{then}, label %{otherwise}{note}")
