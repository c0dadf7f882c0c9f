"""The functions on tiles: making them, element-wise maths and `dot`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from warploom import ir
from warploom.ir import DType, Value, ops
from warploom.ir.dtypes import FP8_LARGEST, bfloat16, bool_, float32, int32, int64
from warploom.language.promotion import promote
from warploom.language.tiles import (
    Axis,
    Operand,
    Tile,
    arithmetic,
    as_axis,
    as_dtype,
    axes_of,
    compute,
    convert,
    describe,
    element_of,
)
from warploom.language.tracer import active, refuse

Axes = Axis | Sequence[Axis]


def full(axes: Axes, value: Operand, dtype: DType | None = None) -> Tile:
    """A tile over `axes` that repeats `value`. A Python float gives float32 by default."""
    dtype = element_of(value).strong.dtype if dtype is None else as_dtype(dtype)
    like = ir.Tile.of(dtype, as_axes(axes))
    if not set(axes_of(value)) <= set(like.axes):
        refuse(f"the value is {value}, which has an axis that wl.full is not given", "add it")
    return Tile(active().builder.broadcast(convert(value, dtype), like))


def zeros(axes: Axes, dtype: DType = float32) -> Tile:
    """A tile of zeros over `axes`."""
    return full(axes, 0, dtype)


def index(axis: Axis) -> Tile:
    """The int64 positions of an axis's current tile, counted from the start of the tensor."""
    as_axis(axis)
    return Tile(convert(axis, int64))


def where(condition: Operand, a: Operand, b: Operand) -> Tile:
    """`a` where the condition holds, and `b` elsewhere. Both are computed."""
    mask, element = as_mask(condition), promote(element_of(a), element_of(b))
    chosen_from = {element_of(x) for x in (a, b) if isinstance(x, Tile) or x != 0}
    if len(chosen_from) == 1 and (only := chosen_from.pop()).dtype in FP8_LARGEST:
        element = only  # A masked operand of a dot stays fp8.
    if not element_of(condition).weak:
        element = element.strong
    chosen = active().builder.select(mask, convert(a, element.dtype), convert(b, element.dtype))
    return Tile(chosen, element.weak)


def maximum(a: Operand, b: Operand) -> Tile:
    """The greater of each pair of elements, or NaN if either is."""
    return arithmetic("max", a, b)


def minimum(a: Operand, b: Operand) -> Tile:
    """The lesser of each pair of elements, or NaN if either is."""
    return arithmetic("min", a, b)


def abs(tile: Operand) -> Tile:
    """The magnitude of each element."""
    return tile.__abs__() if isinstance(tile, Tile) else arithmetic("abs", tile)


def clamp(tile: Operand, min: Operand | None = None, max: Operand | None = None) -> Tile:
    """Each element, raised to `min` and then lowered to `max`. NaN goes through."""
    active().clamps.add(active().builder.location)
    if min is not None:
        tile = maximum(tile, min)
        return tile if max is None else minimum(tile, max)
    if max is None:
        refuse("clamp has no bound", "give it min, max or both")
    return minimum(tile, max)


def floor(tile: Operand) -> Tile:
    """Each element rounded down, in its own dtype."""
    return _rounded("floor", tile)


def ceil(tile: Operand) -> Tile:
    """Each element rounded up, in its own dtype."""
    return -floor(-tile) if element_of(tile).dtype.is_float else floor(tile)


def round(tile: Operand) -> Tile:
    """Each element rounded to the nearest integer, in its own dtype. Halves go to the even one."""
    return _rounded("round", tile)


def isnan(tile: Operand) -> Tile:
    """Whether each element is NaN."""
    return compute("ne", promote(element_of(tile)), tile, tile)


def exp(tile: Operand) -> Tile:
    """e to the power of each element."""
    return _floating("exp", tile)


def exp2(tile: Operand) -> Tile:
    """2 to the power of each element."""
    return _floating("exp2", tile)


def expm1(tile: Operand) -> Tile:
    """`exp(tile) - 1`, which stays accurate near 0."""
    return _floating("expm1", tile)


def log2(tile: Operand) -> Tile:
    """The logarithm of each element to base 2."""
    return _floating("log2", tile)


def log1p(tile: Operand) -> Tile:
    """`log(1 + tile)`, which stays accurate near 0."""
    return _floating("log1p", tile)


