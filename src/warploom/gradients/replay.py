"""Runs the forward kernel again within the backward one, to store values that it had.

It writes copies of the outputs, which start as the forward call left them. So an element that the
kernel read and then overwrote is lost. Where that may be so, each element has a mark, and to load
a marked one is an error.
"""

from __future__ import annotations

from typing import NamedTuple

from warploom.errors import KernelError
from warploom.gradients.flatten import Flattened, Origin
from warploom.gradients.footprints import Run, union
from warploom.gradients.graph import Opaque, Read, Write, axes_of
from warploom.gradients.memory import Memory, indices_of
from warploom.gradients.storage import Dimension
from warploom.gradients.totals import fill
from warploom.ir import Axis, Block, Builder, Index, Op, Tile, Value, ops
from warploom.ir.dtypes import uint8
from warploom.ir.rewrite import blocks_in, rewrite, written_tensors
from warploom.language.meaning.polynomials import ZERO

_LOST = "the gradient needs the old contents of {}, which the kernel overwrites"


class Tape(NamedTuple):
    value: Value
    origin: Origin
    dimensions: list[Dimension]


def _may_be_lost(memory: Memory, read: Read) -> bool:
    """Whether a read may see what a parameter held before the call, and no longer holds."""
    if read.tensor.op or not memory.is_overwritten(read):
        return False
    own, footprints = memory.accesses[read.tensor], memory.footprints
    whole = tuple(Run(ZERO, footprints.form(x)) for x in memory.graph.shape(read.tensor))
    for write in (x for x in own[: own.index(read)] if isinstance(x, Write)):
        box = footprints.box(write.indices, write.axes)
        covers = write.indices == indices_of(read) or (box is not None and union([box]) == whole)
        if covers and not (write.adds or write.mask):
            return False
    return True


def _has_known_places(memory: Memory, write: Write) -> bool:
    places = (x for x in memory.graph.sources(write) if x is not write.value)
    return not any(isinstance(x.op, Read | Opaque) for x in memory.graph.upstream(places))


def check_survives(memory: Memory, read: Read) -> None:
    """Refuse a read that is surely lost, or that the replay could not check."""
    if not _may_be_lost(memory, read):
        return
    own = memory.accesses[read.tensor]
    writes = [x for x in own if isinstance(x, Write)]
    is_first = own.index(read) < own.index(writes[0])
    is_sure = is_first and any(x.indices == indices_of(read) for x in writes)
    if is_sure or not all(_has_known_places(memory, x) for x in writes):
        hint = "write the new values to another tensor"
        raise KernelError(_LOST.format(read.tensor.hint), read.location, hint)


class Replay:
    def __init__(self, flat: Flattened, memory: Memory) -> None:
        g, self._body = flat.graph, flat.program.body
        written = written_tensors(self._body)
        outputs = [x for x in self._body.arguments if x in written]
        self.copies = {x: g.temporary(x.hint, x.dtype, g.shape(x), False) for x in outputs}
        self.marks: dict[Value, Value] = {}
        self.steps: list[list[Write]] = []
        """The writes that must come first."""
        self.checks: dict[Value, Op] = {}
        """For the result of each load that may be lost, the op that reports that."""
        self._final: set[Op | None] = set()
        for tensor in outputs:
            accesses = memory.accesses[tensor]
            reads = [x for x in accesses if isinstance(x, Read)]
            self._final |= {
                flat.origins[x.result].value.op for x in reads if not memory.is_overwritten(x)
            }
            if any(_may_be_lost(memory, read) for read in reads):
                marks = self.marks[tensor] = g.temporary("lost", uint8, g.shape(tensor), False)
                self.steps.append([fill(g, marks)])
                for op in (x for x in accesses if isinstance(x, Write)):
                    if _has_known_places(memory, op):
                        lost = g.spread(g.constant(1, uint8), axes_of(*op.indices))
                        self.steps.append([g.write(marks, op.indices, lost, op.mask)])
            indices = g.everywhere(tensor)
            if reads:
                self.steps.append([g.write(self.copies[tensor], indices, g.load(tensor, indices))])

    def redirect(self, tensors: dict[Value, Value]) -> None:
        """Change the kernel into its replay. `tensors` has the emitted copies and marks."""

        def rule(b: Builder, op: Op) -> None:
            if not isinstance(op, ops.Load | ops.Store | ops.Atomic) or op in self._final:
                return
            if op.tensor in self.marks:
                self._follow(b, op, tensors[self.marks[op.tensor]])
            if op.tensor in self.copies:
                op.tensor = tensors[self.copies[op.tensor]]

        rewrite(self._body, rule)

    def _follow(self, b: Builder, op: ops.Load | ops.Store | ops.Atomic, marks: Value) -> None:
        tile = op.tile.astype(uint8)
        if isinstance(op, ops.Store):
            b.emit(ops.Store(marks, op.indices, b.broadcast(b.constant(0, uint8), tile), op.mask))
        elif isinstance(op, ops.Load):
            is_lost = b.equal(b.value(ops.Load(marks, op.indices, op.mask), tile), 1)
            b.emit(check := ops.Report("error", _LOST.format(op.tensor.hint), (), is_lost))
            self.checks[op.result] = check


def record(body: Block, tape: Tape, tensor: Value) -> None:
    """Make the traced kernel store a value, as soon as it has it."""
    value, counters = tape.origin
    block = next(x for x in blocks_in(body) if value in x.arguments or value.op in x.ops)
    b = Builder(Block(), (value.op or counters[-1].loop).location)
    by_axis, origins = {counter.axis: counter for counter in counters}, []
    for axis, _, absolute in tape.dimensions:
        counter = by_axis.get(axis)
        index = b.constant(0)
        if counter:
            index = counter.value if absolute else b.sub(counter.value, counter.start)
            index = index if counter.is_tiled else b.floordiv(index, counter.step)
        is_tile = not counter or counter.is_tiled
        origins.append(Index(index, ((axis, 1),) if is_tile else ()))
    # Of the iterations that have the same value, only the first stores it.
    others = (x for x in counters if x.axis not in axes_of(tape.value))
    mask = b.all_of(b.equal(x.value, x.start) for x in others if isinstance(x.loop, ops.Parallel))
    tile = Tile.of(value.dtype, (Axis(axis) for x in origins for axis, _ in x.steps))
    b.emit(ops.Store(tensor, tuple(origins), b.broadcast(value, tile), mask))
    place = block.ops.index(value.op) + 1 if value.op else 0
    block.ops[place:place] = b.block.ops
