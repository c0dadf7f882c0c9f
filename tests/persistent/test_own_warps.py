"""Each loop of a cooperative launch runs on as many of the block's warps as suit it."""

import numpy as np
import pytest

import warploom as wl
from tests.passes.harness import BF16, Case, chosen, normal, stages, wide
from warploom import emulator
from warploom.errors import IRError
from warploom.ir import ops
from warploom.ir.verifier import verify
from warploom.passes.analysis.loop_info import outer_loops

ONE_LAUNCH = wl.Schedule().persistent()


@wl.kernel
def tall_and_small(a: wl.Tensor, b: wl.Tensor, u: wl.Tensor, c: wl.Tensor, d: wl.Tensor):
    for step in range(b.shape[0]):
        for m, n in wl.parallel(*c.shape):
            wide_sum = wl.zeros((m, n))
            for k in wl.serial(a.shape[1]):
                wide_sum += wl.dot(a[m, k], b[step, k, n], k)
            c[m, n] = wide_sum
        for i, j in wl.parallel(u.shape[0], c.shape[1]):
            small_sum = wl.zeros((i, j))
            for r in wl.serial(u.shape[1]):
                small_sum += wl.dot(u[i, r], c[r, j], r)
            d[step, i, j] = small_sum


def mixed_case():
    a, b, u = (
        normal(128, 64, dtype=BF16),
        normal(2, 64, 64, dtype=BF16),
        normal(80, 128, dtype=BF16),
    )
    c, d = np.zeros((128, 64), BF16), np.zeros((2, 80, 64), np.float32)
    return Case(tall_and_small, (a, b, u, c, d), {4: wide(u) @ (wide(a) @ wide(b))}, tolerance=1e-2)


SIZED = ONE_LAUNCH.tile(m=128, n=64, i=64, j=64)


def test_a_smaller_loop_leaves_the_other_warps_out():
    case = mixed_case()
    found = stages(tall_and_small, *case.arguments, schedule=SIZED)
    assert [loop.warps for loop in outer_loops(found["tile"])] == [8, 4]
    (branch,) = (op for op in found["pipeline"].body.find(ops.If) if op.warps)
    assert branch.otherwise.find(ops.Release)
    for stage in "distribute", "insert-barriers", "unroll":
        case.check(lambda arguments, stage=stage: emulator.run(found[stage], arguments), stage)
    branch.warps = 2
    with pytest.raises(IRError, match="spans 4 warps"):
        verify(found["pipeline"])


@pytest.mark.parametrize(
    ("schedule", "target", "warps"),
    [(SIZED.warps(4), "sm_90a", 4), (SIZED.persistent(dynamic=True), "sm_90a", 8)],
)
def test_all_loops_have_the_same_warps(schedule, target, warps):
    program = chosen(tall_and_small, *mixed_case().arguments, schedule=schedule, target=target)
    assert {loop.warps for loop in outer_loops(program)} == {warps}


def test_loops_that_load_by_cp_async_each_have_their_own_stages():
    specs = [wl.spec(x.shape, x.dtype) for x in mixed_case().arguments]
    schedule = ONE_LAUNCH.tile(m=128, n=128, k=64, i=64, j=64, r=32)
    for said, slots in (schedule, [2, 4]), (schedule.stages(3), [3, 3]):
        program = stages(tall_and_small, *specs, schedule=said, target="sm_80")["pipeline"]
        assert [op.slots for op in program.body.find(ops.Pipeline)] == slots


def test_the_indices_of_a_decoders_loops_do_not_crowd_out_its_tiles():
    model = pytest.importorskip("benchmarks.workloads.model")
    layers, width, hidden, cache = 4, 1536, 8960, (4, 2, 1024, 128)
    matrices = (2048, width), (width, width), (hidden, width), (hidden, width), (width, hidden)
    shapes = (width,), (9, width), *((layers, *x) for x in matrices), (4096, width), cache, cache
    specs = [*(wl.spec(x, wl.bfloat16) for x in shapes), wl.spec((4096,), wl.float32)]
    built = model.step.with_schedule(ONE_LAUNCH).compile(*specs, 128, 6, target="sm_90a")
    assert built.resources.spill_bytes == 0
