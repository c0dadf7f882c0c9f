"""The expanded functions keep the error bounds of docs/numerics.md.

The expanded IR is evaluated as a GPU may run it at worst: products fuse with sums or do not, and
the approximate instructions are as far off as PTX allows, in either direction.
"""

import itertools
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest

from warploom.codegen import build
from warploom.ir import arithmetic, ops
from warploom.ir.dtypes import bfloat16, float16, float32, float64, uint32
from warploom.ir.parser import parse
from warploom.ir.verifier import verify
from warploom.passes.lower.expand_math import EXPANSIONS, expand_math
from warploom.targets import TARGETS

UNARY = ["exp", "exp2", "log", "tanh", "erf", "sin", "cos", "expm1", "log2", "log1p", "sigmoid"]
CHIPS = [(False, 0), (True, 1), (True, -1)]
"""Whether products fuse, and which way the approximate instructions err."""
PLACES_OFF = {"exp2": 2, "fastlog2": 2, "fastdiv": 2, "fastrcp": 1}

wide_dtypes = pytest.mark.parametrize("dtype", [float32, float64], ids=repr)
precise_reference = pytest.mark.skipif(
    np.finfo(np.longdouble).nmant < 63, reason="the reference needs a long double"
)


def expanded(function, dtype, second="%b"):
    arity, short = arithmetic.FUNCTIONS[function].arity, dtype.short
    result = arithmetic.FUNCTIONS[function].result_dtype(dtype).short
    program = parse(f"""warploom-ir 2
        kernel example threads masked
        body(%out: tensor({result}, [?], [1], align=16), %n: i64, %a: {short}, %b: {short}) {{
          launch(%n)
          body(%block: i32, %blocks: i32) {{
            %three = constant(3.0) : {short}
            %y = {function}({", ".join(["%a", second, "%b"][:arity])}) : {result}
            store_global(%out, %n, %y)
          }}
        }}
    """)
    expand_math(program)
    verify(program)
    return program


def steps(program):
    return program.body.find(ops.Apply)


def evaluate(program, arrays, fused=False, bias=0):
    """Each element of the arrays is one thread's scalar."""
    values = dict(zip(program.body.arguments[2:], arrays, strict=False))

    def run(block, given=()):
        values.update(zip(block.arguments, given, strict=False))
        for op in block.ops:
            values.update(zip(op.results, results(op), strict=True))
        return [values[value] for value in block.yields]

    def results(op):
        match op:
            case ops.Constant():
                return [np.asarray(op.value, op.result.dtype.numpy)]
            case ops.Apply():
                return [applied(op, values, fused, bias)]
            case ops.If() if values[op.condition].any():
                return [np.where(values[op.condition], *run(op.then), *run(op.otherwise))]
            case ops.If():
                return run(op.otherwise)
            case ops.While():
                carried = [values[value] for value in op.initial]
                while run(op.test, carried)[0]:
                    carried = run(op.body, carried)
                return carried
        return run(op.body) if isinstance(op, ops.Launch) else []

    run(program.body)
    return values[program.body.find(ops.StoreGlobal)[0].value]


def applied(op, values, fused, bias):
    function, dtype = op.function, op.result.dtype
    operands = [values[value] for value in op.arguments]
    products = [getattr(value.op, "function", "") == "mul" for value in op.arguments]
    if fused and dtype.is_float and function in ("add", "sub") and any(products):
        side, signs = products.index(True), (1, -1 if function == "sub" else 1)
        x, y = (values[value] for value in op.arguments[side].op.arguments)
        function, operands = "fma", [signs[side] * x, y, signs[1 - side] * operands[1 - side]]
    result = arithmetic.apply(function, list(map(np.asarray, operands)), dtype)
    if bias and dtype == float32 and function in PLACES_OFF:
        # Away from the correctly rounded result, for all but 0, infinity and NaN.
        moved = (result.view(np.int32) + np.int32(PLACES_OFF[function] * bias)).view(np.float32)
        normal = np.isfinite(result) & np.isfinite(moved) & (abs(result) > 2.0**-125)
        result = np.where(normal, moved, result)
    return result


def ulps(result, reference, dtype):
    """The error in units of the spacing of floats at the reference."""
    with np.errstate(all="ignore"):
        rounded = reference.astype(dtype.numpy)
        errors = abs(result.astype(reference.dtype) - reference) / np.spacing(abs(rounded))
    same = (result == rounded) | (np.isnan(result) & np.isnan(rounded))
    return np.where(np.isfinite(errors), errors, np.where(same, 0, np.inf))


def reference(function, *arrays):
    if function == "erf" and arrays[0].dtype == np.float64:
        with mpmath.workdps(25):
            return np.array([np.longdouble(str(mpmath.erf(x))) for x in arrays[0].tolist()])
    wide = np.float64 if arrays[0].dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        return arithmetic.FUNCTIONS[function].compute(*(array.astype(wide) for array in arrays))


