"""The host interpreter and the launch check."""

import math

import numpy as np
import pytest

from warploom.errors import ArgumentError, IRError, LimitError
from warploom.ir import Block, Tile, Value, arithmetic, host, ops
from warploom.ir.dtypes import bfloat16, float32, float64, int32, int64
from warploom.ir.host import Strided
from warploom.targets import get_target, limits

from .programs import Host, tensor_type

HOPPER = get_target("sm_90a")


def numbers(launch):
    return [parameter.number for parameter in launch.parameters]


def test_sizes_and_strides_reach_the_grid_and_the_parameters():
    build = Host(x=tensor_type(2))
    (x,) = build.arguments
    stride = build.value(ops.Stride(x, 0), Tile(int64))
    build.launch(build.ceildiv(build.size(x), 1024), stride, build.cast(build.size(x), int32))
    (launch,) = host.run(build.program, [Strided((3_300_000_000, 5), (8, 1))]).launches
    assert launch.grid == 3_222_657
    assert numbers(launch) == [8, 3_300_000_000 - 2**32]


@pytest.mark.parametrize("grid", [0, -3])
def test_a_launch_of_no_blocks_is_left_out(grid):
    build = Host(n=Tile(int64))
    build.launch(build.arguments[0])
    assert host.run(build.program, [grid]).launches == []


def test_loops_and_branches_decide_the_launches():
    build = Host(n=Tile(int64))
    (n,) = build.arguments
    counter, total = Value(Tile(int64)), Value(Tile(int64))
    zero, two = build.constant(0), build.constant(2)
    with build.inside(Block((counter, total))) as body:
        with build.when(build.less(2, counter)):
            build.launch(counter, total)
        body.yields = (build.add(total, counter),)
    (final,) = build.emit(ops.For(zero, n, two, (zero,), body), Tile(int64))
    with build.inside(Block((Value(Tile(int64)),))) as test:
        test.yields = (build.less(2, test.arguments[0]),)
    with build.inside(Block((Value(Tile(int64)),))) as halve:
        build.launch(halve.arguments[0])
        halve.yields = (build.floordiv(halve.arguments[0], 2),)
    build.emit(ops.While((final,), test, halve), Tile(int64))
    launches = host.run(build.program, [7]).launches
    found = [(launch.grid, numbers(launch)) for launch in launches]
    assert found == [(4, [2]), (6, [6]), (12, []), (6, []), (3, [])]


def test_an_endless_loop_is_refused(monkeypatch):
    monkeypatch.setattr(host, "MOST_ITERATIONS", 100)
    build = Host(n=Tile(int64))
    test = Block(yields=(build.less(0, build.arguments[0]),))
    build.emit(ops.While((), test, Block()))
    with pytest.raises(LimitError, match="more than 100 times"):
        host.run(build.program, [1])


def test_a_temporary_in_a_loop_takes_its_largest_size_once():
    build = Host(x=tensor_type())
    bounds = [build.constant(number) for number in (1, 4, 1)]
    with build.inside(Block((Value(Tile(int64)),))) as body:
        build.launch(1, build.temporary(body.arguments[0], build.constant(5)))
    build.emit(ops.For(*bounds, (), body))
    work = host.run(build.program, [Strided((1,), (1,))])
    assert work.temporaries == [3 * 5 * 4]
    assert work.launches[1].parameters == (host.Tensor(1, float32, (2, 5), (5, 1)),)


@pytest.mark.parametrize("value", [0.1, -0.0, 1e39, 3e-46, math.inf])
def test_recomputed_floats_are_exactly_those_of_the_arithmetic_table(value):
    build = Host(scale=Tile(float64))
    narrow = build.mul(build.cast(build.arguments[0], float32), math.log2(math.e))
    build.launch(1, narrow, build.cast(narrow, bfloat16))
    work = host.run(build.program, [1.0])
    slots = work.recompute([value])

    cast = arithmetic.apply("cast", [np.float64(value)], float32)
    product = arithmetic.apply("mul", [cast, np.float32(math.log2(math.e))], float32)
    expected = [float(product), float(arithmetic.apply("cast", [product], bfloat16))]
    found = [slots[parameter.slot] for parameter in work.launches[0].parameters]
    assert repr(found) == repr(expected)
    assert not work.steered


