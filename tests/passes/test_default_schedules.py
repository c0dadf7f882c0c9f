"""What the compiler chooses where a schedule says nothing, and what ptxas makes of it."""

import numpy as np
import pytest

import warploom as wl
from warploom import passes
from warploom.ir import ops
from warploom.jit.arguments import Call
from warploom.jit.tuning.space import Space
from warploom.kernels.attention import attention_kernel
from warploom.kernels.gemm import gemm_kernel
from warploom.kernels.scan import scan_kernel
from warploom.passes.analysis.register_budget import register_split
from warploom.passes.schedule import prepare_operands
from warploom.targets import get_target

from .cases import added_to, with_relu
from .harness import BF16, Case, normal, wide

T, ANY = wl.Tensor, wl.Schedule()
HOPPER = get_target("sm_90a")


@pytest.mark.parametrize(
    ("warps", "crowded", "loader", "compute"),
    [
        (4, False, 255, 255),
        (8, False, 40, 232),
        (8, True, 24, 240),
        (12, False, 32, 160),
        (16, False, 32, 112),
    ],
)
def test_the_loader_gives_its_registers_to_the_warps_that_compute(warps, crowded, loader, compute):
    assert register_split(HOPPER, warps, crowded) == (loader, compute)


def forecast(kernel, *arguments, schedule=ANY):
    call = Call(kernel._source.parameters, arguments, specs=True)
    program = kernel._source.variant(call).traced.program
    return Space(program, passes.Context(HOPPER, schedule, call.sizes)).forecast(schedule)


def assert_clean(kernel, *arguments):
    built = kernel.compile(*arguments, target="sm_90a")
    assert [launch.spill_bytes for launch in built.launches] == [0]
    assert not built.notices
    return built


def halves(*shapes):
    return [wl.spec(shape, "bfloat16") for shape in shapes]


def attention_arguments(heads, length, size, causal):
    return *halves(*[(1, heads, length, size)] * 4), 0.1, causal


@pytest.mark.parametrize(
    ("m", "n", "k", "expected"),
    [
        (512, 512, 512, (64, 32, 4, 1)),
        (1024, 1024, 1024, (64, 128, 4, 1)),
        (4096, 4096, 4096, (128, 256, 8, 1)),
        (8192, 8192, 8192, (128, 192, 4, 2)),
        (128, 4096, 14336, (64, 64, 4, 1)),
    ],
)
def test_products_get_the_tiles_that_were_measured(m, n, k, expected):
    choice = forecast(gemm_kernel, *halves((m, k), (k, n), (m, n))).choice
    assert (choice.tiles["m"], choice.tiles["n"], choice.warps, choice.teams) == expected


@pytest.mark.parametrize(
    ("heads", "length", "size", "causal", "expected"),
    [
        (256, 1024, 64, False, (256, 64, 16)),
        (256, 1024, 64, True, (64, 64, 4)),
        (64, 4096, 64, False, (192, 128, 12)),
        (64, 4096, 64, True, (256, 64, 16)),
        (8, 8192, 64, True, (256, 64, 16)),
        (256, 1024, 128, True, (128, 128, 8)),
    ],
)
def test_attention_gets_the_tiles_that_were_measured(heads, length, size, causal, expected):
    choice = forecast(attention_kernel, *attention_arguments(heads, length, size, causal)).choice
    assert (choice.tiles["m"], choice.tiles["n"], choice.warps) == expected


@pytest.mark.parametrize(("heads", "size"), [(32, 64), (16, 256)])
def test_a_few_rounds_of_causal_tiles_go_out_in_pairs(heads, size):
    arguments = attention_arguments(heads, 2048, size, True)
    assert forecast(attention_kernel, *arguments).choice.persistent


@wl.kernel
def scaled_first(q: T, k: T, v: T, out: T, scale: float, causal: bool):
    """Attention that scales its scores before the softmax, and starts its maximum from -inf."""
    d, e = wl.whole(q.shape[3]), wl.whole(v.shape[3])
    for b, h, m in wl.parallel(q.shape[0], q.shape[1], q.shape[2]):
        top, total = wl.full((b, h, m), -wl.inf, wl.float32), wl.zeros((b, h, m))
        acc = wl.zeros((b, h, m, e))
        for n in wl.serial(m.stop if causal else k.shape[2]):
            s = wl.dot(q[b, h, m, d], k[b, h, n, d], d) * scale
            if causal:
                s = wl.where(wl.index(n) <= wl.index(m), s, -wl.inf)
            new_top = wl.maximum(top, wl.max(s, n))
            p, shrink = wl.exp2(s - new_top), wl.exp2(top - new_top)
            total = total * shrink + wl.sum(p, n)
            acc, top = acc * shrink + wl.dot(p.astype(v.dtype), v[b, h, n, e], n), new_top
        out[b, h, m, e] = acc / total


@pytest.mark.parametrize(
    ("kernel", "size", "causal"),
    [
        (attention_kernel, 40, False),
        (scaled_first, 72, True),
        (attention_kernel, 104, True),
        (attention_kernel, 136, False),
        (scaled_first, 176, True),
        (attention_kernel, 208, False),
        (scaled_first, 256, True),
    ],
    ids=lambda x: getattr(x, "__name__", None),
)
@pytest.mark.sampled
def test_attention_spills_nothing(kernel, size, causal):
    assert_clean(kernel, *attention_arguments(64, 4096, size, causal))


