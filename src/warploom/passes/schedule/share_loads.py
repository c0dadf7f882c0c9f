"""Loads each element once in a thread, where loads of one tensor lie at several small offsets.

    %a = load(%x, [%t - 1 + t]) : f32[t:32]      %all = load(%x, [%t - 1 + 8*_t + _halo])
    %b = load(%x, [%t + t]) : f32[t:32]      →       : f32[_halo:10, _t:4]
    %c = load(%x, [%t + 1 + t]) : f32[t:32]      %a = window(%all, [[t, _t]], [[_halo, 0, …]])
                                                 %b = window(%all, [[t, _t]], [[_halo, 1, …]]) …

Here the register tile has 8 positions along `t`, so a thread loads 10 elements in place of 24, and
the windows only give its registers other names. Along a contiguous dimension the halo grows to
aligned vectors. The back end drops what no window reads, such as the corners around a cross.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import compress
from math import gcd, prod
from statistics import mode

from warploom.ir import Axis, Builder, Index, Op, Program, Tile, Value, constant_of, ops
from warploom.ir.rewrite import rewrite, values_in, written_tensors
from warploom.passes.analysis.accesses import VECTOR_BYTES, contiguous_axis
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.initialised import is_initialised
from warploom.passes.analysis.loop_info import outer_loops
from warploom.passes.analysis.neighbourhoods import (
    WIDEST_SPAN,
    Neighbourhood,
    can_share,
    neighbourhoods,
)
from warploom.passes.analysis.value_ranges import ValueRanges, divisor_of
from warploom.passes.context import Context
from warploom.passes.simplify.axes import axis_names, fresh_axis
from warploom.passes.simplify.cse import tidy
from warploom.targets import Target


def share_loads(program: Program, context: Context) -> None:
    loops = [loop for loop in outer_loops(program) if loop.register_tile]
    if program.masked or not loops:
        return
    ranges, taken = ValueRanges(program), axis_names(program)
    halos: dict[Op, _Halo] = {}
    for loop in loops:
        written, runs = written_tensors(loop.body), dict(loop.register_tile)
        most = _room(loop, context.target)
        groups = neighbourhoods(loop.body, ranges)
        pending = [part for x in groups if can_share(x.first, written) for part in _rows(x, runs)]
        for group in (x for x in pending if x.sliding()):
            halo = _Halo(group, runs, ranges, taken)
            if halo.bytes > most and len(arms := _arms(group)) > 1:
                pending += arms
            elif obstacle := halo.obstacle(program, most):
                context.remark(group.first.location, "load", f"not shared, as {obstacle}")
            else:
                halos |= dict.fromkeys(group.offsets, halo)

    def rule(builder: Builder, op: Op) -> Value | None:
        return halos[op].window(builder, op) if isinstance(op, ops.Load) and op in halos else None

    rewrite(program.body, rule)
    tidy(program)


def _room(loop: ops.Parallel, target: Target) -> int:
    """The most bytes of the halo of one register tile. A thread may have several of those."""
    runs, threads = dict(loop.register_tile), loop.warps * target.lanes
    tiles = (value.tile for value in values_in(loop.body) if value.axes)
    counts = {prod(size // runs.get(axis, 1) for axis, size in tile.axes) for tile in tiles}
    registers = min(target.registers_per_multiprocessor // threads, target.registers_per_thread)
    return 4 * registers // max((count // gcd(count, threads) for count in counts), default=1)


def _parts(group: Neighbourhood, key: Callable[[tuple[int, ...]], Hashable]) -> list[Neighbourhood]:
    parts: dict[Hashable, Neighbourhood] = {}
    for load, offsets in group.offsets.items():
        parts.setdefault(key(offsets), Neighbourhood({})).offsets[load] = offsets
    return [*parts.values()]


def _rows(group: Neighbourhood, runs: Mapping[str, int]) -> list[Neighbourhood]:
    """Loads share nothing across a dimension along which a thread has one position."""
    load = group.first
    apart = [
        load.tensor.tensor.strides[dimension].value != 1
        and all(runs.get(axis, 1) == 1 for axis, _ in index.steps)
        for dimension, index in enumerate(load.indices)
    ]
    return _parts(group, lambda offsets: tuple(compress(offsets, apart)))


def _arms(group: Neighbourhood) -> list[Neighbourhood]:
    """The arms of a cross, whose box would be mostly corners."""
    centre = [mode(column) for column in zip(*group.offsets.values(), strict=True)]

    def arm(offsets: tuple[int, ...]) -> tuple[bool, ...]:
        return tuple(a != b for a, b in zip(offsets[:-1], centre, strict=False))

    return _parts(group, arm)


class _Halo:
    """One load of all that a neighbourhood reads for each register tile."""

    def __init__(
        self, group: Neighbourhood, runs: Mapping[str, int], ranges: ValueRanges, taken: set[str]
    ) -> None:
        self.group, self.ranges, self.tile = group, ranges, group.first.tile
        self.runs = {axis: runs.get(axis, 1) for axis in self.tile.sizes}
        self.loaded: Value | None = None
        self.origins = {x: ranges.affine(group.first.indices[x].origin) for x in group.sliding()}
        self.starts = {x: _late_starts(origin, ranges) for x, origin in self.origins.items()}
        self.coarse = {
            axis: Axis(fresh_axis(f"_{axis}", taken), self.tile.sizes[axis] // self.runs[axis])
            for dimension in self.origins
            for axis, _ in group.first.indices[dimension].steps
            if self.tile.sizes[axis] > self.runs[axis]
        }
        """By fine axis, the axis that numbers its register tiles."""
        self.spans = {dimension: self.span(dimension) for dimension in self.origins}
        self.within = {
            dimension: Axis(fresh_axis("_halo", taken), len(span))
            for dimension, span in self.spans.items()
        }

    def steps(self, dimension: int) -> Iterator[tuple[str, int]]:
        """How the register tiles move along a dimension."""
        for axis, step in self.group.first.indices[dimension].steps:
            if axis in self.coarse:
                yield self.coarse[axis].name, step * self.runs[axis]

    def span(self, dimension: int) -> range:
        """The offsets that a register tile needs along a dimension, in whole vectors."""
        group, width = self.group, self.width(dimension)
        reach = {x for load in group.offsets for x in group.reach(load, dimension, self.runs)}
        late = self.lateness(dimension)
        first, last = ((end + late) // width for end in (min(reach), max(reach)))
        return range(first * width - late, (last + 1) * width - late)

    def lateness(self, dimension: int) -> int:
        terms = self.origins[dimension].terms
        return sum(terms[counter] * start for counter, (start, _) in self.starts[dimension].items())

    def width(self, dimension: int) -> int:
        """How many positions along a dimension make whole, aligned vectors."""
        load, starts = self.group.first, self.starts[dimension]
        tensor, inner = load.tensor.tensor, contiguous_axis(load)
        full = max(min(tensor.align, VECTOR_BYTES) // tensor.dtype.bytes, 1)
        moves = [step for _, step in self.steps(dimension)]
        for term, factor in self.origins[dimension].terms.items():
            moves.append(
                factor * (starts[term][1] if term in starts else self.ranges.divisor(term))
            )
        strides = [*tensor.strides]
        if strides.pop(dimension).value == 1:
            facts = *strides, self.ranges.size_fact(load.tensor, dimension)
            return gcd(full, *moves, *map(divisor_of, facts))
        follows = [index.steps for index in load.indices[dimension + 1 :]] == [((inner, 1),)]
        if inner and follows and self.runs[inner] == self.tile.sizes[inner]:
            return gcd(full // gcd(full, self.runs[inner]), *moves)  # Vectors span short rows.
        return 1

    @property
    def bytes(self) -> int:
        """For one register tile, with the elements that no window reads."""
        counts = *(self.runs[axis] for axis, _ in self.kept()), *map(len, self.spans.values())
        return prod(counts) * self.tile.dtype.bytes

    def obstacle(self, program: Program, most_bytes: int) -> str | None:
        group, tensor = self.group, self.group.first.tensor
        if not is_initialised(tensor, program, self.ranges):
            return "a thread would read parts of the temporary that may not have been written"
        if any(group.first.indices[dimension].origin.axes for dimension in self.spans):
            return "it is a gather"
        if not self.tile.axes and len(self.spans) > 1:
            return "its elements do not lie in one row"
        if min(map(len, self.spans.values())) < 2:
            return "each thread has one position along its axes"
        return "its halo would not fit the registers" if self.bytes > most_bytes else None

    def kept(self) -> list[Axis]:
        """The axes that move along other dimensions."""
        moving = {axis for x in self.spans for axis, _ in self.group.first.indices[x].steps}
        return [axis for axis in self.tile.axes if axis.name not in moving]

    def load(self, b: Builder, first: ops.Load) -> Value:
        indices, axes = list(first.indices), [*self.coarse.values(), *self.within.values()]
        for axis in axes:
            b.emit(ops.Whole(*axis))
        for dimension, span in self.spans.items():
            terms = dict(self.origins[dimension].terms)
            for counter, (start, step) in self.starts[dimension].items():
                terms[b.floordiv(b.sub(counter, start), step)] = terms.pop(counter) * step
            origin = Affine(span.start + self.lateness(dimension), {}, terms).build(b)
            steps = (*self.steps(dimension), (self.within[dimension].name, 1))
            indices[dimension] = Index(origin, tuple(sorted(steps)))
        whole = ops.Load(first.tensor, tuple(indices), fill=first.fill)
        return b.value(whole, Tile.of(self.tile.dtype, (*self.kept(), *axes)))

    def window(self, b: Builder, load: ops.Load) -> Value:
        self.loaded = self.loaded or self.load(b, load)
        offsets = self.group.offsets[load]
        slides = tuple(
            (self.within[x].name, offsets[x] - span.start, load.indices[x].steps)
            for x, span in self.spans.items()
        )
        coarse = tuple((fine, axis.name) for fine, axis in self.coarse.items())
        view = ops.Window(self.loaded, coarse, slides)
        window = b.value(
            view if load.tile.axes else ops.Extract(self.loaded, *slides[0][:2]), load.tile
        )
        return b.select(load.mask, window, load.fill or 0) if load.mask else window


def _late_starts(origin: Affine, ranges: ValueRanges) -> dict[Value, tuple[int, int]]:
    """The start and step of each counter that starts past 0, as over the interior of a grid."""
    spans = (ranges.spans[term] for term in origin.terms if term in ranges.spans)
    known = ((x.counter, constant_of(x.start), constant_of(x.step)) for x in spans)
    return {
        counter: (int(start), int(step))
        for counter, start, step in known
        if start and step and 0 < start <= WIDEST_SPAN and step > 1
    }
