"""Tiles that fit a product's sizes, and the rules for many small products."""

import numpy as np
import pytest

import warploom as wl
from warploom import emulator
from warploom.kernels.gemm import gemm_kernel

from .harness import BF16, stages, wide
from .test_default_schedules import HOPPER, assert_clean, forecast, halves


def product(m, n, k):
    return halves((m, k), (k, n), (m, n))


def blocks(found):
    return found.models[-1].info.tiles(found.choice.tiles)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(410, 3584, 18944), (560, 4096, 4096), (777, 11008, 4096), (3686, 896, 9728)]
)
def test_awkward_products_waste_little_of_their_waves(m, n, k):
    found, chips = forecast(gemm_kernel, *product(m, n, k)), HOPPER.multiprocessors
    tiles, parts = found.choice.tiles, found.models[-1].info.grid
    places = -(-blocks(found) // chips) * chips * tiles["m"] * tiles["n"]
    assert parts * m * n / places > 0.85


@pytest.mark.parametrize(("k", "depth"), [(1, 16), (16, 16), (17, 32), (40, 64)])
def test_a_short_sum_gets_a_short_step(k, depth):
    a = wl.spec((4096, k), "bfloat16", (1, 4096))
    assert forecast(gemm_kernel, a, *product(4096, 4096, k)[1:]).choice.tiles["k"] == depth


def test_few_tiles_with_a_long_sum_fill_the_chip():
    assert blocks(forecast(gemm_kernel, *product(256, 256, 2**18))) >= 0.9 * HOPPER.multiprocessors


def test_the_parts_of_a_split_sum_are_still_a_plain_product():
    found = forecast(gemm_kernel, *product(256, 256, 2**18))
    assert found.models[-1].info.grid > 1 and found.models[-1].products.plain


def test_the_tiles_that_a_schedule_gives_decide_which_operand_has_the_rows():
    kernel = gemm_kernel.with_schedule(wl.Schedule().tile(m=112, n=256).warps(8))
    assert "m64n112k16" in assert_clean(kernel, *product(777, 4096, 512)).stages["ptx"]


@pytest.mark.parametrize("blocks", [1, 2])
def test_columns_come_in_eights_where_no_access_runs_along_them(blocks):
    kernel = gemm_kernel.with_schedule(wl.Schedule().tile(m=104, n=64).warps(4).cluster(m=blocks))
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(BF16) for shape in ((198, 64), (64, 80)))
    c = np.zeros((198, 80), BF16)
    built = kernel.compile(a, b, c, target="sm_90a")
    assert "m64n104k16" in built.stages["ptx"]
    built.emulate(a, b, c)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


def test_a_turned_product_is_right():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(BF16) for shape in ((150, 64), (64, 272)))
    c = np.zeros((150, 272), BF16)
    built = gemm_kernel.compile(*product(560, 4096, 4096), target="sm_90a")
    assert "m64n144k16" in built.stages["ptx"]
    built.emulate(a, b, c)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


@wl.kernel
def batched(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor):
    for i, m, n in wl.parallel(*c.shape):
        acc = wl.zeros((i, m, n))
        for k in wl.serial(a.shape[2]):
            acc += wl.dot(a[i, m, k], b[i, k, n], k)
        c[i, m, n] = acc


@pytest.mark.parametrize(
    ("side", "dtype", "together", "warps"),
    [(32, BF16, 1, 2), (16, BF16, 1, 1), (8, BF16, 32, 4), (3, np.float32, 128, 4)],
)
def test_small_products_get_a_warp_or_share_a_block(side, dtype, together, warps):
    specs = [wl.spec((100_000, side, side), dtype)] * 3
    choice = forecast(batched, *specs).choice
    assert (choice.tiles["i"], choice.warps) == (together, warps)
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, (5, side, side)).astype(dtype) for _ in range(2))
    c = np.zeros_like(a)
    batched.compile(*specs, target="sm_90a").emulate(a, b, c)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


@wl.kernel
def padded_with_ones(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor):
    for m, n in wl.parallel(*c.shape):
        acc = wl.zeros((m, n))
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], wl.load(b, (k, n + 8), fill=1), k)
        c[m, n] = acc


def test_the_main_loop_and_the_edge_loop_of_a_team_share_their_buffers():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(BF16) for shape in ((70, 80), (80, 48)))
    c = np.zeros((70, 48), BF16)
    schedule = wl.Schedule().tile(m=128, n=128).teams(2)
    program = stages(padded_with_ones, a, b, c, schedule=schedule)["unroll"]
    emulator.run(program, (a, b, c))
    padded = np.pad(wide(b)[:, 8:], [(0, 0), (0, 8)], constant_values=1)
    np.testing.assert_array_equal(c, wide(a) @ padded)


@pytest.mark.parametrize("sizes", [(4096, 3328, 1024), (1552, 6656, 512), (8192, 8192, 8192)])
def test_a_result_that_leaves_as_float64_gets_a_tile_that_can_hold_it(sizes):
    a, b, c = halves((1, *sizes[::2]), (1, *sizes[:0:-1]), (1, *sizes[:2]))
    choice = forecast(batched, a, b, wl.spec(c.shape, "float64")).choice
    assert 2 * choice.tiles["m"] * choice.tiles["n"] <= 255 * 32 * choice.warps
