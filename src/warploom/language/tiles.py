"""Tiles and axes as a kernel sees them, and Python's operators on them."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeAlias

import numpy as np

from warploom import ir
from warploom.ir import DType, Value, ops
from warploom.ir.arithmetic import FUNCTIONS, Number
from warploom.ir.dtypes import (
    FP8_LARGEST,
    bool_,
    float4_e2m1fn,
    float16,
    float32,
    float64,
    int64,
    uint8,
    uint64,
)
from warploom.language.narrowing import is_known_before_launch, narrowed
from warploom.language.promotion import WEAK_BOOL, WEAK_FLOAT, WEAK_INT, Element, is_half, promote
from warploom.language.tracer import Dimension, active, refuse

Operand: TypeAlias = "Tile | float"
"""A tile, an axis or a Python number."""
Scalar: TypeAlias = Any
"""A run-time number that mixes with tiles as a Python number does."""

_LONGEST_EXPANDED_POWER = 16
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_SYMBOLS = {"sub": "-", "neg": "-", "floordiv": "//", "mod": "%", "shl": "<<", "shr": ">>"}
_SYMBOLS |= {"and": "&", "or": "|", "xor": "^", "not": "~"}


def _both_ways(function: str) -> tuple[Callable[[Tile, Operand], Tile], ...]:
    return (lambda a, b: arithmetic(function, a, b)), (lambda a, b: arithmetic(function, b, a))


class Tile:
    """A set of axes and a dtype, with an element at each position. A scalar has no axes.

    Python's operators work element by element, and operands broadcast by axis.
    """

    __array_ufunc__ = None  # NumPy's scalars then leave mixed arithmetic to this class.

    def __init__(self, value: Value, weak: bool = False, measures: Dimension | None = None):
        self._value, self._block = value, active().builder.block
        self._element = Element(value.dtype, weak)
        self._measures = measures

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self._element.dtype

    def astype(self, dtype: DType) -> Tile:
        """Convert each element. A float becomes an integer by truncation. That saturates, as does
        rounding to fp8."""
        return Tile(_cast(self._read(), as_dtype(dtype)))

    def bitcast(self, dtype: DType) -> Tile:
        """Read each element's bits as another dtype of the same width. fp4 takes the low four."""
        if bool_ in (self.dtype, as_dtype(dtype)) or self.dtype.bits != dtype.bits:
            refuse(
                f"cannot bitcast {self.dtype} to {dtype}",
                "both must be numbers of one width; .astype() converts values",
            )
        builder, bits = active().builder, self._read()
        if dtype == float4_e2m1fn:
            bits = builder.apply("and", builder.apply("bitcast", bits, dtype=uint8), 15)
        return Tile(builder.apply("bitcast", bits, dtype=dtype))

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("div")
    __floordiv__, __rfloordiv__ = _both_ways("floordiv")
    __mod__, __rmod__ = _both_ways("mod")
    __and__, __rand__ = _both_ways("and")
    __or__, __ror__ = _both_ways("or")
    __xor__, __rxor__ = _both_ways("xor")
    __lshift__, __rlshift__ = _both_ways("shl")
    __rshift__, __rrshift__ = _both_ways("shr")

    def __pow__(self, exponent: Operand) -> Tile:
        return _power(self, exponent)

    def __rpow__(self, base: Operand) -> Tile:
        return _power(base, self)

    def __divmod__(self, other: Operand) -> tuple[Tile, Tile]:
        return self // other, self % other

    def __rdivmod__(self, other: Operand) -> tuple[Tile, Tile]:
        return arithmetic("floordiv", other, self), arithmetic("mod", other, self)

    def __neg__(self) -> Tile:
        return arithmetic("neg", self)

    def __pos__(self) -> Tile:
        return self

    def __abs__(self) -> Tile:
        return self if self.dtype == bool_ else arithmetic("abs", self)

    def __invert__(self) -> Tile:
        return arithmetic("not", self)

    def __lt__(self, other: Operand) -> Tile:
        return _compare("lt", self, other)

    def __le__(self, other: Operand) -> Tile:
        return _compare("le", self, other)

    def __gt__(self, other: Operand) -> Tile:
        return _compare("lt", other, self)

    def __ge__(self, other: Operand) -> Tile:
        return _compare("le", other, self)

    def __eq__(self, other: Operand) -> Tile:  # type: ignore[override]
        return _compare("eq", self, other)

    def __ne__(self, other: Operand) -> Tile:  # type: ignore[override]
        return _compare("ne", self, other)

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        self._refuse_as_constant()

    def __index__(self) -> int:
        self._refuse_as_constant()

    def __repr__(self) -> str:
        names = ", ".join(axis.name for axis in self._axes())
        article = "an" if self.dtype.kind == "int" else "a"
        return f"{article} {self.dtype} {f'tile over ({names})' if names else 'scalar'}"

    def _refuse_as_constant(self) -> NoReturn:
        refuse(
            f"this needs a compile-time value, and {self} is known only at run time",
            "use a wl.Const parameter, or loop over tuple(range(n)) to unroll",
        )

    def _axes(self) -> tuple[ir.Axis, ...]:
        return self._value.axes

    def _read(self) -> Value:
        if not active().is_open(self._block):
            refuse(
                f"{self} is used outside the loop or branch that made it",
                "assign it to a variable that is set before the loop, or store it to a tensor",
            )
        return self._value


