"""One thread's view of a launch: who it is, and which positions of a tile are its own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from warploom.ir import Axis, Block, Builder, Digit, Layout, Tile, Value, ops
from warploom.ir.dtypes import DType, bool_, int32
from warploom.ir.layout import compress, expand
from warploom.ir.rewrite import written_tensors
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.layout.allocate_shared import team_stride
from warploom.targets import Target

COMPUTE_BARRIER = 1
"""The named barrier of the first team, where there are other warps. Turns follow the teams'."""
_LAST_BARRIER = 15


def held(tile: Tile) -> Tile:
    """The registers in which one thread keeps its share of a tile."""
    layout = tile.layout
    if not layout:
        return tile
    return Tile(tile.dtype, tuple(Axis(name, layout.held(name, size)) for name, size in tile.axes))


class Threads(Builder):
    """Builds the thread-level body of one launch."""

    def __init__(self, launch: ops.Launch, ranges: ValueRanges, target: Target) -> None:
        super().__init__(Block(launch.body.arguments), launch.location)
        self.launch, self.ranges, self.target = launch, ranges, target
        self.has_roles = bool(launch.body.find(ops.Roles))
        self.role_warps = max((role.warps for role in launch.body.find(ops.Role)), default=0)
        """Those of a load role that gathers."""
        self.starts_early = target.early_launch and not launch.cooperative
        self.alone = False
        """One thread runs the code that is being built."""
        self._own_barrier, self._barrier_numbers = 0, dict[range, int]()
        self.written = written_tensors(launch.body)
        self.lowered: dict[Value, Value] = {}
        self.thread = self.named("thread", self.value(ops.ThreadId(), Tile(int32)))
        self.lane = self.named("lane", self.apply("and", self.thread, target.lanes - 1))
        self.warp = self.quotient(self.thread, target.lanes)
        accesses = (x for x in launch.body.walk() if isinstance(x, ops.Load | ops.Store))
        if self.has_roles or any(x.realigned for x in accesses):
            # Taken from one lane, ptxas knows it to be uniform and keeps what follows from it so.
            self.warp = self.shuffle("index", self.warp, self.constant(0, int32))
        self.warp.hint = "warp"
        self.team = self.number(0)
        blocks = launch.spread[1] if launch.spread else launch.cluster
        self.rank = self.named("rank", self.remainder(launch.body.arguments[0], blocks))

    def named(self, hint: str, value: Value) -> Value:
        value.hint = value.hint or hint
        return value

    def get(self, value: Value) -> Value:
        """What a tile-level value has become. A shared buffer becomes its address."""
        return self.lowered.get(value, value)

    def number(self, value: int) -> Value:
        """An int32 constant."""
        return self.constant(value, int32)

    def quotient(self, value: Value, divisor: int) -> Value:
        """For a value that is not negative, as is `remainder`."""
        if divisor & (divisor - 1):
            return self.floordiv(value, divisor)
        return self.apply("shr", value, divisor.bit_length() - 1)

    def remainder(self, value: Value, divisor: int) -> Value:
        if divisor & (divisor - 1):
            return self.mod(value, divisor)
        return self.apply("and", value, divisor - 1)

    def address_of(self, op: ops.Allocate | ops.Pipeline) -> Value:
        assert op.offset is not None, "shared memory is not allocated yet"
        first = self.add(self.value(ops.SharedBase(), Tile(int32)), op.offset)
        if isinstance(op, ops.Pipeline):
            return first
        return self.add(first, self.mul(self.team, team_stride(op)))

    def shuffle(self, mode: ops.ShuffleMode, tile: Value, lane: Value) -> Value:
        return self.value(ops.Shuffle(mode, tile, lane), tile.type)

    def digits(self, layout: Layout) -> Iterator[tuple[Digit, Value]]:
        """Each digit of a layout, with this thread's value of it."""
        owners = (self.lane, layout.lanes), (self.warp, layout.warps), (self.rank, layout.blocks)
        for number, digits in owners:
            for digit in digits:
                yield digit, number if digit is digits[-1] else self.remainder(number, digit.size)
                number = self.quotient(number, digit.size)

    def origin(self, layout: Layout | None, axis: str) -> Value:
        """This thread's first position along an axis, as int32."""
        total = self.number(0)
        for digit, value in self.digits(layout) if layout else ():
            if digit.axis == axis:
                total = self.add(total, self.mul(value, digit.stride))
        return total

    def offsets(
        self, tile: Tile, axis: str, dtype: DType = int32, vector: ops.Vector | None = None
    ) -> Value:
        """How far each register, or the first of each vector, lies from the thread's origin."""
        assert tile.layout
        width = vector[1] if vector and vector[0] == axis else 1
        positions = expand(tile.layout.registers(axis, tile.sizes[axis]))[::width]
        kind = Tile(dtype, (Axis(axis, len(positions)),))
        if len(positions) == 1:
            return self.broadcast(self.constant(0, dtype), kind)
        return self.value(ops.Iota(compress(positions)), kind)

    def owner(self, layout: Layout | None, in_cluster: bool = False) -> Value | None:
        """True in one of the threads of the block, or the cluster, that hold the same elements."""
        if self.alone:
            return None
        if not layout:
            copies = [self.thread] + [self.rank] * bool(in_cluster and self.launch.spread)
        else:
            scope = layout if in_cluster else Layout(layout.lanes, layout.warps)
            copies = [value for digit, value in self.digits(scope) if digit.axis is None]
        return self.all_of([self.equal(value, 0) for value in copies])

    def block_barrier(self) -> None:
        """A barrier of all warps that compute a tile."""
        threads = self.launch.warps * self.target.lanes
        if self._own_barrier:
            self.emit(ops.Barrier("block", self.number(self._own_barrier), threads))
        elif self.has_roles:
            self.emit(ops.Barrier("block", self.add(self.team, COMPUTE_BARRIER), threads))
        else:
            self.emit(ops.Barrier())

    def follow_previous_kernel(self) -> None:
        """Mark the end of the set-up, which touches no global memory and so can start early."""
        if self.starts_early:
            self.emit(ops.GridDependency("wait"))
            self.emit(ops.GridDependency("launch_dependents"))

    @contextmanager
    def within_team(self) -> Iterator[None]:
        """Number the threads and warps as if their team were the whole block."""
        outside, warps = (self.team, self.warp, self.thread), self.launch.warps
        if self.launch.teams > 1:
            self.team = self.named("team", self.quotient(self.warp, warps))
            self.warp = self.remainder(self.warp, warps)
            self.thread = self.remainder(self.thread, warps * self.target.lanes)
        yield
        self.team, self.warp, self.thread = outside

    @contextmanager
    def counting_from(self, first: int) -> Iterator[None]:
        """Number the threads and warps as if the block began at one of its warps."""
        outside = self.warp, self.thread
        self.warp = self.sub(self.warp, first)
        self.thread = self.sub(self.thread, first * self.target.lanes)
        yield
        self.warp, self.thread = outside

    @contextmanager
    def on_warps(self, warps: range) -> Iterator[None]:
        """Let some of the computing warps stand for all. Each such set has a barrier to itself."""
        launch, numbers = self.launch, self._barrier_numbers
        self._own_barrier = numbers.setdefault(warps, _LAST_BARRIER - len(numbers))
        self.launch = replace(launch, warps=len(warps))
        with self.counting_from(warps.start):
            yield
        self.launch, self._own_barrier = launch, 0

    @contextmanager
    def tma_thread(self) -> Iterator[None]:
        """The one thread of the load role that starts TMA."""
        if self.alone:
            yield
            return
        with self.when(self.equal(self.warp, 0)), self.one_lane():
            yield

    @contextmanager
    def one_lane(self) -> Iterator[None]:
        with self.when(self.value(ops.Elect(), Tile(bool_))):
            self.alone = True
            yield
            self.alone = False
