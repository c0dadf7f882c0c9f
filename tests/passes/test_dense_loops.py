"""The tiles and layouts of loops without dots."""

from functools import partial

import numpy as np
import pytest

import warploom as wl
from warploom import emulator
from warploom.ir import ops, to_text
from warploom.ir.parser import parse
from warploom.kernels.gemm import gemm_kernel

from .harness import Case, chosen, normal, stages, wide

T, ANY = wl.Tensor, wl.Schedule()


def test_the_sum_of_a_split_product_spreads_over_the_chip():
    specs = [wl.spec(shape, "bfloat16") for shape in ((16, 8192), (8192, 4096), (16, 4096))]
    merge = chosen(gemm_kernel, *specs, schedule=ANY.split(k=4)).body.find(ops.Parallel)[-1]
    assert [x.tile.elements for x in merge.body.find(ops.Load)] == [512] * 4


@wl.kernel
def cross(u: T, out: T) -> None:
    for i, j in wl.parallel(*u.shape):
        out[i, j] = u[i - 1, j] + 2 * u[i + 1, j] + 3 * u[i, j - 1] + 4 * u[i, j + 1]


@wl.kernel
def interior(u: T, out: T) -> None:
    for i, j in wl.parallel((1, u.shape[0] - 1), (1, u.shape[1] - 1)):
        out[i, j] = u[i - 1, j] + 2 * u[i + 1, j] + 3 * u[i, j - 1] + 4 * u[i, j + 1]


@wl.kernel
def odd_rows_only(u: T, out: T) -> None:
    for i, j in wl.parallel(*u.shape):
        total = 0.0
        for k in range(-1, 2):
            total += wl.load(u, (i + k, j), fill=7.0, where=(i + k) % 2 != 0)
        out[i, j] = total


@wl.kernel
def pooled(u: T, out: T) -> None:
    a, b = wl.whole(3), wl.whole(2)
    for i, j in wl.parallel(*out.shape):
        out[i, j] = wl.max(wl.load(u, (2 * i + a - 1, j - b), fill=-9.0), (a, b))


@wl.kernel
def unit_rows(x: T, y: T) -> None:
    c = wl.whole(3)
    for i in wl.parallel(x.shape[0]):
        y[i, c] = x[i, c] * wl.rsqrt(wl.sum(x[i, c] * x[i, c], c))


@wl.kernel
def nearest(points: T, centres: T, out: T) -> None:
    k, c = wl.whole(centres.shape[0]), wl.whole(3)
    for i in wl.parallel(points.shape[0]):
        gap = points[i, c] - centres[k, c]
        out[i] = wl.argmin(wl.sum(gap * gap, c), k)


def shifted(u, rows, columns, fill=0.0):
    padded = np.pad(wide(u), 2, constant_values=fill)
    return padded[2 + rows : 2 + rows + len(u), 2 + columns : 2 + columns + u.shape[1]]


def crossed(u):
    return shifted(u, -1, 0) + 2 * shifted(u, 1, 0) + 3 * shifted(u, 0, -1) + 4 * shifted(u, 0, 1)


def odd_rows_summed(u):
    kept = np.where(np.arange(len(u))[:, None] % 2, u, 7.0)
    return sum(shifted(kept, k, 0, 7.0) for k in (-1, 0, 1))


def maxima(u):
    return np.max([shifted(u, a, b, -9.0) for a in (-1, 0, 1) for b in (0, -1)], 0)[::2]


PATCHES = ANY.tile(i=8, j=64).warps(1)
WINDOWS = {
    cross: crossed,
    interior: lambda u: np.pad(crossed(u)[1:-1, 1:-1], 1),
    odd_rows_only: odd_rows_summed,
    pooled: maxima,
}


def check(case, schedule, *names, target="sm_90a"):
    """Run the program after some passes, by way of its text. Give the program after each pass."""
    programs = stages(case.kernel, *case.arguments, schedule=schedule, target=target)
    for name in names:
        program = parse(to_text(programs[name]))
        case.check(partial(emulator.run, program), f"after {name}")
    return programs


@pytest.mark.parametrize("kernel", WINDOWS, ids=lambda kernel: kernel.function.__name__)
@pytest.mark.parametrize("shape", [(11, 80), (9, 37)])
def test_windows_come_from_one_load_of_their_halo(kernel, shape):
    u = normal(*shape)
    right = WINDOWS[kernel](u)
    case = Case(kernel, (u, np.zeros(right.shape, np.float32)), {1: right})
    body = check(case, PATCHES, "share-loads", "unroll")["vectorize"].body
    assert body.find(ops.Window)
    assert all(any(x.name.startswith("_halo") for x in op.tile.axes) for op in body.find(ops.Load))


