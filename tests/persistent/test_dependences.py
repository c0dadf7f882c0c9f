"""What the tiles of a cooperative launch wait for, and that they need no more."""

import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import warploom as wl
from warploom import emulator
from warploom.bench.persistent.barriers import RELAY
from warploom.emulator import tiles
from warploom.emulator.interpreter import HANDLERS
from warploom.errors import EmulationError
from warploom.ir import Builder, ops
from warploom.ir.parser import parse
from warploom.ir.rewrite import rewrite

from ..passes.harness import chosen, integers, normal
from ..passes.stopping import after
from .cases import DYNAMIC, PERSISTENT, halve, two_layers

SMALL = PERSISTENT.tile(i=8).warps(1)
SQUARES = PERSISTENT.tile(i=4, j=4).warps(1)


@wl.kernel
def diffuse(u: wl.Tensor, rounds: int):
    v = wl.temporary(u.shape, u.dtype)
    for _ in range(rounds):
        for i, j in wl.parallel(*u.shape):
            v[i, j] = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) % 101
        for i, j in wl.parallel(*u.shape):
            u[i, j] = v[i, j]


def diffused(u, rounds):
    for _ in range(rounds):
        wide = np.pad(u, 1)
        u = (wide[:-2, 1:-1] + wide[2:, 1:-1] + wide[1:-1, :-2] + wide[1:-1, 2:]) % 101
    return u


@wl.kernel
def layers(x: wl.Tensor, up: wl.Tensor, down: wl.Tensor):
    inner = wl.temporary((up.shape[1],), x.dtype)
    d, f = wl.whole(x.shape[0]), wl.whole(up.shape[1])
    for layer in range(up.shape[0]):
        for i in wl.parallel(up.shape[1]):
            inner[i] = wl.sum(up[layer, i, d] * x[d], d)
        for i in wl.parallel(x.shape[0]):
            x[i] += wl.sum(down[layer, i, f] * inner[f], f)


def layers_arguments():
    return normal(16), normal(3, 48, 16), normal(3, 16, 48)


@wl.kernel
def heads(x: wl.Tensor, y: wl.Tensor):
    qkv, e = wl.temporary(x.shape, x.dtype), wl.whole(16)
    for i in wl.parallel(x.shape[0]):
        qkv[i] = 2 * x[i]
    for h in wl.grid(y.shape[0]):
        q, k, v = (qkv[(part * y.shape[0] + h) * 16 + e] for part in range(3))
        y[h, e] = wl.sum(q * k, e) * v


@wl.kernel
def permute(x: wl.Tensor, order: wl.Tensor, y: wl.Tensor):
    for i in wl.parallel(x.shape[0]):
        x[i] += 1
    for i in wl.parallel(x.shape[0]):
        y[i] = x[order[i]]


@pytest.fixture
def traffic(monkeypatch):
    """Runs a program, and gives each block's signals and waits, as the counters that they name."""
    log = defaultdict(list)

    def signal(frame, op):
        log[frame.name].append(("signal", int(frame[op.place][0])))
        tiles._signal(frame, op)

    def wait(frame, op):
        runs = zip(
            *([int(frame[x][0]) for x in y] for y in (op.firsts, op.stops, op.goals)), strict=True
        )
        log[frame.name].append(("wait", {n for *ends, goal in runs if goal for n in range(*ends)}))
        return tiles._wait_for(frame, op)

    def run(kernel, schedule, *arguments):
        program = after("distribute", kernel, *arguments, schedule=schedule)
        emulator.run(program, arguments, resident=100, block_order=0)
        return [log[f"block {number}"] for number in range(100)]

    monkeypatch.setitem(HANDLERS["tiles"], ops.Signal, signal)
    monkeypatch.setitem(HANDLERS["tiles"], ops.WaitFor, wait)
    return run


def test_a_product_waits_for_its_row_of_the_one_before(traffic):
    arguments = normal(48, 16), normal(16, 32), normal(32, 32), np.zeros((48, 32), np.float32)
    blocks = traffic(two_layers, PERSISTENT.tile(m=16, n=16, k=16).warps(1).band(1), *arguments)
    rows = [1, 1, 2, 2, 3, 3]
    assert [block[0] for block in blocks[:6]] == [("signal", row) for row in rows]
    assert [block[1:] for block in blocks[5::-1]] == [[("wait", {row})] for row in rows]


def test_a_head_waits_for_its_own_queries_keys_and_values(traffic):
    blocks = traffic(heads, SMALL.tile(h=1), normal(3 * 4 * 16), np.zeros((4, 16), np.float32))
    signals = [block[0][1] for block in blocks[:24]]
    waits = [block[1][1] for block in blocks[23:19:-1]]
    assert waits == [set(np.reshape(signals, (3, 4, 2))[:, h].flat) for h in range(4)]


def test_a_stencil_waits_for_its_neighbours(traffic):
    u = integers(101, 20, 20)
    right = diffused(u, 2)
    blocks = traffic(diffuse, SQUARES, u, 2)
    np.testing.assert_array_equal(u, right)
    copies = np.reshape([block[3][1] for block in blocks[24::-1]], (5, 5))
    for number, block in enumerate(blocks[:25]):
        i, j = divmod(number, 5)
        assert block[4] == ("wait", set(copies[max(i - 1, 0) : i + 2, max(j - 1, 0) : j + 2].flat))


