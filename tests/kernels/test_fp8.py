"""The library on fp8, on the emulator and on the GPU."""

import numpy as np
import pytest

import warploom as wl
from warploom import kernels
from warploom.kernels.accuracy import compare
from warploom.kernels.attention import base2_scale
from warploom.kernels.attention import reference as attend
from warploom.kernels.paged_attention import paged_attention_kernel
from warploom.kernels.samples import normal, widened

E4M3, E5M2, BF16 = wl.float8_e4m3fn.numpy, wl.float8_e5m2.numpy, wl.bfloat16.numpy

pytestmark = pytest.mark.filterwarnings("ignore:kernels run on the")


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def size(request, monkeypatch):
    """A factor for the sizes. The GPU gets more tiles than it has multiprocessors."""
    monkeypatch.setenv("WARPLOOM_EMULATE", str(int(request.param == "emulator")))
    return 1 if request.param == "emulator" else 16


def spread(scale, shape, lines):
    """A scale for each element of a matrix. `lines` is the dimension that is not k."""
    scale = np.asarray(1.0 if scale is None else scale, np.float64)
    if scale.ndim < 2:
        scale = np.expand_dims(scale.ravel(), 1 - lines)
    for dimension, (have, need) in enumerate(zip(scale.shape, shape, strict=True)):
        scale = scale.repeat(1 if have == need else need if have == 1 else 128, dimension)
    return scale[: shape[0], : shape[1]]


@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [
        (None, None),
        (0.5, 3),
        ("", "1,1"),
        ("m", 2.0),
        (None, "1,n"),
        ("m,1", "n"),
        ("m,K", "K,N"),
        ("M,K", "n"),
        (0.25, "K,n"),
    ],
)
@pytest.mark.sampled
def test_gemm_takes_a_scale_for_each_tensor_row_or_block(of_a, of_b, size):
    sizes = {"m": 130 * size, "n": 136 * size, "k": 176, "1": 1}
    sizes |= {name.upper(): -(-sizes[name] // 128) for name in "mnk"}
    (a,), (b,) = normal(E4M3, (sizes["m"], 176)), normal(E5M2, (sizes["n"], 176))
    a_scale, b_scale = (
        np.asarray(*normal(np.float32, [sizes[n] for n in x.split(",") if n]))
        if isinstance(x, str)
        else x
        for x in (of_a, of_b)
    )
    a, b = a, b.T
    right = (widened(a)[0] * spread(a_scale, a.shape, 0)) @ (
        widened(b)[0] * spread(b_scale, b.shape, 1)
    )
    for _ in range(1 if size == 1 else 2):  # The second call takes the warm path.
        c = kernels.gemm(a, b, a_scale=a_scale, b_scale=b_scale)
        assert c.dtype == BF16 and compare(c, right).passed


@pytest.mark.parametrize("dtype", [wl.float32, wl.float8_e4m3fn], ids=repr)
def test_gemm_gives_the_dtype_that_is_asked_for(dtype, size):
    a, b = normal(E4M3, (20 * size, 64), (64, 24 * size))
    c = kernels.gemm(a, b, a_scale=40.0, out_dtype=dtype)
    assert c.dtype == dtype.numpy
    assert compare(c, 40 * np.matmul(*widened(a, b)), from_fp8=True).passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"a_scale": np.ones(5, np.float32)}, r"a_scale has shape \(5,\), but a has \(4, 300\)"),
        ({"b_scale": np.ones((2, 6), np.float32)}, "b_scale has shape"),
        ({"b_scale": np.ones(6, np.int32)}, "b_scale is int32"),
        ({"out_dtype": "int8"}, "out is int8"),
        ({"out_dtype": "float16", "out": np.zeros((4, 6), BF16)}, "but must be float16"),
    ],
)
def test_gemm_names_a_scale_or_a_dtype_that_does_not_fit(options, message):
    with pytest.raises(wl.ArgumentError, match=message):
        kernels.gemm(np.zeros((4, 300), E4M3), np.zeros((300, 6), E4M3), **options)


@pytest.mark.parametrize(
    ("dtype", "queries", "causal", "tolerance"),
    [
        (BF16, 1, False, 2**-6),
        (BF16, 70, True, 2**-6),
        (E4M3, 1, False, 2**-6),
        (E4M3, 70, True, 2**-2),
    ],
)
@pytest.mark.sampled
def test_attention_takes_fp8_keys_and_values(dtype, queries, causal, tolerance, size):
    (q,), keys = normal(dtype, (1, 2, queries * (size if causal else 1), 64)), 75 * size
    k, v = normal(E4M3, (1, 1, keys, 64), (1, 1, keys, 64))
    out = kernels.attention(q, k, v, causal, k_scale=0.5, v_scale=3.0)
    right = 3 * attend(q, k, v, out, base2_scale(64) / 2, causal)
    assert out.dtype == BF16 and compare(out, right).error < tolerance


@pytest.mark.parametrize("magnitude", [1.0, 2.0**40, 2.0**-40])
@pytest.mark.sampled
def test_paged_attention_takes_an_fp8_cache_and_queries_of_any_size(magnitude, size):
    q, k, v, *pages, out, scale, page = paged_attention_kernel.make_inputs(BF16, length=96 * size)
    k, v = k.astype(E4M3), v.astype(E5M2)
    right = paged_attention_kernel.compute_reference(q, k, v, *pages, out, scale, page, 2.0)
    q = (q * magnitude).astype(BF16)
    assert compare(
        kernels.paged_attention(q, k, v, *pages, k_scale=1 / magnitude, v_scale=2), right
    ).passed
