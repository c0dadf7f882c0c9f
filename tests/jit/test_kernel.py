"""Calling and compiling kernels where there is no GPU."""

import numpy as np
import pytest

import warploom as wl
from warploom import passes
from warploom.ir.parser import parse
from warploom.jit import EmulationWarning, emulation

from ..runtime.stand_in import Producer, aligned
from . import examples

pytestmark = pytest.mark.usefixtures("emulated")
VECTOR = wl.spec((64,), wl.float32)
FACTOR = 2


def counting(*shape):
    array = aligned(shape)
    array.flat = np.arange(array.size)
    return array


def test_host_arrays_run_on_the_emulator_with_one_notice_and_no_tools(steps, monkeypatch):
    monkeypatch.setattr(emulation, "_announced", False)
    monkeypatch.setenv("WARPLOOM_PTXAS", "no-such-ptxas")
    kernel, x, y = wl.kernel(examples.affine), counting(40), aligned(40)
    with pytest.warns(EmulationWarning, match="WARPLOOM_EMULATE") as notices:
        kernel(x, y, 2)
        np.testing.assert_array_equal(y, 2 * x)
        kernel(x, bias=0.5, scale=np.float32(3), y=Producer(y), shift=np.int8(-1))
        np.testing.assert_array_equal(y, 3 * x - 0.5)
    assert [notice.filename for notice in notices] == [__file__]
    assert "build" not in steps


@pytest.mark.parametrize(
    "part", [np.s_[:1], np.s_[:257], np.s_[1:], np.s_[::2], np.s_[::-1], np.s_[:0]], ids=str
)
def test_views_run_in_place(part):
    a, c, expected = counting(300), counting(300), counting(300)
    wl.kernel(examples.add)(a[part], np.broadcast_to(np.float32(7), a[part].shape), c[part])
    expected[part] += 7
    np.testing.assert_array_equal(c, expected)


def test_pytorch_s_cpu_tensors_run_in_place():
    torch = pytest.importorskip("torch")
    a = torch.arange(24.0, dtype=torch.bfloat16, requires_grad=True)
    c = torch.zeros(24, dtype=torch.bfloat16)
    wl.kernel(examples.add)(a, a, c)
    assert torch.equal(c, a + a)


def test_new_extents_and_read_only_overlaps_reuse_the_code(steps):
    kernel = wl.kernel(examples.add).with_schedule(examples.FIXED)
    for size, same in ((512, False), (768, False), (1024, True)):
        a, c = counting(size), aligned(size)
        kernel(a, a if same else counting(size), c)
        np.testing.assert_array_equal(c, 2 * a)
    assert (steps["trace"], steps["lower"]) == (1, 1)
    kernel(a, a, a)
    np.testing.assert_array_equal(a, c)
    assert (steps["trace"], steps["lower"]) == (2, 2)


def test_a_new_whole_extent_needs_a_new_trace(steps):
    kernel = wl.kernel(examples.row_sums)
    for rows, columns in ((16, 16), (16, 32), (32, 16)):
        x, y = counting(rows, columns), aligned(rows)
        kernel(x, y)
        np.testing.assert_array_equal(y, x.sum(1))
    assert steps["trace"] == 2


def test_constants_make_new_code_and_other_scalars_do_not(steps):
    kernel, x, y = wl.kernel(examples.affine), counting(16), aligned(16)
    for scale, shift in ((1.0, 1), (2.5, 2)):
        kernel(x, y, scale, shift, bias=1)
    assert (steps["trace"], steps["lower"]) == (1, 1)
    kernel(x, y, 1.0, bias=1.0)
    kernel(x, y, 1.0, bias=True)
    assert steps["trace"] == 3