class Axis(Tile):
    """A named run of positions. As an index it selects them, and in arithmetic it is them."""

    def __init__(
        self,
        declaration: ops.TileSize | ops.Whole,
        start: Value | int,
        stop: Value,
        source: Dimension | None,
    ) -> None:
        self._declaration, self._start, self._stop, self._source = declaration, start, stop, source
        self._block, self._element, self._measures = active().builder.block, Element(int64), None
        declaration.axis = active().declare_axis("_axis")
        self._name_is_final = False

    @property
    def start(self) -> Scalar:
        """The first position of the current tile."""
        return Tile(self._origin(), weak=True)

    @property
    def stop(self) -> Scalar:
        """One past the last position of the current tile."""
        builder, start, stop = active().builder, self._origin(), self._stop
        if isinstance(self._declaration, ops.TileSize):
            stop = builder.apply("min", builder.add(start, self._declaration.result), stop)
        return Tile(stop, weak=True)

    def __repr__(self) -> str:
        return f"the axis {self._declaration.axis}"

    def _label(self, label: str) -> None:
        """Take the name of the first variable that it is assigned to."""
        tracer = active()
        if not self._name_is_final and self._block is tracer.builder.block:
            del tracer.declarations.axes[self._declaration.axis]
            self._declaration.axis = tracer.declare_axis(label)
            self._name_is_final = True
            if isinstance(self._start, Value):
                self._start.hint = label

    def _axes(self) -> tuple[ir.Axis, ...]:
        self._name_is_final = True
        active().positions[self._declaration.axis] = self._read
        return (ir.Axis(self._declaration.axis),)

    def _require_open(self) -> None:
        if not active().is_open(self._block):
            refuse(
                f"{self} is used outside the loop or branch that made it",
                "make a new axis here with wl.parallel, wl.serial or wl.whole",
            )

    def _origin(self) -> Value:
        self._require_open()
        start = self._start
        return start if isinstance(start, Value) else active().builder.constant(start)

    def _read(self) -> Value:
        builder = active().builder
        return builder.add(self._origin(), builder.iota(self._axes()[0]))


@dataclass(frozen=True, eq=False)
class Unavailable:
    """What a variable holds where control flow leaves it without a usable value."""

    reason: str
    hint: str

    def refuse(self, subject: str = "this value") -> NoReturn:
        refuse(f"{subject} {self.reason}", self.hint)


