"""TMA: boxes, swizzles, edges, multicast, and what the driver and the hardware refuse."""

import numpy as np
import pytest

from warploom.ir import ops
from warploom.ir.dtypes import int16

from .sketch import Threads, aligned, permuted


def loader(x, box, corner, swizzle=0, offset=0, expected=0, waits=True):
    """A program that loads one box, and the array that will show it."""
    s, count = Threads(), int(np.prod(box))
    map_ = s.tensor_map(x, box, swizzle)
    with s.kernel():
        (full,) = s.mbarriers([1], 4088)
        with s.only(0):
            s.emit(ops.PrefetchMap(map_))
            s.emit(ops.MbarrierArrive(full, expected or 2 * count))
            s.emit(ops.TmaLoad(map_, tuple(map(s.i32, corner)), s.shared(offset), full))
        if waits:
            s.emit(ops.MbarrierWait(full, s.i32(0)))
        return s, s.download(count, int16, offset=offset)


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_a_box_lands_swizzled(swizzle):
    width = (swizzle or 48) // 2
    x = aligned((40, 128), np.int16)
    s, image = loader(x, (width, 16), (8, 3), swizzle)
    s.run()
    assert (image == permuted(x[3:19, 8 : 8 + width], swizzle)).all()


def test_the_swizzle_follows_the_address_and_not_the_row():
    x = aligned((8, 64), np.int16)
    s, image = loader(x, (64, 5), (0, 3), 128, offset=384)
    s.run()
    assert (image == permuted(x, 128)[192:]).all()


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
def test_outside_the_tensor_is_zero(rank):
    x = aligned((2,) * (rank - 1) + (16,), np.int16)[..., :13]
    s, image = loader(x, (32,) + (2,) * (rank - 1), (-8, 1, -1, 0, 0)[:rank])
    s.run()
    window = [slice(8 + start, 10 + start) for start in (1, -1, 0, 0)[: rank - 1]]
    assert (image == np.pad(x, (8, 11))[(*window[::-1], ...)].ravel()).all()


def test_the_stride_of_a_single_row_is_ignored():
    x = aligned((1, 35), np.int16)
    s, image = loader(x, (32, 1), (0, 0))
    s.run()
    assert (image == x[0, :32]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": aligned((8, 64), np.int16)[:, 1:]}, "address must be a multiple of 16"),
        ({"x": aligned((8, 68), np.int16)}, "stride of 136 bytes"),
        ({"x": aligned((8, 64), np.int16)[::-1]}, "stride of -128 bytes"),
        ({"x": aligned((8, 64), np.int16)[:, ::2]}, "innermost stride"),
        ({"x": aligned((0, 64), np.int16)}, "sizes"),
        ({"box": (264, 4)}, "from 1 to 256"),
        ({"box": (4, 8)}, "inner side of 8 bytes"),
        ({"swizzle": 32}, "wider than the swizzle"),
        ({"swizzle": 128}, "not modelled"),
        ({"offset": 64}, "no multiple of 128"),
        ({"offset": 3712}, "out of bounds"),
        ({"corner": (4, 0)}, "innermost coordinate 4"),
        ({"waits": False}, "race: .* tma_load .* may not have landed"),
        ({"expected": 600}, "deadlock(.|\n)*lacks 0 of 1 arrivals and 88 bytes"),
    ],
)
def test_bad_loads(change, message):
    plain = {"x": aligned((8, 64), np.int16), "box": (32, 8), "corner": (0, 0)}
    loader(**plain | change)[0].fault(message)


def test_each_block_fetches_half_for_both():
    s, x = Threads(), aligned((8, 32), np.int16)
    map_ = s.tensor_map(x, (32, 4))
    with s.kernel(grid=2, cluster=2):
        (full,) = s.mbarriers([1], 4088, "cluster")
        with s.only(0):
            s.emit(ops.MbarrierArrive(full, x.nbytes))
            corner, address = (s.i32(0), s.mul(s.number, 4)), s.shared(s.mul(s.number, 256))
            s.emit(ops.TmaLoad(map_, corner, address, full, multicast=0b11))
        s.emit(ops.MbarrierWait(full, s.i32(0)))
        kept = s.keep(s.get(s.mul(s.thread, 16), int16), 64)
    s.run()
    assert (kept == np.tile(x.ravel()[::8], 2)).all()


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("write fence barrier store wait", ""),
        ("write barrier fence store wait write", ""),
        ("write barrier store wait", "missing proxy fence"),
        ("fence write barrier store wait", "missing proxy fence"),
        ("write fence store wait", "no barrier in between"),
        ("write fence barrier store write wait", "refilled too early: .* the tma_store"),
        ("write fence barrier store", "exits without waiting for the tma_store"),
        ("write fence barrier negative wait", "no negative coordinate"),
    ],
)
def test_a_store_clips_and_keeps_the_protocol(steps, message):
    s, space, box = Threads(), aligned((8, 32), np.int16), aligned((8, 32), np.int16) + 10
    expected = space.copy()
    map_ = s.tensor_map(space[:6, :29], (32, 8), 64)
    with s.kernel():
        for step in steps.split():
            if step == "write":
                s.upload(permuted(box, 64))
            elif step in ("store", "negative"):
                with s.only(0):
                    corner = s.i32(8), s.i32(2 if step == "store" else -2)
                    s.emit(ops.TmaStore(map_, corner, s.base))
                    s.emit(ops.CommitGroup("bulk"))
            elif step == "wait":
                s.emit(ops.WaitGroup("bulk", 0))
            else:
                s.emit(ops.Fence("proxy") if step == "fence" else ops.Barrier("warp"))
    if message:
        s.fault(message)
    else:
        s.run()
        expected[2:6, 8:29] = box[:4, :21]
        assert (space == expected).all()


def test_a_store_wholly_outside_writes_nothing():
    s, x = Threads(), aligned((8, 32), np.int16)
    before, map_ = x.copy(), s.tensor_map(x, (32, 8))
    with s.kernel():
        with s.only(0):
            s.emit(ops.TmaStore(map_, (s.i32(0), s.i32(8)), s.base))
            s.emit(ops.CommitGroup("bulk"))
        s.emit(ops.WaitGroup("bulk", 0))
    s.run()
    assert (x == before).all()
