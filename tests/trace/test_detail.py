"""Traces in detail: recorded on the emulator, against the stand-in driver and on a GPU."""

import ctypes

import ml_dtypes
import numpy as np
import pytest

import warploom as wl
from warploom import emulator, trace
from warploom.ir import to_text
from warploom.ir.parser import parse
from warploom.ir.verifier import verify
from warploom.jit import detail as tracing
from warploom.kernels.catalog import KERNELS
from warploom.runtime.plan import Plan
from warploom.trace import tracks


@wl.kernel
def product(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor) -> None:
    for m, n in wl.parallel(*c.shape):
        acc = wl.zeros((m, n))
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k)
        c[m, n] = acc


@wl.kernel
def phases(x: wl.Tensor, y: wl.Tensor) -> None:
    for sweep in range(3):
        for i in wl.parallel(x.shape[0]):
            y[i] = x[x.shape[0] - 1 - i] + sweep
        for j in wl.parallel(x.shape[0]):
            x[j] = y[x.shape[0] - 1 - j]


def line_of(kernel, offset):
    return kernel._source.function.__code__.co_firstlineno + offset


def emulated(built, arrays, blocks):
    """The trace of a kernel's one launch, whose clock ticks with each write to global memory."""
    code = built._detailed
    (legend,), rows = code.legends.values(), np.zeros(3 * blocks, np.int64)
    (region,), size = tracks.lay_out([(legend, blocks)])
    records = np.zeros(size, np.uint64)
    emulator.run(code.program, [*arrays, records, *region, rows, 0], resident=blocks)
    times = rows.reshape(-1, 3)[:, :2]
    detail = tracks.read_detail(records, legend, region, times, 0)
    run = trace.KernelRun(
        "k", 128, 0, (0, 0, 0), *(times / 1e9).T, np.arange(blocks), detail=detail
    )
    return trace.Trace("k", "k", blocks, (trace.Iteration((0, 0), (0, 1), (1, 1), (run,)),))


def outline(recorded):
    (breakdown,) = trace.break_down(recorded)
    return {(x.depth, x.site.kind, x.site.what, x.site.line): x for x in breakdown.shares}


@pytest.fixture(autouse=True)
def short_tracks(monkeypatch):
    monkeypatch.setattr(tracks, "_MOST_IN_A_TRACK", 256)


def run_product(schedule, target="sm_90a"):
    random = np.random.default_rng(0)
    a, b = (random.integers(-2, 3, x).astype(ml_dtypes.bfloat16) for x in ((256, 256), (256, 64)))
    c = np.zeros((256, 64), np.float32)
    built = product.with_schedule(schedule).compile(a, b, c, target=target)
    recorded = emulated(built, [a, b, c], 2)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))
    return built, recorded


TILES = wl.Schedule().tile(m=64, n=64, k=64).warps(4).stages(2).cluster(m=1).split(k=1)


def test_each_role_of_a_gemm_has_its_loops_and_says_what_it_waited_for():
    built, recorded = run_product(TILES.persistent())
    verify(program := built._detailed.program)
    assert to_text(parse(to_text(program))) == to_text(program)
    found, (tiles, loop, dot) = outline(recorded), (line_of(product, n) for n in (2, 4, 5))
    assert [what for depth, _, what, _ in found if not depth] == ["compute", "load"]
    assert found[1, "loop", "tiles", tiles].spans == 1
    assert found[2, "loop", "loop over k", loop].spans == 2
    assert found[3, "sum", "a load of a, b", dot].least > 0
    assert (3, "sum", "a free slot", dot) in found
    (kernel,), around = recorded.kernels, []
    for block, _, depth, start, end in kernel.detail.spans.tolist():
        around[depth:] = [(start, end)]
        outer = around[depth - 1] if depth else (kernel.starts[block], kernel.ends[block])
        assert outer[0] <= start <= end <= outer[1]


@pytest.mark.parametrize(
    ("schedule", "target", "roles", "awaited"),
    [
        (TILES.teams(2), "sm_90a", 3, "its turn at the tensor cores"),
        (TILES.persistent(dynamic=True), "sm_90a", 2, "its next tile's number"),
        (TILES.persistent(), "sm_80", 1, "a load of a, b"),
    ],
)
def test_other_schedules_name_their_own_waits(schedule, target, roles, awaited):
    _, recorded = run_product(schedule, target)
    found = outline(recorded)
    assert sum(kind == "role" for _, kind, _, _ in found) == roles
    assert {"tiles", "loop over k"} <= {what for _, _, what, _ in found}
    assert awaited in {site.what for site in recorded.kernels[0].detail.sites if site.is_wait}


def run_phases(blocks=3):
    x, y = np.arange(512, dtype=np.float32), np.zeros(512, np.float32)
    schedule = wl.Schedule().tile(i=128, j=128).persistent()
    recorded = emulated(
        phases.with_schedule(schedule).compile(x, y, target="sm_90a"), [x, y], blocks
    )
    np.testing.assert_array_equal(x, np.arange(512) + 3)
    return recorded