@pytest.mark.parametrize(("size", "spills"), [(64, False), (80, True)])
def test_the_estimate_agrees_with_the_pipeliner_on_both_sides_of_the_budget(size, spills):
    schedule = ANY.tile(m=256, n=64).warps(16)
    arguments = attention_arguments(64, 4096, size, True)
    foreseen = forecast(attention_kernel, *arguments, schedule=schedule)
    built = attention_kernel.with_schedule(schedule).compile(*arguments, target="sm_90a")
    assert foreseen.spills == spills
    # Short of registers, the pipeliner gives up the overlap, and with it the ping-pong.
    assert not built.resources.spill_bytes
    assert ("ping_pong" in built.stages["pipeline"]) != spills


@wl.kernel
def whole_groups(a: T, b: T, sa: T, sb: T, c: T):
    k = wl.whole(128)
    for m, n in wl.parallel(a.shape[0], b.shape[0]):
        acc = wl.zeros((m, n), wl.float32)
        for g in range(a.shape[1] // 128):
            part = wl.dot(a[m, g * 128 + k], b[n, g * 128 + k], k)
            acc += part.astype(wl.float32) * sa[m, g] * sb[n, g]
        c[m, n] = acc


@wl.kernel
def serial_groups(a: T, b: T, sa: T, sb: T, c: T):
    for m, n in wl.parallel(a.shape[0], b.shape[0]):
        acc = wl.zeros((m, n), wl.float32)
        for g in range(a.shape[1] // 128):
            part = wl.zeros((m, n), wl.int32)
            for k in wl.serial((g * 128, g * 128 + 128)):
                part += wl.dot(a[m, k], b[n, k], k)
            acc += part.astype(wl.float32) * sa[m, g] * sb[n // 128, g]
        c[m, n] = acc


@wl.kernel
def scaled_at_the_end(a: T, b: T, sa: T, sb: T, c: T):
    for m, n in wl.parallel(a.shape[0], b.shape[0]):
        acc = wl.zeros((m, n), wl.int32)
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[n, k], k)
        c[m, n] = acc.astype(wl.float32) * sa[m, 0] * sb[n, 0]


@pytest.mark.parametrize("kernel", [whole_groups, serial_groups, scaled_at_the_end])
def test_scaled_products_of_bytes_spill_nothing(kernel):
    matrix, scales = wl.spec((4096, 4096), "int8"), wl.spec((4096, 32), "float32")
    assert_clean(kernel, matrix, matrix, scales, scales, *halves((4096, 4096)))


def test_operands_that_no_engine_can_copy_spill_nothing(monkeypatch):
    monkeypatch.setattr(prepare_operands, "_LEAST_REUSE_TO_ALIGN", np.inf)
    a, b, c = np.empty((4096, 4095), BF16), np.empty((4096, 4095), BF16), *halves((4096, 4096))
    assert_clean(gemm_kernel, a, b.T, c)


@pytest.mark.parametrize(
    ("kernel", "outputs"),
    [(with_relu, 2), (added_to, 1), (gemm_kernel.with_schedule(ANY.stages(4)), 1)],
    ids=["two outputs", "an update", "given stages"],
)
def test_teams_do_not_depend_on_the_epilogue_or_the_stages(kernel, outputs):
    m, n, k = 16384, 3072, 768
    built = assert_clean(kernel, *halves((m, k), (k, n), *[(m, n)] * outputs))
    assert built.stages.program("allocate-shared").body.find(ops.Launch)[0].teams == 2


@pytest.mark.parametrize("kernel", [with_relu, added_to])
def test_teams_give_the_right_results_with_those_epilogues(kernel):
    a, b, c = normal(320, 128, dtype=BF16), normal(128, 128, dtype=BF16), normal(320, 128)
    right = wide(a) @ wide(b)
    arguments, results = (a, b, c), {2: c + right}
    if kernel is with_relu:
        arguments, results = (a, b, c, c.copy()), {2: right, 3: np.maximum(right, 0)}
    schedule = ANY.tile(m=64, n=64).teams(2)
    case = Case(kernel, arguments, results, (schedule,))
    assert "next_team" in case.check_every_stage(schedule, "sm_90a")["allocate-shared"]


def test_a_tile_leaves_room_for_the_stages_that_are_asked_for():
    built = gemm_kernel.with_schedule(ANY.stages(6)).compile(
        *halves(*[(4096, 4096)] * 3), target="sm_90a"
    )
    assert built.resources.shared_bytes <= HOPPER.shared_per_block


def test_the_tuner_can_weigh_tiles_of_a_scan_that_no_block_could_hold():
    arguments = [wl.spec((10**6,), "float32")] * 2
    call = Call(scan_kernel._source.parameters, arguments, specs=True)
    program = scan_kernel._source.variant(call).traced.program
    space = Space(program, passes.Context(HOPPER, ANY, call.sizes))
    seeds = space.seeds()
    assert seeds
    assert all(space.cost(x) > 0 for seed in seeds[:3] for x in space.neighbours(seed))