def test_a_block_signals_and_waits_once_for_a_loop_that_it_has_tiles_in(traffic):
    blocks = traffic(layers, SMALL, *layers_arguments())
    first, second = [("wait", {2}), ("signal", 1)], [("wait", {1}), ("signal", 2)]
    assert blocks[:2] == [[("wait", set()), *(3 * (first + second))[1:]]] * 2
    assert blocks[2:6] == [[("wait", set()), *(3 * first)[1:]]] * 4


@pytest.mark.parametrize("blocks", [1, 2, 5])
def test_no_number_of_blocks_deadlocks(blocks):
    program = after("distribute", diffuse, u := integers(101, 10, 13), 3, schedule=SQUARES)
    right = diffused(u, 3)
    emulator.run(program, (u, 3), resident=blocks)
    np.testing.assert_array_equal(u, right)


@pytest.mark.parametrize("end", ["firsts", "stops", "goals"])
def test_a_wait_for_one_tile_too_few_is_a_race(end):
    program = after("distribute", diffuse, u := integers(101, 8, 16), 2, schedule=SQUARES)
    wait = program.body.find(ops.WaitFor)[1]

    def weaken(builder: Builder, op):
        if op is wait:
            change = 1 if end == "firsts" else -1
            setattr(op, end, tuple(builder.add(x, change) for x in getattr(op, end)))

    rewrite(program.body, weaken)
    with pytest.raises(EmulationError, match=r"race|uninitialised"):
        for order in range(4):
            emulator.run(program, (u.copy(), 2), resident=8, block_order=order)


def test_counters_that_are_not_cleared_are_a_fault():
    program = after("lower-to-threads", layers, *layers_arguments(), schedule=SMALL)
    emulator.run(program, layers_arguments(), block_order=1)
    clearing = program.body.find(ops.StoreGlobal)[-1]
    rewrite(program.body, lambda builder, op: [] if op is clearing else None)
    with pytest.raises(EmulationError, match="leaves counters"):
        emulator.run(program, layers_arguments())


def specs(*shapes, dtype="int32"):
    return [wl.spec(shape, dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("kernel", "schedule", "arguments", "line", "said"),
    [
        (diffuse, SQUARES, [*specs((20, 20)), 2], "for i, j", "waits only for those that it needs"),
        (diffuse, SQUARES, [*specs((4000, 4000)), 2], "for i, j", "would cost more"),
        (diffuse, DYNAMIC, [*specs((20, 20)), 2], "for i, j", "only static schedules"),
        (permute, SMALL, specs(*[(64,)] * 3), "for i", "the indices into x do not limit"),
        (halve, SMALL, specs((64,), (1,), dtype="float32"), "while", "grid barriers order"),
    ],
)
def test_remarks(kernel, schedule, arguments, line, said):
    remarks = []
    after("distribute", kernel, *arguments, schedule=schedule, on_remark=remarks.append)
    place = next(x.location for x in remarks if said in x.text)
    assert Path(place.file).read_text().splitlines()[place.line - 1].strip().startswith(line)


def test_text_of_the_first_release_with_a_grid_barrier_runs():
    program = parse(Path(__file__).with_name("grid_barrier.ir").read_text())
    x, y = np.arange(64, dtype=np.int32), np.zeros(64, np.int32)
    emulator.run(program, (x, y), block_order=0)
    np.testing.assert_array_equal(x, np.arange(64, 0, -1))


def on_streams_graphs_and_a_partition():
    import torch
    from torch.cuda.green_contexts import GreenContext

    start = integers(101, 512, 512)
    fine = diffuse.with_schedule(PERSISTENT.tile(i=32, j=64).warps(8))
    whole = diffuse.with_schedule(PERSISTENT.tile(i=4, j=32).warps(4))
    grids = [torch.tensor(start, device="cuda") for _ in range(4)]
    streams, graph = [torch.cuda.Stream() for _ in range(2)], torch.cuda.CUDAGraph()

    def both(u):
        fine(u, 3)
        whole(u, 2)

    both(grids[0].clone())
    with torch.cuda.graph(graph):
        both(grids[2])
    torch.cuda.synchronize()
    for _ in range(10):
        for stream, u in zip(streams, grids, strict=False):
            with torch.cuda.stream(stream):
                both(u)
        graph.replay()
    torch.cuda.synchronize()
    partition = GreenContext.create(num_sms=16, device_id=0)
    partition.set_context()
    for _ in range(10):
        both(grids[3])
    torch.cuda.current_stream().synchronize()
    partition.pop_context()
    for u in grids:
        np.testing.assert_array_equal(u.cpu(), diffused(start, 50))


@pytest.mark.gpu
def test_on_streams_graphs_and_a_partition():
    """It has a process of its own, whose time limit would end a deadlock."""
    pytest.importorskip("torch.cuda.green_contexts")
    code = f"from {__name__} import *; on_streams_graphs_and_a_partition()"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=60)


@pytest.mark.parametrize(("per_sm", "fmas", "fine"), [(4, 256, 1), (1, 4096, 1), (4, 1024, 0)])
def test_blocks_that_share_long_arithmetic_wait_for_whole_loops(per_sm, fmas, fine):
    n = per_sm * 132 * 256
    arrays = wl.spec((n,), "float32"), wl.spec((2, n), "float32")
    program = chosen(RELAY, *arrays, n, 8, fmas, 1.0, schedule=RELAY.schedule)
    assert [len(loop.fine_axes) for loop in program.body.find(ops.Parallel)] == [fine]
