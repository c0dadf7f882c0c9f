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


@wl.kernel
def gated(x: wl.Tensor, u: wl.Tensor, v: wl.Tensor, c: wl.Tensor):
    for m, n in wl.parallel(*c.shape):
        gate, up = wl.zeros((m, n)), wl.zeros((m, n))
        for k in wl.serial(x.shape[1]):
            gate += wl.dot(x[m, k], u[n, k], k)
            up += wl.dot(x[m, k], v[n, k], k)
        c[m, n] = gate * up


@wl.kernel
def two_inputs(x: wl.Tensor, u: wl.Tensor, y: wl.Tensor, v: wl.Tensor, c: wl.Tensor):
    for m, n in wl.parallel(*c.shape):
        acc = wl.zeros((m, n))
        for k in wl.serial(x.shape[1]):
            acc += wl.dot(x[m, k], u[n, k], k)
        for j in wl.serial(y.shape[1]):
            acc += wl.dot(y[m, j], v[n, j], j)
        c[m, n] = acc


def integers(*shapes, dtype=BF16):
    rng = np.random.default_rng(0)
    return [rng.integers(-1, 2, shape).astype(dtype) for shape in shapes]


def test_two_dots_that_share_rows_get_fitted_tiles():
    m, n, k = 560, 11008, 4096
    specs = halves((m, k), (n, k), (n, k), (m, n))
    found, chips = forecast(gated, *specs), HOPPER.multiprocessors
    tiles = found.choice.tiles
    assert m * n / (-(-blocks(found) // chips) * chips * tiles["m"] * tiles["n"]) > 0.9
    x, u, v, c = integers((70, 64), (80, 64), (80, 64), (70, 80))
    assert_clean(gated, *specs).emulate(x, u, v, c)
    np.testing.assert_array_equal(c, ((wide(x) @ wide(u).T) * (wide(x) @ wide(v).T)).astype(BF16))


def test_dots_in_turn_count_as_one_sum_of_their_mean_length():
    found = forecast(
        two_inputs, *halves((560, 4096), (4096, 4096), (560, 16), (4096, 16), (560, 4096))
    )
    model, tiles = found.models[-1], found.choice.tiles
    assert model.products.accumulators == 1
    assert tiles["j"] == 16 and model.steps(found.choice) == (4096 / tiles["k"] + 1) / 2


@wl.kernel
def three_factors(a: wl.Tensor, b: wl.Tensor, d: wl.Tensor, c: wl.Tensor):
    k, j = wl.whole(a.shape[2]), wl.whole(b.shape[2])
    for i, m, n in wl.parallel(*c.shape):
        c[i, m, n] = wl.dot(wl.dot(a[i, m, k], b[i, k, j], k).astype(a.dtype), d[i, j, n], j)


@pytest.mark.parametrize(("side", "together", "warps"), [(16, 1, 1), (4, 64, 4)])
def test_two_small_dots_get_a_warp_or_share_a_block(side, together, warps):
    specs = halves(*[(100_000, side, side)] * 4)
    choice = forecast(three_factors, *specs).choice
    assert (choice.tiles["i"], choice.warps) == (together, warps)
    a, b, d, c = integers(*[(3, side, side)] * 4)
    assert_clean(three_factors, *specs).emulate(a, b, d, c)
    np.testing.assert_array_equal(c, wide(a) @ wide(b) @ wide(d))


@wl.kernel
def column_sums(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor, sums: wl.Tensor):
    for m, n in wl.parallel(*c.shape):
        acc = wl.zeros((m, n))
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k)
        c[m, n] = acc
        wl.atomic_add(sums, n, wl.sum(acc, m))


@pytest.mark.parametrize("rows", [5, 128])
def test_rows_beyond_the_edge_are_not_fetched_and_reach_no_result(rows):
    """The two blocks of a cluster each fetch half of a tile's rows."""
    schedule = wl.Schedule().tile(m=64, n=128, k=64).warps(4).cluster(n=2)
    built = gemm_kernel.with_schedule(schedule).compile(*product(100, 144, 64), target="sm_90a")
    assert "mbarrier.complete_tx" in built.stages["ptx"]
    a, b, c = integers((rows, 64), (64, 144), (rows, 144))
    built.emulate(a, b, c)
    np.testing.assert_array_equal(c, wide(a) @ wide(b))


def test_a_sum_down_the_rows_leaves_out_those_that_were_not_fetched():
    a, b, c = integers((21, 64), (64, 48), (21, 48))
    sums = np.zeros(48, np.float32)
    kernel = column_sums.with_schedule(wl.Schedule().tile(m=64, n=128).warps(4))
    built = kernel.compile(a, b, c, sums, target="sm_90a")
    assert "mbarrier.complete_tx" in built.stages["ptx"]
    built.emulate(a, b, c, sums)
    np.testing.assert_array_equal(sums, (wide(a) @ wide(b)).sum(0))


@wl.kernel
def stored_twice(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor, d: wl.Tensor):
    for m, n in wl.parallel(*c.shape):
        acc = wl.zeros((m, n))
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k)
        c[m, n] = acc
        d[m + 0, n + 0] = acc


