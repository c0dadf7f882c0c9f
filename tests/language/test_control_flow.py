"""Loops, branches and helpers give what Python gives for the same text."""

import functools
import itertools
import random as draws
from typing import NamedTuple

import numpy as np
import pytest

import warploom as wl
from warploom.ir import ops


def scalar_kernel(out: wl.Tensor, a: int, b: int, function: wl.Const):
    for _ in wl.grid(1):
        out[()] = function(a, b)


def agrees_with_python(run, function, inputs):
    for a, b in inputs:
        out = np.zeros(())
        run(scalar_kernel, out, a, b, function)
        assert out == pytest.approx(function(a, b)), (a, b)


def euclid(a, b):
    while b:
        a, b = b, a % b
    return a


def branches(a, b):
    if a > b:
        x = 1
    elif a == b:
        x = 0.5
    else:
        x = a
        b += 1
    return x + 10 * b


def logic(a, b):
    return (a and b) + 10 * (a or b) + 100 * (not a) + 1000 * (0 < a <= b or b == 1)


def ranges(a, b):
    total = 0
    for step in (2, -2, b + 1, -1 - b):
        for i in range(a, b, step):
            total = 3 * total + i
        for i in reversed(range(a, b, step)):
            total = 3 * total - i
    return total % 10007


def the_counter_outlives_its_loop(a, b):
    i = -1
    for i in range(a):  # noqa: B007
        pass
    else:
        b += 1
    return 10 * i + b


def a_first_value_that_is_not_used(a, b):
    previous, total = 0, 0.0
    for i in range(1, a):
        if i > 1:
            total += 1 / previous
        previous = i + b
    return total


def changes_one_after_the_other(a, b):
    x, y, z = 0, 0, 0
    for _ in range(a):
        x, y, z = y, z, z + 0.5 + b
    return x


def lists_and_dicts(a, b):
    sums, named = [0, 0], {"low": a, "label": "text"}
    for i in range(b):
        for j in tuple(range(len(sums))):
            sums[j] += i * (j + 1)
        if i < a:
            named["low"] = i
    for _ in range(a):
        sums = [2 * x + 1 for x in sums]
    return sums[0] + 10 * sums[1] + 100 * named["low"] + len(named["label"])


class Moments(NamedTuple):
    count: int
    total: float

    def add(self, x):
        return Moments(self.count + 1, self.total + x)


def named_tuples(a, b):
    moments = Moments(0, 0.0)
    for i in range(a):
        moments = moments.add(i * b)
    return moments.total / max(moments.count, 1)


def scaled(x, /, factor=2, *more, offset=0, **unused):
    if not more:
        return x * factor + offset, len(unused)
    return scaled(x * factor, *more, offset=offset, **unused)


def helpers(a, b):
    def twice(function, x=a):
        return function(function(x))

    first, count = scaled(a, 3, *[b, 2], offset=b, **{"spare": 1})
    shift = functools.partial(scaled, offset=count)
    products = {i: x * y for i, (x, y) in enumerate(zip((a, b), (b, 2), strict=True)) if i}
    folded = functools.reduce(euclid, [12 * a, 18 * b, 30])
    return first + twice(lambda x: shift(x + b)[0]) + sum(products.values()) + folded


@pytest.mark.parametrize(
    "function",
    [
        euclid,
        branches,
        logic,
        ranges,
        the_counter_outlives_its_loop,
        a_first_value_that_is_not_used,
        changes_one_after_the_other,
        lists_and_dicts,
        named_tuples,
        helpers,
    ],
)
def test_scalar_code(run, function):
    agrees_with_python(run, function, itertools.product([0, 1, 6], [0, 1, 4]))


def draw_statements(draw, depth):
    def operand():
        return draw.choice(["a", "b", "x", "y", "pair[0]", "pair[1]", "0", "2", "-3"])

    def expression():
        forms = ["{} + {}", "{} * {} % 7", "{} - {} // 2", "min({}, {})", "{} or {}"]
        forms += ["{} if {} < {} else {}", "int({} < {} and {} != {})", "{}"]
        return draw.choice(forms).format(*(operand() for _ in range(4)))

    for _ in range(draw.randint(1, 3)):
        kind = draw.choice(["assign", "swap", *["if", "for", "while"] * bool(depth)])
        if kind == "assign":
            yield f"{draw.choice(['x', 'y', 'pair[0]'])} {draw.choice(['=', '+='])} {expression()}"
            continue
        if kind == "swap":
            yield "x, pair[1], y = y, x, pair[1]"
            continue
        if kind == "while":
            yield f"i{depth} = 0"
            yield f"while i{depth} < {draw.choice('ab2')}:"
            yield f"    i{depth} += 1"
        else:
            yield f"if {expression()}:" if kind == "if" else f"for _ in range({operand()} % 3):"
        yield from (f"    {line}" for line in draw_statements(draw, depth - 1))
        if kind == "if" and draw.random() < 0.5:
            yield "else:"
            yield from (f"    {line}" for line in draw_statements(draw, depth - 1))