@pytest.mark.parametrize("kernel", [cross, interior])
def test_a_halo_is_read_in_aligned_vectors(kernel):
    body = stages(kernel, *[wl.spec((4096, 4096), "float32")] * 2)["vectorize"].body
    assert {load.vector[1] for load in body.find(ops.Load)} == {4}
    assert not body.find(ops.Allocate)


def test_single_weights_come_a_row_at_a_time():
    @wl.kernel
    def filtered(u: T, taps: T, out: T) -> None:
        for i, j in wl.parallel(*u.shape):
            total = 0.0
            for k in range(3):
                total += u[i, j + k] * taps[k]
            out[i, j] = total

    u, taps = normal(9, 64), normal(2)  # The third lies outside, and so reads 0.
    case = Case(
        filtered, (u, taps, np.zeros_like(u)), {2: taps[0] * u + taps[1] * shifted(u, 0, 1)}
    )
    programs = check(case, PATCHES, "share-loads", "unroll")
    assert len(programs["share-loads"].body.find(ops.Load)) == 2


def test_a_cross_too_wide_for_one_halo_is_loaded_by_its_arms():
    @wl.kernel
    def star(u: T, out: T) -> None:
        for i, j in wl.parallel(*u.shape):
            total = 0.0
            for k in range(-8, 9):
                total += u[i + k, j] + u[i, j + k]
            out[i, j] = total

    u = normal(10, 64)
    p = np.pad(wide(u), 8)
    right = sum(p[k : k + 10, 8:-8] + p[8:-8, k : k + 64] for k in range(17))
    programs = check(Case(star, (u, np.zeros_like(u)), {1: right}), PATCHES, "share-loads")
    assert len(programs["share-loads"].body.find(ops.Load)) == 2


def test_a_halo_never_reads_what_a_temporary_was_not_given():
    @wl.kernel
    def twice(u: T, out: T) -> None:
        half = wl.temporary(u.shape, wl.float32)
        for i, j in wl.parallel(5, u.shape[1]):
            half[i, j] = u[i, j]
        for i, j in wl.parallel(3, u.shape[1]):
            out[i, j] = half[i, j] + half[i + 1, j] + half[i + 2, j]

    u = normal(8, 64)
    right = np.pad(wide(u[:3] + u[1:4] + u[2:5]), ((0, 5), (0, 0)))
    check(Case(twice, (u, np.zeros_like(u)), {1: right}), PATCHES, "unroll")


@pytest.mark.parametrize("length", [3, 5], ids=["packed", "apart"])
def test_vectors_span_rows_of_three_where_those_are_packed(length):
    x, y = normal(203, length), np.zeros((203, length), np.float32)
    right = np.pad(x[:, :3] / np.linalg.norm(x[:, :3], axis=1)[:, None], ((0, 0), (0, length - 3)))
    body = check(Case(unit_rows, (x, y), {1: right}), ANY.tile(i=128).warps(1), "unroll")[
        "unroll"
    ].body
    for kind in (ops.LoadGlobal, ops.StoreGlobal):
        assert {op.vector and op.vector[1] for op in body.find(kind)} == {4, None}
    assert not body.find(ops.Shuffle)


def test_all_pairs_are_walked_with_several_rows_in_each_thread_and_no_shuffles():
    points, centres = normal(2100, 3), normal(23, 3)
    right = np.square(wide(points)[:, None] - centres).sum(2).argmin(1)
    case = Case(nearest, (points, centres, np.zeros(2100, np.int32)), {2: right}, tolerance=0)
    check(case, ANY, "reread")
    specs = wl.spec((2**20, 3), "float32"), wl.spec((256, 3), "float32"), wl.spec((2**20,), "int32")
    programs = stages(nearest, *specs)
    assert programs["tile"].body.find(ops.Parallel)[0].register_tile == (("c", 3), ("i", 8))
    assert programs["unroll"].body.find(ops.For)
    assert not programs["unroll"].body.find(ops.Shuffle)


