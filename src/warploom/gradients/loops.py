"""What the loops of a traced kernel are: sums, independent steps, or recurrences through memory."""

from __future__ import annotations

from typing import NamedTuple

from warploom.ir import Op, Program, Value, ops
from warploom.ir.rewrite import blocks_in, users
from warploom.language.meaning.nest import Nest
from warploom.language.meaning.ownership import undecided

LONGEST_IN_A_DOT, LONGEST_SCANNED = 256, 1024
"""A longer `whole` axis is tiled in the backward kernel."""


class Addition(NamedTuple):
    value: Value
    negated: bool


class Loops:
    def __init__(self, program: Program) -> None:
        body, self._nest = program.body, Nest(program, {})
        self._uses = users(body)
        self.wholes = {op.axis: op for op in body.find(ops.Whole)}
        self.additions: dict[Op, Addition] = {}
        """What each store adds, if it is the end of `t[indices] += v`."""
        self.idle: set[Op] = set()
        """The other ops of such statements."""
        for block in blocks_in(body):
            for store in (op for op in block.ops if isinstance(op, ops.Store)):
                self._find_addition(store, block.ops)
        self.long_wholes = self._long_wholes(program)

    def _long_wholes(self, program: Program) -> set[str]:
        limits: dict[str, int] = {}
        for op in program.body.walk():
            if isinstance(op, ops.Scan | ops.Sort) or (isinstance(op, ops.Reduce) and not op.kind):
                limits.setdefault(op.axis, LONGEST_SCANNED)
            elif isinstance(op, ops.Dot):
                limits |= dict.fromkeys([*op.a.tile.sizes, *op.b.tile.sizes], LONGEST_IN_A_DOT)
        for loop in program.body.find(ops.For):
            sums = self.sums(loop)
            for place, value in enumerate(() if loop.axis else loop.carried):
                if place not in sums:
                    limits = {x: n for x, n in limits.items() if x not in value.tile.sizes}
        return {
            x for x, op in self.wholes.items() if op.stop or op.extent > limits.get(x, op.extent)
        }

    def _find_addition(self, store: ops.Store, among: list[Op]) -> None:
        steps, value = list[Op](), store.value
        while _is_float_cast(value) and value.op and len(self._uses[value]) == 1:
            steps.append(value.op)
            (value,) = value.op.operands
        op = value.op
        if not isinstance(op, ops.Apply) or op.function not in ("add", "sub") or store.mask:
            return
        old = op.arguments[0]
        while _is_float_cast(old) and old.op and len(self._uses[old]) == 1:
            steps.append(old.op)
            (old,) = old.op.operands
        load = old.op
        if not isinstance(load, ops.Load) or load not in among or load.mask or load.fill:
            return
        between = (x for y in among[among.index(load) : among.index(store)] for x in y.walk())
        if (
            (load.tensor, load.indices) == (store.tensor, store.indices)
            and len(self._uses[old]) == len(self._uses[value]) == 1
            and not any(isinstance(x, ops.Store | ops.Atomic) for x in between)
        ):
            self.additions[store] = Addition(op.arguments[1], op.function == "sub")
            self.idle.update([*steps, op, load])

    def sums(self, loop: ops.For) -> list[int]:
        """The places of the carried values that only gather terms."""
        pairs = enumerate(zip(loop.carried, loop.body.yields, strict=True))
        return [
            place
            for place, (old, new) in pairs
            if old.dtype.bits >= 32 and self._only_grows(old, new, loop)
        ]

    def _only_grows(self, value: Value, last: Value, loop: ops.For) -> bool:
        while len(self._uses[value]) == 1:
            match user := self._uses[value][0]:
                case ops.Apply("add") | ops.Broadcast():
                    value = user.result
                case ops.Apply("sub", (first, _)) | ops.Dot(accumulator=first) if first is value:
                    value = user.result
                case ops.For() if value in user.initial:
                    place = user.initial.index(value)
                    if not self._only_grows(user.carried[place], user.body.yields[place], user):
                        return False
                    value = user.results[place]
                case _:
                    return user is loop.body and value is last
        return False

    def meets_in_memory(self, loop: ops.For) -> bool:
        """Whether a step of a `range` may use or replace an element that another one wrote."""
        nest, within = self._nest, set(loop.walk()) - self.idle
        sites = [site for op, site in nest.sites.items() if op in within]
        (counter,) = nest.loops[loop]
        recurs = len(self.sums(loop)) < len(loop.carried)
        for tensor in {site.op.tensor for site in sites if site.writes}:
            own = [site for site in sites if site.op.tensor is tensor]
            if all(x.op in self.additions or getattr(x.op, "function", "") == "add" for x in own):
                continue
            around = own[0].loops[: own[0].loops.index(counter)]
            if undecided(own, [counter], around) or (recurs and not all(x.writes for x in own)):
                return True
        inner = (op for op in loop.body.find(ops.For) if not op.axis)
        return any(map(self.meets_in_memory, inner))


def _is_float_cast(value: Value) -> bool:
    op = value.op
    is_cast = isinstance(op, ops.Apply) and op.function == "cast"
    return is_cast and value.dtype.is_float and op.operands[0].dtype.is_float  # type: ignore[union-attr]