def test_a_float_that_decides_a_grid_steers_the_work():
    build = Host(scale=Tile(float64))
    build.launch(build.cast(build.arguments[0], int64))
    work = host.run(build.program, [2.9])
    assert work.steered and work.launches[0].grid == 2


@pytest.mark.parametrize("run", [host.run, host.check_sizes])
def test_unequal_sizes_name_both_arguments(run):
    build = Host(a=tensor_type(2), b=tensor_type(2))
    build.emit(ops.SameSize("k", build.arguments[0], 1, build.arguments[1], 0))
    run(build.program, [Strided((2, 3), (3, 1)), Strided((3, 4), (4, 1))])
    with pytest.raises(ArgumentError, match=r"b.shape\[0\] is 5, .* a.shape\[1\], which is 3"):
        run(build.program, [Strided((2, 3), (3, 1)), Strided((5, 4), (4, 1))])


def test_sizes_of_temporaries_are_checked_before_launches_are_outlined():
    build = Host(x=tensor_type())
    (x,) = build.arguments
    build.value(ops.Load(x, ()), Tile(float32))
    build.emit(ops.SameSize("i", x, 0, build.temporary(build.add(build.size(x), 1)), 0))
    with pytest.raises(ArgumentError, match=r"temporary.shape\[0\] is 9"):
        host.check_sizes(build.program, [Strided((8,), (1,))])
    with pytest.raises(IRError, match="cannot run load outside a launch"):
        host.run(build.program, [Strided((8,), (1,))])


@pytest.mark.parametrize(
    ("options", "registers", "message"),
    [
        ({"warps": 33}, 0, "1056 threads a block, but sm_90a allows 1024"),
        ({"shared_bytes": 232_449}, 0, "232449 bytes of shared memory a block, .* allows 232448"),
        ({"cluster": 16}, 0, "16 blocks a cluster, but sm_90a allows 8"),
        ({}, 256, "256 registers a thread, but sm_90a allows 255"),
        ({"warps": 16}, 129, "66048 registers a block, but sm_90a allows 65536"),
    ],
)
def test_a_block_beyond_a_limit_is_refused_by_name(options, registers, message):
    limits.check_block(Host().launch(1, warps=32, shared_bytes=232_448, cluster=8), HOPPER, 64)
    with pytest.raises(LimitError, match=message):
        limits.check_block(Host().launch(1, **options), HOPPER, registers)


@pytest.mark.parametrize(
    ("persistent", "cluster", "grid", "resident", "blocks"),
    [
        (False, 1, 2**31 - 1, 0, 2**31 - 1),
        (False, 2, -2, 0, 0),
        (True, 1, 2**31 - 1, 264, 264),
        (True, 1, 7, 264, 7),
        (True, 4, 1000, 130, 128),
        (True, 4, 6, 130, 8),
    ],
)
def test_blocks_to_start(persistent, cluster, grid, resident, blocks):
    launch = Host().launch(1, persistent=persistent, cluster=cluster)
    assert limits.blocks_to_start(launch, HOPPER, grid, resident) == blocks


@pytest.mark.parametrize(("grid", "blocks"), [(512, 128), (528, 132), (134, 132), (100, 100)])
def test_a_levelled_launch_leaves_out_only_a_few_blocks_and_adds_no_round(grid, blocks):
    launch = Host().launch(1, persistent=True, cluster=2, levelled=True)
    assert limits.blocks_to_start(launch, HOPPER, grid, 132) == blocks


@pytest.mark.parametrize(
    ("options", "grid", "message"),
    [
        ({}, 2**31, "2147483648 blocks a grid"),
        ({"cluster": 2}, 3, "no whole number of clusters"),
        ({"cluster": 2, "persistent": True}, 4, "not even one cluster"),
    ],
)
def test_a_grid_that_cannot_start_is_refused(options, grid, message):
    with pytest.raises(LimitError, match=message):
        limits.blocks_to_start(Host().launch(1, **options), HOPPER, grid, resident=1)


def test_a_persistent_launch_has_no_more_tiles_than_its_blocks_can_number():
    launch = ops.Launch(None, None, persistent=True)
    with pytest.raises(LimitError, match="1099511627776 blocks a grid"):
        limits.blocks_to_start(launch, get_target("sm_90a"), 2**40, 264)
