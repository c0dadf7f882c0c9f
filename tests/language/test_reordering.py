"""`sort`, `topk` and `take` give NumPy's results, with ties and special values in their places."""

import ml_dtypes
import numpy as np
import pytest

import warploom as wl

BFLOAT16 = ml_dtypes.bfloat16


@wl.kernel
def sort_rows(x: wl.Tensor, values: wl.Tensor, positions: wl.Tensor, descending: bool) -> None:
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        values[m, n], positions[m, n] = wl.sort(x[m, n], n, descending)


@wl.kernel
def top_of_rows(
    x: wl.Tensor, values: wl.Tensor, positions: wl.Tensor | None, summed: bool = False
) -> None:
    n, k = wl.whole(x.shape[1]), wl.whole(values.shape[1])
    for m in wl.parallel(x.shape[0]):
        values[m, k], found = wl.topk(wl.cumsum(x[m, n], n) if summed else x[m, n], n, k)
        if positions is not None:
            positions[m, k] = found


@wl.kernel
def take_from_rows(x: wl.Tensor, y: wl.Tensor, index: wl.Const) -> None:
    n, j = wl.whole(x.shape[1]), wl.whole(y.shape[1])
    for m in wl.parallel(x.shape[0]):
        y[m, j] = wl.take(x[m, n] + 1, n, index(m, j))


@wl.kernel
def swap_in_rows(x: wl.Tensor, y: wl.Tensor, flips: wl.Const) -> None:
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        y[m, n] = wl.take(x[m, n], n, n ^ flips)


def emulated(kernel, *arguments, target="sm_90a"):
    built = kernel.compile(*arguments, target=target)
    built.emulate(*arguments)
    return built


def on_the_gpu(kernel, *arguments, target=None):
    kernel(*arguments)


@pytest.fixture(params=[emulated, pytest.param(on_the_gpu, marks=pytest.mark.gpu)])
def call(request):
    return request.param


def hard_rows(shape, dtype):
    """With many ties, and the dtype's extremes."""
    random, dtype = np.random.default_rng(shape), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        x, rare = random.integers(limits.min, limits.max, shape, dtype), [limits.min, limits.max, 0]
    else:
        x, rare = random.normal(size=shape), [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-40]
    x = x.astype(dtype) if dtype.kind != "b" else x > 0
    chosen = random.random(shape) < min(0.3, 20 / max(shape[1], 1))
    x[chosen] = random.choice(np.array(rare, dtype), chosen.sum())
    x[-1, ::2] = x[-1, :1]
    return x


def order_of(x, descending):
    def key(number):
        return (True, 0) if number != number else (False, number)

    rows = x.tolist() if x.dtype != BFLOAT16 else x.astype(float).tolist()
    found = [sorted(range(len(r)), key=lambda i, r=r: key(r[i]), reverse=descending) for r in rows]
    return np.array(found, np.int64)


def check(x, values, positions, descending):
    order = order_of(x, descending)[:, : values.shape[1]]
    wanted = np.take_along_axis(x, order, 1)
    is_number = wanted == wanted
    np.testing.assert_array_equal(values == values, is_number)
    assert (values == wanted)[is_number].all()
    if positions is not None:
        np.testing.assert_array_equal(positions, order)
        assert values[is_number].tobytes() == wanted[is_number].tobytes()


@pytest.mark.parametrize(
    ("shape", "dtype", "descending", "target"),
    [
        ((2, 1000), np.float32, False, "sm_90a"),
        ((5, 100), np.float32, True, "sm_86"),
        ((3, 300), BFLOAT16, True, "sm_90a"),
        ((2, 600), np.float64, False, "gfx942"),
        ((9, 33), np.int64, True, "sm_90a"),
        ((70, 3), np.int8, False, "gfx1100"),
        ((3, 20), bool, True, "sm_90a"),
        ((3, 1), np.uint32, False, "sm_90a"),
        ((3, 0), np.float16, False, "sm_90a"),
    ],
)
def test_sort_is_stable_with_nan_the_greatest(call, shape, dtype, descending, target):
    x = hard_rows(shape, dtype)
    values, positions = np.zeros_like(x), np.zeros(shape, np.int64)
    call(sort_rows, x, values, positions, descending, target=target)
    check(x, values, positions, descending)


