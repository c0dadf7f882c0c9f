"""The tile level: live positions, views, atomics, loops and launches."""

import ml_dtypes
import numpy as np
import pytest

from warploom import emulator
from warploom.errors import ArgumentError
from warploom.ir import Axis, Block, Fact, Tensor, Tile, Value, ops
from warploom.ir.dtypes import float32, int32, int64

from .sketch import Sketch, here

M, N, K = Axis("m"), Axis("n"), Axis("k")


def transposer(x, y):
    s = Sketch()
    source, target = s.tensor(x), s.tensor(y, "y")
    stops = tuple(s.value(ops.Size(source, d), Tile(int64)) for d in (0, 1))
    steps = tuple(s.value(ops.TileSize(axis), Tile(int64)) for axis in "mn")
    with s.inside(Block((Value(Tile(int64)), Value(Tile(int64))))) as body:
        m, n = s.at(body.arguments[0], m=1), s.at(body.arguments[1], n=1)
        s.store(target, [n, m], s.load(source, [m, n], [M, N]))
    s.emit(ops.Parallel(("m", "n"), (s.constant(0),) * 2, stops, steps, body))
    return s


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.bool_])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[::-1, 1::2],
        lambda x: np.broadcast_to(x[2], (5, 10)),
        lambda x: x[:0],
    ],
    ids=["packed", "transposed", "reversed", "broadcast", "empty"],
)
def test_views_are_read_and_written_in_place(view, dtype):
    x = view((np.arange(70) % 11).reshape(7, 10).astype(dtype))
    space = np.zeros((x.shape[1], 2 * x.shape[0]), dtype)
    transposer(x, space[::-1, ::2]).run(tile=4)
    assert (space[::-1, ::2] == x.T).all()
    assert not space[:, 1::2].any()


def test_a_read_only_output_is_a_fault():
    transposer(np.ones((2, 2)), np.broadcast_to(np.zeros(2), (2, 2))).fault("y, which is read-only")


def test_a_tile_has_only_its_live_positions():
    s, counts, k = Sketch(), np.zeros(3, np.int64), Axis("k", 4)
    out = s.tensor(counts)
    with s.loop(10, 4, "k") as start:
        ones = s.broadcast(s.constant(1), Tile(int64, (k,)))
        s.store(
            out, [s.at(s.floordiv(start, 4))], s.value(ops.Reduce("add", (ones,), "k"), Tile(int64))
        )
    s.run()
    assert counts.tolist() == [4, 4, 2]


@pytest.mark.parametrize(("combiner", "identity"), [("add", 0), ("max", -np.inf), ("min", np.inf)])
def test_reducing_no_positions_gives_the_identity(combiner, identity):
    s, out = Sketch(), np.ones((), np.float32)
    s.emit(ops.Whole("n", 0))
    row = s.load(s.tensor(np.ones(0, np.float32)), [s.at(n=1)], [N])
    s.store(s.tensor(out), [], s.value(ops.Reduce(combiner, (row,), "n"), Tile(float32)))
    s.run()
    assert out == identity


def test_outside_the_tensor_loads_fill_and_stores_drop():
    s, out = Sketch(), np.zeros(5, np.int64)
    s.emit(ops.Whole("n", 7))
    row = s.load(s.tensor(np.array([1, 2, 3])), [s.at(-2, n=1)], [N], fill=s.constant(10))
    s.store(s.tensor(out), [s.at(-1, n=1)], s.value(ops.Scan((row,), "n"), row.type))
    s.run()
    assert out.tolist() == [20, 21, 23, 26, 36]


@pytest.mark.parametrize("limit", [3, 4])
def test_a_masked_program_must_mask_its_edges(limit):
    s, out, n = Sketch(masked=True), np.ones(4, np.int64), Axis("n", 4)
    row = s.load(s.tensor(np.array([5, 6, 7])), [s.at(n=1)], [n], mask=s.less(s.iota(n), limit))
    place = here(-1)
    s.store(s.tensor(out), [s.at(n=1)], row)
    if limit == 4:
        assert s.fault(r"out of bounds: load reaches x at \[3\]").location == place
    else:
        s.run()
        assert out.tolist() == [5, 6, 7, 0]


def test_a_temporary_must_be_written_before_it_is_read():
    s = Sketch()
    type_ = Tensor(int64, (Fact(),), (Fact(1),))
    temporary = s.value(ops.Temporary((s.constant(4),)), type_)
    s.emit(ops.Whole("n", 3))
    s.store(temporary, [s.at(n=1)], s.iota(N))
    s.load(temporary, [s.at(n=1)], [N])
    s.run()
    s.load(temporary, [s.at(1, n=1)], [N])
    s.fault(r"uninitialised: it reads a tensor at \[3\]")


