"""The barriers and fences that go with a release, which the emulator cannot check."""

import numpy as np
import pytest

import warploom as wl
from warploom.ir import ops

from .cases import gemm
from .harness import BF16, normal, stages


@wl.kernel
def rows_then_flags(y: wl.Tensor, flags: wl.Tensor, order: wl.Const):
    n = wl.whole(y.shape[2])
    for b in wl.grid(y.shape[0]):
        for row in range(y.shape[1]):
            wl.atomic_exchange(flags, (b, row), 1, order=order)
            y[b, row, n] = 1


@pytest.mark.parametrize("order", ["relaxed", "release"])
def test_a_release_waits_for_the_stores_of_the_iteration_before(order):
    arguments = np.zeros((2, 8, 1024), np.float32), np.zeros((2, 8), np.int32), order
    (loop,) = stages(rows_then_flags, *arguments)["insert-barriers"].body.find(ops.For)
    steps = [op.name for op in loop.body.ops if isinstance(op, ops.Barrier | ops.Access)]
    assert steps == ["barrier"] * (order == "release") + ["atomic", "store"]


@pytest.mark.parametrize(("dtype", "fences"), [(BF16, 0), (np.float32, 1)])
def test_a_loader_fences_a_slot_that_threads_have_read(dtype, fences):
    arguments = normal(128, 256, dtype=dtype), normal(256, 128, dtype=dtype), normal(128, 128)
    schedule = wl.Schedule().tile(m=64, n=64, k=32).warps(4)
    program = stages(gemm, *arguments, schedule=schedule)["lower-to-threads"]
    (loop,) = (op for op in program.body.find(ops.For) if op.body.find(ops.TmaLoad))
    assert len(loop.body.find(ops.Fence)) == fences
