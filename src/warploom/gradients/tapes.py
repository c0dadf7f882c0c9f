"""Where a backward kernel gets the forward values that it needs.

| A value | Comes from |
|---|---|
| That an output holds, and that took a dot or is a softmax's weights | That output |
| A small total, such as a row's maximum | A *statistic* that the forward kernel saved, if it may |
| The result of a loop, or what was later overwritten | A *tape*, filled by a replay of the kernel |
| Any other | The inputs, computed again |
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from warploom.gradients.flatten import Counter, Flattened, cannot_differentiate
from warploom.gradients.graph import (
    Graph,
    Opaque,
    Read,
    Recurrence,
    Write,
    axes_of,
    uncast,
)
from warploom.gradients.memory import Memory
from warploom.gradients.nests import loop_axis
from warploom.gradients.replay import Tape, check_survives
from warploom.gradients.statistics import is_plain
from warploom.gradients.storage import Storage
from warploom.ir import Block, Op, Tensor, Value, constant_of, ops
from warploom.ir.builder import narrowest
from warploom.ir.rewrite import users

_TOLERANT = ("add", "sub", "mul", "div", "exp", "exp2", "tanh", "fasttanh", "sigmoid")
"""The derivative of each of these is still finite, and about right, with its result rounded."""


def stand_in_outputs(flat: Flattened, memory: Memory) -> None:
    g, uses = flat.graph, users(Block((), memory.ops))
    live = set(g.upstream(x for op in memory.ops if isinstance(op, Write) for x in op.operands))
    for write in memory.whole_outputs():
        g.location, quotient = write.location, uncast(write.value)
        match quotient.op:
            case ops.Apply("div", (weights, total)) if total in g.stand_ins:
                if constant_of(g.stand_ins[total]) == 1 and weights.axes == write.value.axes:
                    held = g.cast(g.load(write.tensor, write.indices), quotient.dtype)
                    g.stand_ins |= {weights: held, quotient: held}
    for write in (op for op in memory.outputs() if op.tensor.dtype.bits >= 16):
        g.location = write.location
        value, held = write.value, g.load(write.tensor, write.indices)
        while (op := value.op) and value.dtype.is_float and value.type == held.type:
            readers = [x for x in uses[value] if isinstance(x, Op)]
            if sum(isinstance(x, Write) or not live.isdisjoint(x.results) for x in readers) > 1:
                break
            if not any(isinstance(x.op, ops.Dot) for x in g.upstream([value])):
                break
            if isinstance(op, ops.Dot) or getattr(op, "function", "") in _TOLERANT:
                g.stand_ins.setdefault(value, held)
            if not (undone := _undone(g, op, held, memory)):
                break
            value, held = undone


def _undone(g: Graph, op: Op, result: Value, memory: Memory) -> tuple[Value, Value] | None:
    """An op's main operand, and how to get it back from the result."""
    match op:
        case ops.Apply("cast", (source,)) if result.dtype.bits >= 16:
            return source, g.cast(result, source.dtype)
        case ops.Apply("mul", operands):
            tile, factor = sorted(operands, key=lambda x: -len(x.axes))
            is_reciprocal = getattr(factor.op, "function", "") == "div" and factor.op
            is_reciprocal = is_reciprocal and constant_of(factor.op.operands[0])  # type: ignore[union-attr]
            if factor.axes != tile.axes and (is_reciprocal or factor not in memory.active):
                factor = g.stand_ins.get(factor, factor)
                inverse = g.select(g.equal(factor, 0.0), 0.0, g.apply("div", 1.0, factor))
                return tile, g.mul(result, narrowest(inverse))
    return None


