"""The ring that a cooperative launch's loops share, and loads that wait for earlier loops."""

import numpy as np
import pytest

import warploom as wl
from warploom import emulator
from warploom.errors import EmulationError
from warploom.ir import ops, to_text
from warploom.ir.parser import parse
from warploom.ir.rewrite import blocks_in, clone_program

from .harness import BF16, Case, normal, stages, wide

T = wl.Tensor
ONE = wl.Schedule().persistent()


def linear(x, w, m, n, layer):
    acc = wl.zeros((m, n), wl.float32)
    for k in wl.serial(x.shape[1]):
        acc += wl.dot(x[m, k], w[layer, n, k], k)
    return acc


@wl.kernel
def layers(x: T, up: T, down: T):
    inner = wl.temporary((x.shape[0], up.shape[1]), x.dtype)
    for layer in range(up.shape[0]):
        for m, a in wl.parallel(*inner.shape):
            inner[m, a] = linear(x, up, m, a, layer)
        for m, b in wl.parallel(*x.shape):
            x[m, b] += linear(inner, down, m, b, layer)


@wl.kernel
def decode(x: T, w: T, keys: T, values: T, length: T, y: T):
    q = wl.temporary(y.shape, x.dtype)
    e, now = wl.whole(y.shape[1]), length[0]
    for layer in range(w.shape[0]):
        for m, a in wl.parallel(*q.shape):
            q[m, a] = linear(x, w, m, a, layer)
        for r in wl.parallel(y.shape[0]):
            acc = wl.zeros((r, e), wl.float32)
            for n in wl.serial(now):
                score = wl.dot(q[r, e], keys[layer, n, e], e)
                acc += wl.dot(wl.tanh(score).astype(x.dtype), values[layer, n, e], n)
            y[r, e] += acc
        for i in wl.parallel(y.shape[1]):
            keys[layer, 0, i] = q[0, i]
    length[0] = now + 1


def small(*shape):
    return (normal(*shape) * shape[-1] ** -0.5).astype(BF16)


def two_layers(rows, width, hidden, schedule):
    x, up, down = normal(rows, width, dtype=BF16), small(2, hidden, width), small(2, width, hidden)
    right = wide(x)
    for first, second in zip(wide(up), wide(down), strict=True):
        right = right + right @ first.T @ second.T
    return Case(layers, (x, up, down), {0: right}, (schedule,), 2e-2)


def cached():
    x, w, length = normal(128, 64, dtype=BF16), small(2, 64, 64), np.array([150], np.int32)
    keys, values = small(2, 200, 64), normal(2, 200, 64, dtype=BF16)
    q = wide(x) @ wide(w).transpose(0, 2, 1)
    right = (np.tanh(q @ wide(keys[:, :150]).transpose(0, 2, 1)) @ wide(values[:, :150])).sum(0)
    arguments = x, w, keys, values, length, np.zeros((128, 64), np.float32)
    return Case(decode, arguments, {4: length + 1, 5: right}, (TILES.tile(r=64, n=64),), 2e-2)


TILES = ONE.tile(m=64, a=64, k=64)
CASES = {
    "unlike entries wrap round": lambda: two_layers(72, 136, 200, TILES.tile(b=24).stages(3)),
    "no room for a ring": lambda: two_layers(64, 72, 128, TILES.tile(b=64).stages(1)),
    "a cache whose length grows": cached,
}
BUILT = {}


def built(name):
    if name not in BUILT:
        case = CASES[name]()
        BUILT[name] = case, stages(case.kernel, *case.arguments, schedule=case.schedules[0])
    return BUILT[name]


def run(case, program, **options):
    case.check(lambda arguments: emulator.run(program, arguments, **options))


def copied_by(program, kind):
    (roles,) = program.body.find(ops.Roles)
    return {copy.tensor.hint for copy in roles.by_kind[kind].find(ops.CopyIn)}


@pytest.mark.parametrize("name", CASES)
def test_results_are_right_with_any_blocks_in_any_order(name):
    case, programs = built(name)
    text = to_text(programs["allocate-shared"])
    assert to_text(parse(text)) == text
    run(case, programs["allocate-shared"])
    run(case, programs["unroll"], resident=1)
    run(case, programs["unroll"], block_order=3)


def test_weights_run_ahead_and_activations_wait():
    _, programs = built("unlike entries wrap round")
    program = programs["pipeline"]
    assert copied_by(program, "load") == {"up", "down"}
    assert copied_by(program, "dependent") == {"x", "inner"}
    assert not program.body.find(ops.Roles)[0].by_kind["load"].find(ops.WaitFor)
    assert len({op.pages for op in program.body.find(ops.Pipeline)}) == 2


def test_what_only_later_loops_write_runs_ahead():
    program = built("a cache whose length grows")[1]["pipeline"]
    assert copied_by(program, "load") == {"x", "w", "keys", "values"}
    assert copied_by(program, "dependent") == {"q"}


def test_a_tile_that_is_held_through_a_loop_stays_out_of_the_ring():
    copies = built("a cache whose length grows")[1]["pipeline"].body.find(ops.CopyIn)
    assert {copy.tensor.hint for copy in copies if not copy.pipeline.op.ring} == {"q"}


def test_a_written_scalar_needs_no_loop_of_its_own():
    outlined = built("a cache whose length grows")[1]["outline"]
    assert [op.result.hint for op in outlined.body.find(ops.Temporary)] == ["q"]


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        (lambda op: isinstance(op, ops.Fence) and op.kind == "global", "missing proxy fence"),
        (lambda op: isinstance(op, ops.WaitGroup) and op.written, "may not have ended"),
    ],
)
def test_the_emulator_misses_each_fence(dropped, message):
    case, programs = built("unlike entries wrap round")
    program = clone_program(programs["unroll"])
    for block in blocks_in(program.body):
        block.ops = [op for op in block.ops if not dropped(op)]
    with pytest.raises(EmulationError, match=message):
        run(case, program)


@wl.kernel
def two_products(x: T, w: T, y: T):
    inner = wl.temporary(x.shape, x.dtype)
    for m, n in wl.parallel(*x.shape):
        inner[m, n] = linear(x, w, m, n, 0)
    for m, n in wl.parallel(*y.shape):
        y[m, n] = linear(inner, w, m, n, 1)


def test_large_products_keep_their_stages_and_tma_stores():
    x, w = wl.spec((2048, 2048), wl.bfloat16), wl.spec((2, 2048, 2048), wl.bfloat16)
    schedule = ONE.tile(m=128, n=256, k=64)
    body = stages(two_products, x, w, x, schedule=schedule)["allocate-shared"].body
    assert [op.ring.pages // op.pages for op in body.find(ops.Pipeline)] == [4, 4]
    assert len({op.staging.op.offset for op in body.find(ops.CopyOut)}) == 1
    assert {op.tensor.hint for op in body.find(ops.CopyOut)} == {"inner", "y"}


def test_short_loops_that_wait_for_the_ring_stay_rolled():
    @wl.kernel
    def fixed_depth(x: T, w: T, y: T):
        for _ in range(y.shape[0]):
            for m, n in wl.parallel(*y.shape):
                acc = wl.zeros((m, n), wl.float32)
                for k in wl.serial(256):
                    acc += wl.dot(x[m, k], w[n, k], k)
                y[m, n] += acc

    x, y = wl.spec((256, 256), wl.bfloat16), wl.spec((256, 256), wl.float32)
    programs = stages(fixed_depth, x, x, y, schedule=ONE.tile(m=64, n=64, k=64))
    assert len(programs["unroll"].body.find(ops.Wgmma)) == 64 // 16
