"""PTX instructions as inline assembly."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from warploom.codegen.emitter import Emitter, Rules
from warploom.codegen.function import GLOBAL, Function, Operand, llvm_type, quoted
from warploom.codegen.memory import Address
from warploom.codegen.registers import Register, each, known, read
from warploom.errors import KernelError
from warploom.ir import Program, ops

RULES = Rules()

_CONSTRAINTS = {
    "i1": "b",
    "i8": "c",
    "i16": "h",
    "i32": "r",
    "i64": "l",
    "float": "f",
    "double": "d",
    "ptr": "l",
    GLOBAL: "l",
}


def braces(names: Iterable[str]) -> str:
    return f"{{{', '.join(names)}}}"


def listed(names: Sequence[str]) -> str:
    """A vector's registers, or a lone one."""
    return braces(names) if len(names) > 1 else names[0]


class Inline:
    """One statement of inline PTX. Its methods take operands and give their places in the text.

        ptx = Inline(code, ["i32"])
        (rank,) = ptx.emit(f"mapa.u32 {ptx.outputs[0]}, {ptx.use(address)}, {ptx.use(block)};")

    LLVM keeps statements in order, and moves no access to memory across one.
    """

    def __init__(
        self, code: Function, results: Sequence[str] = (), tied: Sequence[Operand] = ()
    ) -> None:
        """The outputs have the types `results`, or else start with the values `tied`."""
        self._code, self._inputs = code, list(tied)
        self._results = [operand.type for operand in tied] or list(results)
        self._constraints = [f"={_CONSTRAINTS[type_]}" for type_ in self._results]
        self._constraints += map(str, range(len(tied)))
        self.outputs = [f"${number}" for number in range(len(self._results))]

    def use(self, register: Register) -> str:
        self._inputs.append(read(self._code, register))
        self._constraints.append(_CONSTRAINTS[register.type])
        return f"${len(self._constraints) - 1}"

    def number(self, register: Register) -> str:
        """An integer, as an immediate if it is known."""
        return self.use(register) if known(register) is None else str(known(register))

    def vector(self, registers: Iterable[Register]) -> str:
        return braces(map(self.use, registers))

    def words(self, registers: Iterable[Register]) -> str:
        """The data of an access, which has braces only if it is a vector."""
        return listed([self.use(register) for register in registers])

    def at(self, address: Address) -> str:
        base = self.use(address.base)
        return f"[{base}+{address.offset}]" if address.offset else f"[{base}]"

    def guard(self, mask: Register | None) -> str:
        """The predicate that goes before an instruction."""
        return "" if mask is None or known(mask) else f"@{self.use(mask)} "

    def emit(self, text: str) -> list[Operand]:
        """Append the statement, and give its outputs."""
        constraints = ",".join([*self._constraints, "~{memory}"])
        return self._code.assembly(text, constraints, self._inputs, self._results)


@RULES.of(ops.InlinePtx)
def _inline_ptx(emitter: Emitter, op: ops.InlinePtx) -> None:
    code, axes = emitter.code, op.result.axes
    types = [llvm_type(value.dtype) for value in (op.result, *op.arguments)]
    constraints = "=" + ",".join(_CONSTRAINTS[type_] for type_ in types)
    # The braces keep each element's declarations to itself.
    text = quoted("{\n" + re.sub(r"\$(?!\d)", "$$", op.text) + "\n}")[1:-1]

    def run(_: Register, *operands: Register) -> Register:
        return code.assembly(text, constraints, [read(code, x) for x in operands], types[:1])[0]

    emitter.define(
        op.result, each(run, *(emitter.spread(x, axes) for x in (op.meaning, *op.arguments)))
    )


def blame_inline_ptx(log: str, ptx: str, program: Program) -> None:
    """Raise ptxas's first error at the user's `inline_ptx`, if that is where it lies."""
    if found := re.search(r"line (\d+); (?:error|fatal) *: (.*)", log):
        before = "\n".join(ptx.split("\n")[: int(found[1])])
        lines = re.findall(r"\.loc\s+\d+ (\d+)", before)
        for op in program.body.find(ops.InlinePtx):
            if lines[-1:] == [str(op.location.line)]:
                kinds = (f"${i} is {x.dtype}" for i, x in enumerate((op.result, *op.arguments)))
                message = f"ptxas refuses this PTX: {found[2]}"
                raise KernelError(message, op.location, ", ".join(kinds)) from None