def test_what_lacks_an_axis_is_loaded_once_for_several_rows():
    @wl.kernel
    def scaled(x: T, scales: T, y: T) -> None:
        for m, n in wl.parallel(*x.shape):
            y[m, n] = x[m, n] * scales[n]

    x = wl.spec((8192, 8192), "bfloat16")
    body = stages(scaled, x, wl.spec((8192,), "float32"), x)["vectorize"].body
    (store,) = body.find(ops.Store)
    assert store.vector == ("n", 8)
    assert store.tile.layout.held("m", store.tile.sizes["m"]) >= 4


@pytest.mark.parametrize("length", [21, 512, 4096])
def test_a_reduction_across_memory_reads_whole_sectors(length):
    @wl.kernel
    def centred(x: T, y: T) -> None:
        c = wl.whole(x.shape[0])
        for p in wl.parallel(x.shape[1]):
            y[c, p] = x[c, p] - wl.max(x[c, p], c)

    body = stages(centred, *[wl.spec((length, 2**16), "bfloat16")] * 2)["vectorize"].body
    (store,) = body.find(ops.Store)
    lanes = store.tile.layout.lanes[0]
    assert lanes.axis == "p"
    assert lanes.size * lanes.stride * 2 >= 32


def test_short_rows_have_few_lanes_and_their_totals_need_no_shared_memory():
    @wl.kernel
    def extremes(x: T, y: T) -> None:
        n, j = wl.whole(x.shape[1]), wl.whole(8)
        for m in wl.parallel(x.shape[0]):
            y[m, j] = wl.where(j < 4, wl.max(x[m, n], n), wl.min(x[m, n], n))

    x = normal(19, 128)
    right = np.repeat(np.stack([x.max(1), x.min(1)], 1), 4, 1)
    case = Case(extremes, (x, np.zeros((19, 8), np.float32)), {1: right})
    body = check(case, ANY.tile(m=16), "unroll")["vectorize"].body
    assert body.find(ops.Load)[0].tile.layout.lanes[0].size == 8
    assert not body.find(ops.Allocate)


@pytest.mark.parametrize(("softening", "function"), [(0.01, "fastrsqrt"), (1e-30, "rsqrt")])
def test_rsqrt_skips_its_care_for_subnormals_only_where_there_are_none(softening, function):
    @wl.kernel
    def inverse(x: T, y: T) -> None:
        for i in wl.parallel(x.shape[0]):
            y[i] = wl.rsqrt(x[i] * x[i] + softening)

    body = stages(inverse, *[wl.spec((64,), "float32")] * 2)["unroll"].body
    assert [x.function for x in body.find(ops.Apply) if "rsqrt" in x.function] == [function]


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", WINDOWS, ids=lambda kernel: kernel.function.__name__)
@pytest.mark.parametrize("shape", [(1001, 2048), (1001, 2047)])
def test_windows_on_a_gpu(kernel, shape):
    torch = pytest.importorskip("torch")
    right = WINDOWS[kernel](u := normal(*shape))
    out = torch.zeros(right.shape, device="cuda")
    kernel(torch.from_numpy(u).cuda(), out)
    np.testing.assert_allclose(out.cpu().numpy(), right, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["int8", "uint8", "int16"])
def test_short_integers_saturate_on_a_gpu(name):
    torch = pytest.importorskip("torch")

    @wl.kernel
    def converted(x: T, y: T) -> None:
        for i in wl.parallel(x.shape[0]):
            y[i] = x[i]

    x = torch.tensor([np.nan, np.inf, -np.inf, 1e9, -1e9, 300.5, -200.5, 1.9, -1.9], device="cuda")
    y = torch.ones_like(x, dtype=getattr(torch, name))
    converted(x, y)
    limits = torch.iinfo(y.dtype)
    assert y.tolist() == x.nan_to_num(0).clamp(limits.min, limits.max).long().tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_maxima_of_pairs_keep_nan_on_a_gpu(name):
    torch = pytest.importorskip("torch")

    @wl.kernel
    def ordered(a: T, b: T, low: T, high: T) -> None:
        for i in wl.parallel(a.shape[0]):
            low[i], high[i] = wl.minimum(a[i], b[i]), wl.maximum(a[i], b[i])

    values = torch.tensor([np.nan, np.inf, -np.inf, 1e-7, -2.5, 0.0, 3.0, 1e-39], device="cuda")
    a, b = (
        x.flatten().to(getattr(torch, name)) for x in torch.meshgrid(values, values, indexing="ij")
    )
    low, high = torch.empty_like(a), torch.empty_like(a)
    ordered(a, b, low, high)
    torch.testing.assert_close(
        (low, high), (a.minimum(b), a.maximum(b)), rtol=0, atol=0, equal_nan=True
    )
