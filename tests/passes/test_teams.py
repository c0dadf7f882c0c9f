"""Teams of warps that take a block's tiles in turn."""

import numpy as np
import pytest

import warploom as wl
from warploom import emulator
from warploom.errors import EmulationError
from warploom.ir import ops
from warploom.ir.rewrite import blocks_in

from .cases import gemm, product
from .harness import BF16, Case, normal, stages, wide

T = wl.Tensor
TEAMS = wl.Schedule().tile(m=64, n=64, k=64).teams(2)


@wl.kernel
def centred(a: T, b: T, c: T):
    m = wl.whole(a.shape[1])
    for h, n in wl.parallel(a.shape[0], b.shape[1]):
        acc = wl.zeros((h, m, n), wl.float32)
        for k in wl.serial(a.shape[2]):
            acc += wl.dot(a[h, m, k], b[k, n], k)
        c[h, m, n] = acc - wl.sum(acc, m) / a.shape[1]


@wl.kernel
def ragged(a: T, b: T, depths: T, c: T):
    for g in wl.grid(a.shape[0]):
        for m, n in wl.parallel(a.shape[1], b.shape[1]):
            acc = wl.zeros((m, n), wl.float32)
            for k in wl.serial(depths[g]):
                acc += wl.dot(a[g, m, k], b[k, n], k)
            c[g, m, n] = acc


def sums_in_shared_memory():
    a, b = normal(7, 64, 128, dtype=BF16), normal(128, 64, dtype=BF16)
    right = wide(a) @ wide(b)
    right -= right.mean(1, keepdims=True)
    arguments = a, b, np.zeros(right.shape, np.float32)
    return Case(centred, arguments, {2: right}, (wl.Schedule().tile(h=1, n=64).teams(2),))


def loops_of_any_length():
    a, b = normal(5, 192, 256, dtype=BF16), normal(256, 64, dtype=BF16)
    depths = np.array([256, 0, 64, 0, 192], np.int32)
    right = np.stack([wide(a[g, :, :k]) @ wide(b[:k]) for g, k in enumerate(depths)])
    arguments = a, b, depths, np.zeros(right.shape, np.float32)
    return Case(ragged, arguments, {3: right}, (TEAMS.stages(3),))


CASES = {
    "one tile": lambda: product(64, 64, 128, TEAMS),
    "an odd number of tiles": lambda: product(300, 184, 200, TEAMS.stages(3)),
    "three teams": lambda: product(320, 192, 128, TEAMS.teams(3).stages(1)),
    "in clusters": lambda: product(384, 192, 192, TEAMS.cluster(m=2)),
    "two warpgroups each": lambda: product(384, 128, 128, TEAMS.tile(m=128).warps(8)),
    "one operand without TMA": lambda: product(192, 128, 129, TEAMS),
    "the default tile": lambda: product(256, 256, 128, wl.Schedule().teams(2)),
    "sums in shared memory": sums_in_shared_memory,
    "loops of any length": loops_of_any_length,
}
each_case = pytest.mark.parametrize("name", CASES)


@each_case
@pytest.mark.sampled
def test_on_the_emulator(name):
    case = CASES[name]()
    (schedule,) = case.schedules
    assert "next_team" in case.check_every_stage(schedule, "sm_90a")["pipeline"]
    built = case.kernel.with_schedule(schedule).compile(*case.arguments, target="sm_90a")
    assert not built.notices


@pytest.mark.gpu
@each_case
def test_on_the_gpu(name):
    case = CASES[name]()
    kernel = case.kernel.with_schedule(*case.schedules)
    case.check(lambda arguments: kernel(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("teams", [2, 3])
def test_many_tiles_on_the_gpu(teams):
    case = product(2176, 2112, 320)
    case.check(lambda arguments: gemm.with_schedule(TEAMS.teams(teams))(*arguments))


@pytest.mark.parametrize(
    ("target", "schedule"),
    [
        ("sm_80", TEAMS),
        ("sm_90a", TEAMS.persistent(False)),
        ("sm_90a", TEAMS.persistent(dynamic=True)),
        ("sm_90a", TEAMS.stream_k()),
    ],
)
def test_a_launch_that_cannot_have_teams_keeps_one(target, schedule):
    case = product(192, 128, 128)
    built = gemm.with_schedule(schedule).compile(*case.arguments, target=target)
    assert built.resources.threads <= 5 * 32
    case.check(lambda arguments: built.emulate(*arguments))


def test_the_emulator_catches_teams_that_do_not_wait_their_turn():
    arguments = product(320, 64, 256).arguments
    program = stages(gemm, *arguments, schedule=TEAMS)["unroll"]
    for block in blocks_in(program.body):
        block.ops = [op for op in block.ops if not (isinstance(op, ops.Barrier) and op.threads)]
    with pytest.raises(EmulationError, match=r"race|uninitialised"):
        emulator.run(program, arguments)


@pytest.mark.parametrize(
    ("m", "n", "k", "schedule", "teams"),
    [
        (16384, 3072, 768, wl.Schedule(), 2),
        (16384, 3072, 768, wl.Schedule().teams(1), 1),
        (16384, 3072, 768, wl.Schedule().warps(8), 1),
        (16384, 3072, 769, wl.Schedule(), 2),
        (4096, 4096, 4096, wl.Schedule(), 1),
        (1024, 1024, 256, wl.Schedule(), 1),
    ],
)
def test_many_short_tiles_get_teams_by_default(m, n, k, schedule, teams):
    specs = (wl.spec(shape, "bfloat16") for shape in ((m, k), (k, n), (m, n)))
    built = gemm.with_schedule(schedule).compile(*specs, target="sm_90a")
    launch = built.stages.program("pipeline").body.find(ops.Launch)[-1]
    assert launch.teams == teams
    assert not built.notices
    assert teams == 1 or not built.launches[-1].spill_bytes


@wl.kernel
def gated(a: T, b: T, gate: T, c: T):
    for m, n in wl.parallel(a.shape[0], b.shape[1]):
        acc = wl.zeros((m, n), wl.float32)
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k)
        c[m, n] = gate[m, n] * wl.erf(acc)


@pytest.mark.parametrize("teams", [1, 2])
def test_a_long_epilogue_is_worked_out_piece_by_piece_and_spills_nothing(teams):
    specs = [wl.spec((4096, 4096), "bfloat16")] * 4
    built = gated.with_schedule(wl.Schedule().teams(teams)).compile(*specs, target="sm_90a")
    assert not built.resources.spill_bytes
