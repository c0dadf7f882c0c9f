"""A kernel's body as MLIR, with its loops and branches still structured."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from warploom.codegen.function import (
    GLOBAL,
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
from warploom.codegen.llvm import FAILURE_ORDERS
from warploom.codegen.mlir import spelling
from warploom.codegen.mlir.spelling import ARITH, Aliases, pointer_type, type_of
from warploom.errors import Location

_ROLLED = "{loop_annotation = #rolled}"


def _types(words: Words) -> str:
    return ", ".join(type_of(word.type) for word in words)


class MlirFunction(Function):
    """Operands keep LLVM's types and literals until an op takes them."""

    def __init__(self, aliases: Aliases, shared: str, shared_type: str) -> None:
        super().__init__()
        self._aliases, self._shared, self._shared_type = aliases, shared, shared_type
        self._constants: dict[str, str] = {}
        self._slots: dict[Operand, str] = {}
        self.prologue: list[str] = []
        """The constants and the variables, which every region can see."""

    def spell(self, location: Location) -> str:
        return f" loc({self._aliases.place(location)})" if location.line else ""

    def _name(self, operand: Operand) -> str:
        if operand.name.startswith("%"):
            return operand.name
        text = spelling.literal(operand)
        if text not in self._constants:
            self._constants[text] = f"%c{len(self._constants)}"
            self.prologue.append(f"  {self._constants[text]} = arith.constant {text}")
        return self._constants[text]

    def _names(self, *operands: Operand) -> str:
        return ", ".join(map(self._name, operands))

    def _typed(self, words: Words) -> str:
        return f" {self._names(*words)} : {_types(words)}" if words else ""

    def _cast(self, op: str, value: Operand, type_: str) -> Operand:
        text = f"{op} {self._name(value)} : {type_of(value.type)} to {type_of(type_)}"
        return self._pure(type_, text)

    def binary(self, opcode: str, a: Operand, b: Operand | int) -> Operand:
        name, _, detail = opcode.partition(" ")
        operands = self._names(a, integer(b, a.type) if isinstance(b, int) else b)
        if name.endswith("cmp"):
            return self._pure("i1", f"arith.{ARITH[name]} {detail}, {operands} : {_types([a])}")
        flags = f" fastmath<{detail}>" if detail else ""
        return self._pure(a.type, f"arith.{ARITH[name]} {operands}{flags} : {_types([a])}")

    def negate(self, value: Operand) -> Operand:
        return self._pure(value.type, f"arith.negf{self._typed([value])}")

    def select(self, condition: Operand, a: Operand, b: Operand) -> Operand:
        return self._pure(a.type, f"arith.select {self._names(condition, a, b)} : {_types([a])}")

    def convert(self, opcode: str, value: Operand, type_: str) -> Operand:
        if value.type == type_:
            return value
        if opcode == "ptrtoint":
            return self._address(value.name, "!bytes", type_)
        if opcode == "inttoptr":
            text = f"llvm.inttoptr{self._typed([value])} to {pointer_type(type_)}"
            return self._pure(type_, text)
        if opcode != "bitcast" or "<" not in value.type + type_:
            return self._cast(f"arith.{ARITH[opcode]}", value, type_)
        # `vector.bitcast` has no scalars, so they pass through vectors of one element.
        if "<" not in value.type:
            value = self._gathered([value], f"<1 x {value.type}>")
        if "<" in type_:
            return self._cast("vector.bitcast", value, type_)
        return self.element(self._cast("vector.bitcast", value, f"<1 x {type_}>"), 0)

    def _gathered(self, elements: Words, type_: str) -> Operand:
        text = f"vector.from_elements {self._names(*elements)} : {type_of(type_)}"
        return self._pure(type_, text)

    def vector(self, elements: Words) -> Operand:
        if len(elements) == 1:
            return elements[0]
        return self._gathered(elements, vector_type(len(elements), elements[0].type))

    def element(self, vector: Operand, index: int) -> Operand:
        type_ = element_type(vector.type)
        text = f"vector.extract {vector.name}[{index}] : {type_of(type_)} from {_types([vector])}"
        return self._pure(type_, text)

    def intrinsic(self, type_: str, name: str, *arguments: Operand) -> Operand:
        if name in spelling.INDICES:
            return self._cast(
                "arith.index_cast", self._pure("index", spelling.INDICES[name]), "i32"
            )
        if op := spelling.INTRINSICS.get(name):
            return self._pure(type_, f"{op} {self._names(*arguments)} : {type_of(type_)}")
        return self._pure(type_, self._call(type_, name, arguments))

    def collective(self, type_: str, name: str, *arguments: Operand) -> Operand:
        if type_ != "void":
            return self._value(type_, self._call(type_, name, arguments))
        self._do(self._call(type_, name, arguments))
        return zero(type_)

    def _call(self, type_: str, name: str, arguments: Words) -> str:
        signature = f"({_types(arguments)}) -> {'()' if type_ == 'void' else type_of(type_)}"
        return f'llvm.call_intrinsic "llvm.{name}"({self._names(*arguments)}) : {signature}'

    def thread_number(self, intrinsic: str, threads: int) -> Operand:
        number = self._pure("index", f"gpu.thread_id x upper_bound {threads}")
        return self._cast("arith.index_cast", number, "i32")

    def assembly(
        self, text: str, constraints: str, inputs: Words, results: Sequence[str]
    ) -> list[Operand]:
        inputs = [self._address(x.name, "!bytes") if x.type == GLOBAL else x for x in inputs]
        call = f'llvm.inline_asm has_side_effects "{text}", "{constraints}" {self._names(*inputs)}'
        call += f" : ({_types(inputs)}) -> "
        if not results:
            self._do(f"{call}()")
            return []
        if len(results) == 1:
            return [self._value(results[0], call + type_of(results[0]))]
        kind = self._aliases.structure([type_of(part) for part in results])
        whole = self._value(kind, call + kind)
        return [
            self._value(part, f"llvm.extractvalue {whole.name}[{index}] : {kind}")
            for index, part in enumerate(results)
        ]

    def _address(self, memref: str, kind: str, type_: str = "i64") -> Operand:
        text = f"memref.extract_aligned_pointer_as_index {memref} : {kind} -> index"
        return self._cast("arith.index_cast", self._pure("index", text), type_)

    def _raw(self, pointer: Operand) -> tuple[str, str]:
        """A pointer's name and type as the `llvm` dialect takes it."""
        if pointer.type == GLOBAL:
            pointer = self.convert("inttoptr", self._address(pointer.name, "!bytes"), GLOBAL)
        return pointer.name, pointer_type(pointer.type)

    def _view(self, pointer: Operand, shift: Operand, kind: str) -> Operand:
        shift = self._cast("arith.index_cast", shift, "index")
        return self._pure(GLOBAL, f"memref.view {pointer.name}[{shift.name}][] : !bytes to {kind}")

    def _place(self, pointer: Operand, type_: str, align: int) -> tuple[str, str]:
        """The op's dialect and its operands, for a value of this type in global memory."""
        contents = type_of(type_).removeprefix("vector<").removesuffix(">")
        kind = f"memref<{contents}, 1>"
        view, alignment = self._view(pointer, integer(0), kind), f"{{alignment = {align} : i64}}"
        if "<" not in type_:
            return "memref", f"{view.name}[] {alignment} : {kind}"
        first = self._name(zero("index"))
        return "vector", f"{view.name}[{first}] {alignment} : {kind}, {type_of(type_)}"

    def shared_base(self) -> Operand:
        array = self._pure("", f"memref.get_global @{self._shared} : {self._shared_type}")
        return self._address(array.name, self._shared_type, "i32")

    def advance(self, pointer: Operand, index: Operand, element_bytes: int = 1) -> Operand:
        shift = self.binary("mul", index, element_bytes) if element_bytes > 1 else index
        if pointer.type == GLOBAL:
            return self._view(pointer, shift, "!bytes")
        signature = f"({_types([pointer, shift])}) -> {_types([pointer])}, i8"
        text = f"llvm.getelementptr {pointer.name}[{self._name(shift)}] : {signature}"
        return self._pure(pointer.type, text)

    def load(self, type_: str, pointer: Operand, align: int, constant: bool = False) -> Operand:
        if pointer.type == GLOBAL:
            # These ops cannot say that memory is constant, so the kernel's parameter does.
            return self._value(type_, "{}.load {}".format(*self._place(pointer, type_, align)))
        details = f"{'invariant ' * constant}{{alignment = {align} : i64}}"
        text = f"llvm.load {pointer.name} {details} : {_types([pointer])} -> {type_of(type_)}"
        return self._value(type_, text) if not constant else self._pure(type_, text)

    def store(self, value: Operand, pointer: Operand, align: int) -> None:
        if pointer.type == GLOBAL:
            dialect, place = self._place(pointer, value.type, align)
            self._do(f"{dialect}.store {self._name(value)}, {place}")
        else:
            details = f"{{alignment = {align} : i64}} : {_types([value, pointer])}"
            self._do(f"llvm.store {self._names(value, pointer)} {details}")

    def atomic(
        self, operation: str, type_: str, pointer: Operand, operands: Words, scope: str, order: str
    ) -> Operand:
        (address, kind), data, element = self._raw(pointer), self._names(*operands), type_of(type_)
        how, align = f'syncscope("{scope}") {order}', f"{{alignment = {bits_of(type_) // 8} : i64}}"
        if operation == "load":
            return self._value(
                type_, f"llvm.load {address} atomic {how} {align} : {kind} -> {element}"
            )
        if operation == "store":
            self._do(f"llvm.store {data}, {address} atomic {how} {align} : {element}, {kind}")
            return zero(type_)
        if operation != "cmpxchg":
            name = spelling.ATOMICS.get(operation, operation)
            return self._value(
                type_, f"llvm.atomicrmw {name} {address}, {data} {how} : {kind}, {element}"
            )
        how += f" {FAILURE_ORDERS.get(order, order)}"
        pair = self._value("", f"llvm.cmpxchg {address}, {data} {how} : {kind}, {element}")
        return self._value(
            type_, f"llvm.extractvalue {pair.name}[0] : !llvm.struct<({element}, i1)>"
        )

    def fence(self, scope: str, order: str) -> None:
        self._do(f'llvm.fence syncscope("{scope}") {order}')

    def variable(self, type_: str, space: int) -> Operand:
        slot, kind = self._fresh(type_), f"memref<{type_of(type_)}, {space}>"
        self._slots[slot] = f"{slot.name}[] : {kind}"
        self.prologue.append(f"  {slot.name} = memref.alloca() : {kind}")
        return slot

    def get(self, variable: Operand) -> Operand:
        return self._value(variable.type, f"memref.load {self._slots[variable]}")

    def set(self, variable: Operand, value: Operand) -> None:
        self._do(f"memref.store {self._name(value)}, {self._slots[variable]}")

    def count(
        self,
        counting: Counting,
        signed: bool,
        initial: Words,
        body: Callable[[Operand, Words], Words],
    ) -> Words:
        """`scf.for` counts the trips, since it may not step past the largest integer."""
        start, stop, step = counting
        nothing, one = integer(0, start.type), integer(1, start.type)
        reach = self.binary("sub", self.binary("sub", stop, start), one)
        runs = self.binary("icmp slt" if signed else "icmp ult", start, stop)
        safe = self.intrinsic(step.type, "umax", step, one)
        trips = self.select(
            runs, self.binary("add", self.binary("udiv", reach, safe), one), nothing
        )

        trip, (counter, *carried) = self._fresh(start.type), self._like([start, *initial])
        bounds = f"{self._name(nothing)} to {trips.name} step {self._name(one)}"
        arguments = self._bound([counter, *carried], [start, *initial])
        head = f"scf.for unsigned {trip.name} = {bounds} iter_args({arguments})"
        with self._region() as lines:
            yielded = body(counter, carried)
            self._do(f"scf.yield{self._typed([self.binary('add', counter, step), *yielded])}")
        head += f" -> ({_types([counter, *carried])}) : {start.type}"
        return self._structured([counter, *carried], [f"{head} {{", *lines, f"}} {_ROLLED}"])[1:]

    def repeat(
        self,
        initial: Words,
        test: Callable[[Words], tuple[Operand, Words]],
        body: Callable[[Words], Words],
    ) -> Words:
        carried = self._like(initial)
        with self._region() as before:
            condition, passed = test(carried)
            self._do(f"scf.condition({self._name(condition)}){self._typed(passed)}")
        received = self._like(passed)
        with self._region() as after:
            self._do(f"scf.yield{self._typed(body(received))}")
        signature = f"({_types(initial)}) -> ({_types(passed)})"
        arguments = ", ".join(f"{word.name}: {type_of(word.type)}" for word in received)
        lines = [f"scf.while ({self._bound(carried, initial)}) : {signature} {{", *before, "} do {"]
        lines += [f"^body({arguments}):", *after, f"}} attributes {_ROLLED}"]
        return self._structured(passed, lines)

    def choose(
        self, condition: Operand, then: Callable[[], Words], otherwise: Callable[[], Words]
    ) -> Words:
        regions = []
        for write in (then, otherwise):
            with self._region() as lines:
                words = write()
                self._do(f"scf.yield{self._typed(words)}")
            regions.append(lines)
        head = f"scf.if {self._name(condition)} -> ({_types(words)}) {{"
        return self._structured(words, [head, *regions[0], "} else {", *regions[1], "}"])

    def _like(self, words: Words) -> list[Operand]:
        return [self._fresh(word.type) for word in words]

    def _bound(self, arguments: Words, initial: Words) -> str:
        pairs = zip(arguments, initial, strict=True)
        return ", ".join(f"{argument.name} = {self._name(word)}" for argument, word in pairs)

    @contextmanager
    def _region(self) -> Iterator[list[str]]:
        """Collects the lines of a region, whose op can be written only once they are known."""
        outer, self.lines = self.lines, []
        with self._scope():
            yield self.lines
        self.lines = outer

    def _structured(self, like: Words, lines: list[str]) -> Words:
        """Append an op with regions, and give its results."""
        results = self._like(like)
        if results:
            lines[0] = f"{self._names(*results)} = {lines[0]}"
        self.lines += (f"  {line}" for line in lines[:-1])
        self._do(lines[-1])
        return results
