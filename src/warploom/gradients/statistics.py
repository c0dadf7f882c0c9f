"""The small tensors that a forward kernel saves for its backward kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from warploom.ir import DType, Value, ops
from warploom.ir.dtypes import int64

GRADIENT = "grad_"
"""What the name of a gradient's parameter starts with."""
MOST_SAVED = 4
SAVED = tuple(f"saved_{number}" for number in range(MOST_SAVED))

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg")
} | {"min": min, "max": max}


class Statistic(NamedTuple):
    dtype: DType
    bounds: tuple[tuple[Value, Value], ...]
    """The start and the stop of the loop behind each dimension."""

    def shape(self, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        """For a call's arguments by name. Their sizes may be symbolic."""

        def evaluate(value: Value) -> Any:
            match value.op:
                case ops.Constant(number):
                    return number
                case ops.Size(tensor, dimension):
                    return arguments[tensor.hint].shape[dimension]
                case ops.Apply(function, operands):
                    return _FUNCTIONS[function](*map(evaluate, operands))
            return arguments[value.hint]

        return tuple(max(evaluate(stop) - evaluate(start), 0) for start, stop in self.bounds)


class Saving(NamedTuple):
    statistics: tuple[Statistic, ...]
    reads: frozenset[str]
    """The kernel's own tensors whose data its backward kernel may read."""


def is_plain(value: Value, parameters: tuple[Value, ...]) -> bool:
    """Whether `Statistic.shape` can work out a bound."""
    match value.op:
        case ops.Apply(function, operands):
            return function in _FUNCTIONS and all(is_plain(x, parameters) for x in operands)
        case ops.Size(tensor, _):
            return tensor in parameters
    return value.dtype == int64 and (value in parameters or isinstance(value.op, ops.Constant))
