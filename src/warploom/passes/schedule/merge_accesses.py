"""Merges the loads or stores of neighbouring elements into one access, which can be vectors.

    %a = load(%x, [%d + 2*d])                     whole(_of2, 2)
    %b = load(%x, [%d + 1 + 2*d])                 %both = load(%x, [%d + 2*d + _of2])
    store(%y, [%d + 2*d], %u)              →      %a = extract(%both, _of2, 0)
    store(%y, [%d + 1 + 2*d], %v)                 %b = extract(%both, _of2, 1)
                                                  %pairs = stack([%u, %v], _of2)
                                                  store(%y, [%d + 2*d + _of2], %pairs)

The accesses differ only by a constant along the tensor's contiguous dimension, and lie within one
*window*. That is as long as the pitch of their nearest axis, or else an aligned vector. Stores must
fill their window. Loads may leave gaps, as a lone `x[2 * d]` does, if nothing writes the tensor.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from math import gcd

from warploom.ir import Axis, Block, Builder, Effect, Index, Op, Program, Tile, Value, ops
from warploom.ir.aliasing import may_overlap, read_only
from warploom.ir.rewrite import blocks_in, rewrite, written_tensors
from warploom.passes.analysis.accesses import VECTOR_BYTES, aligned_start, contiguous_axis
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.dense_rows import LONGEST_ROW, pitches
from warploom.passes.analysis.dots import operand_loads
from warploom.passes.analysis.initialised import is_initialised
from warploom.passes.analysis.loop_info import outer_loops
from warploom.passes.analysis.register_budget import registers_per_thread
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context, Topic
from warploom.passes.simplify.axes import axis_names, fresh_axis
from warploom.passes.simplify.cse import tidy

Member = ops.Load | ops.Store


@dataclass(eq=False)
class _Window:
    dimension: int
    origin: Affine
    """That of its first element, along the dimension."""
    length: int
    outer: str | None
    """The axis along which the windows lie back to back."""
    members: dict[Member, int] = field(default_factory=dict)
    """In program order, each with its place in the window."""

    @property
    def first(self) -> Member:
        return next(iter(self.members))


def merge_accesses(program: Program, context: Context) -> None:
    if program.masked:
        return
    ranges, taken = ValueRanges(program), axis_names(program)
    windows: dict[Op, _Window] = {}
    for loop in outer_loops(program):
        # The pipeliner copies the operands of dots straight to shared memory.
        operands, written = set(operand_loads(loop.body)), written_tensors(loop.body)
        for block in blocks_in(loop.body):
            for window in _windows(block, ranges, operands):
                _shrink(window)
                is_filled = is_initialised(window.first.tensor, program, ranges)
                if _is_worthwhile(window, written, is_filled, context) and _fits(
                    window, loop, context
                ):
                    windows |= dict.fromkeys(window.members, window)
    lengths = sorted({window.length for window in windows.values()})
    axes = {length: Axis(fresh_axis(f"_of{length}", taken), length) for length in lengths}
    loaded: dict[_Window, Value] = {}

    def rule(b: Builder, op: Op) -> Value | list[Value] | None:
        if not (window := windows.get(op)):
            return None
        axis = axes[window.length]
        kind = Tile.of(window.first.tile.dtype, (*window.first.tile.axes, axis))
        if isinstance(op, ops.Load):
            if window not in loaded:
                loaded[window] = b.value(replace(op, indices=_spanning(b, window, axis)), kind)
            return b.value(ops.Extract(loaded[window], axis.name, window.members[op]), op.tile)
        if isinstance(op, ops.Store) and op is [*window.members][-1]:
            stores = sorted(window.members, key=window.members.__getitem__)
            values = tuple(x.value for x in stores if isinstance(x, ops.Store))
            stack = b.value(ops.Stack(values, axis.name), kind)
            b.emit(replace(op, indices=_spanning(b, window, axis), value=stack))
        return []

    if windows:
        head = Builder(Block(), program.location)
        for axis in axes.values():
            head.emit(ops.Whole(*axis))
        program.body.ops[:0] = head.block.ops
        rewrite(program.body, rule)
        tidy(program)


def _windows(block: Block, ranges: ValueRanges, skipped: set[ops.Load]) -> Iterator[_Window]:
    """Loads will move up to the first of their window, and stores down to the last."""
    growing: dict[Hashable, _Window] = {}
    for op in block.ops:
        key = None
        if isinstance(op, Member) and op not in skipped and (own := _window_of(op, ranges)):
            others = [*op.indices[: own.dimension], *op.indices[own.dimension + 1 :]]
            place = own.origin.constant, frozenset(own.origin.terms.items()), own.length
            index = op.indices[own.dimension].steps, *place, *others
            key = op.name, op.tensor, op.mask, getattr(op, "fill", None), index
            window = growing.setdefault(key, own)
            window.members[op] = own.members[op]
        for other in [x for x in growing if x != key and _parts(op, growing[x].first)]:
            yield growing.pop(other)
    yield from growing.values()


def _window_of(access: Member, ranges: ValueRanges) -> _Window | None:
    """The window that an access lies in, unless it is contiguous itself or cannot be a vector."""
    strides = [stride.value for stride in access.tensor.tensor.strides]
    if not access.tile.axes or contiguous_axis(access) or strides.count(1) != 1:
        return None
    dimension = strides.index(1)
    index, sizes = access.indices[dimension], access.tile.sizes
    origin = ranges.affine(index.origin)
    near = {x: n for x, n in pitches(access).items() if 1 < n <= LONGEST_ROW and sizes[x] > 1}
    outer = min(near, key=near.__getitem__, default=None)
    width = aligned_start(access, ranges, {outer}, less_constant=True)
    length = near[outer] if outer else min(width, LONGEST_ROW)
    place = origin.constant % length
    if not origin.is_regular or gcd(width, origin.constant - place) == 1:
        return None
    return _Window(dimension, origin - Affine(place), length, outer, {access: place})


def _parts(op: Op, member: Member) -> bool:
    """Whether an access may not move past an op."""
    for inner in op.walk():
        if isinstance(inner, Member):
            writes = isinstance(inner, ops.Store) or isinstance(member, ops.Store)
            if writes and may_overlap(inner.tensor, member.tensor):
                return True
        elif inner.effects != Effect.NONE:
            return True
    return False


def _is_worthwhile(window: _Window, written: set[Value], is_filled: bool, context: Context) -> bool:
    """Whether one access may stand for the members, and takes fewer instructions."""
    first, places = window.first, sorted(window.members.values())
    is_load, is_full = isinstance(first, ops.Load), places == list(range(window.length))
    if window.length * first.tensor.dtype.bytes >= len(places) * VECTOR_BYTES or window.length == 1:
        return False
    if is_full or (is_load and is_filled and read_only(first.tensor, written)):
        return True
    why = "the kernel may write those" if is_filled else "those may be uninitialised"
    _decline(first, why if is_load else "no store beside it fills just those", context)
    return False


def _fits(window: _Window, loop: ops.Parallel, context: Context) -> bool:
    """Whether the merged tile leaves any registers. The schedule was chosen for its members."""
    first, target = window.first, context.target
    axis, blocks = loop.spread or ("", 1)
    threads = loop.warps * target.lanes * (blocks if axis in first.tile.sizes else 1)
    most = registers_per_thread(target, loop.warps * loop.teams)
    if first.tile.registers * window.length < most * threads:
        return True
    _decline(first, "together they would not fit the registers", context)
    return False


def _decline(access: Member, why: str, context: Context) -> None:
    topic: Topic = "load" if isinstance(access, ops.Load) else "store"
    text = f"not merged with the elements between its own, as {why}"
    context.remark(access.location, topic, f"{access.tensor.hint or 'a temporary'}: {text}")


def _shrink(window: _Window) -> None:
    """Halve a window that is one vector, while its members lie in one half."""
    while window.length > 1 and not window.outer:
        half = window.length // 2
        if len(halves := {place // half for place in window.members.values()}) > 1:
            return
        window.origin, window.length = window.origin + Affine(half * halves.pop()), half
        window.members = {member: place % half for member, place in window.members.items()}


def _spanning(b: Builder, window: _Window, axis: Axis) -> tuple[Index, ...]:
    """The members' indices, with an axis that runs through the window."""
    indices = list(window.first.indices)
    steps = *indices[window.dimension].steps, (axis.name, 1)
    indices[window.dimension] = Index(window.origin.build(b), steps)
    return tuple(indices)
