"""Promotion, and the meaning of each operator and function."""

import math
import operator

import numpy as np
import pytest

import warploom as wl
from warploom.ir import ops


def dtype_of(traced, define, expression):
    """The dtype of an expression in tiles over `i` that are named after their dtypes."""
    dtypes = [wl.bool, wl.uint8, wl.int8, wl.uint32, wl.int32, wl.int64]
    dtypes += [wl.float16, wl.bfloat16, wl.float32, wl.float64]
    tiles = "; ".join(f"{d.short.replace('bool', 'b')} = x[i].astype(wl.{d})" for d in dtypes)
    kernel = define(
        "def kernel(x: wl.Tensor, n: int, s: float):\n"
        f"    i = wl.whole(4); {tiles}\n"
        f"    wl.temporary((), ({expression}).dtype)\n"
    )["kernel"]
    (temporary,) = traced(kernel, np.zeros(4), 1, 1.0).program.body.find(ops.Temporary)
    return temporary.result.dtype.short


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("u8 + i8", "i16"),
        ("u32 + i32", "i64"),
        ("i64 + f16", "f16"),
        ("f16 + bf16", "f32"),
        ("f32 * f64", "f64"),
        ("b + u8", "u8"),
        ("b + b", "bool"),
        ("b + 1", "i64"),
        ("i8 + 1", "i8"),
        ("i8 + n", "i8"),
        ("i8 + x.shape[0]", "i8"),
        ("i8 + i.start", "i8"),
        ("i8 + i", "i64"),
        ("i8 * 0.5", "f32"),
        ("i32 * s", "f32"),
        ("f16 * s", "f16"),
        ("f16 * (1 / math.sqrt(n))", "f16"),
        ("f16 * s.astype(wl.float32)", "f32"),
        ("i32 / i32", "f32"),
        ("n / 2", "f64"),
        ("i8 ** 2", "i8"),
        ("i8 ** 2.0", "f32"),
        ("bf16 ** 3", "bf16"),
        ("wl.exp(i32)", "f32"),
        ("wl.where(b, 1.0, 0)", "f32"),
        ("wl.where(b, 1, 0)", "i64"),
        ("wl.where(b, f16, -wl.inf)", "f16"),
        ("wl.full(i, 1.0)", "f32"),
        ("wl.zeros(i)", "f32"),
        ("wl.sum(bf16, i)", "f32"),
        ("wl.cumsum(f16, i)", "f32"),
        ("wl.sum(f64, i)", "f64"),
        ("wl.sum(b, i)", "i64"),
        ("wl.max(f16, i)", "f16"),
        ("wl.min(b, i)", "bool"),
        ("wl.argmax(u8, i)", "i64"),
        ("wl.dot(f16, f16, i)", "f32"),
        ("wl.dot(f64, f32, i)", "f64"),
        ("wl.dot(i8, u8, i)", "i32"),
        ("wl.dot(i64, i8, i)", "i64"),
        ("f32.bitcast(wl.uint32)", "u32"),
    ],
)
def test_result_dtypes(traced, define, expression, expected):
    assert dtype_of(traced, define, expression) == expected


def mapped(run, function, *arrays, dtype=np.float64):
    def kernel(a: wl.Tensor, b: wl.Tensor, out: wl.Tensor, function: wl.Const, count: wl.Const):
        for i in wl.parallel(a.shape[0]):
            out[i] = function(*(a[i], b[i])[:count])

    out = np.zeros(len(arrays[0]), dtype)
    run(kernel, arrays[0], arrays[-1], out, function, len(arrays))
    return out


ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]


