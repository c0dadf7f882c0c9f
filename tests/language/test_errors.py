"""A mistake in a kernel gets a `KernelError` at its place. Below, `»` marks that place."""

import random as draws
import textwrap

import numpy as np
import pytest

import warploom as wl
from warploom.language import expressions

HEADER = "def kernel(x: wl.Tensor, v: wl.Tensor, n: int, s: float):\n    d = wl.whole(4)\n"
ARGUMENTS = np.zeros((4, 4), np.float32), np.zeros(4, np.int32), 3, 0.5

MISTAKES = [
    # Loops and branches
    ("t = 0\nfor m in wl.parallel(4):\n    »t += 1", "cannot be carried.*wl.atomic_add"),
    ("for m in wl.parallel(4):\n    t = 1\nv[0] = »t", "t is set in the parallel loop on line 3"),
    ("t = [0]\nfor m in wl.grid(4):\n    t[0] = m\nv[0] = »t[0]", "set in the parallel loop"),
    ("for k in wl.serial(4):\n    pass\nv[»k] = 0", "k is set only inside the loop"),
    ("t = 0\nfor k in wl.serial(4):\n    »t += v[k]", "t gets the axis k.*reduce over k"),
    ("if n:\n    t = 1\nv[0] = »t", "only one side"),
    ("for i in range(n):\n    x, v = »v, x", "may be the tensor v or the tensor x"),
    ("t = []\n»if n:\n    t.append(1)", "cannot change its length"),
    ("a, b = [0], [0]\nfor i in range(n):\n    »a[0] += 1\n    a, b = b, a", "in place"),
    ("t = set()\nfor k in »wl.serial(4):\n    t.add(k)", "changes a set that was made before"),
    ("if »v[d] > 0:\n    pass", "must be a scalar.*wl.where"),
    ("t = »v[d] > 0 and v[d] < 2", "must be a scalar.*&"),
    ("while »v[d]:\n    pass", "must be a scalar"),
    ("while »True:\n    v[0] = 1", "never ends"),
    ("while (»n := n - 1):\n    pass", "cannot assign"),
    ("for i in range(n):\n    »break", "cannot use `break`"),
    ("for i in (1, 2):\n    »continue", "cannot use `continue`"),
    ("if n:\n    »return", "return cannot stand"),
    ("»return 1", "returns nothing"),
    ("for i in »range(0, n, 0):\n    pass", "cannot be 0"),
    ("for i in »range(s):\n    pass", "must be an integer"),
    ("for i in »x:\n    pass", "cannot unpack or loop over the tensor x"),
    ("t = »[i for i in range(n)]", "directly in a for statement"),
    ("for i, m in »enumerate(wl.parallel(4)):\n    pass", "directly in a for statement"),
    ("for »m, k in wl.parallel(4):\n    pass", "cannot unpack 1 values into 2"),
    ("for m in »wl.parallel(x.shape):\n    pass", r"not a shape.*\*x.shape"),
    ("for m in »wl.serial(v[d]):\n    pass", "must be a scalar"),
    ("for m in wl.parallel(4):\n    for k in »wl.parallel(4):\n        pass", "inside wl.parallel"),
    ("for m in wl.serial(4):\n    for k in »wl.grid(4):\n        pass", "inside wl.serial"),
    ("for i in wl.grid(4):\n  if i:\n    for k in »wl.parallel(4):\n      pass", "directly"),
    ("for i in wl.grid(4):\n  for k in wl.parallel(4):\n    pass\n  »v[i] = 0", "cannot write"),
    ("for i in wl.grid(4):\n  for _ in 1, 2:\n    for k in »wl.parallel(4): pass", "only one"),
    # Memory
    ("»v[0] = v[d]", "the value has the axis d, which the indices lack"),
    ("»wl.store(v, 0, 1, where=d < 2)", "the condition has the axis d"),
    ("»wl.load(v, d, where=v[d])", "must be bool"),
    ("»x[d]", "x has 2 dimensions, but is given 1 index"),
    ("»x[d, :]", "cannot be a slice.*wl.whole"),
    ("»v[d / 2]", "index must be an integer, not a float32 tile.*//"),
    ("»v[d < 2]", "index must be an integer, not a bool tile"),
    ("»v[1 << 63]", "must fit int64"),
    ("»v[d][0]", "cannot be indexed"),
    ("t = v[d]\n»t[0] = 1", "cannot assign to an item.*wl.where"),
    ("»x + 1", "not the tensor x.*index it first"),
    ("»wl.atomic_add(v[d], d, 1)", "expected a tensor"),
    ("»wl.atomic_or(x, (0, 0), 1)", "does not take float32"),
    ("»wl.atomic_load(v, 0, order='release')", "no order 'release'.*'acquire'"),
    ("»wl.whole(v[0])", "not from memory.*wl.serial"),
    ("for i in range(4):\n    »wl.whole(i)", "wl.serial"),
    ("»wl.whole((1, 4))", "one size"),
    ("if n:\n    »wl.temporary(4, wl.int8)", "before them"),
    ("»wl.temporary(v[0], wl.int8)", "cannot come from memory"),
    ("»wl.temporary(-1, wl.int8)", "negative"),
    ("»wl.temporary(4, wl.int8, fill=d)", "must be a scalar"),
    # Tiles
    ("»wl.sum(v[0], d)", "has no axis d"),
    ("»wl.max(v[d], 0)", "expected an axis, not 0"),
    ("»wl.sum(v[d])", r"missing a required argument.*sum\(tile, axis\)"),
    ("»wl.dot(v[d], v[0], d)", "second operand is an int32 scalar"),
    ("»v[d].astype(wl.float4_e2m1fn)", "nothing is rounded to float4_e2m1fn"),
    ("»wl.dot(v[d], v[d], d, 'half')", "no precision 'half'"),
    ("»wl.zeros((d, d))", "given twice"),
    ("»wl.zeros((4, 4))", "expected an axis"),
    ("»wl.full((), v[d])", "has an axis"),
    ("»v[d].astype(float)", "expected a dtype"),
    ("»v[d].bitcast(wl.int8)", "one width"),
    ("»wl.float32(n)", r"astype\(wl.float32\)"),
    ("»x[d, 0] << 1", "<< does not take float32"),
    ("»(d < 1) - (d < 2)", "- does not take bool"),
    ("»v[d] ** -1", "integer power"),
    ("»v[d] + v[d].astype(wl.uint64)", "no dtype holds both"),
    ("»v[d] + 2**64", "does not fit 64 bits"),
    ("»v[d] @ v[d]", "wl.dot"),
    ("»max(v[d], d)", r"wl.max\(tile, axis\)"),
    ("»sum(v[d])", r"wl.sum\(tile, axis\)"),
    ("»float(v[d])", "not one number"),
    ("»v[d].sum(d)", "use the function wl.sum"),
    ("»x.shap", "did you mean shape"),
    ("»x.shape[2]", "no item 2"),
    ("»(1, 2)[n]", "needs a compile-time value"),
    # Python
    ("total = 1\n»totl", "totl is not defined.*did you mean total"),
    ("»exp(s)", "did you mean wl.exp"),
    ("»wl.maxmum", "did you mean maximum"),
    ("»t\nt = 1", "read before it is assigned"),
    ("»1 // 0", "ZeroDivisionError"),
    ("»input()", "cannot call input"),
    ("»print(n, end='')", "takes only sep"),
    ("»import os", "cannot use `import`"),
    ("»try:\n    pass\nfinally:\n    pass", "cannot use `try`"),
    ("»yield", "cannot yield"),
    ("»x.size = 1", "cannot assign to an attribute"),
    ("»OUTSIDE.append(1)", "its own"),
    ("assert »x.ndim == 3, f'{x.ndim} dimensions'", "assertion failed: 2 dimensions"),
    ("if x.ndim == 2:\n    »raise ValueError('too flat')", "too flat"),
    ("def f(a): pass\n»f(1, 2)", "f: too many positional arguments"),
    ("def f(): return »f()\nf()", "more than 32 deep"),
    ("»tuple(range(10**12))", "at most 4096 items"),
    ("t = " + "-" * 199 + "»--n", "nests more than 200 deep"),
]


