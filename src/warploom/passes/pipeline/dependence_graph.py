"""Which ops of a loop's body must run before which.

An op follows those that make its operands. It also follows an earlier op that touches the same
resource, if either of them changes it. The resources are global memory, each shared buffer, each
slot in use, and the two ends of each pipeline. An op with regions counts as all that is in them.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator

from warploom.ir import Block, Effect, Op, Value, ops
from warploom.ir.rewrite import inputs
from warploom.passes.analysis.buffers import allocation_of, pipeline_of, slot_number
from warploom.passes.analysis.effects import is_repeatable

_GLOBAL_MEMORY, _BARRIERS = "global memory", "barriers"
_BARRIER_OPS = ops.Barrier | ops.GridBarrier | ops.Signal | ops.WaitFor | ops.Fence
_ONLY_READ = ops.Read | ops.Dot | ops.Slot | ops.View


class DependenceGraph:
    """`body` is a `for` loop's. `written` are the tensors that may change while it runs."""

    def __init__(self, body: Block, written: set[Value]) -> None:
        self.body, self.ops, self._written = body, list(body.ops), written
        self.inputs = {op: inputs(op) for op in self.ops}
        self.before = {
            op: {x.op for x in self.inputs[op] if x.op in self.inputs} for op in self.ops
        }
        self._order_resources()
        self._protect_operands()

    def ancestors(self, seeds: Iterable[Op]) -> list[Op]:
        """Some ops and all that must run before them, in the body's order."""
        found = set(seeds)
        for op in reversed(self.ops):
            if op in found:
                found |= self.before[op]
        return [op for op in self.ops if op in found]

    def descendants(self, seeds: Iterable[Op]) -> list[Op]:
        """Some ops and all that must run after them, in the body's order."""
        found = set(seeds)
        for op in self.ops:
            if not found.isdisjoint(self.before[op]):
                found.add(op)
        return [op for op in self.ops if op in found]

    def computed_from(self, values: Iterable[Value]) -> list[Op]:
        """The ops that take some values, directly or through others, in the body's order."""
        reached, found = set(values), []
        for op in self.ops:
            if not reached.isdisjoint(self.inputs[op]):
                reached.update(op.results)
                found.append(op)
        return found

    def _order_resources(self) -> None:
        writer: dict[Hashable, Op] = {}
        readers: defaultdict[Hashable, list[Op]] = defaultdict(list)
        held: defaultdict[Value, deque[Value]] = defaultdict(deque)
        for op in self.ops:
            for resource, changes in [*self._touches(op), *_slot_touches(op, held)]:
                earlier = [writer.get(resource), *(readers.pop(resource, []) if changes else [])]
                self.before[op].update(x for x in earlier if x and x is not op)
                if changes:
                    writer[resource] = op
                else:
                    readers[resource].append(op)

    def _touches(self, op: Op) -> Iterator[tuple[Hashable, bool]]:
        """Each resource, and whether the op changes it."""
        if any(inner.effects or isinstance(inner, ops.Dot) for inner in op.walk()):
            yield _BARRIERS, isinstance(op, _BARRIER_OPS)
        for inner in op.walk():
            is_global = inner.effects & (Effect.READ | Effect.WRITE) or isinstance(
                inner, ops.Report
            )
            if is_global and not is_repeatable(inner, self._written):
                yield _GLOBAL_MEMORY, not isinstance(inner, ops.Load)
            for buffer in inner.operands:
                if pipeline_of(buffer):
                    yield slot_number(buffer), not isinstance(inner, _ONLY_READ)
                elif allocation := allocation_of(buffer):
                    yield allocation, not isinstance(inner, _ONLY_READ)
            if pipeline := getattr(inner, "pipeline", None):
                frees = isinstance(inner, ops.Release | ops.Oldest)
                # All `cp.async` copies finish in one queue, so their steps keep one order.
                yield "copy" if pipeline.op.engine == "copy" else (pipeline, frees), True

    def _protect_operands(self) -> None:
        """A dot reads a carried tile's registers, so the tile's next value must come after it."""
        carried = self.body.arguments[1:]
        for place, op in enumerate(self.ops):
            if isinstance(op, ops.Dot) and op.a in carried:
                maker = self.body.yields[carried.index(op.a)].op
                if maker and maker in self.ops[place + 1 :]:
                    self.before[maker].add(op)


def _slot_touches(op: Op, held: defaultdict[Value, deque[Value]]) -> list[tuple[Hashable, bool]]:
    """A release or a commit ends the use of a slot. `held` has each pipeline's open slots."""
    if isinstance(op, ops.Wait | ops.Acquire | ops.Oldest):
        held[op.pipeline].append(op.result)
    elif isinstance(op, ops.Release | ops.Commit):
        opener = ops.Acquire if isinstance(op, ops.Commit) else ops.Wait | ops.Oldest
        for number in held[op.pipeline]:
            if isinstance(number.op, opener):
                held[op.pipeline].remove(number)
                return [(number, True)]
    return []