def describe(thing: object) -> str:
    """Anything that a kernel can hold, in words that fit an error message."""
    if isinstance(thing, Unavailable):
        thing.refuse()
    if isinstance(thing, tuple | list):
        return f"a {type(thing).__name__} of {len(thing)}"
    if type(thing).__module__.startswith("warploom."):
        return repr(thing)
    return reprlib.repr(thing)


def is_operand(thing: object) -> bool:
    return isinstance(thing, Tile | int | float | np.bool_ | np.integer | np.floating)


def as_operand(thing: Any) -> Tile | Number:
    if not is_operand(thing):
        hint = "index it first, as in x[m, n]" if hasattr(type(thing), "shape") else ""
        if isinstance(thing, np.ndarray):
            hint = "pass an array as a wl.Tensor parameter"
        refuse(f"expected a tile or a number, not {describe(thing)}", hint)
    operand: Tile | Number = thing.item() if isinstance(thing, np.generic) else thing
    return operand


def as_dtype(thing: object) -> DType:
    if not isinstance(thing, DType):
        refuse(f"expected a dtype, not {describe(thing)}", "use one like wl.float32, or x.dtype")
    return thing


def as_axis(thing: object) -> ir.Axis:
    if not isinstance(thing, Axis):
        refuse(
            f"expected an axis, not {describe(thing)}",
            "pass the variable that wl.parallel, wl.serial or wl.whole gave",
        )
    thing._require_open()
    return thing._axes()[0]


def element_of(thing: object) -> Element:
    operand = as_operand(thing)
    if isinstance(operand, Tile):
        return operand._element
    if isinstance(operand, bool):
        return WEAK_BOOL
    return WEAK_INT if isinstance(operand, int) else WEAK_FLOAT


def axes_of(thing: object) -> tuple[ir.Axis, ...]:
    return thing._axes() if isinstance(thing, Tile) else ()


def convert(thing: object, dtype: DType, limits: tuple[float, float] | None = None) -> Value:
    """An operand as an IR value of this dtype. A weak integer must fit it, or else `limits`."""
    builder, operand = active().builder, as_operand(thing)
    if isinstance(operand, Tile) and operand.dtype == dtype:
        return operand._read()
    if element_of(operand) == WEAK_INT and dtype.is_integer:
        if isinstance(operand, Tile):
            return narrowed(operand._read(), dtype, limits)
        if not int64.bounds[0] <= operand <= uint64.bounds[1]:
            refuse(f"{describe(operand)} does not fit 64 bits", "write it as a float, or mask it")
        return narrowed(int(operand), dtype, limits)
    if isinstance(operand, Tile):
        return _cast(operand._read(), dtype)
    if ir.arithmetic.exact(operand, dtype) != operand:
        _require_rounding(dtype)
    return builder.constant(operand, dtype)


def _cast(value: Value, dtype: DType) -> Value:
    if value.dtype != dtype:
        _require_rounding(dtype)
    return active().builder.cast(value, dtype)


def _require_rounding(dtype: DType) -> None:
    if dtype.is_narrow and dtype not in FP8_LARGEST:
        refuse(f"nothing is rounded to {dtype}", "work out its bits as uint8, and use .bitcast()")


def compute(function: str, element: Element, *operands: object) -> Tile:
    """An IR function of operands that are first converted to one dtype."""
    if element.dtype.kind not in FUNCTIONS[function].kinds:
        hint = "convert it with .astype()"
        if element.dtype == bool_ and function in ("sub", "neg"):
            hint = f"use ^ or ~, or {hint}"
        refuse(f"{_SYMBOLS.get(function, function)} does not take {element.dtype}", hint)
    values = [convert(operand, element.dtype) for operand in operands]
    return Tile(active().builder.apply(function, *values), element.weak)