def worst(function, dtype, *arrays):
    """Each element's greatest error on any of the chips."""
    program, wanted = expanded(function, dtype), reference(function, *arrays)
    return np.max([ulps(evaluate(program, arrays, *chip), wanted, dtype) for chip in CHIPS], 0)


def any_floats(dtype, count, seed=0):
    """Evenly spread over the bit patterns, so over all exponents and the subnormals."""
    floats = np.frombuffer(np.random.default_rng(seed).bytes(count * dtype.bytes), dtype.numpy)
    return floats[np.isfinite(floats)]


def sweep(dtype, low, high, count):
    """Evenly spread over an interval, and over the bit patterns in it, and close around 1."""
    scattered = any_floats(dtype, count)
    even = [np.linspace(max(low, -x), min(high, x), count) for x in (1.5, 8, 2000)]
    points = np.concatenate([scattered, *even]).astype(dtype.numpy)
    return points[(low <= points) & (points <= high)]


def specials(dtype):
    limits = np.finfo(dtype.numpy)
    sizes = [0, limits.smallest_subnormal, limits.smallest_normal, 0.5, 1, 2, 3, limits.max, np.inf]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype.numpy)


def assert_identical(result, wanted):
    np.testing.assert_array_equal(result, wanted)
    numbers = ~np.isnan(wanted)
    np.testing.assert_array_equal(np.signbit(result[numbers]), np.signbit(wanted[numbers]))


@precise_reference
@pytest.mark.parametrize(
    ("function", "dtype", "bound"),
    [
        ("log", float32, 1.5),
        ("tanh", float32, 2.5),
        ("erf", float32, 7),
        ("sin", float32, 2.5),
        ("cos", float32, 2.5),
        ("expm1", float32, 1.5),
        ("log2", float32, 2.5),
        ("log1p", float32, 3),
        ("expm1", float64, 2),
        ("log2", float64, 2),
        ("log1p", float64, 2),
        ("exp", float64, 1.5),
        ("exp2", float64, 1.5),
        ("log", float64, 1.5),
        ("tanh", float64, 2),
        ("erf", float64, 2.5),
        ("sin", float64, 3),
        ("cos", float64, 3),
    ],
    ids=str,
)
def test_error_bound(function, dtype, bound):
    is_slow = function in ("erf", "sin", "cos") and dtype == float64
    count = 3_000 if is_slow else 50_000
    assert worst(function, dtype, sweep(dtype, -math.inf, math.inf, count)).max() <= bound


def test_the_error_of_float32_exp_grows_with_its_argument():
    x = sweep(float32, -87, 88.7, 50_000)
    assert (worst("exp", float32, x) <= 4 + 1.25 * abs(x)).all()


@precise_reference
def test_sigmoid_is_as_accurate_as_exp():
    x = sweep(float32, -87, math.inf, 50_000)
    assert (worst("sigmoid", float32, x) <= 5 + 1.25 * np.maximum(-x, 0)).all()
    assert worst("sigmoid", float64, sweep(float64, -708, math.inf, 20_000)).max() <= 3


@wide_dtypes
def test_log2_of_a_power_of_two_is_exact(dtype):
    limits = np.finfo(dtype.numpy)
    powers = np.arange(limits.minexp - limits.nmant, limits.maxexp).astype(dtype.numpy)
    assert_identical(evaluate(expanded("log2", dtype), [2**powers], True, 1), powers)


@precise_reference
@wide_dtypes
def test_atan2_all_around_the_circle(dtype):
    scattered = [any_floats(dtype, 20_000, seed)[:19_000] for seed in (1, 2)]
    near = np.random.default_rng(3).normal(size=(2, 60_000))
    assert worst("atan2", dtype, *np.hstack([scattered, near]).astype(dtype.numpy)).max() <= 2.5


@precise_reference
@wide_dtypes
@pytest.mark.parametrize("function", ["sin", "cos"])
def test_angles_next_to_a_quarter_turn_keep_their_precision(function, dtype):
    turns = np.concatenate([np.arange(1, 20_000), np.geomspace(2e4, 2**39, 20_000).round()])
    assert worst(function, dtype, (turns * (np.pi / 2)).astype(dtype.numpy)).max() <= 3


