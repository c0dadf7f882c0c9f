"""Mistakes planted in compiled kernels, each of which the emulator must catch."""

import numpy as np
import pytest

import warploom as wl
from warploom import emulator
from warploom.errors import EmulationError
from warploom.ir import ops
from warploom.ir.rewrite import blocks_in
from warploom.kernels.catalog import KERNELS

from .cases import gemm
from .harness import BF16, normal, stages, wide

HOPPER = wl.Schedule().tile(m=128, n=128, k=64).stages(2)


def product():
    a, b = normal(128, 384, dtype=BF16), normal(384, 128, dtype=BF16)
    return a, b, np.zeros((128, 128), np.float32)


def compiled(kernel, arguments, **options):
    """The final program, once it is seen to run clean."""
    program = stages(kernel, *arguments, **options)["unroll"]
    emulator.run(program, arguments)
    return program


def remove(program, doomed):
    assert doomed
    for block in blocks_in(program.body):
        block.ops = [op for op in block.ops if op not in doomed]


def caught(program, arguments, pattern):
    with pytest.raises(EmulationError, match=pattern) as raised:
        emulator.run(program, arguments)
    return raised.value.location.excerpt()


def test_a_missing_barrier_in_a_reduction():
    arguments = normal(2, 4096), np.zeros((2, 4096), np.float32)
    program = compiled(KERNELS["softmax"], arguments)
    remove(program, program.body.find(ops.Barrier)[:1])
    assert "wl.max(row, n)" in caught(program, arguments, "race|uninitialised")


def test_a_missing_barrier_after_cp_async():
    program = compiled(gemm, product(), target="sm_80")
    remove(program, program.body.find(ops.Barrier))
    assert "wl.dot" in caught(program, product(), "race|uninitialised")


def test_a_buffer_released_before_its_multiply_ends():
    program = compiled(gemm, product(), schedule=HOPPER)
    (in_loop,) = (op for op in program.body.find(ops.Await) if op.pending)
    in_loop.pending += 1
    assert "wl.dot" in caught(program, product(), "refilled too early")


def test_a_multiply_that_does_not_wait_for_its_operands():
    program = compiled(gemm, product(), schedule=HOPPER)
    remove(program, program.body.find(ops.MbarrierWait)[:1])
    assert "wl.dot" in caught(program, product(), "race|uninitialised")


def test_a_missing_proxy_fence():
    program = compiled(gemm, product(), schedule=HOPPER)
    remove(program, [op for op in program.body.find(ops.Fence) if op.kind == "proxy"])
    assert "c[m, n] = acc" in caught(program, product(), "proxy fence")


def test_a_wrong_swizzle():
    a, b, c = product()
    program = compiled(gemm, (a, b, c), schedule=HOPPER.tile(k=32))
    np.testing.assert_allclose(c, wide(a) @ wide(b), atol=1e-3)
    (narrow,) = (op for op in program.body.find(ops.TensorMap) if op.swizzle == 64)
    narrow.swizzle = 0
    assert "wl.dot" in caught(program, (a, b, c), "wrong swizzle")


def test_a_release_that_never_comes():
    program = compiled(gemm, product(), schedule=HOPPER)
    remove(program, [op for op in program.body.find(ops.MbarrierArrive) if not op.bytes])
    assert "wl.dot" in caught(program, product(), "deadlock")
