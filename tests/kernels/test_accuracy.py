"""The measure of accuracy passes what is rounded right, and fails what is subtly wrong."""

import numpy as np
import pytest

from warploom.errors import ArgumentError
from warploom.kernels.accuracy import compare
from warploom.kernels.samples import normal

from .checks import each_dtype


@each_dtype
def test_one_wrong_element_among_a_million_fails(dtype):
    reference = np.random.default_rng(0).standard_normal((1000, 1000))
    result = reference.astype(dtype)
    error, tolerance, passed = compare(result, reference)
    assert passed
    assert 0 < error <= tolerance / 4
    result[123, 456] += 2 * tolerance * (1 + abs(reference[123, 456]))
    assert not compare(result, reference).passed


def test_a_product_in_float32_passes_and_one_in_tf32_fails():
    def tf32(x):
        return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)

    a, b = normal(np.float32, (16, 8192), (8192, 16))
    reference = a.astype(np.float64) @ b
    in_order = np.cumsum(a[:, :, None] * b, axis=1)[:, -1]
    assert compare(in_order, reference).passed
    assert not compare(tf32(a) @ tf32(b), reference).passed


@pytest.mark.parametrize(
    ("result", "reference", "passed"),
    [
        (np.nan, 1.0, False),
        (1.0, np.nan, False),
        (np.nan, np.nan, True),
        (np.nan, np.inf, False),
        (np.inf, np.inf, True),
        (np.inf, -np.inf, False),
        (np.inf, 1.0, False),
        (1.0, np.inf, False),
        (np.inf, 1e6, True),
    ],
)
def test_values_that_are_not_finite(result, reference, passed):
    assert compare(np.float16([result, 1]), np.float64([reference, 1])).passed is passed


def test_a_nan_in_the_reference_excuses_no_other_element():
    assert not compare(np.float32([np.nan, 2]), np.float64([np.nan, 1])).passed


def test_zeros_must_be_zeros():
    assert compare(np.zeros(3, np.float32), np.zeros(3)).error == 0
    assert not compare(np.float32([0, 0, 1e-30]), np.zeros(3)).passed


def test_subnormal_results_are_held_to_their_spacing():
    reference = np.linspace(1e-7, 4e-6, 100)
    assert compare(reference.astype(np.float16), reference).passed
    assert not compare(np.zeros(100, np.float16), reference).passed


def test_integers_and_bools_must_be_exact():
    large = np.int64([2**60, 7])
    assert compare(large, large) == (0, 0, True)
    assert compare(large + np.int64([1, 0]), large) == (1, 0, False)
    assert not compare(large + np.int64([1, 0]), large.astype(np.float64)).passed
    assert not compare(np.int32([1]), np.float64([1.5])).passed
    assert not compare(np.int32([0]), np.float64([np.nan])).passed
    assert not compare(np.array([True]), np.array([False])).passed


def test_empty_arrays_and_scalars():
    assert compare(np.zeros((0, 3), np.float32), np.zeros((0, 3))).passed
    assert not compare(np.float32(1), np.float64(2)).passed


def test_shapes_do_not_broadcast():
    with pytest.raises(ArgumentError, match=r"\(3, 1\)"):
        compare(np.zeros((3, 1)), np.zeros(3))