@precise_reference
@wide_dtypes
@pytest.mark.parametrize("function", ["sin", "cos"])
def test_the_huge_angles_nearest_to_a_quarter_turn_keep_their_precision(function, dtype):
    limits, angles = np.finfo(dtype.numpy), []
    with mpmath.workprec(1400):
        turns = Fraction(int(2**1390 / mpmath.pi), 2**1389)
    for power in range(41 - limits.nmant, limits.maxexp - limits.nmant):
        best = (turns * Fraction(2) ** power % 1).limit_denominator(2 ** (limits.nmant + 1) - 1)
        angles.append(math.ldexp(best.denominator, power))
    assert worst(function, dtype, np.array(angles, dtype.numpy)).max() <= 2


@precise_reference
@wide_dtypes
def test_pow_up_to_the_ends_of_the_range(dtype):
    random = np.random.default_rng(1)
    near_one = 1 + random.uniform(-1, 1, 10_000) * np.geomspace(1e-6, 0.5, 10_000)
    x = np.concatenate([abs(any_floats(dtype, 10_000)), near_one, random.uniform(0.5, 2, 20_000)])
    x = x.astype(dtype.numpy)
    x = x[(x != 1) & (x != 0)]
    reach = 1.1 * np.log(np.finfo(dtype.numpy).max)
    y = (random.uniform(-reach, reach, len(x)) / np.log(x)).astype(dtype.numpy)
    assert worst("pow", dtype, x, y).max() <= 3
    assert worst("pow", dtype, -x, y.round()).max() <= 3


def test_a_small_constant_power_is_multiplied_out():
    assert [op.function for op in steps(expanded("pow", float32, "%three"))] == ["mul", "mul"]


@wide_dtypes
@pytest.mark.parametrize("function", EXPANSIONS)
def test_zeros_infinities_and_nan(function, dtype):
    values, arity = specials(dtype), arithmetic.FUNCTIONS[function].arity
    arrays = list(np.array(list(itertools.product(values, repeat=arity))).T)
    wanted = arithmetic.apply(function, arrays, dtype)
    special = ~np.isfinite(wanted) | (wanted == 0) | (abs(wanted) == 1)
    for fused in (False, True):
        result = evaluate(expanded(function, dtype), arrays, fused)
        assert_identical(result[special], wanted[special])
        assert ulps(result, wanted, dtype).max() <= 4


@precise_reference
@wide_dtypes
@pytest.mark.parametrize("function", ["mod", "floordiv"])
def test_division_is_exactly_numpys(function, dtype):
    a, b = (any_floats(dtype, 10_000, seed)[:9_000] for seed in (1, 2))
    numbers, random = np.arange(-60, 60), np.random.default_rng(3)
    sizes = random.normal(size=9_000) * 2.0 ** random.integers(0, 3 * dtype.bits, 9_000)
    tiny = np.finfo(dtype.numpy).smallest_subnormal * random.integers(1, 1000, 500)
    a = np.concatenate([a, np.repeat(numbers / 10, 120), sizes, a[:500]], dtype=dtype.numpy)
    b = [b, np.tile(numbers / 100, 120), random.normal(size=9_000), tiny]
    b = np.concatenate(b, dtype=dtype.numpy)
    result = evaluate(expanded(function, dtype), [a, b], fused=True)
    assert_identical(result, arithmetic.apply(function, [a, b], dtype))


@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=repr)
@pytest.mark.parametrize("function", [*UNARY, "sqrt", "neg", "add", "max", "lt", "fma"])
def test_every_16_bit_value_is_within_one_place(function, dtype):
    a = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
    b = np.random.default_rng(4).permutation(a)
    program = expanded(function, dtype)
    assert all(op.function == "cast" for op in steps(program) if op.arguments[0].dtype == dtype)
    operands = [a, b, b][: arithmetic.FUNCTIONS[function].arity]
    result = evaluate(program, [a, b])
    wanted = arithmetic.apply(function, operands, dtype)
    if function == "lt":
        np.testing.assert_array_equal(result, wanted.astype(bool))
        return
    numbers = ~np.isnan(wanted.astype(np.float32))
    np.testing.assert_array_equal(~np.isnan(result.astype(np.float32)), numbers)
    places = abs(result.view(np.int16).astype(int) - wanted.view(np.int16))[numbers]
    assert places.max() <= (function in (*UNARY, "fma"))


@pytest.mark.parametrize(("function", "most"), [("erf", 17), ("tanh", 14), ("sigmoid", 5)])
def test_float32_functions_stay_cheap(function, most):
    functions = [op.function for op in steps(expanded(function, float32))]
    # Bit casts and abs cost nothing, and the select becomes a predicate.
    assert len([name for name in functions if name not in ("bitcast", "abs", "select")]) <= most
    assert functions.count("exp2") == 1


@pytest.mark.parametrize("dtype", [float16, float32, float64], ids=repr)
def test_the_back_end_takes_every_expansion(dtype):
    for function in EXPANSIONS:
        assert build(expanded(function, dtype), TARGETS["sm_90a"]).notices == ()


