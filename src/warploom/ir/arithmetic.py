"""The element-wise functions and their exact meaning, on NumPy arrays.

Constant folding, the host and the emulator all compute with this one table.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warploom.ir import philox
from warploom.ir.dtypes import FP8_LARGEST, FP8_NAN, DType, bool_, float8_e8m0fnu, float32, uint32

Array = NDArray[Any]
Number = bool | int | float

FLOAT = ("float",)
INTEGER = ("int", "uint")
NUMBER = FLOAT + INTEGER
BITS = (*INTEGER, "bool")
ALL = (*NUMBER, "bool")


class Function(NamedTuple):
    arity: int
    kinds: tuple[str, ...]
    """The kinds of dtype that it takes. All operands have one dtype, but for a condition."""
    compute: Callable[..., Any]
    gives: Literal["same", "bool", "any"] | DType = "same"

    def result_dtype(self, operand: DType) -> DType | None:
        """The result's dtype, unless the op is free to name one."""
        if isinstance(self.gives, DType):
            return self.gives
        return {"same": operand, "bool": bool_, "any": None}[self.gives]


def _fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype != np.float64:
        return np.asarray(a.astype(np.float64) * b + c)
    # Even a long double rounds the product. Dekker's method gives what it loses.
    product = a.astype(np.longdouble) * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    return np.where(np.abs(lost) > 0, product + c + lost, product + c)


def _halves(x: Array) -> tuple[Array, Array]:
    """Two long doubles of at most 27 bits that add up to a float64."""
    high = (np.asarray(x).view(np.int64) & -(1 << 26)).view(np.float64)
    return high.astype(np.longdouble), x.astype(np.longdouble) - high


def _normal(bits: Array) -> Array:
    from statistics import NormalDist  # Only this needs it, and it is slow to import.

    shares = (bits.astype(np.uint32) + 0.5) / 2**32
    return np.asarray(np.vectorize(NormalDist().inv_cdf, otypes=[np.float64])(shares))


def _identity(x: Array) -> Array:
    return x


FUNCTIONS = {
    # Integers wrap around.
    "add": Function(2, NUMBER, np.add),
    "sub": Function(2, NUMBER, np.subtract),
    "mul": Function(2, NUMBER, np.multiply),
    "neg": Function(1, NUMBER, np.negative),
    "abs": Function(1, NUMBER, np.abs),
    "fma": Function(3, FLOAT, _fma),
    "div": Function(2, FLOAT, np.divide),
    # Division through the reciprocal, which a GPU gets right to two units in the last place.
    "fastdiv": Function(2, FLOAT, np.divide),
    # Right to one unit. It may take a subnormal operand or result as 0.
    "fastrcp": Function(1, FLOAT, np.reciprocal),
    # As `rsqrt`, but it may take a subnormal operand as 0.
    "fastrsqrt": Function(1, FLOAT, lambda x: 1 / np.sqrt(x)),
    # These round towards minus infinity, and give 0 for an integer divisor of 0.
    "floordiv": Function(2, NUMBER, np.floor_divide),
    "mod": Function(2, NUMBER, np.mod),
    # NaN goes through.
    "max": Function(2, NUMBER, np.maximum),
    "min": Function(2, NUMBER, np.minimum),
    "and": Function(2, BITS, np.bitwise_and),
    "or": Function(2, BITS, np.bitwise_or),
    "xor": Function(2, BITS, np.bitwise_xor),
    "not": Function(1, BITS, np.invert),
    # A count outside 0 to the width - 1 shifts every bit out.
    "shl": Function(2, INTEGER, np.left_shift),
    "shr": Function(2, INTEGER, np.right_shift),
    "lt": Function(2, NUMBER, np.less, "bool"),
    "le": Function(2, NUMBER, np.less_equal, "bool"),
    "eq": Function(2, ALL, np.equal, "bool"),
    "ne": Function(2, ALL, np.not_equal, "bool"),
    "select": Function(3, ALL, np.where),
    "floor": Function(1, FLOAT, np.floor),
    "round": Function(1, FLOAT, np.rint),
    "sqrt": Function(1, FLOAT, np.sqrt),
    "rsqrt": Function(1, FLOAT, lambda x: 1 / np.sqrt(x)),
    "exp2": Function(1, FLOAT, np.exp2),
    "exp": Function(1, FLOAT, np.exp),
    "log": Function(1, FLOAT, np.log),
    "expm1": Function(1, FLOAT, np.expm1),
    "log2": Function(1, FLOAT, np.log2),
    # In float32, for a normal operand, right to two units, or to 2**-22 near 1.
    "fastlog2": Function(1, FLOAT, np.log2),
    "log1p": Function(1, FLOAT, np.log1p),
    "pow": Function(2, FLOAT, np.power),
    "tanh": Function(1, FLOAT, np.tanh),
    # In float32, an NVIDIA GPU gets it right to 11 bits.
    "fasttanh": Function(1, FLOAT, np.tanh),
    "sigmoid": Function(1, FLOAT, lambda x: 1 / (1 + np.exp(-x))),
    "erf": Function(1, FLOAT, np.vectorize(math.erf, otypes=[np.float64])),
    "sin": Function(1, FLOAT, np.sin),
    "cos": Function(1, FLOAT, np.cos),
    "atan2": Function(2, FLOAT, np.arctan2),
    # The random bits for a seed and an index, and two distributions of such bits.
    "philox": Function(2, INTEGER, philox.random_bits, uint32),
    "uniform": Function(1, ("uint",), lambda bits: (bits >> 8) / 2**24, float32),
    "normal": Function(1, ("uint",), _normal, float32),
    # A float becomes an integer by truncation, saturates, and gives 0 for NaN. Anything becomes
    # fp8 by way of float32, and saturates.
    "cast": Function(1, ALL, _identity, "any"),
    "bitcast": Function(1, NUMBER, _identity, "any"),
}


