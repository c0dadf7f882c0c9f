"""Long `range` loops run in strips, and give what they give step by step, bit for bit."""

import copy
from itertools import takewhile

import numpy as np
import pytest

import warploom as wl
from warploom import emulator, passes
from warploom.ir import ops, to_text
from warploom.ir.parser import parse
from warploom.passes.schedule import strip_tiles

from .harness import BF16, DEFAULT, chosen, integers, normal, stages, traced


@wl.kernel
def gated(y: wl.Tensor, x: wl.Tensor, g: wl.Tensor):
    for b, d in wl.parallel(x.shape[0], x.shape[2]):
        h = wl.zeros((b, d))
        for t in range(x.shape[1]):
            h = g[b, t, d].astype(wl.float32) * h + x[b, t, d]
            y[b, t, d] = h


@wl.kernel
def backwards(y: wl.Tensor, x: wl.Tensor, first: wl.Tensor):
    for n in wl.parallel(x.shape[0]):
        h = wl.zeros((n,))
        for t in range(x.shape[1] - 1, -1, -1):
            h = wl.maximum(h - 1, x[n, t]) + x[n, t + 1]
            y[n, t] = h
        first[n] = h


@wl.kernel
def in_place(x: wl.Tensor, decay: wl.Tensor, start: int, stop: int):
    for n in wl.parallel(x.shape[1]):
        h = wl.zeros((n,))
        for t in range(start, stop, 2):
            h = h * decay[t] + x[t, n]
            x[t, n] = h


@wl.kernel
def feeds_back(y: wl.Tensor, x: wl.Tensor):
    for n in wl.parallel(x.shape[1]):
        for t in range(2, x.shape[0] - 3):
            y[t, n] = y[t - 1, n] - y[t - 2, n] + x[t, n]


@wl.kernel
def ragged(y: wl.Tensor, x: wl.Tensor, lengths: wl.Tensor, tokens: wl.Tensor):
    for n in wl.parallel(x.shape[1]):
        h, before = wl.zeros((n,)), wl.zeros((n,))
        for t in range(x.shape[0]):
            live = t < lengths[n]
            h, before = before + wl.load(x, (t, n), where=live) + x[tokens[t], n], h
            wl.store(y, (t, n), h, where=live)


@wl.kernel
def state_space(y: wl.Tensor, x: wl.Tensor, c: wl.Tensor):
    n = wl.whole(c.shape[1])
    for d in wl.parallel(x.shape[1]):
        h = wl.zeros((d, n))
        for t in range(x.shape[0]):
            h = wl.maximum(h - 1, x[t, d] * c[t, n])
            y[t, d] = wl.max(h, n)


@wl.kernel
def in_a_grid(y: wl.Tensor, x: wl.Tensor):
    for n in wl.grid(x.shape[0]):
        h = 0.0
        for t in range(x.shape[1]):
            h = wl.maximum(h + x[n, t], 0)
            y[n, t] = h


def small(*shape, dtype=np.float32):
    """Numbers whose sums and products are exact, however they are fused."""
    return (integers(3, *shape) - 1).astype(dtype)


def cases(t):
    """Kernels and their arguments, for about `t` steps. That is a multiple of 16."""

    def three(*shape):
        return (np.roll(small(*shape, dtype=BF16), n) for n in range(3))

    return {
        "gated": (gated, *three(2, t - 2, 48)),
        "odd rows": (gated, *three(1, t - 3, 37)),
        "backwards": (backwards, normal(40, t), small(40, t), normal(40)),
        "odd backwards": (backwards, normal(5, t - 5), small(5, t - 5), normal(5)),
        "in place": (in_place, small(2 * t, 24), small(2 * t), 3, 2 * t - 8),
        "feeds back": (feeds_back, small(t, 40), np.roll(small(t, 40), 1)),
        "ragged": (ragged, normal(t, 32), small(t, 32), integers(t, 32), integers(t, t)),
        "grid": (in_a_grid, normal(50, t - 4), small(50, t - 4)),
        "state space": (state_space, normal(t - 1, 12), small(t - 1, 12), small(t, 4)),
    }


SHORT, LONG = cases(16), cases(272)


def after(program, arguments):
    arguments = copy.deepcopy(arguments)
    emulator.run(program, arguments)
    return arguments


def assert_same(got, right):
    for a, b in zip(got, right, strict=True):
        np.testing.assert_array_equal(np.asarray(a, np.float64), np.asarray(b, np.float64))


@pytest.mark.parametrize("name", SHORT)
def test_strips_give_what_steps_give(name, monkeypatch):
    monkeypatch.setattr(strip_tiles, "_STEPS", (4,))
    monkeypatch.setattr(strip_tiles, "_FEWEST_TRIPS", 8)
    kernel, *arguments = SHORT[name]
    found = stages(kernel, *arguments)
    assert found["strip-mine"].body.find(ops.Extract)
    right = after(found["trace"], arguments)
    for program in parse(to_text(found["strip-mine"])), found["unroll"]:
        assert_same(after(program, arguments), right)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LONG)
def test_strips_give_what_steps_give_on_a_gpu(name):
    torch = pytest.importorskip("torch")
    kernel, *arguments = LONG[name]
    right = after(traced(kernel, *arguments)[0], arguments)

    def moved(x):
        if x.dtype == BF16:
            return torch.tensor(x.astype(np.float32), device="cuda").bfloat16()
        return torch.tensor(x, device="cuda")

    tensors = [moved(x) if isinstance(x, np.ndarray) else x for x in arguments]
    kernel(*tensors)
    assert_same([x.double().cpu() if torch.is_tensor(x) else x for x in tensors], right)


def before_lowering(kernel, *arguments, **options):
    program, context = traced(kernel, *arguments, **options)
    passes.run(program, context, [*takewhile(lambda step: step.folder != "lower", passes.PASSES)])
    return program


def test_steps_reduce_without_barriers_of_their_own():
    shapes = (2048, 4096), (2048, 4096), (2048, 16)
    program = before_lowering(state_space, *(wl.spec(shape, "float32") for shape in shapes))
    assert len(program.body.find(ops.Reduce)) > len(program.body.find(ops.Barrier))


def test_a_strip_moves_as_pipelined_vectors():
    found = before_lowering(gated, *[wl.spec((8, 2048, 2048), "bfloat16")] * 3)
    moves = found.body.find(ops.CopyIn) + found.body.find(ops.Store)
    assert {op.vector for op in moves} == {("d", 8)}
    assert not found.body.find(ops.Load)


def test_a_backward_walk_along_memory_stores_vectors():
    shapes = (8192, 4096), (8192, 4096), (8192,)
    found = before_lowering(backwards, *(wl.spec(shape, "float32") for shape in shapes))
    assert found.body.find(ops.Store)[0].vector == ("_strip", 4)


@pytest.mark.parametrize("shape", [(8, 20, 2048), (256, 2048, 2048)])
def test_short_or_wide_loops_keep_their_steps(shape):
    assert not chosen(gated, *[wl.spec(shape, "bfloat16")] * 3).body.find(ops.Extract)


def test_strips_shrink_to_fit_the_schedule():
    arguments = [wl.spec((8, 2048, 2048), "float32")] * 3
    program = before_lowering(gated, *arguments, schedule=DEFAULT.tile(d=256).stages(16))
    assert {len(op.tiles) for op in program.body.find(ops.Stack)} == {4}
