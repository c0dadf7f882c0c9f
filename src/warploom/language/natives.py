"""Python's own functions inside a kernel.

They run as the kernel is traced. Those that make sense of run-time values have stand-ins here.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

from warploom.language import effects, operations, reports
from warploom.language.axes import RangeLoop, SpanLoop
from warploom.language.extents import as_integer
from warploom.language.iterators import OneShot, drained, unrolled
from warploom.language.objects import is_language
from warploom.language.promotion import WEAK_BOOL, WEAK_FLOAT, WEAK_INT, Element
from warploom.language.reads import Reads
from warploom.language.tensors import Tensor
from warploom.language.tiles import Axis, Tile, axes_of, convert, element_of
from warploom.language.tracer import refuse

_REFUSED = (input, breakpoint, eval, exec, globals, locals)
_ACCUMULATE = (sum, min, max, reduce, math.prod)


def call(reads: Reads, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Call a function that is not inlined: one of the language's, Python's or a library's."""
    if function is print:
        texts = (show(reads, drained(argument)) for argument in arguments)
        return reports.print_(*texts, **keywords)
    if any(function is refused for refused in _REFUSED) or (function is vars and not arguments):
        refuse(f"a kernel cannot call {function.__name__}", "name the values that it needs")
    is_ours = is_language(getattr(function, "__module__", ""))
    if is_ours or any(function is each for each in _ACCUMULATE):
        arguments = tuple(map(drained, arguments))
        keywords = {name: drained(argument) for name, argument in keywords.items()}
    if is_ours:
        _check_call(function, arguments, keywords)
        return function(*arguments, **keywords)
    is_extreme = function is min or function is max
    if is_extreme and len(arguments) == 1 and not effects.is_plain(arguments[0]):
        arguments = (tuple(call(reads, iter, arguments, {})),)
    stand_in = _STAND_INS.get(id(function))
    if stand_in and not keywords and (result := stand_in(*arguments)) is not NotImplemented:
        return result
    for argument in arguments:
        if isinstance(argument, range) and function is not len:
            unrolled(argument)
    result = effects.call(reads, function, *arguments, **keywords)
    is_new_iterator = isinstance(result, Iterator) and not isinstance(result, OneShot)
    return OneShot(result) if is_new_iterator and not reads.is_outside(result) else result


def show(reads: Reads, thing: object, style: str = "") -> str:
    """`format`, for tiles too."""
    text: str = effects.call(reads, reports.shown, thing, style)
    return text


def _check_call(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    if isinstance(function, type):
        refuse(f"a kernel cannot make a {function.__name__}", "use wl.zeros or wl.temporary")
    signature = inspect.signature(function)
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        name = function.__name__
        refuse(f"{name}: {error}", f"call it as {name}{inspect.Signature(parameters)}")


def _range(*bounds: Any) -> object:
    if not 1 <= len(bounds) <= 3 or not any(isinstance(bound, Tile) for bound in bounds):
        return NotImplemented
    complete = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return RangeLoop(*(Tile(as_integer(x, "a bound of range"), weak=True) for x in complete))


def _reversed(*arguments: Any) -> object:
    match arguments:
        case [range() as constant]:
            return constant[::-1]
        case [RangeLoop(start, stop, step)]:
            last = start - ((start - stop) // step + 1) * step
            return RangeLoop(last, start - step, -step)
        case [SpanLoop() as loop]:
            return reversed(loop)
    return NotImplemented


def _len(*arguments: Any) -> object:
    match arguments:
        case [Tensor() as tensor] if tensor.ndim:
            return tensor.shape[0]
    return NotImplemented


def _extreme(name: str, combine: Callable[[Any, Any], Tile], *arguments: Any) -> object:
    match arguments:
        case [Tile() as tile] | [Tile() as tile, Axis()] if axes_of(tile) and type(tile) is Tile:
            refuse(
                f"Python's {name} does not reduce a tile",
                f"use wl.{name}(tile, axis), or wl.{name}imum(a, b) for each pair of elements",
            )
    items = unrolled(arguments[0]) if len(arguments) == 1 else arguments
    return reduce(combine, items) if any(isinstance(x, Tile) for x in items) else NotImplemented


def _sum(*arguments: Any) -> object:
    if arguments and isinstance(arguments[0], Tile):
        refuse("Python's sum does not reduce a tile", "use wl.sum(tile, axis)")
    return NotImplemented


def _on_a_tile(function: Callable[[Tile], Tile], *arguments: Any) -> object:
    match arguments:
        case [Tile() as tile]:
            return function(tile)
    return NotImplemented


def _number(element: Element, scalar: Tile) -> Tile:
    if axes_of(scalar):
        refuse(f"{scalar} is not one number", "convert a tile with .astype()")
    if scalar._element == element:
        return scalar
    return Tile(convert(scalar, element.dtype), weak=True)


def _rounded(function: Callable[[Tile], Tile], tile: Tile) -> Tile:
    """A scalar gives an int, as in Python. A tile keeps its dtype, which has room for NaN."""
    return function(tile) if axes_of(tile) else _number(WEAK_INT, function(tile))


def _ceil(tile: Tile) -> Tile:
    if tile.dtype.is_float:
        return -_rounded(operations.floor, -tile)
    return _rounded(operations.ceil, tile)


def _truncated(tile: Tile) -> Tile:
    return operations.where(tile < 0, operations.ceil(tile), operations.floor(tile))


def _round(*arguments: Any) -> object:
    if len(arguments) == 2 and isinstance(arguments[0], Tile):
        refuse("round takes no number of digits for a tile", "write round(x * 100) / 100")
    return _on_a_tile(partial(_rounded, operations.round), *arguments)


def _on_two(function: Callable[[Any, Any], Tile], *arguments: Any) -> object:
    fits = len(arguments) == 2 and any(isinstance(x, Tile) for x in arguments)
    return function(*arguments) if fits else NotImplemented


def _as_float(operand: Any) -> Tile:
    element = element_of(operand).floating
    return Tile(convert(operand, element.dtype), element.weak)


_MATH = "sqrt exp exp2 expm1 log log2 log1p tanh erf sin cos isnan"
_ON_A_TILE: dict[object, Callable[[Tile], Tile]] = {
    bool: partial(_number, WEAK_BOOL),
    int: partial(_number, WEAK_INT),
    float: partial(_number, WEAK_FLOAT),
    math.floor: partial(_rounded, operations.floor),
    math.ceil: _ceil,
    math.trunc: partial(_rounded, _truncated),
    math.fabs: lambda tile: abs(_as_float(tile)),
    math.isinf: lambda tile: abs(_as_float(tile)) == math.inf,
    math.isfinite: lambda tile: abs(_as_float(tile)) < math.inf,
    math.atan: lambda tile: operations.atan2(tile, 1),
    **{getattr(math, name): getattr(operations, name) for name in _MATH.split()},
}
_STAND_INS: dict[int, Callable[..., object]] = {
    id(range): _range,
    id(reversed): _reversed,
    id(len): _len,
    id(sum): _sum,
    id(round): _round,
    id(math.atan2): partial(_on_two, operations.atan2),
    id(math.pow): partial(_on_two, lambda base, exponent: _as_float(base) ** exponent),
    id(min): partial(_extreme, "min", operations.minimum),
    id(max): partial(_extreme, "max", operations.maximum),
    **{id(function): partial(_on_a_tile, stand_in) for function, stand_in in _ON_A_TILE.items()},
}
