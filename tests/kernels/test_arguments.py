"""What the library's functions accept, and what they say about the rest."""

import re

import numpy as np
import pytest

from warploom import kernels
from warploom.errors import ArgumentError


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


HEADS, WHOLE = ones(1, 2, 3, 16), ones(1, dtype=np.int32)


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("vecadd", [ones(3), ones(4)], "b has shape (4,), but must have (3,)"),
        ("vecadd", [ones(3), ones(3, dtype=np.float16)], "b is float16, but must be float32"),
        ("vecadd", [[1.0], ones(1)], "a must be an array, not list"),
        ("vecadd", [ones(3, dtype=np.complex64)] * 2, "a has the unsupported dtype complex64"),
        ("fused_gelu", [ones(3, dtype=np.int32)] * 2, "a is int32"),
        ("softmax", [ones()], "x has no axis to work along"),
        ("scan", [ones(3, dtype=np.float64)], "x is float64"),
        ("layernorm", [ones(2, 3), ones(2), ones(3)], "weight has shape (2,), but must have (3,)"),
        ("layernorm", [ones(2, 3), ones(3), None], "bias must be an array, not NoneType"),
        ("gemm", [ones(3), ones(3, 3)], "a has shape (3,), but must be (m, k)"),
        ("gemm", [ones(2, 3), ones(4, 5)], "b has shape (4, 5), but must have (3, 5)"),
        ("attention", [ones(3, 16), HEADS, HEADS], "q has shape (3, 16), but must be (batch,"),
        ("attention", [HEADS, ones(1, 2, 4, 16), HEADS], "k has shape (1, 2, 4, 16), but must"),
        ("attention", [HEADS, HEADS, ones(2, 2, 3, 16)], "v has shape (2, 2, 3, 16), but must"),
        ("attention", [HEADS, HEADS, ones(1, 1, 3, 16)], "k has shape (1, 2, 3, 16), but must"),
        ("attention", [ones(1, 3, 3, 16), HEADS, HEADS], "q has 3 heads, which is no multiple"),
        ("rmsnorm", [ones(2, 3), ones(2)], "weight has shape (2,), but must have (3,)"),
        ("cross_entropy", [ones(2, 3), ones(2)], "labels is float32"),
        ("cross_entropy", [ones(3), WHOLE], "logits has shape (3,), but must be (rows, classes)"),
        ("cross_entropy", [ones(2, 3), WHOLE], "labels has shape (1,), but must have (2,)"),
        ("paged_attention", [HEADS[0], HEADS, HEADS, WHOLE, WHOLE], "table has shape (1,), but"),
        ("paged_attention", [HEADS[0], HEADS, HEADS, WHOLE[None], WHOLE], "table has shape (1, 1)"),
    ],
)
def test_a_bad_input_is_named(name, inputs, message):
    with pytest.raises(ArgumentError, match=re.escape(f"{name}: {message}")):
        getattr(kernels, name)(*inputs)


@pytest.mark.parametrize(
    ("out", "message"),
    [(ones(3, 2), r"out has shape \(3, 2\)"), (ones(2, 3, dtype=np.float16), "out is float16")],
)
def test_a_bad_output_is_named(out, message):
    with pytest.raises(ArgumentError, match=message):
        kernels.softmax(ones(2, 3), out=out)


@pytest.mark.parametrize(
    ("name", "value"),
    [("scale", 0), ("scale", np.nan), ("scale", "1"), ("window", 0), ("window", 2.0)],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(ArgumentError, match=f"attention: {name} must be a positive"):
        kernels.attention(HEADS, HEADS, HEADS, **{name: value})


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_arrays_that_only_speak_dlpack(anywhere):
    assert np.array_equal(kernels.softmax(OnlyDLPack(ones(4))), [0.25] * 4)
    assert np.array_equal(kernels.vecadd(OnlyDLPack(ones(2, 2)), ones(2, 2)), [[2, 2], [2, 2]])
    assert kernels.vecadd(OnlyDLPack(ones()), ones()) == 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_pytorch_input_gives_a_pytorch_result(device):
    torch = pytest.importorskip("torch")
    x = torch.ones(2, 3, 4, dtype=torch.bfloat16, device=device)
    result = kernels.scan(x)
    assert (result.dtype, result.device) == (x.dtype, x.device)
    assert torch.equal(result, x.cumsum(-1))


@pytest.mark.gpu
def test_a_cupy_input_gives_a_cupy_result():
    cupy = pytest.importorskip("cupy")
    x = cupy.asarray(ones(2, 3, 4))
    result = kernels.vecadd(x, x)
    assert isinstance(result, cupy.ndarray)
    assert np.array_equal(result.get(), 2 * ones(2, 3, 4))
