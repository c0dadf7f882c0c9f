"""What `signature` and `trace` promise to the rest of the compiler."""

import inspect
import linecache
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import warploom as wl
from warploom import ir
from warploom.ir import Fact, ops
from warploom.language import TensorArgument, signature, trace

MATRIX = np.zeros((6, 10), np.float32)


def test_signature_reads_annotations_and_defaults():
    def kernel(x: "wl.Tensor", n: int, s: "float" = 0.5, *, c: wl.Const = None, b: bool = True):
        pass

    assert signature(kernel) == (
        ("x", "tensor", inspect.Parameter.empty),
        ("n", "int", inspect.Parameter.empty),
        ("s", "float", 0.5),
        ("c", "const", None),
        ("b", "const", True),
    )


@pytest.mark.parametrize(
    ("parameters", "message"),
    [("x", "no annotation"), ("x: str", "the annotation"), ("*x: int", "cannot be starred")],
)
def test_signature_refuses(define, parameters, message):
    with pytest.raises(wl.KernelError, match=f"parameter x of kernel .*{message}"):
        signature(define(f"def kernel({parameters}): pass")["kernel"])


def test_constants_are_not_arguments_of_the_program(traced):
    def kernel(n: int, c: wl.Const, s: float):
        pass

    arguments = traced(kernel, 1, "anything", 2).program.body.arguments
    assert [(value.hint, str(value.type)) for value in arguments] == [("n", "i64"), ("s", "f64")]
    with pytest.raises(wl.ArgumentError, match=r"n must be an int, not 1\.5"):
        trace(kernel, [1.5, 0, 0])
    with pytest.raises(wl.ArgumentError, match="takes 3 arguments, not 1"):
        trace(kernel, [1])