def arithmetic(function: str, *operands: object) -> Tile:
    """An IR function of operands of any dtypes, after promotion."""
    element = promote(*map(element_of, operands))
    if function == "div":
        element = element.floating
    elif element == WEAK_BOOL and function not in ("and", "or", "xor", "not", "max", "min"):
        element = WEAK_INT
    elif element.dtype == bool_:
        function = _ON_BOOLS.get(function, function)
    rounds_a_number = is_half(element.dtype) and any(_rounds(x, element.dtype) for x in operands)

    def widened() -> Tile:
        # As in PyTorch, so that dividing float16 by 100,000 does not divide by infinity.
        return compute(function, Element(float32), *operands).astype(element.dtype)

    if rounds_a_number and function in ("add", "sub", "mul", "div"):
        return widened()
    if rounds_a_number and function in ("floordiv", "mod", "pow"):
        return _in_place_of(function, element, operands, widened)
    if element.dtype.is_integer and not element.weak and WEAK_INT in map(element_of, operands):
        exact = partial(_with_weak_integer, function, element, *operands)
        return _in_place_of(function, element, operands, exact)
    return compute(function, element, *operands)


def _in_place_of(
    function: str, element: Element, operands: Sequence[object], exact: Callable[[], Tile]
) -> Tile:
    """What `exact` gives. Its plain spelling is the function of operands of one dtype."""
    builder, dtype = active().builder, element.dtype

    def converted(operand: Tile | Number) -> Value:
        if not isinstance(operand, Tile):
            return builder.constant(operand, dtype)
        return operand._read() if operand.dtype == dtype else builder.cast(operand._read(), dtype)

    def plain() -> Value:
        return builder.apply(function, *(converted(as_operand(x)) for x in operands))

    return Tile(active().spelled_twice(lambda: exact()._read(), plain))


def _with_weak_integer(function: str, element: Element, *operands: object) -> Tile:
    """What the number's true value gives. One that this cannot be had from is refused."""
    place = list(map(element_of, operands)).index(WEAK_INT)
    number, dtype = as_operand(operands[place]), element.dtype
    (low, high), is_unsigned = dtype.bounds, dtype.kind == "uint"
    if function in ("shl", "shr") and place == 1:
        # Every count outside the width gives the same, so one that wraps must stay outside it.
        if isinstance(number, Tile) and dtype.bits == 64:
            return compute(function, element, operands[0], number.astype(dtype))
        count = _bounded("min", _bounded("max", number, -1), dtype.bits)
        return compute(function, element, operands[0], _wrapped(count, dtype))
    if function in ("min", "max", "floordiv", "mod", "shr") and dtype.bits < 64:
        if isinstance(number, Tile):
            is_wide = not is_known_before_launch(number._read())
        else:  # The result of these fits though the number does not.
            shrinks = function == "floordiv" or (function == "mod" and is_unsigned)
            is_wide = shrinks and place == 1 and number > high
        if is_wide:
            return compute(function, Element(int64), *operands).astype(dtype)
    if function in ("min", "max"):
        number = _bounded(function, number, high if function == "min" else low)
    elif is_unsigned and function == "and":
        number = _wrapped(number, dtype)
    elif is_unsigned and function in ("add", "sub"):
        number = Tile(convert(number, dtype, (-high, high)))
    return compute(function, element, *operands[:place], number, *operands[place + 1 :])


def _bounded(function: str, number: Tile | Number, bound: float) -> Tile | Number:
    """The `min` or `max` of a weak integer and a constant."""
    if not isinstance(number, Tile):
        return min(number, bound) if function == "min" else max(number, bound)
    is_binding = int64.bounds[0] < bound < int64.bounds[1]
    return compute(function, WEAK_INT, number, bound) if is_binding else number


def _wrapped(number: Tile | Number, dtype: DType) -> Tile | Number:
    return number.astype(dtype) if isinstance(number, Tile) else ir.arithmetic.exact(number, dtype)


def _rounds(thing: object, dtype: DType) -> bool:
    """Whether an operand is weak, and may change on becoming `dtype`."""
    operand = as_operand(thing)
    if isinstance(operand, Tile):
        return operand._element.weak
    return ir.arithmetic.exact(operand, dtype) != operand


