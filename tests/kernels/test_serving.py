"""The functions that a language model needs beside plain attention, against their formulas."""

import numpy as np
import pytest

from warploom import kernels
from warploom.kernels.accuracy import compare
from warploom.kernels.catalog import KERNELS
from warploom.kernels.samples import normal, widened

from .checks import BFLOAT16


def attend(q, k, v, scale, visible=True):
    """A query that sees nothing gets zeros."""
    q, k, v = widened(q, k, v)
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    p = np.exp(q @ k.mT * scale) * visible
    return p / np.maximum(p.sum(-1, keepdims=True), 1e-300) @ v


def check_attention(heads, shared, queries, keys, size, causal=False, scale=None, window=None):
    q, k, v = normal(BFLOAT16, (2, heads, queries, size), *[(2, shared, keys, size)] * 2)
    i, j = np.ogrid[:queries, :keys]
    visible = ((j <= i) | (not causal)) & (abs(i - j) < (window or np.inf))
    result = kernels.attention(q, k, v, causal, scale=scale, window=window)
    assert compare(result, attend(q, k, v, scale or size**-0.5, visible)).passed


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((2, 1, 70, 70, 16), {"causal": True, "window": 9, "scale": 0.4}),
        ((1, 1, 40, 20, 16), {"window": 5}),
        ((6, 2, 1, 90, 16), {}),
    ],
    ids=["grouped", "queries-that-see-nothing", "one-query"],
)
def test_attention_with_groups_a_scale_or_a_window(sizes, options, anywhere):
    check_attention(*sizes, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 300, 10**30])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1500, 1500), (1, 9001), (5, 9001)])
def test_large_grouped_attention(queries, keys, causal, window):
    check_attention(8, 2, queries, keys, 128, causal, 0.05, window)


def check_pages(longest):
    q, k, v, table, lengths, *_ = KERNELS["paged_attention"].make_inputs(
        BFLOAT16, batch=3, heads=4, length=longest, size=32, page=8
    )
    lengths[:] = longest + 99, 0, 13  # The table bounds the first.
    right = []
    for row, pages, length in zip(q, table, lengths, strict=True):
        keys, values = (x[pages].reshape(1, -1, 2, 32)[:, :length].swapaxes(1, 2) for x in (k, v))
        right.append(attend(row[None, :, None], keys, values, 0.3)[0, :, 0])
    v[table[1]], v[table[2, 1], 5:], table[2, 2:] = np.nan, np.nan, -1
    assert compare(kernels.paged_attention(q, k, v, table, lengths, scale=0.3), right).passed


def test_paged_attention_reads_only_each_sequences_own_keys(anywhere):
    check_pages(40)


@pytest.mark.gpu
def test_paged_attention_of_long_sequences():
    check_pages(9000)


def test_rmsnorm_of_any_rank_in_place(anywhere):
    x, weight = normal(np.float32, (2, 3, 77), (77,))
    right = x / np.sqrt(np.mean(np.float64(x) ** 2, -1, keepdims=True) + 0.5) * weight
    assert compare(kernels.rmsnorm(x, weight, 0.5, out=x), right).passed


def test_cross_entropy_ignores_one_label_and_shows_a_wrong_one(anywhere):
    (logits,), labels = normal(np.float16, (6, 50)), np.int32([49, 0, 7, 50, -1, 3])
    logits[0] += 300
    right = np.logaddexp.reduce(np.float64(logits), 1) - logits[range(6), labels % 50]
    right[2:5] = 0, np.nan, np.nan
    result = kernels.cross_entropy(logits, labels, ignore_index=7)
    assert result.dtype == np.float32
    assert compare(result, right).passed