@pytest.mark.parametrize("name", [*ARITHMETIC, *COMPARISONS, "and_", "or_", "xor"])
def test_operators_on_integers_are_pythons(run, name):
    function = getattr(operator, name)
    a, b = np.array([-7, -1, 2, 2, 7], np.int32), np.array([2, 2, 2, -4, -2], np.int32)
    np.testing.assert_array_equal(mapped(run, function, a, b), function(a, b))
    np.testing.assert_array_equal(mapped(run, lambda y: function(7, y), b), function(7, b))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: -x + abs(x - 3) + (+x),
        lambda x: (~x << 2) + (64 >> x) + (1 << x),
        lambda x: x**0 + x**1 + x**5 + 2**x,
        lambda x: (x * 1.0) ** -2 + x**0.5 + x**-0.5 + x**1.5 + 1.5**x,
        lambda x: sum(divmod(x, 3)) + sum(divmod(7, x)),
        lambda x: min(x, 3) + max(2, x, 4) + max([x, 5 - x]),
        lambda x: (2 < x <= 4) + 2 * (x in (1, 5)),
        lambda x: np.float32(0.5) * x + np.int64(2),
    ],
)
def test_expressions_mean_what_they_do_in_python(run, function):
    expected = [function(x) for x in range(1, 7)]
    np.testing.assert_allclose(mapped(run, function, np.arange(1, 7)), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "name", ["exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "tanh", "erf", "sin", "cos"]
)
def test_functions(run, name):
    x = np.array([0.25, 1.5, 3.0])
    expected = [getattr(math, name)(number) for number in x]
    np.testing.assert_allclose(mapped(run, getattr(wl, name), x), expected)
    np.testing.assert_allclose(mapped(run, getattr(math, name), x), expected)


def test_bools_add_as_or_and_order_as_numbers(run):
    a, b = np.array([False, False, True, True]), np.array([False, True, False, True])
    assert mapped(run, operator.add, a, b).tolist() == [0, 1, 1, 1]
    assert mapped(run, operator.mul, a, b).tolist() == [0, 0, 0, 1]
    assert mapped(run, operator.lt, a, b).tolist() == [0, 1, 0, 0]
    assert mapped(run, wl.minimum, a, b).tolist() == [0, 0, 0, 1]


def test_nan_goes_through_maximum(run):
    out = mapped(run, wl.maximum, np.array([np.nan, 1, 3]), np.array([1, np.nan, 2]))
    np.testing.assert_array_equal(out, [np.nan, np.nan, 3])


def test_a_narrow_integer_is_compared_with_the_value_of_a_number(run):
    def kernel(x: wl.Tensor, out: wl.Tensor, n: int):
        for i in wl.parallel(x.shape[0]):
            out[0, i], out[1, i], out[2, i] = x[i] < 256, x[i] == -1, x[i] < n

    out = np.zeros((3, 2), bool)
    run(kernel, np.array([0, 255], np.uint8), out, 256)
    assert out.tolist() == [[True, True], [False, False], [True, True]]


def test_a_number_is_not_rounded_to_16_bits_before_use(run):
    out = mapped(run, lambda x: x / 100_000, np.array([50_000], np.float16))
    np.testing.assert_allclose(out, 0.5, rtol=1e-3)


def test_64_bit_literals_keep_every_bit(run):
    x = np.array([1, 3], np.uint64)
    out = mapped(run, lambda x: x * 0x9E3779B97F4A7C15, x, dtype=np.uint64)
    np.testing.assert_array_equal(out, x * np.uint64(0x9E3779B97F4A7C15))


def test_conversions_of_scalars(run):
    def kernel(out: wl.Tensor, s: float):
        for i, function in enumerate([int, bool, float, math.floor, math.ceil, round]):
            out[i] = function(s)

    out = np.zeros(6)
    run(kernel, out, -2.5)
    assert out.tolist() == [-2, 1, -2.5, -3, -2, -2]


@pytest.mark.parametrize(("dtype", "expected"), [(np.float32, "tf32"), (np.float16, "full")])
def test_tf32_concerns_only_float32(traced, dtype, expected):
    def kernel(x: wl.Tensor):
        i = wl.whole(4)
        x[0] = wl.dot(x[i], x[i], i, precision="tf32")

    (dot,) = traced(kernel, np.zeros(4, dtype)).program.body.find(ops.Dot)
    assert dot.precision == expected