def test_tiles_keep_their_layout_and_the_host_its_functions():
    program = parse("""warploom-ir 2
        kernel example tiles masked
        body(%out: tensor(f16, [?, ?], [?, 1], align=16), %n: i64, %a: f16) {
          %host = exp(%a) : f16
          launch(%n, warps=1)
          body(%block: i32, %blocks: i32) {
            %x = broadcast(%host) : f16[i:8] lanes(i:8*1, _:4)
            %j = iota() : i32[j:4] lanes(_:8, j:4*1)
            %y = cast(%j) : f16[j:4] lanes(_:8, j:4*1)
            %z = pow(%x, %y) : f16[i:8, j:4] lanes(i:8*1, j:4*1)
            store(%out, [%n + i, %n + j], %z)
          }
        }
    """)
    wanted = steps(program)[-1].result.type
    expand_math(program)
    verify(program)
    assert steps(program)[0].function == "exp"
    assert "pow" not in [op.function for op in steps(program)]
    assert steps(program)[-1].result.type == wanted


@pytest.mark.parametrize(("fused", "bias"), CHIPS)
def test_one_plus_erf_has_a_small_absolute_error(fused, bias):
    program = parse("""warploom-ir 2
        kernel example threads masked
        body(%out: tensor(f32, [?], [1], align=16), %n: i64, %a: f32) {
          launch(%n)
          body(%block: i32, %blocks: i32) {
            %one = constant(1.0) : f32
            %e = erf(%a) : f32
            %y = add(%one, %e) : f32
            store_global(%out, %n, %y)
          }
        }
    """)
    expand_math(program)
    assert len(steps(program)) <= 13
    far = np.geomspace(6, 3e38, 500)
    x = np.float32([*np.linspace(-6, 6, 50_001), *far, *-far, math.inf, -math.inf, math.nan])
    right = np.array([math.erfc(-value) for value in x.tolist()])
    np.testing.assert_allclose(evaluate(program, [x], fused, bias), right, 0, 2.0**-21)
    assert not evaluate(program, [np.float32(-far[9:])], fused, bias).any()


@pytest.mark.parametrize(("fused", "bias"), CHIPS)
def test_one_plus_erf_is_shorter_where_it_ends_in_16_bits(fused, bias):
    program = parse("""warploom-ir 2
        kernel example threads masked
        body(%out: tensor(f16, [?], [1], align=16), %n: i64, %a: f32) {
          launch(%n)
          body(%block: i32, %blocks: i32) {
            %one = constant(1.0) : f32
            %scale = constant(0.75) : f32
            %x = mul(%a, %scale) : f32
            %e = erf(%x) : f32
            %y = add(%one, %e) : f32
            %z = cast(%y) : f16
            store_global(%out, %n, %z)
          }
        }
    """)
    expand_math(program)
    assert len(steps(program)) <= 11
    far = np.geomspace(8, 3e38, 500)
    x = np.float32([*np.linspace(-8, 8, 50_001), *far, *-far, math.inf, -math.inf, math.nan])
    right = np.array([math.erfc(-0.75 * value) for value in x.tolist()])
    found = evaluate(program, [x], fused, bias).astype(np.float64)
    np.testing.assert_allclose(found, right, 2.0**-10, 2.0**-24)


def test_a_division_by_a_number_from_the_host_is_exact():
    program = expanded("floordiv", uint32)
    assert steps(program)[-1].function != "floordiv"
    draw = np.random.default_rng(0)
    edges = [0, 1, 2, 3, 7, 2**16, 2**31 - 1, 2**31, 2**31 + 1, 2**32 - 2, 2**32 - 1]
    b = np.uint64([*edges, *draw.integers(1, 2**32, 300) >> draw.integers(0, 32, 300)])[:, None]
    multiples = draw.integers(0, 2**32, 50).astype(np.uint64) // np.maximum(b, 1) * b
    a = np.hstack([multiples, multiples - 1, np.broadcast_to(np.uint64(edges), (len(b), 11))])
    a, b = np.broadcast_arrays(a.astype(np.uint32), b.astype(np.uint32))
    right = np.where(b == 0, 0, a // np.maximum(b, 1))
    np.testing.assert_array_equal(evaluate(program, [a, b]), right)


def test_the_normal_quantile_from_the_middle_to_both_tails():
    sizes = np.geomspace(1, 2**31, 5_000).astype(np.uint32) - 1
    bits = np.concatenate([sizes, ~sizes, 2**31 + sizes, ~(2**31 + sizes)])
    wanted = arithmetic.FUNCTIONS["normal"].compute(bits)
    for chip in CHIPS:
        np.testing.assert_allclose(
            evaluate(expanded("normal", uint32), [bits], *chip), wanted, 2e-6
        )