def test_whole_pins_only_what_its_extent_is_made_from(traced):
    def kernel(x: wl.Tensor, n: int, other: int):
        d = wl.whole(x.shape[1] // 2 + (n if n > 0 else 0))
        for m in wl.parallel(x.shape[0] + other):
            x[m, d] = 0

    result = traced(kernel, MATRIX, 3, 1)
    assert result.pins == {("x", 1): 10, ("n", None): 3}
    assert result.program.body.arguments[0].tensor.shape == (Fact(), Fact(10))
    assert [(op.axis, op.extent) for op in result.program.body.find(ops.Whole)] == [("d", 8)]


def test_axes_take_unique_names_from_their_variables(traced):
    def kernel(x: wl.Tensor):
        d, e = (wl.whole(size) for size in x.shape)
        for m in wl.parallel(3):
            total = 0
            for k in wl.serial(3):
                total += wl.sum(x[m, k], k)
            for k in wl.serial(3):
                x[m, k] = total
        for m in wl.parallel(3):
            x[m, e] = wl.sum(x[d, e], d)

    body = traced(kernel, MATRIX).program.body
    assert [op.axis for op in body.find(ops.Whole)] == ["d", "e"]
    assert [op.axis for op in body.find(ops.For)] == ["k", "k'"]
    assert [op.axes for op in body.find(ops.Parallel)] == [("m",), ("m'",)]


def test_only_bare_axes_made_from_a_shape_are_checked(traced):
    def kernel(x: wl.Tensor, y: wl.Tensor):
        scratch = wl.temporary((y.shape[0] + 1, x.shape[0]), wl.float32)
        for m, n in wl.parallel(x.shape[0], (1, x.shape[1])):
            y[m, n] = y[m, n] + x[m, n] + y[n, m + 0] + scratch[m, m]

    body = traced(kernel, MATRIX, MATRIX).program.body
    checks = [op for op in body.ops if isinstance(op, ops.SameSize)]
    assert checks == body.find(ops.SameSize)
    found = [(op.source.hint, op.source_dimension, op.tensor.hint, op.dimension) for op in checks]
    assert found == [("x", 0, "y", 0), ("x", 0, "scratch", 0)]


def test_a_temporary_has_the_facts_that_its_sizes_prove():
    def kernel(x: wl.Tensor, n: int):
        wl.temporary((n, 2 * x.shape[0], x.shape[0] + 4, 3), wl.int8)

    argument = TensorArgument(ir.Tensor(wl.float32, (Fact(None, 16),), (Fact(1),)), (32,))
    (temporary,) = trace(kernel, [argument, 5]).program.body.find(ops.Temporary)
    assert str(temporary.result.type) == "tensor(i8, [?, 32?, 4?, 3], [384?, 12?, 3, 1], align=16)"


def test_locations_count_characters_and_follow_calls(traced, define):
    kernel = define(
        "def hélper(ñ):\n"
        "    return ñ + wl.exp(ñ)\n"
        "def kernel(x: wl.Tensor):\n"
        "    größe = 1; x[0, größe] = hélper(x[0, 0])\n"
    )["kernel"]
    body = traced(kernel, MATRIX).program.body
    (place,) = [op.location for op in body.find(ops.Apply) if op.function == "exp"]
    assert (place.line, place.column, place.caller.line, place.caller.column) == (2, 16, 4, 30)
    assert all(op.location.line for op in body.walk())


READER = """
SCALE, UNREAD, TABLE, TERMS = 2.0, 1, {"used": 1, "unused": 2}, [[1], [2]]
def helper(x, weights=[1]):
    return x * SCALE * weights[0] + abs(config.inner.shift)
def make():
    bias = 0.0
    def kernel(x: wl.Tensor):
        x[0, 0] = helper(x[0, 0]) + bias + TABLE["used"] + ARRAY[1] + sum(t[0] for t in TERMS)
    return kernel
kernel = make()
"""


@pytest.mark.parametrize(
    ("change", "stays_current"),
    [
        ("UNREAD = 2; TABLE['unused'] = 0; config.other = 1; ARRAY[0] = 5", True),
        ("SCALE = float('2')", True),
        ("SCALE = 3.0", False),
        ("SCALE = 2", False),
        ("del SCALE", False),
        ("abs = max", False),
        ("helper = lambda x: x", False),
        ("helper.__defaults__[0][0] = 2", False),
        ("config.inner.shift = 2", False),
        ("kernel.__closure__[0].cell_contents = -0.0", False),
        ("TABLE['used'] = 3", False),
        ("TABLE.clear()", False),
        ("ARRAY[1] = 5", False),
        ("TERMS.append([3])", False),
        ("TERMS[1][0] = 5", False),
    ],
)
def test_is_current_follows_what_the_kernel_read(traced, define, change, stays_current):
    namespace = define(READER)
    namespace |= {"config": SimpleNamespace(inner=SimpleNamespace(shift=1)), "ARRAY": np.zeros(2)}
    result = traced(namespace["kernel"], MATRIX)
    assert result.is_current()
    exec(change, namespace)
    assert result.is_current() == stays_current


def test_source_comes_from_linecache(traced, monkeypatch):
    text, namespace = "def kernel(n: int):\n    pass\n", {}
    exec(compile(text, "<a cell>", "exec"), namespace)
    with pytest.raises(wl.KernelError, match="cannot find the source of kernel"):
        traced(namespace["kernel"], 1)
    entry = len(text), None, text.splitlines(keepends=True), "<a cell>"
    monkeypatch.setitem(linecache.cache, "<a cell>", entry)
    assert traced(namespace["kernel"], 1).program.location[:2] == ("<a cell>", 1)


def test_editing_the_file_does_not_change_a_kernel_that_is_already_defined(run, define):
    kernel = define("def kernel(x: wl.Tensor):\n    x[0] = 1\n")["kernel"]
    signature(kernel)
    Path(kernel.__code__.co_filename).write_text("def kernel(x: wl.Tensor):\n    x[0] = 222\n")
    x = np.zeros(1)
    run(kernel, x)
    assert x[0] == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda: wl.parallel(4),
        lambda: wl.whole(4),
        lambda: wl.exp(1.0),
        lambda: wl.zeros(()),
        lambda: wl.load(MATRIX, (0, 0)),
        lambda: wl.sum(MATRIX, 0),
        lambda: wl.index(0),
    ],
)
def test_the_language_refuses_to_run_outside_a_kernel(call):
    with pytest.raises(wl.KernelError, match="only inside a kernel"):
        call()


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, warploom; print('numpy' in sys.modules)"
    source = Path(wl.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=source, text=True) == "False\n"


def test_every_public_name_loads():
    assert all(getattr(wl, name) is not None for name in wl.__all__)
    assert not hasattr(wl, "trace_kernel")
