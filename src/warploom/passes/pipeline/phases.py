"""The parallel loops of a cooperative launch, its *phases*, and which of them a load waits for."""

from __future__ import annotations

from collections.abc import Iterator

from warploom.ir import Block, Index, Op, ops
from warploom.ir.aliasing import may_overlap, same_view
from warploom.ir.rewrite import dependencies, values_in, writes, written_tensors
from warploom.passes.analysis.effects import is_repeatable

Path = tuple[tuple[Block, Op], ...]
"""The ops that hold a block, outermost first, each with the block that it stands in."""


def placed_blocks(block: Block, path: Path = ()) -> Iterator[tuple[Block, Path]]:
    """A block and all within it, innermost first."""
    for op in block.ops:
        for inner in op.blocks:
            yield from placed_blocks(inner, (*path, (block, op)))
    yield block, path


class Phases:
    """A launch has none unless its parallel loops follow one another, or one runs again."""

    def __init__(self, launch: ops.Launch) -> None:
        self.body = body = launch.body
        self.places = {op: place for place in placed_blocks(body) for op in place[0].ops}
        loops = [op for op in body.find(ops.For) if op.unordered and launch.cooperative]
        self.loops = [x for x in loops if not any(op in loops for _, op in self.places[x][1])]
        if len(self.loops) == 1 and self.loops[0] in body.ops:
            self.loops = []
        self._order = {op: number for number, op in enumerate(body.find(ops.Access))}
        self._writes = [op for op in self._order if writes(op)]

    def of(self, op: Op) -> ops.For | None:
        """The phase that an op stands in."""
        around = [outer for _, outer in self.places[op][1]]
        return next((loop for loop in self.loops if loop in around), None)

    def within(self, op: Op) -> list[Op]:
        """The ops that hold an op, from its phase on if it has one."""
        around, phase = [outer for _, outer in self.places[op][1]], self.of(op)
        return around[around.index(phase) :] if phase else around

    def writers(self, load: ops.Load) -> list[ops.Access]:
        return [op for op in self._writes if may_overlap(op.tensor, load.tensor)]

    def is_fresh(self, load: ops.Load) -> bool:
        """Whether all writes to what it reads are those of later phases."""
        phase = self.of(load)
        return bool(self.loops) and all(
            self.of(write) is not phase and self._only_follows(write, load)
            for write in self.writers(load)
        )

    def _only_follows(self, write: ops.Access, load: ops.Load) -> bool:
        """Each run of a loop around both must have its own elements, as each layer its cache."""
        around = [op for _, op in self.places[load][1] if isinstance(op, ops.For | ops.While)]
        common = [op for _, op in self.places[write][1] if op in around]
        pairs = zip(write.indices, load.indices, strict=False)
        alike = [x for x, y in pairs if x == y and same_view(write.tensor, load.tensor)]
        return self._order[load] < self._order[write] and all(
            isinstance(loop, ops.For) and Index(loop.counter) in alike for loop in common
        )

    def at_entry(self) -> list[Op]:
        """The fresh loads of written scalars that could start the launch, with their indices."""
        if not self.loops:
            return []
        written, later = written_tensors(self.body), set(values_in(self.body))
        later -= set(self.body.arguments)
        early, loads = [], []
        for op in self.body.walk():
            if len(op.results) != 1 or op.result.axes or not later.isdisjoint(op.operands):
                continue
            if not is_repeatable(op, written):
                if not (isinstance(op, ops.Load) and self.is_fresh(op)):
                    continue
                loads.append(op.result)
            early.append(op)
            later.remove(op.result)
        return dependencies(loads, early)
