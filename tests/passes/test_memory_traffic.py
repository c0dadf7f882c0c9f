"""What keeps memory busy in loops without dots: prefetches, whole sectors, and few instructions."""

import numpy as np
import pytest

import warploom as wl
from warploom import emulator
from warploom.emulator.tensors import Memory
from warploom.ir import ops
from warploom.passes.lower import look_ahead

from .harness import BF16, chosen, normal, stages, wide

T, ANY = wl.Tensor, wl.Schedule()


def emulated(kernel, *arguments, schedule=ANY):
    program = stages(kernel, *arguments, schedule=schedule)["unroll"]
    emulator.run(program, arguments)
    return program


@wl.kernel
def interleave(x: T, y: T) -> None:
    for c, h, w in wl.parallel(*x.shape):
        y[h, w, c] = x[c, h, w]


@pytest.mark.parametrize(
    ("channels", "dtype", "tile"),
    [
        (3, BF16, {"h": 4, "w": 256}),
        (3, np.float32, {"h": 32, "w": 32}),
        (3, np.uint8, {"h": 4, "w": 1024}),
    ],
)
def test_each_store_of_short_rows_writes_one_stretch(channels, dtype, tile):
    x = abs(normal(channels, 5, 304) * 40).astype(dtype)
    y = np.zeros((5, 304, channels), dtype)
    program = emulated(interleave, x, y, schedule=ANY.tile(**tile))
    np.testing.assert_array_equal(y, x.transpose(1, 2, 0))
    assert len(program.body.find(ops.StoreGlobal)) == channels
    assert program.body.find(ops.Shuffle)


@wl.kernel
def loss_and_gradient(logits: T, labels: T, loss: T, grad: T) -> None:
    n = wl.whole(logits.shape[1])
    for m in wl.parallel(logits.shape[0]):
        row, label = logits[m, n], labels[m]
        e = wl.exp(row - wl.max(row, n))
        hit = wl.where(wl.index(n) == label, 1.0, 0.0)
        grad[m, n] = wl.where(label >= 0, e / wl.sum(e, n) - hit, 0.0)
        loss[m] = logits[m, label] + wl.max(wl.where(wl.index(n) != label, row, -wl.inf), n)


def test_a_label_is_compared_only_by_the_threads_near_it():
    labels = np.array([0, 3, 4, 899, 900, 2047, 2048, 4095, -100, 4096, 2**40])
    x = normal(len(labels), 4096)
    x[3, 899] = 9
    loss, grad = np.zeros(len(x), np.float32), np.ones_like(x)
    program = emulated(loss_and_gradient, x, labels, loss, grad, schedule=ANY.warps(4))
    hit, e = np.arange(4096) == labels[:, None], np.exp(wide(x))
    right = (e / e.sum(1, keepdims=True) - hit) * (labels >= 0)[:, None]
    np.testing.assert_allclose(grad, right, 1e-5)
    np.testing.assert_allclose(loss, (x * hit).sum(1) + np.where(hit, -np.inf, x).max(1), 1e-6)
    body = program.body.find(ops.Launch)[0].body.ops
    always = {x.function for x in body if isinstance(x, ops.Apply) and x.result.tile.elements > 8}
    assert not always & {"eq", "ne", "select", "fastdiv"}
    kinds = [type(op) for op in body]
    assert ops.LoadGlobal not in kinds[kinds.index(ops.Barrier) :]


@wl.kernel
def divided(x: T, by: T, y: T) -> None:
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        y[m, n] = x[m, n] / by[m]


def test_a_reciprocal_stands_for_any_divisor():
    by = np.array([3, 1e-42, 3e38, 0, np.inf, np.nan], np.float32)
    x = normal(6, 4096) * np.array([1, 1e-20, 1e30, 1, 1, 1], np.float32)[:, None]
    y = np.zeros_like(x)
    emulated(divided, x, by, y, schedule=ANY.warps(4))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(y, x / by[:, None], 3e-7)


@wl.kernel
def smoothed(x: T, scale: T, y: T) -> None:
    for h, w, c in wl.parallel(*x.shape):
        y[h, w, c] = (x[h - 1, w, c] + x[h, w, c] + x[h + 1, w, c]) * scale[c]


@wl.kernel
def centred(x: T, y: T) -> None:
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        y[m, n] = x[m, n] - wl.max(x[m, n], n)


def prefetched(monkeypatch, kernel, *arguments, schedule, short=1):
    """The offsets that are fetched for later blocks, by tensor."""
    monkeypatch.setattr(look_ahead, "_AHEAD_BYTES", 1)
    monkeypatch.setattr(look_ahead, "_SHORT_LAUNCH", short)
    program, found = stages(kernel, *arguments, schedule=schedule)["lower-to-threads"], set()
    assert [op.tensor.hint for op in program.body.find(ops.PrefetchGlobal)] == ["x"]
    check = Memory.check_inside

    def record(memory, offsets, verb):
        found.update(offsets.ravel().tolist() if verb == "prefetches" else ())
        return check(memory, offsets, verb)

    monkeypatch.setattr(Memory, "check_inside", record)
    emulator.run(program, arguments)
    return found


def test_a_cluster_fetches_each_line_of_a_later_row(monkeypatch):
    x = normal(3, 9001)
    found = prefetched(monkeypatch, centred, x, np.zeros_like(x), schedule=ANY.cluster(n=2))
    assert found == {row * 9001 + n for row in (1, 2) for n in range(0, 9001, 32)}
    assert not prefetched(monkeypatch, centred, x, np.zeros_like(x), schedule=ANY, short=3)


def test_a_halo_is_fetched_within_its_tensor(monkeypatch):
    x, schedule = normal(40, 3, 64), ANY.tile(h=32, w=4, c=64)
    found = prefetched(monkeypatch, smoothed, x, normal(64), np.zeros_like(x), schedule=schedule)
    assert found == set(range(31 * 3 * 64, x.size, 32))


@wl.kernel
def column_sums(x: T, y: T) -> None:
    for n in wl.parallel(x.shape[1]):
        total = wl.zeros(n)
        for m in wl.serial(x.shape[0]):
            total += wl.sum(x[m, n].astype(wl.float32), m)
        y[n] = total


@wl.kernel
def transposed(x: T, y: T) -> None:
    for m, n in wl.parallel(*x.shape):
        y[n, m] = x[m, n]


def test_misaligned_rows_are_long_where_they_are_summed_or_stored():
    x = wl.spec((8191, 6001), "bfloat16")
    for kernel, shape, sizes in (
        (column_sums, (6001,), {"m": 16, "n": 256}),
        (transposed, (6001, 8191), {"m": 128, "n": 64}),
    ):
        program = chosen(kernel, x, wl.spec(shape, "bfloat16"))
        assert program.body.find(ops.Load)[0].tile.sizes == sizes


@wl.kernel
def checked_spmv(starts: T, columns: T, values: T, x: T, y: T) -> None:
    for row in wl.grid(y.shape[0]):
        total = 0.0
        for j in wl.serial((starts[row], starts[row + 1])):
            assert columns[j] < x.shape[0]
            total += wl.sum(values[j] * x[columns[j]], j)
        y[row] = total


def test_resident_blocks_give_way_where_they_would_make_threads_spill():
    rows, entries = 2**20, 24 * 2**20
    indices = (wl.spec((n,), "int32") for n in (rows + 1, entries))
    numbers = (wl.spec((n,), "float32") for n in (entries, rows, rows))
    assert checked_spmv.compile(*indices, *numbers, target="sm_90a").resources.spill_bytes <= 64