def kernel_with(define, body):
    text = HEADER + textwrap.indent(body, "    ") + "\nOUTSIDE = []\n"
    return define(text.replace("»", ""))["kernel"], text


@pytest.mark.parametrize(("body", "expected"), MISTAKES, ids=lambda text: text[:40])
def test_a_mistake_is_explained_at_its_place(traced, define, body, expected):
    kernel, text = kernel_with(define, body)
    with pytest.raises(wl.KernelError, match=f"(?s){expected}") as caught:
        traced(kernel, *ARGUMENTS)
    lines = text[: text.index("»")].split("\n")
    assert caught.value.location[1:3] == (len(lines), len(lines[-1]) + 1)


def test_an_error_in_a_helper_shows_both_lines(traced, define):
    kernel, _ = kernel_with(define, "def first(t):\n    return t[0, 0]\nfirst(v)")
    with pytest.raises(wl.KernelError) as caught:
        traced(kernel, *ARGUMENTS)
    file = kernel.__code__.co_filename
    assert str(caught.value).split("\n") == [
        f"{file}:4:16: the tensor v has 1 dimension, but is given 2 indices",
        "    return t[0, 0]",
        "           ^",
        f"called from {file}:5:5",
        "    first(v)",
        "    ^",
        "hint: give one index for each dimension",
    ]


def test_unrolling_has_a_limit(traced, define, monkeypatch):
    monkeypatch.setattr(expressions, "MAX_STEPS", 100)
    kernel, _ = kernel_with(define, "for i in tuple(range(100)):\n    v[i] = i")
    with pytest.raises(wl.KernelError, match="unrolls to more than 100"):
        traced(kernel, *ARGUMENTS)


def draw_expression(draw, depth):
    if not depth:
        leaves = "x v n s d m 2 -1 0.5 True None wl.int8 wl.float16 () v[d] v[m] x[m,d] v[0] (d<n)"
        return draw.choice(leaves.split())
    symbols = ["+", "-", "*", "/", "//", "%", "**", "&", "<<", "<", "==", "and", "or"]
    forms = [f"({{}} {symbol} {{}})" for symbol in symbols]
    functions = {
        "{}": ["exp", "abs", "whole", "index", "zeros"],
        "{}, {}": ["sum", "max", "argmax", "cumsum", "maximum", "full"],
        "{}, {}, {}": ["dot", "where", "load", "atomic_max"],
    }
    forms += [f"wl.{name}({holes})" for holes, names in functions.items() for name in names]
    forms += ["(-{})", "(~{})", "(not {})", "({} if {} else {})", "v[{}]", "({}).astype({})"]
    parts = (draw_expression(draw, draw.randrange(depth)) for _ in range(3))
    return draw.choice(forms).format(*parts)


def test_drawn_expressions_give_valid_ir_or_a_kernel_error(traced, define):
    draw, accepted = draws.Random(0), 0
    for _ in range(400):
        body = f"for m in wl.parallel(4):\n    x[m, d] = {draw_expression(draw, 2)}"
        try:
            traced(kernel_with(define, body)[0], *ARGUMENTS)
            accepted += 1
        except wl.KernelError as error:
            assert error.location.line == 4, body
    assert accepted > 50