def log(tile: Operand) -> Tile:
    """The natural logarithm of each element."""
    return _floating("log", tile)


def sqrt(tile: Operand) -> Tile:
    """The square root of each element."""
    return _floating("sqrt", tile)


def rsqrt(tile: Operand) -> Tile:
    """One over the square root of each element."""
    return _floating("rsqrt", tile)


def tanh(tile: Operand, precision: Literal["full", "fast"] = "full") -> Tile:
    """The hyperbolic tangent of each element.

    With `"fast"`, up to float32 it may be the chip's one instruction, which gives 11 bits.
    """
    _require_precision(precision, "fast")
    return _floating("fasttanh" if precision == "fast" else "tanh", tile)


def sigmoid(tile: Operand) -> Tile:
    """`1 / (1 + exp(-tile))`."""
    return _floating("sigmoid", tile)


def erf(tile: Operand) -> Tile:
    """The error function of each element."""
    return _floating("erf", tile)


def sin(tile: Operand) -> Tile:
    """The sine of each element, in radians."""
    return _floating("sin", tile)


def cos(tile: Operand) -> Tile:
    """The cosine of each element, in radians."""
    return _floating("cos", tile)


def atan2(y: Operand, x: Operand) -> Tile:
    """The angle of each point (x, y), from -pi to pi."""
    return compute("atan2", promote(element_of(y), element_of(x)).floating, y, x)


def dot(a: Tile, b: Tile, axis: Axis, precision: Literal["full", "tf32", "fast"] = "full") -> Tile:
    """The sum of `a * b` along `axis`. Other axes that both have are batch axes.

    It gives float32, but int32 for 8-bit integers and float64 for float64. With `"tf32"`,
    float32 operands may be rounded to 10 bits of mantissa, for the sake of tensor cores. With
    `"fast"`, sums of fp8 products may stay in the tensor cores' accumulator of about 14 bits.
    """
    contracted, dtype = as_axis(axis), promote(element_of(a), element_of(b)).dtype
    _require_precision(precision, "tf32", "fast")
    for side, operand in ("first", a), ("second", b):
        if contracted not in axes_of(operand):
            refuse(
                f"dot contracts {contracted.name}, but its {side} operand is {describe(operand)}",
                f"index both operands with {contracted.name}",
            )
    if dtype == bool_:
        refuse("dot does not take bool", "convert the operands with .astype(wl.int8)")
    are_fp8 = a.dtype in FP8_LARGEST and b.dtype in FP8_LARGEST
    if a.dtype.is_narrow and b.dtype.is_narrow:
        dtype = bfloat16  # It holds them all.
    first, second = (convert(x, x.dtype if are_fp8 else dtype) for x in (a, b))
    op = ops.Dot(first, second, contracted.name)
    if (precision == "tf32" and dtype == float32) or (precision == "fast" and are_fp8):
        op.precision = precision
    narrow = float32 if dtype.is_float else int32
    result = ir.Tile.of(narrow if dtype.bits < 32 else dtype, axes_of(a) + axes_of(b))
    return Tile(active().builder.value(op, result.without(contracted.name)))


def as_mask(condition: object) -> Value:
    if element_of(condition).dtype != bool_:
        refuse(f"a condition must be bool, not {describe(condition)}", "compare it, as in x != 0")
    return convert(condition, bool_)


def _require_precision(precision: object, *others: str) -> None:
    if not isinstance(precision, str) or precision not in ("full", *others):
        choices = " or ".join(f'"{name}"' for name in ("full", *others))
        refuse(f"there is no precision {describe(precision)}", f"use {choices}")


def _rounded(function: str, tile: Operand) -> Tile:
    element = promote(element_of(tile))
    if element.dtype.is_float:
        return compute(function, element, tile)
    return Tile(convert(tile, element.dtype), element.weak)


def _floating(function: str, tile: Operand) -> Tile:
    return compute(function, element_of(tile).floating, tile)


def as_axes(axes: object) -> list[ir.Axis]:
    found = [as_axis(axis) for axis in (axes if isinstance(axes, tuple | list) else [axes])]
    if len(set(found)) < len(found):
        refuse("an axis is given twice", "make a second axis of that extent with wl.whole")
    return found
