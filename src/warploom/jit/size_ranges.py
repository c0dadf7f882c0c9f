"""The ranges among a call's arguments, and one call for each different thing that they lead to.

A range is cut into runs whose sizes have one class and the same power-of-two divisor. A run of
each range makes a box. The divisors fix the facts that depend on them, and all else that selects
code is a threshold on a size or on a product of sizes. So if the lowest and highest corners of a
box agree, all of it does. If they do not, as along a `whole` axis, it is halved.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from itertools import product
from math import gcd, prod
from typing import Any, TypeVar

from warploom.errors import ArgumentError, WarploomError
from warploom.ir.dtypes import int64
from warploom.jit.arguments import Spec, spec
from warploom.jit.size_classes import LINE, class_end

MOST_BOXES = 50_000
_ONE_OBJECT = "where two sizes are always equal, give both the same range object"

Point = tuple[int, ...]
Box = tuple[range, ...]
Outcome = TypeVar("Outcome", bound=Hashable)


class SizeRanges:
    """Arguments in which a spec's size, a stride or a number may be a range."""

    def __init__(self, arguments: dict[str, Any], constants: Sequence[str] = ()) -> None:
        """A range that is given for one of the `constants` is a value like any other."""
        self._arguments, self._constants = arguments, constants
        self._ranges: dict[int, range] = {}
        self._moduli: dict[int, int] = {}
        """By a range's id, the largest divisor of it that can change a fact or a rounded size."""
        for name, value in arguments.items():
            if isinstance(value, Spec):
                for dimension, size in enumerate(value.shape):
                    self._add(name, size, LINE // gcd(LINE, _divisor_of_stride(value, dimension)))
                for stride in value.strides or ():
                    self._add(name, stride, LINE)
            elif name not in constants:
                self._add(name, value, 1)

    def _add(self, name: str, sizes: object, modulus: int) -> None:
        if not isinstance(sizes, range):
            return
        if not sizes:
            hint = "a range stops before its end, so range(1, 9) is the sizes from 1 to 8"
            raise ArgumentError(f"{name} has the empty {sizes}", hint=hint)
        if not all(int64.bounds[0] <= end <= int64.bounds[1] for end in (sizes[0], sizes[-1])):
            raise ArgumentError(f"{name} has {sizes}, which goes beyond int64")
        self._ranges[id(sizes)] = sizes
        self._moduli[id(sizes)] = max(modulus, self._moduli.get(id(sizes), 1))

    def at(self, point: Point) -> dict[str, Any]:
        """The arguments, with one number for each range."""
        numbers = dict(zip(self._ranges, point, strict=True))

        def fixed(value: Any) -> Any:
            if isinstance(value, Spec):
                strides = value.strides and map(fixed, value.strides)
                return spec(map(fixed, value.shape), value.dtype, strides)
            return numbers[id(value)] if isinstance(value, range) else value

        return {
            name: value if name in self._constants else fixed(value)
            for name, value in self._arguments.items()
        }

    def first(self) -> dict[str, Any]:
        return self.at(tuple(sizes[0] for sizes in self._ranges.values()))

    def outcomes(self, select: Callable[[dict[str, Any]], Outcome]) -> list[Outcome]:
        """All that `select` gives for any sizes in the ranges, each once."""

        @cache
        def outcome(point: Point) -> Outcome:
            try:
                return select(self.at(point))
            except WarploomError as error:
                raise self._placed(error, point) from None

        found: dict[Outcome, None] = {}
        pending = [*self._boxes()][::-1]
        while pending:
            box = pending.pop()
            low, high = tuple(run[0] for run in box), tuple(run[-1] for run in box)
            if outcome(low) == outcome(high):
                found[outcome(low)] = None
                continue
            # Raise the sizes one by one, and cut along the first that makes a difference.
            corners = (high[: n + 1] + low[n + 1 :] for n in range(len(box)))
            cut = next(n for n, corner in enumerate(corners) if outcome(corner) != outcome(low))
            half = len(box[cut]) // 2
            pending += [
                (*box[:cut], x, *box[cut + 1 :]) for x in (box[cut][half:], box[cut][:half])
            ]
        return list(found)

    def _boxes(self) -> Iterator[Box]:
        runs = [[*_runs(sizes, self._moduli[key])] for key, sizes in self._ranges.items()]
        if (count := prod(map(len, runs))) > MOST_BOXES:
            shown = " and ".join(map(str, self._ranges.values()))
            hint = "narrow a range or give it a step, and precompile in several calls"
            raise ArgumentError(
                f"the sizes of {shown} make {count:,} classes, and the limit is {MOST_BOXES:,}",
                hint=_ONE_OBJECT if self._has_equal_ranges else hint,
            )
        return product(*runs)

    @property
    def _has_equal_ranges(self) -> bool:
        return len(set(self._ranges.values())) < len(self._ranges)

    def _placed(self, error: WarploomError, point: Point) -> WarploomError:
        """The error, saying which sizes it is for."""
        pairs = zip(self._ranges.values(), point, strict=True)
        if not (place := ", ".join(f"{size} of {sizes}" for sizes, size in pairs)):
            return error
        is_mistaken = self._has_equal_ranges and len(set(point)) > 1
        hint = _ONE_OBJECT if is_mistaken and isinstance(error, ArgumentError) else error.hint
        return type(error)(f"{error.message} (at {place})", error.location, hint, error.source)


def _divisor_of_stride(array: Spec, dimension: int) -> int:
    """A number that divides the stride, whatever the ranges are."""
    factors = array.shape[dimension + 1 :] if array.strides is None else [array.strides[dimension]]
    return prod(factor for factor in factors if isinstance(factor, int)) or 1


def _runs(sizes: range, modulus: int) -> Iterator[range]:
    """Rising parts of a range, each within one class and with one greatest divisor of `modulus`."""
    rest = sizes if sizes.step > 0 else sizes[::-1]
    while rest:
        count = (class_end(rest[0]) - rest[0]) // rest.step + 1
        members, rest, seen = rest[:count], rest[count:], set()
        for place, size in enumerate(members[:modulus]):
            if (divisor := gcd(size, modulus)) not in seen:
                seen.add(divisor)
                period = min(2 * divisor, modulus)
                yield members[place :: period // gcd(period, members.step)]
