"""At full size and by default, each variant of a gemm or of attention keeps the fast path."""

import re

import numpy as np
import pytest

import warploom as wl
from warploom.ir import ops

from . import pipelined
from .cases import added_to, gemm, with_relu
from .harness import wide
from .main_loop import main_loop


def half(*shape):
    return wl.spec(shape, "bfloat16")


def single(*shape):
    return wl.spec(shape, "float32")


def fast(kernel, *arguments, scalars=0):
    """The program after pipelining, of a kernel with TMA and wgmma and no spill among its dots.

    With `scalars`, its main loop may spill so many.
    """
    built = kernel.compile(*arguments, target="sm_90a")
    sass = built.stages["sass"]
    assert "UTMALDG" in sass
    assert "HGMMA" in sass
    assert not built.notices
    if scalars:
        assert main_loop(sass)["STL"] <= scalars
    else:
        assert not re.search(r"\bSTL\b", sass[sass.index("HGMMA") : sass.rindex("HGMMA")])
    return built.stages.program("pipeline").body


def steady_state(body):
    """The names of the asynchronous steps in the first loop of dots."""
    loop = next(x for x in body.find(ops.For) if any(isinstance(op, ops.Dot) for op in x.body.ops))
    steps = ops.Dot | ops.Await | ops.PingPong
    return " ".join(getattr(op, "action", op.name) for op in loop.body.ops if isinstance(op, steps))


@pytest.mark.parametrize(
    ("kernel", "count"),
    [
        (gemm, 3),
        (gemm.with_schedule(wl.Schedule().stages(4)), 3),
        (with_relu, 4),
        (added_to, 3),
    ],
    ids=["plain", "four stages", "two outputs", "accumulating"],
)
def test_a_gemm_s_epilogue_runs_under_another_team_s_dots(kernel, count):
    body = fast(kernel, half(8192, 1024), half(1024, 8192), *[half(8192, 8192)] * (count - 2))
    assert body.find(ops.NextTeam)
    assert [op.pending for op in body.find(ops.Await) if not op.tiles] == [1]


@pytest.mark.parametrize("result", [half, single])
def test_a_sum_that_is_added_to_comes_and_goes_by_tma(result):
    body = fast(added_to, half(8192, 1024), half(1024, 8192), result(8192, 8192))
    assert not body.find(ops.Load)
    assert [op.tensor.hint for op in body.find(ops.CopyOut)] == ["c"]


def test_three_dots_start_together_and_the_last_runs_under_the_softmax():
    shapes = [half(65536, size) for size in (128, 128, 64, 64, 128, 128)]
    body = fast(pipelined.rotary_attention, *shapes)
    assert steady_state(body) == "take dot dot dot pass await await"


def test_a_bias_comes_by_tma_and_keeps_the_overlap():
    rows, length = half(32768, 128), 32768
    biases = half(length, length), single(length)
    body = fast(pipelined.biased_attention, rows, rows, rows, *biases, rows, length)
    assert steady_state(body) == "take dot dot pass await await"
    assert not body.find(ops.Load)


@pytest.mark.parametrize(
    ("size", "steps"),
    [
        (64, "dot dot await await dot dot dot await await"),
        (128, "dot dot await dot await dot dot await await"),
    ],
)
def test_the_backward_pass_keeps_the_tensor_cores_busy_and_adds_by_tma(size, steps):
    """With heads of 64 the tile is twice as large, and leaves no registers for an early start."""
    rows, vector = half(65536, size), single(65536)
    arguments = *[rows] * 4, vector, vector, *[rows] * 3
    body = fast(pipelined.attention_backward, *arguments, scalars=2 if size == 64 else 0)
    assert steady_state(body) == steps
    assert [op.add for op in body.find(ops.CopyOutSlot)] == [True]


def test_latent_attention_loads_its_cache_once():
    body = fast(
        pipelined.latent_attention,
        half(64, 128, 576),
        half(64, 4096, 576),
        half(64, 128, 512),
        4096,
        0,
    )
    assert [op.tensor.hint for op in body.find(ops.CopyIn)] == ["q", "cache"]
    assert {op.result.tile.sizes["n"] for op in body.find(ops.View)} == {64}
    assert max(op.slots for op in body.find(ops.Pipeline)) == 2


def test_values_in_tiles_become_one_axis_where_that_spares_their_scores():
    """The code also serves the widths that it was not compiled for."""
    arguments = half(8192, 576), half(4096, 576), single(8192, 512)
    built = pipelined.tiled_values.compile(*arguments, target="sm_90a")
    whole, tiled = built.stages.program("pipeline").body.find(ops.Launch)
    assert whole.body.find(ops.View)
    assert not tiled.body.find(ops.View)
    q, cache = pipelined.heads((40, 576), (70, 576))
    right = wide(q) @ wide(cache).T @ wide(cache)
    for width in (512, 48):
        built.emulate(q, cache, out := np.zeros((40, width), np.float32))
        np.testing.assert_allclose(out, right[:, :width], atol=0.01 * abs(right).max())