def test_a_turned_result_that_leaves_in_two_ways_keeps_wgmma_asynchronous():
    a, b, c = product(80, 128, 512)
    assert_clean(stored_twice.with_schedule(wl.Schedule().tile(m=48, n=64).warps(4)), a, b, c, c)


def test_a_large_float32_product_reads_a_copy_that_lies_across_its_sum():
    square = wl.spec((2048, 2048), "float32")
    built = gemm_kernel.with_schedule(wl.Schedule().tile(m=32, n=32)).compile(
        square, square, square, target="sm_90a"
    )
    assert [x.text[:13] for x in built.remarks if "once" in x.text] == ["a: transposed"]
    a, b, c = integers((48, 32), (32, 16), (48, 16), dtype=np.float32)
    built.emulate(a, b, c)
    np.testing.assert_array_equal(c, a @ b)
    tiles = forecast(gemm_kernel, square, square, square).choice.tiles
    assert tiles == {"m": 256, "n": 128, "k": 16}


@pytest.mark.parametrize(("n", "k"), [(28672, 4095), (4096, 11007)])
def test_few_rows_and_misaligned_weights_fill_the_chip_with_resident_blocks(n, k):
    x, _, c = product(16, n, k)
    found = forecast(gemm_kernel, x, wl.spec((k, n), "bfloat16", (1, k)), c)
    assert 0.8 < blocks(found) / (found.choice.resident * HOPPER.multiprocessors) <= 1


def test_misaligned_weights_are_loaded_a_step_ahead_by_warps_of_one_shift():
    x, _, c = product(16, 28672, 4095)
    built = gemm_kernel.compile(
        x, wl.spec((4095, 28672), "bfloat16", (1, 4095)), c, target="sm_90a"
    )
    assert not any(launch.spill_bytes for launch in built.launches)
    loops = [line for line in built.stages["realign"].splitlines() if "= for(" in line]
    assert "bf16[k:128, n:64] lanes(k:8*8, n:4*8) warps(n:4*1)" in loops[0]
    x, w, c = integers((16, 261), (48, 261), (16, 48))
    built.emulate(x, w.T, c)
    np.testing.assert_array_equal(c, wide(x) @ wide(w).T)


@pytest.mark.gpu
def test_edges_that_are_not_fetched_on_a_gpu():
    torch = pytest.importorskip("torch")
    for m, n, k in (5, 4096, 512), (151, 3000, 1024), (198, 3072, 3072), (560, 2056, 512):
        x, u, v = (torch.randint(-1, 2, (rows, k), device="cuda").bfloat16() for rows in (m, n, n))
        c, gate, up = x.new_empty(m, n), x.float() @ u.float().T, x.float() @ v.float().T
        gated(x, u, v, c)
        assert torch.equal(c, (gate * up).bfloat16())
        gemm_kernel(x, u.T.contiguous(), c)
        assert torch.equal(c, gate.bfloat16())
