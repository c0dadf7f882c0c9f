"""Traces kernels, checks their IR, and runs them on the emulator."""

import numpy as np
import pytest

from warploom import emulator, ir
from warploom.ir.dtypes import DTYPES
from warploom.ir.parser import parse
from warploom.ir.verifier import verify
from warploom.language import TensorArgument, signature, trace


def _argument(value):
    if not isinstance(value, np.ndarray):
        return value
    unknown = (ir.Fact(),) * value.ndim
    return TensorArgument(ir.Tensor(DTYPES[value.dtype.name], unknown, unknown), value.shape)


def _traced(function, *arguments):
    result = trace(function, [_argument(value) for value in arguments])
    verify(result.program)
    text = ir.to_text(result.program)
    assert ir.to_text(parse(text)) == text
    return result


def _run(function, *arguments, tile=4):
    program = _traced(function, *arguments).program
    pairs = zip(signature(function), arguments, strict=True)
    passed = [value for parameter, value in pairs if parameter.kind != "const"]
    emulator.run(program, passed, tile=tile)
    return program


@pytest.fixture
def traced():
    """`traced(kernel, *arguments)` gives a trace whose IR verifies and survives printing."""
    return _traced


@pytest.fixture
def run():
    """`run(kernel, *arguments, tile=4)` updates NumPy arrays in place, and gives the program."""
    return _run


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def define(tmp_path):
    """`define(text)` runs text as a file that has `wl` and `math`, and gives its globals."""

    def define(text):
        path = tmp_path / f"kernel{len(list(tmp_path.iterdir()))}.py"
        path.write_text(text, encoding="utf-8")
        namespace = {"__name__": path.stem}
        exec("import math, warploom as wl", namespace)
        exec(compile(text, str(path), "exec"), namespace)
        return namespace

    return define
