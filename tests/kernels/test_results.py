"""Each library function against float64, in each dtype."""

import numpy as np
import pytest

import warploom as wl
from warploom import kernels
from warploom.kernels.accuracy import compare
from warploom.kernels.catalog import KERNELS
from warploom.kernels.samples import normal
from warploom.kernels.scan import LONGEST_WHOLE_ROW as CHUNK
from warploom.kernels.softmax import LONGEST_WHOLE_ROW

from .checks import BFLOAT16, assert_right, check, each_dtype, input_shapes, reference


def cases(*rows):
    return pytest.mark.parametrize("case", rows, ids=lambda row: "-".join(map(str, row)))


def check_case(case, dtype, **options):
    return check(case[0], *normal(dtype, *input_shapes(*case)), **options)


@each_dtype
@cases(
    ("vecadd", 8192),
    ("fused_gelu", 8192),
    ("softmax", 9, 1024),
    ("softmax", 2, 32768),
    ("layernorm", 9, 1024),
    ("layernorm", 2, 32768),
    ("scan", 9, 1000),
    ("scan", 2, 2 * CHUNK + 5),
)
def test_memory_bound_kernels(case, dtype, anywhere):
    check_case(case, dtype)


@each_dtype
@pytest.mark.sampled
def test_gemm(dtype, on_each_matrix_path):
    check_case(("gemm", 136, 144, 200), dtype)


@each_dtype
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.sampled
def test_attention(dtype, causal, on_each_matrix_path):
    check_case(("attention", 1, 2, 150, 150, 64), dtype, causal=causal)


@pytest.mark.parametrize("causal", [False, True])
@cases(("attention", 2, 1, 20, 200, 128), ("attention", 1, 1, 200, 20, 40))
def test_attention_with_more_or_fewer_keys_than_queries(case, causal, on_each_matrix_path):
    check_case(case, BFLOAT16, causal=causal)


def test_attention_with_values_of_another_size(anywhere):
    check("attention", *normal(np.float16, (1, 1, 70, 64), (1, 1, 90, 64), (1, 1, 90, 32)))


def test_attention_survives_scores_that_would_overflow(anywhere):
    q, k, v = normal(np.float16, *input_shapes("attention", 1, 1, 64, 200, 64))
    check("attention", q * 16, k * 16, v)


@pytest.mark.gpu
@each_dtype
@cases(
    ("vecadd", 2**24 + 3),
    ("fused_gelu", 2**20),
    ("softmax", 1000, 4096),
    ("softmax", 20, 131072),
    ("softmax", 5, LONGEST_WHOLE_ROW),
    ("softmax", 3, 1_000_003),
    ("layernorm", 1000, 4096),
    ("layernorm", 20, 131072),
    ("layernorm", 3, 1_000_003),
    ("scan", 2**24 + 3),
    ("scan", 100, 50_001),
    ("scan", 1000, CHUNK),
)
def test_large_memory_bound_kernels(case, dtype):
    check_case(case, dtype)


@each_dtype
@cases(("gemm", 2048, 4096, 1024), ("gemm", 2000, 3000, 1000), ("gemm", 16, 4096, 8192))
def test_large_gemm(case, dtype, on_each_gpu_path):
    check_case(case, dtype)


@each_dtype
@pytest.mark.parametrize("causal", [False, True])
@cases(("attention", 2, 10, 1024, 1024, 128), ("attention", 1, 3, 1000, 2001, 64))
def test_large_attention(case, dtype, causal, on_each_gpu_path):
    check_case(case, dtype, causal=causal)


@cases(
    ("vecadd",),
    ("vecadd", 3, 5, 7),
    ("fused_gelu", 3, 5, 7),
    ("softmax", 50),
    ("softmax", 2, 3, 50),
    ("layernorm", 50),
    ("layernorm", 2, 3, 50),
    ("scan", 50),
    ("scan", 2, 3, 50),
)
def test_any_rank(case, anywhere):
    check_case(case, np.float32)


@pytest.mark.parametrize("name", ["vecadd", "fused_gelu", "softmax", "scan"])
def test_axes_that_cannot_be_merged(name, anywhere):
    arrays = normal(np.float32, *input_shapes(name, 3, 2, 50))
    check(name, *(array.transpose(1, 0, 2) for array in arrays))


def test_long_scan_over_axes_that_cannot_be_merged(anywhere):
    (x,) = normal(np.float32, (3, 2, CHUNK + 1))
    check("scan", x.transpose(1, 0, 2))


@cases(("vecadd", 999), ("fused_gelu", 999), ("softmax", 5, 99), ("scan", CHUNK + 9))
def test_in_place(case, anywhere):
    inputs = normal(np.float32, *input_shapes(*case))
    check(case[0], *inputs, out=inputs[0])


@cases(("vecadd", 9), ("gemm", 3, 4, 5), ("layernorm", 2, 9), ("attention", 1, 1, 3, 4, 16))
def test_without_out_a_new_array_is_returned(case, anywhere):
    inputs = normal(np.float16, *input_shapes(*case))
    result = getattr(kernels, case[0])(*inputs)
    assert type(result) is np.ndarray
    assert result.dtype == np.float16
    assert_right(case[0], result, reference(case[0], *inputs))


def test_scan_is_exact_in_place_over_many_blocks(anywhere):
    x = np.arange(20 * CHUNK, dtype=np.float32) % 7 - 2
    right = np.cumsum(x, dtype=np.float64)
    assert np.array_equal(kernels.scan(x, out=x), right)


def test_a_prefix_keeps_what_float32_would_round_away(anywhere):
    x, y = np.zeros((2, 9 * 64), np.float32)
    x[0], x[64::64] = 2**24, 1
    KERNELS["scan"].with_schedule(wl.Schedule().tile(i=64).warps(1))(x, y)
    assert y[-1] == 2**24 + 8


def test_softmax_of_a_row_too_long_to_hold(anywhere):
    check_case(("softmax", 1, LONGEST_WHOLE_ROW + 1), np.float32)


def test_softmax_of_large_values(anywhere):
    (x,) = normal(np.float32, (3, 200))
    check("softmax", x + np.float32([[1000], [-1000], [0]]))


def test_layernorm_with_a_large_mean(anywhere):
    x, weight, bias = normal(np.float32, *input_shapes("layernorm", 4, 512))
    check("layernorm", x + 30, weight, bias)


def test_layernorm_with_wider_parameters_and_its_own_epsilon(anywhere):
    x, weight, bias = normal(np.float32, *input_shapes("layernorm", 4, 100))
    check("layernorm", x.astype(BFLOAT16), weight, bias, eps=0.5)


def test_vecadd_of_integers_is_exact(anywhere):
    a = np.arange(300) + 2**60
    assert np.array_equal(kernels.vecadd(a, a), 2 * a)


@pytest.mark.parametrize("name", KERNELS)
def test_the_catalog_verifies_with_its_own_inputs(name, anywhere):
    kernel = KERNELS[name]
    arguments = kernel.make_inputs(BFLOAT16)
    wanted = kernel.compute_reference(*arguments)
    kernel(*arguments)
    result = [argument for argument in arguments if isinstance(argument, np.ndarray)][-1]
    assert compare(result, wanted).passed
