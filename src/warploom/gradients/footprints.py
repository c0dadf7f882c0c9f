"""Which elements a write reaches, so that a gradient needs no zeros and no atomics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from warploom.gradients.graph import Axes, Graph, Position, axes_of
from warploom.ir import Value, ops
from warploom.ir.dtypes import int64
from warploom.ir.memo import Memo, Recursion, each
from warploom.language.meaning.polynomials import ONE, Atom, Polynomial


class Run(NamedTuple):
    """`length` indices along one dimension, from `first` on and `step` apart."""

    first: Polynomial
    length: Polynomial
    step: int = 1

    @property
    def stop(self) -> Polynomial:
        """One past the last."""
        return self.first + (self.length - ONE) * Polynomial.of(self.step) + ONE

    def misses(self, other: Run) -> bool:
        gap = (self.first - other.first).constant
        if self.step == other.step and gap is not None and gap % self.step:
            return True
        return (other.first - self.stop).at_least(0) or (self.first - other.stop).at_least(0)


Box = tuple[Run, ...]


class Footprints:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.form = graph, Memo(self._form)
        self._values: dict[Atom, Value] = {}

    def _form(self, value: Value) -> Recursion[Value, Polynomial]:
        match value.op:
            case ops.Constant(number) if value.dtype == int64:
                return Polynomial.of(int(number))
            case ops.Broadcast(tile):
                return (yield tile)
            case ops.Apply("add" | "sub" | "mul" | "neg" as function, operands):
                forms = yield from each(operands)
                form: Polynomial = getattr(Polynomial, f"__{function}__")(*forms)
                if form.is_small and value.dtype == int64:
                    return form
        atom = Atom(nonnegative=isinstance(value.op, ops.Size | Position))
        self._values[atom] = value
        return Polynomial.of(atom)

    def value(self, form: Polynomial) -> Value:
        g = self.graph
        total = g.constant(0)
        for monomial, factor in sorted(form.terms, key=lambda x: [y.number for y in x[0]]):
            term = g.constant(factor)
            for atom in monomial:
                term = g.mul(term, self._values[atom])
            total = g.add(total, term)
        return total

    def run(self, index: Value, given: Axes = frozenset()) -> Run | None:
        """The values of an index, if it takes each once and they are evenly spaced."""
        g, rest, digits = self.graph, self.form(index), {}
        for axis in axes_of(index) - given:
            atom, extent = self.form(g.position(axis)).atom, g.spans[axis].extent
            if not atom or not (parts := rest.split(atom)) or not g.is_on_host(extent, given):
                return None
            digits[parts[0]], rest = self.form(extent), parts[1]
        atoms = (self._values[atom] for form in (rest, *digits) for atom in form.atoms)
        if not all(g.is_on_host(atom, given) for atom in atoms):
            return None
        step = min((n for x in digits if (n := x.constant or 0) > 0), default=1)
        count, left = ONE, len(axes_of(index) - given)
        while (extent_form := digits.pop(count * Polynomial.of(step), None)) is not None:
            count, left = count * extent_form, left - 1
        return None if left else Run(rest, count, step)

    def box(self, indices: Sequence[Value], axes: Axes, given: Axes = frozenset()) -> Box | None:
        """All that an access reaches, if each position of its axes has an element of its own."""
        runs = [run for index in indices if (run := self.run(index, given))]
        named = sorted(axis for index in indices for axis in axes_of(index) - given)
        return tuple(runs) if len(runs) == len(indices) and named == sorted(axes - given) else None

    def may_meet(self, a: Sequence[Value], b: Sequence[Value]) -> bool:
        pairs = ((self.run(x), self.run(y)) for x, y in zip(a, b, strict=True))
        return not any(x and y and x.misses(y) for x, y in pairs)


def union(boxes: Sequence[Box]) -> Box | None:
    """The box without gaps that some boxes make up, if no two of them meet."""
    left = [*boxes]
    for number in reversed(range(len(left[0]))):
        rows: dict[Box, list[Run]] = {}
        for box in left:
            rows.setdefault(box[:number] + box[number + 1 :], []).append(box[number])
        joined = {key: run for key, runs in rows.items() if (run := _joined(runs))}
        if len(joined) < len(rows):
            return None
        left = [(*key[:number], run, *key[number:]) for key, run in joined.items()]
    return left[0] if len(left) == 1 else None


def _joined(runs: list[Run]) -> Run | None:
    """Runs that interleave, or that follow one another, as one."""
    for first in runs:
        step = Polynomial.of(first.step)
        woven = {first._replace(first=first.first + Polynomial.of(i)) for i in range(len(runs))}
        if len(runs) == first.step and woven == set(runs):
            return Run(first.first, first.length * step)
        later, whole = {run.first: run for run in runs if run is not first and run.step == 1}, first
        for _ in runs[1:]:
            if not (following := later.pop(whole.stop, None)):
                break
            # A negative length between two others would let those overlap.
            if later and not following.length.at_least(0) and len({x.length for x in runs}) > 1:
                break
            whole = Run(whole.first, whole.length + following.length)
        else:
            if first.step == 1:
                return whole
    return None