@pytest.mark.parametrize(
    ("function", "old", "after"),
    [
        ("add", [4, 4, 5, 0, 11], [14, 6]),
        ("max", [4, 4, 4, 0, 6], [6, 4]),
        ("min", [4, 4, 1, 0, 1], [1, 2]),
        ("or", [4, 4, 5, 0, 7], [7, 6]),
        ("exchange", [4, 4, 1, 0, 6], [3, 2]),
        ("cas", [4, 4, 1, 0, 1], [1, 2]),
    ],
)
def test_atomics_count_repeated_indices(function, old, after):
    s, cells, olds = Sketch(), np.array([4, 4]), np.ones(5, np.int64)
    s.emit(ops.Whole("n", 5))
    where = s.load(s.tensor(np.array([0, 1, 0, -1, 0])), [s.at(n=1)], [N])
    value = s.load(s.tensor(np.array([1, 2, 6, 9, 3])), [s.at(n=1)], [N])
    expected = s.constant(4) if function == "cas" else None
    op = ops.Atomic(s.tensor(cells), (s.at(where),), function, value, expected)
    s.store(s.tensor(olds), [s.at(n=1)], s.value(op, value.type))
    s.run()
    assert (olds.tolist(), cells.tolist()) == (old, after)


@pytest.mark.parametrize(("precision", "factor"), [("full", 1 + 2**-11), ("tf32", 1)])
def test_dot_contracts_by_name_and_batches_shared_axes(precision, factor):
    random = np.random.default_rng(0)
    a, b = (random.choice([-2, 1, 4], shape).astype(np.float32) for shape in [(2, 3, 4), (2, 4, 5)])
    s, out, z = Sketch(), np.zeros((2, 3, 5), np.float32), Axis("z")
    for axis, extent in zip("zmkn", (2, 3, 4, 5), strict=True):
        s.emit(ops.Whole(axis, extent))
    left = s.load(
        s.tensor(a * np.float32(1 + 2**-11)), [s.at(z=1), s.at(m=1), s.at(k=1)], [z, M, K]
    )
    right = s.load(s.tensor(b), [s.at(z=1), s.at(k=1), s.at(n=1)], [z, K, N])
    product = s.value(ops.Dot(right, left, "k", precision=precision), Tile.of(float32, [z, M, N]))
    s.store(s.tensor(out), [s.at(z=1), s.at(m=1), s.at(n=1)], product)
    s.run()
    assert (out == a @ b * factor).all()


def test_sizes_are_checked_before_anything_is_written():
    s, out = Sketch(), np.zeros(3, np.int64)
    a, b = s.tensor(out, "a"), s.tensor(np.zeros((1, 4)), "b")
    s.store(a, [s.at(0)], s.constant(1))
    s.emit(ops.SameSize("m", a, 0, b, 1))
    with pytest.raises(ArgumentError, match=r"a.shape\[0\], which is 3.*b.shape\[1\], which is 4"):
        s.run()
    assert not out.any()


@pytest.mark.parametrize(
    "arguments",
    [[], [1, 1], [np.zeros(2), 1], [np.zeros(4, np.int64)[::2], 1], [np.zeros(2, np.int64)] * 2],
)
def test_arguments_must_fit_the_parameters(arguments):
    s = Sketch()
    s.parameter(None, Tensor(int64, (Fact(),), (Fact(1),)), "x")
    s.parameter(None, Tile(int64), "count")
    with pytest.raises(ArgumentError):
        emulator.run(s.program, arguments)


@pytest.mark.parametrize(("persistent", "blocks"), [(False, 8), (True, 6)])
def test_a_persistent_launch_starts_only_resident_clusters(persistent, blocks):
    s, out = Sketch(), np.zeros(8, np.int32)
    with s.launch(8, cluster=2, persistent=persistent) as (number, count):
        s.store(s.tensor(out), [s.at(s.cast(number, int64))], count)
    s.run(resident=3)
    assert out.tolist() == [blocks] * blocks + [0] * (8 - blocks)


def test_a_long_while_that_changes_its_values_ends():
    s, out = Sketch(), np.zeros((), np.int64)
    with s.inside(Block((Value(Tile(int64)),))) as test:
        test.yields = (s.less(test.arguments[0], 500),)
    with s.inside(Block((Value(Tile(int64)),))) as body:
        body.yields = (s.add(body.arguments[0], 1),)
    s.store(s.tensor(out), [], s.value(ops.While((s.constant(0),), test, body), Tile(int64)))
    s.run()
    assert out == 500


@pytest.mark.parametrize("persistent", [False, True])
def test_a_block_may_wait_only_for_one_that_has_started(persistent):
    s, flags = Sketch(), np.zeros(2, np.int32)
    tensor = s.tensor(flags)
    with s.launch(2, persistent=persistent) as (number, _):
        with s.when(s.equal(number, 0)):
            with s.inside(Block()) as test:
                flag = s.value(ops.Atomic(tensor, (s.at(1),), "load"), Tile(int32))
                test.yields = (s.equal(flag, 0),)
            s.emit(ops.While((), test, Block()))
        own = (s.at(s.cast(number, int64)),)
        s.value(ops.Atomic(tensor, own, "store", s.constant(1, int32)), Tile(int32))
    if persistent:
        s.run()
        assert flags.all()
    else:
        s.fault("deadlock:\n  block 0 waits in a while loop that changes nothing")
