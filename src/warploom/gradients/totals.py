"""How the sums into a gradient start from zero, and how they can be the same in every run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from warploom.gradients.footprints import Box, Footprints, union
from warploom.gradients.graph import Axes, Graph, Repeat, Write, axes_of
from warploom.gradients.linear import Linear, wide
from warploom.gradients.storage import Storage
from warploom.ir import DType, Value, ops
from warploom.ir.dtypes import float64, int32, int64

Steps = list[list[Write] | Repeat]
_UNIT = 2.0**32
"""What an element's greatest term counts as in fixed point. That leaves room for 2**31 terms."""


def writes_in(steps: Steps) -> Iterator[Write]:
    for step in steps:
        yield from writes_in(step.steps) if isinstance(step, Repeat) else step


class Totals:
    """For the tensors that the sweep only adds to."""

    def __init__(self, lin: Linear, footprints: Footprints, storage: Storage) -> None:
        self.graph, self.lin, self.footprints, self.storage = lin.graph, lin, footprints, storage
        self.before: list[Write] = []
        self.after: list[Write] = []

    def cover(self, writes: list[Write]) -> Box | None:
        """The elements that some writes reach, if that is a box and they reach each just once."""
        boxes = [box for x in writes if (box := self.footprints.box(x.indices, x.axes)) is not None]
        return union(boxes) if writes and len(boxes) == len(writes) else None

    def start(self, tensor: Value, writes: list[Write], cover: Box | None) -> None:
        """Make the writes plain stores if they have a cover, and else sums in float32 or wider."""
        g = self.graph
        g.location = writes[0].location if writes else g.location
        if cover is not None:
            for write in writes:
                write.adds = False
            self._zero_around(tensor, cover)
        elif tensor.dtype.bits >= 32 or not writes:
            self.before.append(fill(g, tensor))
        else:
            total = g.temporary(tensor.hint, wide(tensor.dtype), g.shape(tensor), zeroed=True)
            factor, indices = self._take_factor(writes), g.everywhere(tensor)
            for write in writes:
                write.tensor = total
            summed = g.load(total, indices)
            self.after.append(g.write(tensor, indices, g.mul(summed, g.cast(factor, summed.dtype))))

    def _take_factor(self, writes: list[Write]) -> Value:
        """Remove the scalar that all terms are multiplied by, if it is known on the host."""
        g, parts = self.graph, [self.lin.split(write.value) for write in writes]
        factor = parts[0][1]
        if any(own is not factor for _, own in parts) or not g.is_on_host(factor):
            return g.constant(1.0, factor.dtype)
        for write, (tile, _) in zip(writes, parts, strict=True):
            write.value = g.spread(tile, write.axes)
        return factor

    def _zero_around(self, tensor: Value, cover: Box) -> None:
        g, footprints = self.graph, self.footprints
        for number, (run, size) in enumerate(zip(cover, g.shape(tensor), strict=True)):
            sides = (
                [] if (-run.first).at_least(0) else [(g.constant(0), footprints.value(run.first))]
            )
            if not (run.stop - footprints.form(size)).at_least(0):
                sides.append((g.apply("max", footprints.value(run.stop), 0), size))
            for start, stop in sides:
                extent = g.sub(g.apply("min", stop, size), start)
                indices = g.everywhere(tensor)
                indices[number] = g.add(start, g.along(number, extent))
                zero = g.spread(g.constant(0, tensor.dtype), axes_of(*indices))
                self.before.append(g.write(tensor, indices, zero))

    # Sums that are the same in every run

    def in_a_fixed_order(self, steps: Steps, given: Axes = frozenset()) -> Steps:
        """Each sum runs by itself. One whose terms may meet in an element is made in integers."""
        found: Steps = []
        for step in steps:
            if isinstance(step, Repeat):
                step.steps = self.in_a_fixed_order(step.steps, given | {step.axis})
                found.append(step)
                continue
            first, later = list[Write](), Steps()
            for write in step:
                self.graph.location = write.location
                is_alone = sum(x.tensor is write.tensor for x in step) == 1
                is_exact = self.footprints.box(write.indices, write.axes, given) is not None
                if not write.adds or (is_alone and is_exact):
                    first.append(write)
                    continue
                first += self._set_aside(write, given)
                later += [[write]] if is_exact else self._in_fixed_point(write)
            found += [first] * bool(first) + later
        return found

    def _set_aside(self, write: Write, given: Axes) -> Iterable[Write]:
        """Terms that take a reduction are computed once, beside the other gradients."""
        g = self.graph
        sources = g.upstream([write.value], g.obtained_from)
        is_costly = any(isinstance(x.op, ops.Dot | ops.Reduce) for x in sources)
        if is_costly and (made := self.storage.temporary(write.value, given)):
            yield g.write(*made, write.value)
            write.value = g.load(*made, axes=write.axes)

    def _in_fixed_point(self, write: Write) -> Steps:
        """Find each element's greatest term, and count the terms in small parts of that."""
        g, tensor, indices, dtype = self.graph, write.tensor, write.indices, write.value.dtype
        bits: DType = int64 if dtype == float64 else int32
        shape, each, given = g.shape(tensor), g.everywhere(tensor), write.axes
        peaks = g.temporary("peaks", bits, shape, zeroed=False)
        limbs = [g.temporary("sums", int64, shape, zeroed=False) for _ in range(dtype.bits // 32)]
        greatest = g.write(
            peaks, indices, g.apply("bitcast", g.apply("abs", write.value), dtype=bits)
        )
        greatest.greatest = True

        def peak(at: Iterable[Value]) -> Value:
            return g.cast(g.apply("bitcast", g.load(peaks, [*at]), dtype=dtype), float64)

        rest, sums = g.apply("div", g.cast(write.value, float64), peak(indices)), []
        for limb in limbs:
            rest = g.mul(rest, _UNIT)
            digit = g.apply("round", rest)
            sums.append(g.write(limb, indices, g.spread(g.cast(digit, int64), given), adds=True))
            rest = g.sub(rest, digit)
        total = g.constant(0.0, float64)
        for limb in reversed(limbs):
            total = g.mul(g.add(total, g.cast(g.load(limb, each), float64)), 1 / _UNIT)
        write.indices, write.value = tuple(each), g.cast(g.mul(total, peak(each)), dtype)
        return [[fill(g, x) for x in (peaks, *limbs)], [greatest], sums, [write]]


def fill(g: Graph, tensor: Value) -> Write:
    indices = g.everywhere(tensor)
    return g.write(tensor, indices, g.spread(g.constant(0, tensor.dtype), axes_of(*indices)))
