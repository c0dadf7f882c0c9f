"""What kind of loop memory bounds: what the rules for its tiles, warps and stages read."""

from __future__ import annotations

from warploom.ir import ops
from warploom.passes.analysis.accesses import contiguous_axis
from warploom.passes.analysis.loop_info import LoopInfo
from warploom.passes.analysis.misalignment import WORD_BYTES, needs_realigning
from warploom.passes.analysis.reordering import sorted_axes
from warploom.passes.context import Context
from warploom.passes.schedule.choice import given, padded, power_of_two_from

HELD = 32
"""The elements of a row that a thread likes to hold. Twice as many is the most."""
_MANY_ELEMENTS = 2**20
_LONG_AXIS = 2**22


class LoopTraits:
    """A parallel loop without dots. `sizes` has the tile sizes that are settled so far."""

    def __init__(self, info: LoopInfo, context: Context) -> None:
        self.info, self.schedule, self.target = info, context.schedule, context.target
        self.context = context
        self.fixed = given(context.schedule.tiles, info.parallel + info.serial)
        self.sizes = {axis: padded(size) for axis, size in (info.wholes | self.fixed).items()}
        self.sorted = sorted_axes(info.loop.body) & {*self.sizes}
        self.sizes |= {axis: power_of_two_from(self.sizes[axis]) for axis in self.sorted}
        self.free = [x for x in (info.parallel + info.serial)[::-1] if x not in self.fixed]
        accesses = [access for access in info.loop.body.find(ops.Access) if access.tile.axes]
        self.rank = max((len(access.tile.axes) for access in accesses), default=0)
        self.main = [access for access in accesses if len(access.tile.axes) == self.rank]
        self.narrowest = min((access.tensor.dtype.bytes for access in self.main), default=4)
        self.widest = max((access.tensor.dtype.bytes for access in self.main), default=4)
        reduced = {op.axis for op in info.loop.body.find(ops.Reduce)}
        self.is_ordered = not all(op.monoid.commutes for op in info.loop.body.find(ops.Reduce))
        """Then each exchange between threads is dear, so each thread should hold much."""
        plain = not any(
            x.blocks or isinstance(x, ops.Collective | ops.Sort) for x in info.loop.body.ops
        )
        self.draws = plain and any(x.function == "philox" for x in info.loop.body.find(ops.Apply))
        """It is element-wise work on random numbers, which takes as long as its loads."""
        keeps = not info.wholes and not reduced.issuperset(info.parallel)
        self.summed_over = [axis for axis in info.parallel if axis in reduced and keeps]
        """The parallel axes that it reduces, as in column sums that end in atomics."""
        is_large = info.tiles(self.sizes) * info.largest(self.sizes) >= _MANY_ELEMENTS
        rows = [x for x in self.main if info.extents.get(contiguous_axis(x) or "", 0) > HELD]
        is_narrow = self.widest <= WORD_BYTES
        self.realigns = (is_large or bool(info.serial)) and is_narrow and needs_realigning(rows)
        """Each thread then holds several vectors, as every row costs a warp a head and a tail."""
        near = set(map(contiguous_axis, self.main))
        self.has_columns = (
            len(near) == 1
            and is_large
            and near <= {*info.parallel}
            and bool(reduced & {*info.wholes})
            and not (info.serial or self.sorted or self.is_ordered or info.loop.body.find(ops.Scan))
        )
        """It reduces whole axes, and memory runs along a parallel one."""

    def reads_neighbours(self) -> bool:
        """Whether it is a stencil that has no register tiles, such as one with clamped indices."""
        loads = [x for x in self.main if isinstance(x, ops.Load)]
        tensors = [(x.tensor, *(i.steps or i.origin.axes or i for i in x.indices)) for x in loads]
        return self.rank > 1 and not self.info.wholes and len(tensors) > len(set(tensors)) + 1

    def reloads(self) -> bool:
        """Whether every iteration loads some of the same memory."""
        counters = self.info.loop.body.arguments
        return any(
            all(index.origin not in counters and not index.origin.axes for index in load.indices)
            for load in self.info.loop.body.find(ops.Load)
            if load.tile.axes
        )

    def is_long_and_flat(self) -> bool:
        """Whether it is element-wise work on one axis, with enough of it for large blocks."""
        info, kinds = self.info, ops.For | ops.While | ops.Reduce | ops.Scan | ops.Atomic
        if len(self.free) != 1 or self.rank != 1 or info.wholes or self.fixed or self.draws:
            return False
        long = info.extents[self.free[0]] >= _LONG_AXIS
        return long and not any(isinstance(op, kinds) for op in info.loop.body.walk())