def _compare(function: str, left: object, right: object) -> Tile:
    """A weak integer is compared by its value, whatever dtype it meets."""
    operands = [as_operand(left), as_operand(right)]
    element = promote(*map(element_of, operands))
    number = next((x for x in operands if element_of(x) == WEAK_INT), None)
    if element.dtype == bool_ and function in ("lt", "le"):
        element = Element(uint8, element.weak)
    elif element.dtype.is_integer:
        low, high = element.dtype.bounds
        if any(not isinstance(x, Tile) and not low <= x <= high for x in operands):
            outcome = getattr(operator, function)(
                *(0 if isinstance(x, Tile) else x for x in operands)
            )
            like = ir.Tile.of(bool_, axes_of(left) + axes_of(right))
            return Tile(active().builder.broadcast(convert(outcome, bool_), like), element.weak)
        if isinstance(number, Tile) and element.dtype == uint64:
            exact = partial(_compare_unsigned, function, operands, number)
            return _in_place_of(function, element, operands, exact)
        if isinstance(number, Tile) and element.dtype.bits < 64:
            element = Element(int64)
    elif number is not None and element.dtype != float64 and _rounds(number, element.dtype):
        is_enough = element.dtype == float16 or not _rounds(number, float32)
        exact = partial(compute, function, Element(float32 if is_enough else float64), *operands)
        return _in_place_of(function, element, operands, exact)
    return compute(function, element, *operands)


def _compare_unsigned(function: str, operands: Sequence[object], number: Tile) -> Tile:
    """A uint64 and a weak `number`, which may be negative."""
    unsigned = (number.astype(uint64) if x is number else x for x in operands)
    if_negative = getattr(operator, function)(*(-1 if x is number else 0 for x in operands))
    holds = compute(function, Element(uint64), *unsigned)
    return holds | (number < 0) if if_negative else holds & (number >= 0)


def _power(left: object, right: object) -> Tile:
    base, exponent = as_operand(left), as_operand(right)
    element = promote(element_of(base), element_of(exponent))
    if isinstance(exponent, Tile):
        if element.dtype.is_float:
            return arithmetic("pow", base, exponent)
        if isinstance(base, int) and base == 2:
            return arithmetic("shl", 1, exponent)
    elif element.dtype.is_float or (element.weak and exponent < 0):
        return _float_power(base, exponent, element.floating)
    if isinstance(exponent, Tile) or exponent < 0 or not element.dtype.is_integer:
        refuse(
            "an integer power needs a base of 2, or a compile-time exponent that is not negative",
            "convert the base with .astype(wl.float32)",
        )
    return _repeated_product(Tile(convert(base, element.dtype), element.weak), int(exponent))


def _float_power(base: object, exponent: Number, element: Element) -> Tile:
    if abs(exponent) == 0.5:
        return compute("sqrt" if exponent > 0 else "rsqrt", element, base)
    if not (abs(exponent) <= _LONGEST_EXPANDED_POWER and exponent == int(exponent)):
        return arithmetic("pow", Tile(convert(base, element.dtype), element.weak), exponent)
    # 16-bit floats round once, however many products there are.
    dtype = float32 if is_half(element.dtype) and exponent not in (0, 1, 2) else element.dtype
    product = _repeated_product(Tile(convert(base, dtype), element.weak), int(abs(exponent)))
    result = product if exponent >= 0 else arithmetic("div", 1, product)
    return Tile(convert(result, element.dtype), element.weak)


def _repeated_product(base: Tile, count: int) -> Tile:
    if count == 0:
        one = active().builder.broadcast(convert(1, base.dtype), base._read().tile)
        return Tile(one, base._element.weak)
    product = base
    for bit in f"{count:b}"[1:]:
        product = product * product * base if bit == "1" else product * product
    return product