@pytest.mark.parametrize(
    ("shape", "count", "dtype", "labelled"),
    [
        ((6, 256), 8, np.float32, True),
        ((2, 2000), 50, np.float32, False),
        ((3, 70), 1, np.float16, True),
        ((2, 9001), 5, np.float32, True),
        ((2, 5000), 3, np.uint64, True),
    ],
)
def test_topk(call, shape, count, dtype, labelled):
    x = hard_rows(shape, dtype)
    values = np.zeros((shape[0], count), dtype)
    positions = np.zeros(values.shape, np.int64) if labelled else None
    call(top_of_rows, x, values, positions)
    check(x, values, positions, descending=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16, np.float64])
@pytest.mark.parametrize(
    ("length", "count"), [(256, 256), (4096, 4096), (16384, 16384), (262_208, 50), (10**6, 1000)]
)
def test_long_rows_on_the_gpu(length, count, dtype):
    x = hard_rows((max(2, 2**21 // length), length), dtype)
    values, positions = np.zeros((len(x), count), dtype), np.zeros((len(x), count), np.int64)
    top_of_rows(x, values, positions)
    check(x[-2:], values[-2:], positions[-2:], descending=True)


def test_the_greatest_may_all_lie_in_the_last_group(call):
    x = np.arange(-9001, 0, dtype=np.float32)[None]
    values, positions = np.zeros((1, 7), np.float32), np.zeros((1, 7), np.int64)
    call(top_of_rows, x, values, positions)
    check(x, values, positions, descending=True)


def test_blocks_share_a_long_top_k():
    x, values = wl.spec((32, 262_208), "float32"), wl.spec((32, 50), "float32")
    built = top_of_rows.compile(x, values, wl.spec((32, 50), "int64"), target="sm_90a")
    assert [launch.spill_bytes for launch in built.launches] == [0, 0]
    assert any("blocks share this top-k" in remark.text for remark in built.remarks)


def test_a_long_top_k_of_a_scan_goes_through_memory(call):
    x = np.random.default_rng(0).integers(-3, 4, (1, 33_000)).astype(np.float32)
    values, positions = np.zeros((1, 4), np.float32), np.zeros((1, 4), np.int64)
    call(top_of_rows, x, values, positions, True)
    check(x.cumsum(1), values, positions, descending=True)


@wl.kernel
def nearest(queries: wl.Tensor, points: wl.Tensor, values: wl.Tensor, positions: wl.Tensor) -> None:
    n, k = wl.whole(points.shape[0]), wl.whole(values.shape[1])
    for m in wl.parallel(queries.shape[0]):
        scores = wl.zeros((m, n))
        for d in wl.serial(queries.shape[1]):
            scores += wl.dot(queries[m, d], points[n, d], d)
        values[m, k], positions[m, k] = wl.topk(scores + n % 3, n, k)


@pytest.mark.parametrize("count", [24, 600])
def test_the_top_k_of_a_product(call, count):
    random = np.random.default_rng(0)
    queries, points = (random.integers(-3, 4, (x, 32)).astype(np.float16) for x in (3, count))
    values, positions = np.zeros((3, 4), np.float32), np.zeros((3, 4), np.int64)
    call(nearest, queries, points, values, positions)
    check(np.float32(queries @ points.T + np.arange(count) % 3), values, positions, descending=True)


def test_a_sort_that_no_block_can_hold_is_refused():
    x = wl.spec((2, 50_000), "float32")
    with pytest.raises(wl.LimitError, match="sorts 50,000 elements") as caught:
        sort_rows.compile(x, x, wl.spec(x.shape, "int64"), False, target="sm_90a")
    assert "wl.topk" in caught.value.hint
    assert caught.value.location.file == __file__


@pytest.mark.parametrize(
    ("length", "count", "index"),
    [
        (40, 40, lambda m, j: j),
        (40, 7, lambda m, j: 9 * j - m - 2),
        (40, 3, lambda m, j: 5),
        (1, 3, lambda m, j: j - 1),
        (100_000, 5, lambda m, j: 30_000 * j - m),
        (40, 3, lambda m, j: j * 2**32 + 1),
    ],
)
def test_take_gives_0_outside_the_axis(call, length, count, index):
    x, y = np.random.default_rng(0).random((3, length), np.float32), np.ones((3, count), np.float32)
    call(take_from_rows, x, y, index)
    places = np.broadcast_to(index(*np.indices(y.shape)), y.shape)
    taken = np.take_along_axis(x + 1, places % length, 1)
    np.testing.assert_array_equal(y, np.where((places >= 0) & (places < length), taken, 0))


@pytest.mark.parametrize(("flips", "in_registers"), [(1, True), (69, True), (512, False)])
def test_swapping_pairs_needs_no_shared_memory_within_a_warp(flips, in_registers):
    x = np.random.default_rng(0).random((2, 1024), np.float32)
    y = np.zeros_like(x)
    built = emulated(swap_in_rows, x, y, flips)
    np.testing.assert_array_equal(y, x[:, np.arange(1024) ^ flips])
    assert (built.resources.shared_bytes == 0) == in_registers


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("wl.sort(x[i], i)[0]", "sort needs a whole axis"),
        ("wl.sort(x[i], d)[0]", "has no axis d"),
        ("wl.sort(x[d], d, 1)[0]", "descending must be True or False"),
        ("wl.topk(x[d], d, 2)[0]", "places must be an axis"),
        ("wl.topk(x[d], d, wl.whole(5))[0]", "cannot fill 5 places from an axis of 4"),
        ("wl.topk(x[d], d, i)[0]", "topk needs a whole axis"),
        ("wl.take(x[d], d, x[i])", "must be an integer"),
        ("wl.take(wl.sum(x[i] * x[d], i), d, 0)", "one tile"),
    ],
)
def test_a_mistake_is_refused_at_its_line(define, traced, expression, message):
    lines = (
        "def kernel(x: wl.Tensor, y: wl.Tensor):",
        " d = wl.whole(4)",
        " for i in wl.parallel(9):",
    )
    kernel = define("\n".join([*lines, f"  y[0] = {expression}"]))["kernel"]
    with pytest.raises(wl.KernelError, match=message) as caught:
        traced(kernel, np.zeros(9), np.zeros(9))
    assert caught.value.location.line == 4


@wl.kernel
def weigh_chosen_rows(x: wl.Tensor, table: wl.Tensor, y: wl.Tensor) -> None:
    k, n, d = wl.whole(y.shape[1]), wl.whole(x.shape[1]), wl.whole(table.shape[1])
    for m in wl.parallel(x.shape[0]):
        top, rows = wl.topk(x[m, n], n, k)
        y[m, k] = top * wl.sum(table[rows, d], d)


@pytest.mark.parametrize("length", [1024, 1500])
def test_a_tile_too_large_for_the_chip_is_walked_along_an_axis_that_is_not_sorted(call, length):
    random = np.random.default_rng(0)
    x, table = (random.integers(9, size=s, dtype=np.int32) for s in [(1, length), (length, 128)])
    call(weigh_chosen_rows, x, table, y := np.zeros((1, 1024), np.int32))
    rows = np.argsort(-x[0], kind="stable")[:1024]
    np.testing.assert_array_equal(y[0], x[0, rows] * table[rows].sum(1))