class Tapes:
    def __init__(self, flat: Flattened, memory: Memory, storage: Storage) -> None:
        self.flat, self.graph, self.memory, self.storage = flat, flat.graph, memory, storage

    def _needed(self, writes: Iterable[Write], tapes: dict[Value, Tape]) -> Iterator[Value]:
        """The values that writes need, short of what leads only to those that get a tape."""
        g = self.graph
        roots = (x for write in writes for x in g.sources(write))
        needed = g.upstream(roots, lambda x: [] if x in tapes else g.obtained_from(x))
        return (value for value in needed if value not in g.stand_ins)

    def _total(self, value: Value) -> Tape | None:
        g, origin = self.graph, self.flat.totals.get(value)
        kinds = ops.Reduce | ops.Dot | Recurrence | Opaque
        if not origin or not any(isinstance(x.op, kinds) for x in g.upstream([value])):
            return None
        if not any(axes_of(value) <= x.axes for x in self.memory.ops if isinstance(x, Write)):
            return None
        dimensions = self.storage.dimensions(axes_of(value))
        return None if dimensions is None else Tape(value, origin, dimensions)

    def statistics(self, writes: Iterable[Write], most: int) -> list[Tape]:
        """The totals that are worth saving. No size of a call changes which they are."""
        tapes: dict[Value, Tape] = {}
        outputs = [x.axes for x in self.memory.ops if isinstance(x, Write) and not x.tensor.op]
        for value in self._needed(writes, tapes):
            if (tape := self._total(value)) and len(tapes) < most:
                counted = {x.axis for x in tape.origin.counters if self._is_countable(x)}
                if axes_of(value) <= counted and any(axes_of(value) <= x for x in outputs):
                    tapes[value] = tape
        return [*tapes.values()]

    def _is_countable(self, counter: Counter) -> bool:
        parameters, bounds = self.flat.program.body.arguments, (counter.start, counter.stop)
        is_dense = counter.is_tiled or constant_of(counter.step) == 1
        return is_dense and all(is_plain(bound, parameters) for bound in bounds)

    def replayed(self, writes: Iterable[Write]) -> list[Tape]:
        g, tapes = self.graph, dict[Value, Tape]()
        for value in self._needed(writes, tapes):
            if self._has_no_other_source(value):
                assert value.op
                if (dimensions := self.storage.dimensions(axes_of(value))) is None:
                    what = "a value along a ragged axis that cannot be computed again"
                    raise cannot_differentiate(what, value.op)
                tapes[value] = Tape(value, self.flat.origins[value], dimensions)
            elif (tape := self._total(value)) and any(
                loop_axis(g, x.op) for x in g.upstream([value], g.obtained_from)
            ):
                tapes[value] = tape
        return [*tapes.values()]

    def _has_no_other_source(self, value: Value) -> bool:
        match op := value.op:
            case Read():
                return op.tensor in self.flat.hidden or self.memory.is_overwritten(op)
            case ops.Sort():
                return self.graph.spans[op.axis].kind != "whole"
        return isinstance(op, Opaque)

    def inputs(self, writes: Iterable[Write]) -> set[Value]:
        """The parameters whose data some writes need. It refuses what cannot be had again."""
        g, memory, found = self.graph, self.memory, set[Value]()

        def replayed(value: Value) -> list[Value]:
            if not isinstance(op := value.op, Read):
                return g.computed_from(value)
            check_survives(memory, op)
            earlier = (x for x in memory.before(op) if isinstance(x, Write))
            return [*g.sources(op), *(y for x in earlier for y in g.sources(x))]

        def is_replayed(value: Value) -> bool:
            in_a_temporary = isinstance(value.op, Read) and bool(value.op.tensor.op)
            return in_a_temporary or self._has_no_other_source(value) or bool(self._total(value))

        needed = [*self._needed(writes, {})]
        for value in [*needed, *g.upstream(filter(is_replayed, needed), replayed)]:
            if isinstance(op := value.op, Opaque) and "atomic" in op.what:
                raise cannot_differentiate(f"{op.what}, which differs from run to run,", op)
            if isinstance(op, ops.Load) and isinstance(op.tensor.type, Tensor) and not op.tensor.op:
                found.add(op.tensor)
        return found
