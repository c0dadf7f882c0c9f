"""Index expressions as sums of terms."""

from __future__ import annotations

from dataclasses import dataclass, field

from warploom.ir import Axis, Builder, Value, ops
from warploom.ir.dtypes import int64


@dataclass(frozen=True)
class Affine:
    """`constant + Σ factor * iota(axis) + Σ factor * value`, where the values are opaque."""

    constant: int = 0
    steps: dict[Axis, int] = field(default_factory=dict)
    terms: dict[Value, int] = field(default_factory=dict)

    def __add__(self, other: Affine) -> Affine:
        steps = {a: self.steps.get(a, 0) + other.steps.get(a, 0) for a in self.steps | other.steps}
        terms = {v: self.terms.get(v, 0) + other.terms.get(v, 0) for v in self.terms | other.terms}
        return Affine(
            self.constant + other.constant,
            {axis: step for axis, step in steps.items() if step},
            {value: factor for value, factor in terms.items() if factor},
        )

    def __mul__(self, factor: int) -> Affine:
        if not factor:
            return Affine()
        return Affine(
            self.constant * factor,
            {axis: step * factor for axis, step in self.steps.items()},
            {value: own * factor for value, own in self.terms.items()},
        )

    def __sub__(self, other: Affine) -> Affine:
        return self + other * -1

    @property
    def is_constant(self) -> bool:
        return not self.steps and not self.terms

    @property
    def is_regular(self) -> bool:
        """Whether it varies along its axes by its steps alone."""
        return not any(value.axes for value in self.terms)

    @property
    def origin(self) -> Affine:
        """Its value where every iota is 0."""
        return Affine(self.constant, {}, self.terms)

    @property
    def highest(self) -> Affine:
        """Its greatest value over the positions of its axes."""
        reach = sum(max(step, 0) * (axis.size - 1) for axis, step in self.steps.items())
        return self.origin + Affine(reach)

    def build(self, builder: Builder) -> Value:
        """The ops that compute it, with the scalars summed first."""
        parts = [(builder.iota(axis), step) for axis, step in self.steps.items()]
        total = builder.constant(self.constant)
        for value, factor in sorted([*self.terms.items(), *parts], key=lambda t: len(t[0].axes)):
            combine = builder.sub if factor < 0 else builder.add
            total = combine(total, builder.mul(value, abs(factor)))
        return total


def affine(value: Value, known: dict[Value, Affine] | None = None) -> Affine:
    """An int64 value as a sum, looking through additions and multiplications by constants."""
    known = {} if known is None else known
    if value not in known:
        known[value] = _decomposed(value, known) or Affine(terms={value: 1})
    return known[value]


def _decomposed(value: Value, known: dict[Value, Affine]) -> Affine | None:
    if value.dtype != int64:
        return None
    match value.op:
        case ops.Constant(value=number):
            return Affine(int(number))
        case ops.Iota(pattern=()):
            return Affine(steps={value.axes[0]: 1})
        case ops.Broadcast(tile=tile):
            return affine(tile, known)
        case ops.Apply("neg", (a,)):
            return affine(a, known) * -1
        case ops.Apply("add", (a, b)):
            return affine(a, known) + affine(b, known)
        case ops.Apply("sub", (a, b)):
            return affine(a, known) - affine(b, known)
        case ops.Apply("mul", (a, b)):
            left, right = affine(a, known), affine(b, known)
            if left.is_constant or right.is_constant:
                return right * left.constant if left.is_constant else left * right.constant
    return None


def shortfall(comparison: Value) -> Affine | None:
    """For an int64 `<` or `<=`, the sum that is negative exactly where it holds."""
    match comparison.op:
        case ops.Apply("lt" | "le" as function, (a, b)) if a.dtype == int64:
            difference = affine(a) - affine(b) - Affine(int(function == "le"))
            return difference if abs(difference.constant) < 2**62 else None
    return None


def conjuncts(mask: Value | None) -> list[Value]:
    """The masks that a mask is the conjunction of."""
    match mask.op if mask else None:
        case ops.Apply("and", (a, b)):
            return conjuncts(a) + conjuncts(b)
        case ops.Broadcast(tile=tile):
            return conjuncts(tile)
    return [mask] if mask else []