@pytest.mark.parametrize("seed", range(40))
def test_drawn_programs(run, define, seed):
    lines = ["x, y, pair = 1, 0, [0, 2]", *draw_statements(draws.Random(seed), 3)]
    lines.append("return x + 10 * y + 100 * pair[0] + 1000 * pair[1]")
    text = "def function(a, b):\n" + "".join(f"    {line}\n" for line in lines)
    agrees_with_python(run, define(text)["function"], [(0, 2), (2, 1)])


def test_a_carried_variable_gains_axes_and_a_dtype(traced):
    def kernel(x: wl.Tensor, y: wl.Tensor):
        for m in wl.parallel(x.shape[0]):
            total, scale = 0, 2
            for n in wl.serial(x.shape[1]):
                total += wl.sum(x[m, n], n) * scale
            y[m] = total

    program = traced(kernel, np.zeros((2, 2), np.float16), np.zeros(2)).program
    (loop,) = program.body.find(ops.For)
    assert [(value.hint, str(value.type)) for value in loop.carried] == [("total", "f32[m]")]


def test_a_name_can_be_reused_for_a_tile_that_could_not_be_carried(run):
    def kernel(x: wl.Tensor, y: wl.Tensor):
        for m in wl.parallel(y.shape[0]):
            row = y[m]
            total = row
            for n in wl.serial(x.shape[1]):
                row = x[m, n]
                total += wl.sum(row, n)
            y[m] = total

    y = np.ones(2)
    run(kernel, np.ones((2, 9)), y)
    assert y.tolist() == [10, 10]


def test_a_compile_time_condition_traces_one_side(traced):
    def kernel(x: wl.Tensor, negate: bool):
        if negate and x.ndim == 1 and x.dtype in (wl.float32, wl.float64):
            x[0] = -x[0]
        else:
            x[0, 0] = 1

    assert not traced(kernel, np.zeros(1), True).program.body.find(ops.If)
    assert not traced(kernel, np.zeros((1, 1)), True).program.body.find(ops.Load)


def test_range_is_a_loop_and_a_tuple_unrolls(traced):
    def kernel(x: wl.Tensor):
        for i in range(3):
            for j in (0, 1):
                x[i, j] = 1

    body = traced(kernel, np.zeros((3, 2))).program.body
    assert (len(body.find(ops.For)), len(body.find(ops.Store))) == (1, 2)


def test_while_on_constants_runs_at_compile_time(traced):
    def kernel(size: wl.Const):
        padded = 1
        while padded < size:
            padded *= 2
        wl.whole(padded)

    assert [op.extent for op in traced(kernel, 100).program.body.ops] == [128]


def test_and_skips_the_effects_of_its_right_side(run):
    def kernel(count: wl.Tensor):
        for i in wl.grid(5):
            if i < 2 and wl.atomic_add(count, 0, 1) >= 0:
                wl.atomic_add(count, 1, 1)

    count = np.zeros(2, np.int32)
    run(kernel, count)
    assert count.tolist() == [2, 2]


def test_parallel_loops_repeat_under_top_level_control_flow(run):
    def kernel(x: wl.Tensor, rounds: int):
        gain = 1
        for step in range(rounds):
            if step != 1:
                for i in wl.parallel(x.shape[0]):
                    x[i] += gain
            gain *= 10

    x = np.zeros(5)
    run(kernel, x, 3)
    assert x.tolist() == [101] * 5


def test_a_kernel_can_be_a_helper(run):
    @wl.kernel
    def double(x: wl.Tensor):
        for i in wl.parallel(x.shape[0]):
            x[i] *= 2

    def kernel(x: wl.Tensor):
        double(x)
        double(x)

    x = np.ones(3)
    run(kernel, x)
    assert x.tolist() == [4] * 3


def test_lambdas_on_one_line_are_told_apart(run):
    functions = [lambda a, b: a + b, lambda a, b: a - b, (lambda a, b: lambda a, b: a * b)(0, 0)]
    for function in functions:
        agrees_with_python(run, function, [(5, 3)])