def test_a_changed_global_reaches_the_kernel_but_not_code_that_was_compiled(monkeypatch):
    @wl.kernel
    def scaled(x: wl.Tensor, y: wl.Tensor) -> None:
        for i in wl.parallel(x.shape[0]):
            y[i] = x[i] * FACTOR

    x, y = counting(16), aligned(16)
    built = scaled.compile(x, y)
    monkeypatch.setitem(globals(), "FACTOR", 5)
    scaled(x, y)
    np.testing.assert_array_equal(y, 5 * x)
    built.emulate(x, y)
    np.testing.assert_array_equal(y, 2 * x)


def test_a_compiled_kernel_shows_all_its_stages(steps):
    built = wl.kernel(examples.reverse).compile(VECTOR, y=VECTOR)
    assert (built.target.name, built.outputs, built.notices) == ("sm_90a", ("y",), ())
    assert built.binary.startswith(b"\x7fELF")
    assert len(built.launches) == 2 and built.resources == built.launches[0]
    names = [step.name for step in passes.PASSES]
    assert list(built.stages) == ["source", "tile-ir", *names, "llvm", "ptx", "sass"]
    runs = steps["other"]
    assert built.stages["source"].startswith("def reverse(")
    assert f".entry {built.resources.name}" in built.stages["ptx"]
    assert "EXIT" in built.stages["sass"]
    assert steps["other"] == runs
    assert [parse(built.stages[name]).level for name in ("tile-ir", names[-1])] == [
        "tiles",
        "threads",
    ]
    with pytest.raises(KeyError, match="no stage 'hsaco'"):
        built.stages["hsaco"]


@pytest.mark.parametrize("stage", [None, "tile-ir", "tile"])
def test_any_ir_stage_can_be_emulated_on_other_extents(stage):
    built = wl.kernel(examples.reverse).compile(VECTOR, VECTOR, target="sm_80")
    x, y = counting(160), aligned(160)
    built.emulate(x, y, stage=stage)
    np.testing.assert_array_equal(y, 2 * x[::-1])


SHARED = aligned(64)


@pytest.mark.parametrize(
    ("x", "y", "bias", "message"),
    [
        (aligned(64, np.int32), aligned(64), 0, "x is int32 of rank 1, but .* for float32"),
        (aligned(63), aligned(63), 0, "x has size 63 along dimension 0, .* a multiple of 16"),
        (aligned(64), aligned(128)[::2], 0, "y has stride 2 along dimension 0, .* for 1"),
        (aligned(65)[1:], aligned(64), 0, "x is aligned to 4 bytes, but the code is for 16"),
        (aligned(0), aligned(0), 0, "x is empty"),
        (SHARED, SHARED, 0, "x does not overlap the other arguments in the way"),
        (aligned(64), aligned(64), 0.0, "bias is 0.0, but the code is for another value"),
        (aligned(64), aligned(32), 0, r"y.shape\[0\] is 32"),
    ],
)
def test_compiled_code_refuses_arguments_that_break_its_facts(x, y, bias, message):
    built = wl.kernel(examples.affine).compile(VECTOR, VECTOR, 1.0)
    with pytest.raises(wl.ArgumentError, match=message):
        built.emulate(x, y, 1.0, bias=bias)


def test_compiled_code_refuses_other_whole_extents_unknown_stages_and_a_missing_gpu():
    x, y = aligned((4, 16)), aligned(4)
    built = wl.kernel(examples.row_sums).compile(x, y)
    with pytest.raises(wl.ArgumentError, match=r"x.shape\[1\] is 32, but the code is for 16"):
        built.emulate(aligned((4, 32)), y)
    with pytest.raises(wl.ArgumentError, match="'ptx' is no stage of the IR"):
        built.emulate(x, y, stage="ptx")
    with pytest.raises(wl.NoDeviceError, match="needs a GPU"):
        built(x, y)


def test_the_emulator_refuses_a_grid_that_a_gpu_would():
    @wl.kernel
    def mark(x: wl.Tensor, count: int) -> None:
        for i in wl.grid(count):
            x[i] = 1

    with pytest.raises(wl.LimitError, match="blocks a grid"):
        mark(aligned(4), 2**50)
