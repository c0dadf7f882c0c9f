"""Tracing Warploom's own kernels: on the emulator, against the stand-in driver and on a GPU."""

import ctypes

import ml_dtypes
import numpy as np
import pytest

import warploom as wl
from warploom import emulator, trace
from warploom.errors import NoDeviceError
from warploom.ir import ops, to_text
from warploom.ir.parser import parse
from warploom.ir.rewrite import parameters
from warploom.ir.verifier import verify
from warploom.kernels.catalog import KERNELS


@wl.kernel
def twice(x: wl.Tensor, y: wl.Tensor) -> None:
    for _ in range(2):
        for i in wl.parallel(x.shape[0]):
            y[i] = y[i] + x[i]


@wl.kernel
def double(x: wl.Tensor, y: wl.Tensor) -> None:
    for i in wl.parallel(x.shape[0]):
        y[i] = 2 * x[i]


def built_with_tiles_of_128(kernel, target=None):
    x, y = np.arange(640, dtype=np.float32), np.zeros(640, np.float32)
    return kernel.with_schedule(wl.Schedule().tile(i=128)).compile(x, y, target=target), x, y


def test_every_block_writes_its_row_and_the_results_stand():
    built, x, y = built_with_tiles_of_128(double, "sm_90a")
    program, records = built._instrumented.program, np.zeros(3 * 7, np.int64)
    verify(program)
    assert to_text(parse(to_text(program))) == to_text(program)
    emulator.run(program, [x, y, records, 2])
    np.testing.assert_array_equal(y, 2 * x)
    starts, ends, _ = records.reshape(-1, 3).T
    assert not starts[:2].any()
    assert (starts[2:] > 0).all()
    assert (ends[2:] > starts[2:]).all()
    assert "global_time" not in to_text(built._code.program)


def test_tracing_leaves_the_pipelined_gemm_as_it_was():
    square = wl.spec((4096, 4096), wl.bfloat16)
    built = KERNELS["gemm"].compile(square, square, square, target="sm_90a")
    binary = built._instrumented.binary
    assert binary.assembly.count("%globaltimer") == 2
    assert (binary.notices, binary.kernels) == ((), built.launches)


def test_each_launch_of_a_host_loop_gets_rows_of_its_own(driver):
    built, x, y = built_with_tiles_of_128(twice)
    names = [
        value.hint for value in parameters(built._instrumented.program.body.find(ops.Launch)[0])
    ]
    driver.expect = [ctypes.c_int32] * len(names)
    for name in ("block_records", "first_row"):
        driver.expect[names.index(name)] = ctypes.c_int64

    def kernel(*values):
        address, first = (values[names.index(name)] for name in ("block_records", "first_row"))
        table = np.ctypeslib.as_array((ctypes.c_int64 * 30).from_address(address)).reshape(-1, 3)
        table[first : first + 5] = [(9000 + 100 * first, 9050 + 100 * first, n) for n in range(5)]

    driver.kernel = kernel
    first, second = built.trace(x, y).kernels
    assert (first.starts.tolist(), second.ends.tolist()) == ([0] * 5, [550e-9] * 5)
    assert (second.sms.tolist(), second.resident) == ([0, 1, 2, 3, 4], 228)
    assert driver["allocations"] == 0


def test_a_trace_needs_a_gpu(monkeypatch):
    monkeypatch.setenv("WARPLOOM_EMULATE", "1")
    built, x, y = built_with_tiles_of_128(double)
    with pytest.raises(NoDeviceError, match="a trace needs a GPU"):
        built.trace(x, y)


@pytest.mark.gpu(alone=True)
@pytest.mark.parametrize("detail", [False, True])
def test_a_traced_gemm_gives_the_same_result_and_plausible_times(detail):
    a = np.random.default_rng(0).standard_normal((2048, 2048)).astype(ml_dtypes.bfloat16)
    plain, traced = np.zeros_like(a), np.zeros_like(a)
    built = KERNELS["gemm"].compile(a, a, plain)
    built(a, a, plain)
    recorded = built.trace(a, a, traced, detail=detail)
    np.testing.assert_array_equal(plain.view(np.uint16), traced.view(np.uint16))
    (kernel,), (summary,) = recorded.kernels, trace.summarise(recorded)
    assert (kernel.ends > kernel.starts).all()
    assert summary.multiprocessors_used > recorded.multiprocessors // 2
    if not detail:
        assert kernel.detail is None
        return
    (breakdown,) = trace.break_down(recorded)
    assert (breakdown.recorded, breakdown.cut_short) == (breakdown.blocks, 0)
    role, loop = (
        next(x for x in breakdown.shares if x.site.what == what)
        for what in ("compute", "loop over k")
    )
    assert role.mean / 2 < loop.mean < role.mean
    assert recorded.overhead is not None