def test_each_run_of_a_phase_and_each_wait_between_two_is_a_span():
    recorded = run_phases()
    found = outline(recorded)
    first, second = (found[2, "loop", "tiles", line_of(phases, n)] for n in (3, 5))
    assert (first.spans, second.spans) == (3, 3)
    assert found[1, "loop", "loop over sweep", line_of(phases, 2)].waiting > 0
    assert "DROPPED" not in trace.describe(recorded)
    assert trace.describe(recorded, block=1).count(f"line {line_of(phases, 5)}: tiles") == 3


def test_records_that_find_no_room_are_dropped_and_the_summary_says_so(monkeypatch):
    monkeypatch.setattr(tracks, "MOST_RECORDS", 3 * 16)
    recorded = run_phases()
    assert "DROPPED: 3 of 3 blocks ran out of room" in trace.describe(recorded)
    assert outline(recorded)[1, "dropped", "no records", 0].least > 0


def test_of_too_many_blocks_an_even_sample_records(monkeypatch):
    monkeypatch.setattr(tracks, "MOST_BLOCKS", 2)
    recorded = run_phases(blocks=4)
    assert recorded.kernels[0].detail.blocks == [0, 2]
    assert "a sample of 2 of 4 blocks" in trace.describe(recorded)
    with pytest.raises(wl.ArgumentError, match="block 3 of k has no detail"):
        trace.describe(recorded, block=3)


@pytest.mark.parametrize(
    "blocks", [(1,), (9_999, 7), (10_001,), (4_000_000, 3, 77_777), (5,) * 12_000]
)
def test_regions_lie_apart_and_hold_the_blocks_that_record(blocks):
    regions, size = tracks.lay_out([(tracks.Legend(2, (), 5), count) for count in blocks])
    stops = [*(x.first for x in regions[1:]), size]
    for region, count, stop in zip(regions[:9], blocks, stops, strict=False):
        assert (region.first % region.capacity, region.capacity - region.full) == (0, 8)
        rows = [block * region.share >> tracks.SHARE_BITS for block in region.recorded(count)]
        assert rows == list(range(len(rows)))
        assert 0 < 2 * len(rows) * region.capacity <= stop - region.first
        assert len(rows) == count or count > 1000 or len(blocks) > 1000


@wl.kernel
def count_up(y: wl.Tensor) -> None:
    for i in wl.parallel(y.shape[0]):
        y[i] += 1


@pytest.fixture
def counted(driver, monkeypatch):
    """What each run of `count_up` finds. One that records takes 3% longer."""
    found = []

    def launch(plan, addresses, floats, stream):
        first = ctypes.c_int32.from_address(addresses[0])
        found.append(first.value)
        first.value += 1
        driver.pass_time(1.03 if len(addresses) > 1 else 1)

    monkeypatch.setattr(Plan, "launch", launch)
    monkeypatch.setattr(tracing, "_FILLED_BYTES", 64)
    return found


def test_the_overhead_is_timed_on_copies_and_the_call_takes_effect_once(counted, driver):
    y = np.full(128, 7, np.int32)
    recorded = count_up.compile(y).trace(y, detail=True)
    assert (y[0], set(counted)) == (8, {7})
    assert len(counted) > 6
    assert "recording changed the call's time by +3.0%" in trace.describe(recorded)
    assert driver["allocations"] == 0


def test_a_kernel_keeps_its_own_parameter_named_detail(counted):
    @wl.kernel
    def count_by(y: wl.Tensor, detail: int) -> None:
        for i in wl.parallel(y.shape[0]):
            y[i] += detail

    y = np.zeros(128, np.int32)
    built = count_by.compile(y, 1)
    with pytest.raises(wl.ArgumentError, match="has no detail"):
        trace.describe(built.trace(y, detail=1))
    assert built.trace(y, 1, detail=True).overhead is not None


def test_recording_neither_serialises_wgmma_nor_takes_room_from_attention():
    heads = wl.spec((4, 16, 4096, 128), wl.bfloat16)
    built = KERNELS["attention"].compile(*[heads] * 4, 0.1, False, target="sm_90a")
    binary = built._detailed.binary
    assert (binary.notices, binary.kernels) == ((), built.launches)
    assert binary.assembly.count("wgmma.") == built.stages["ptx"].count("wgmma.")


@wl.kernel
def late(x: wl.Tensor, y: wl.Tensor, steps: int) -> None:
    """The third loop waits for a quick one and a slow one, whose counters different warps poll."""
    for i in wl.parallel(x.shape[0]):
        x[i] = 1
    for j in wl.parallel(128):
        value = y[j]
        for _ in range(steps):
            value = wl.sin(value)
        y[j] = value
    for k in wl.parallel(x.shape[0]):
        x[k] += y[k % 128]


@pytest.mark.gpu(alone=True)
def test_a_wait_that_ends_at_a_barrier_is_timed_to_its_end():
    x, y = np.zeros(128 * 64, np.float32), np.ones(128, np.float32)
    built = late.with_schedule(wl.Schedule().tile(i=128, j=128, k=128).persistent())
    (breakdown,) = trace.break_down(built.compile(x, y, 5000).trace(x, y, 5000, detail=True))
    assert breakdown.shares[0].waiting > 0.9 * breakdown.shares[0].mean