def _widened(x: Array) -> Array:
    """Floats of up to 16 bits compute in float32 and round once."""
    return x.astype(np.float32) if x.dtype.itemsize <= 2 and x.dtype.kind not in "iub" else x


def _saturated(x: Array, dtype: DType) -> Array:
    largest = FP8_LARGEST[dtype]
    rounded = np.asarray(np.clip(x.astype(np.float32), -largest, largest)).astype(dtype.numpy)
    return np.where(x == x, rounded.view(np.uint8), np.uint8(FP8_NAN)).view(dtype.numpy)


def _truncated(x: Array, dtype: DType) -> Array:
    low, high = (dtype.numpy.type(bound) for bound in dtype.bounds)
    x = np.nan_to_num(x.astype(np.float64))
    return np.where(x >= float(high), high, np.where(x <= float(low), low, x.astype(dtype.numpy)))


def apply(function: str, operands: Sequence[Array], dtype: DType) -> Array:
    """A function's result, in `dtype`. The operands broadcast as NumPy's do."""
    if function == "bitcast":
        return operands[0].view(dtype.numpy)
    if function == "select" and dtype.is_narrow:  # Rounding again would lose an infinity.
        condition, a, b = operands
        return np.where(condition, a.view(np.uint8), b.view(np.uint8)).view(dtype.numpy)
    with np.errstate(all="ignore"):
        result = np.asarray(FUNCTIONS[function].compute(*map(_widened, operands)))
        if result.dtype.kind == "f" and dtype.is_integer:
            return _truncated(result, dtype)
        if dtype in FP8_LARGEST:
            return _saturated(result, dtype)
        return result.astype(dtype.numpy, copy=False)


def exact(number: Number, dtype: DType) -> Number:
    """The Python number that `number` becomes in a dtype."""
    if dtype == float8_e8m0fnu and number == 0:
        return float(dtype.info.min)  # It has no zero, and these are the bits that stand for one.
    if dtype in FP8_LARGEST:
        return float(apply("cast", [np.asarray(float(number))], dtype))
    if dtype.is_float:
        with np.errstate(all="ignore"):
            return float(np.asarray(float(number)).astype(dtype.numpy))
    if not dtype.is_integer:
        return bool(number)
    if isinstance(number, float):
        return int(apply("cast", [np.asarray(number)], dtype))
    low = int(dtype.bounds[0])
    return (int(number) - low) % (1 << dtype.bits) + low


def identity(combiner: str, dtype: DType) -> Number:
    """The value that a reduction ignores."""
    return exact({"add": 0, "max": dtype.bounds[0], "min": dtype.bounds[1]}[combiner], dtype)
