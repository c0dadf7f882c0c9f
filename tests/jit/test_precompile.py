"""Size classes, code that several sets of facts share, and `precompile`."""

from itertools import product
from math import gcd

import numpy as np
import pytest

import warploom as wl
from warploom import kernels
from warploom.files import cache_directory
from warploom.ir import Block, Builder, Tile, Value, arithmetic, host
from warploom.ir.dtypes import int64
from warploom.jit import precompile
from warploom.jit.arguments import Call
from warploom.jit.shortcuts import decision_of
from warploom.jit.size_classes import class_end, rounded
from warploom.jit.size_ranges import SizeRanges
from warploom.jit.tuning.store import Entry, Record, Trial
from warploom.kernels.catalog import KERNELS

from ..runtime import stand_in
from ..runtime.stand_in import TorchTensor, aligned
from . import examples

HOPPER = "sm_90a"


def floats(*shape, strides=None):
    return wl.spec(shape, "float32", strides)


@pytest.fixture
def one_core(monkeypatch):
    """All the work is then done in this process, where it is counted."""
    monkeypatch.setattr(precompile, "usable_cores", lambda: 1)


def test_rounding_keeps_the_counts_of_tiles_and_a_contiguous_size_s_divisor():
    for size in [*range(-200, 17_000), 50_257, 2**31 - 17, 2**62 + 1]:
        plain, contiguous = rounded(size), rounded(size, contiguous=True)
        assert size <= contiguous <= plain == class_end(plain) <= size + abs(size) // 16
        assert gcd(contiguous, 128) == gcd(size, 128)
        rows = 1 if abs(size) <= 128 else 8 if size <= 1024 else 64 if size <= 16_384 else size
        assert -(-plain // rows) == -(-size // rows) or size > 16_384
    assert len({rounded(size) for size in range(1, 8193)}) == 352
    assert rounded(2**63 - 1) == 2**63 - 1


def prefix_sums(x: wl.Tensor, lens: wl.Tensor, y: wl.Tensor) -> None:
    for b in wl.grid(x.shape[0]):
        total = 0.0
        for n in wl.serial(lens[b]):
            total += wl.sum(x[b, n], n)
        y[b] = total


def test_facts_that_the_code_has_no_use_for_lead_to_no_more_work(steps, emulated):
    kernel = wl.kernel(prefix_sums).with_schedule(wl.Schedule().tile(n=64).split(n=1))
    for batch, offset in (16, 0), (3, 0), (2, 1), (4, 2):
        x, lens = aligned((batch, 64)) + 1, np.arange(32, dtype=np.int32)[offset:][:batch]
        built = kernel.compile(x, lens, y := aligned(batch), target=HOPPER)
        assert built.binary
        built.emulate(x, lens, y)
        np.testing.assert_array_equal(y, lens)
    assert (steps["lower"], steps["build"]) == (1, 1)
    built.emulate(x[:3], lens[1:], y[:3])
    np.testing.assert_array_equal(y[:3], lens[1:])
    with pytest.raises(wl.ArgumentError, match="x has size 63 along dimension 1"):
        built.emulate(x[:, :63], lens, y)


def test_facts_that_lower_to_the_same_code_share_a_binary_and_others_do_not(steps):
    def binary(size):
        kernel = wl.kernel(examples.add).with_schedule(examples.FIXED.tile(i=512))
        return kernel.compile(*[floats(size)] * 3, target=HOPPER).binary

    assert binary(4096) == binary(4104) == binary(4100) != binary(4097)
    assert (steps["lower"], steps["build"]) == (4, 2)
    assert len(list(cache_directory().glob("*.kernel"))) == 2


M, N, FEW = range(120, 290), range(1500, 1000, -3), range(126, 139)
ADD, GEMM, ROW_SUMS = map(wl.kernel, (examples.add, examples.gemm, examples.row_sums))
COVERED = {
    "rows": (GEMM, [floats(N, 64), floats(64, 64), floats(N, 64)]),
    "contiguous": (ADD, [floats(range(0, 2200, 7))] * 3),
    "a stride": (GEMM, [floats(FEW, 8, strides=(1, FEW)), floats(8, 8), floats(FEW, 8)]),
    "whole": (ROW_SUMS, [floats(4, FEW), floats(4)]),
    "an int": (wl.kernel(examples.affine), [floats(8), floats(8), 1.0, range(-150, 150), 0]),
    "a limit": (ADD, [floats(range(2**31 - 64, 2**31 + 16, 16))] * 3),
    "merged axes": (kernels.softmax, [floats(3, M, 64)]),
    "two ranges": (kernels.vecadd, [floats(FEW, range(127, 139))] * 2),
}


@pytest.mark.parametrize("case", COVERED)
def test_the_classes_of_ranges_are_those_of_all_their_sizes(case):
    function, arguments = COVERED[case]

    def select(given):
        kernel, values = function, [*given.values()]
        if not isinstance(function, wl.Kernel):
            _, kernel, values = decision_of(lambda: function(*values))
        call = Call(kernel._source.parameters, values, specs=True)
        variant = kernel._source.variant(call)
        return variant, str(variant.rounded(call.sizes))

    ranges = SizeRanges({f"x{number}": x for number, x in enumerate(arguments)})
    every = {select(ranges.at(point)) for point in product(*ranges._ranges.values())}
    assert set(ranges.outcomes(select)) == every


def test_after_workers_have_precompiled_a_new_kernel_only_traces(driver, steps, monkeypatch):
    stand_in.install_frameworks(monkeypatch)
    monkeypatch.setattr(precompile, "usable_cores", lambda: 2)
    rows = range(1, 300)
    count = wl.kernel(examples.row_sums).precompile(floats(rows, 64), floats(rows))
    assert count == len(list(cache_directory().glob("*.kernel"))) > 1
    assert not {"lower", "build"} & {*steps}
    steps.clear()
    kernel, x, y = wl.kernel(examples.row_sums), aligned((300, 64)), aligned(300)
    for size in rows:
        kernel(TorchTensor(x[:size]), TorchTensor(y[:size]))
    assert {*steps} == {"trace"}
    assert kernel.precompile(floats(rows, 64), floats(rows)) == count
    assert {*steps} == {"trace"}

    for path in cache_directory().glob("*.choices"):
        path.write_bytes(path.read_bytes()[:-1])
    built = wl.kernel(examples.row_sums).compile(x[:201] + 1, y[:201])
    assert built.binary and (steps["choose"], steps["lower"], steps["build"]) == (1, 0, 0)
    built.emulate(x[:201] + 1, y[:201])
    np.testing.assert_array_equal(y[:201], 64)


def test_a_stored_winner_within_the_range_is_built_too(driver, steps, one_core):
    def fresh():
        return wl.kernel(examples.add).with_schedule(wl.Schedule().tile(i=512))

    arrays, winner = [aligned(2048) for _ in "abc"], fresh().schedule.warps(1)
    variant, call = fresh().trace(*arrays)
    entry = Entry(variant, call.sizes, fresh().schedule, wl.runtime.get_device(0).name)
    entry.save(Record("", winner=Trial(winner, "ok", 1e-6, 2.0)))
    (entry.path.parent / "damaged.json").write_text('{"shapes": {"a": [null]}}')
    assert fresh().precompile(*[floats(range(1024, 4096, 1024))] * 3) == 2
    steps.clear()
    assert fresh().compile(*arrays).resources.threads == 32
    assert {*steps} == {"trace"}


def test_a_function_of_the_library_is_precompiled_with_its_own_arguments(steps, one_core):
    tokens = range(16, 64, 16)
    assert kernels.precompile(kernels.rmsnorm, floats(2, tokens, 72), floats(72), target=HOPPER)
    steps.clear()
    for size in tokens:
        x = floats(2 * size, 72)
        assert KERNELS["rmsnorm"].compile(x, floats(72), x, 0.1).binary
    assert not steps


def test_a_cache_that_cannot_be_written_is_an_error(steps, one_core):
    cache_directory().write_text("a file is in the way")
    with pytest.raises(wl.ArgumentError, match=r"disk cache at .*cache cannot keep"):
        ADD.precompile(*[floats(64)] * 3, target=HOPPER)


HUGE = range(1, 2**40)
MISTAKES = {
    r"a has the empty range\(8, 1\)": lambda: ADD.precompile(*[floats(range(8, 1))] * 3),
    "below 0": lambda: floats(range(-1, 8)),
    "x is a spec with a range": lambda: ROW_SUMS.compile(floats(M, 8), floats(M)),
    r"(?s)\(at 1 of range\(1, 9\), 2 of .*the same range object": lambda: ROW_SUMS.precompile(
        floats(range(1, 9), 8), floats(range(1, 9))
    ),
    r"make [\d,]+ classes, and the limit is 50,000": lambda: GEMM.precompile(
        floats(HUGE, 128), floats(128, M), floats(HUGE, M)
    ),
    "(?s)more than 4 traces of row_sums.*wl.whole": lambda: ROW_SUMS.precompile(
        floats(4, M), floats(4)
    ),
    "shift has .* beyond int64": lambda: wl.kernel(examples.affine).precompile(
        floats(8), floats(8), 1.0, range(2**64)
    ),
    "is no function of the library": lambda: kernels.precompile(ADD, floats(8)),
    "gemm: missing a required argument: 'b'": lambda: kernels.precompile(kernels.gemm, floats(8)),
    "no argument of scan is a spec": lambda: kernels.precompile(kernels.scan, aligned(8)),
    r"gemm: b has shape \(9, 8\).*at 120 of": lambda: kernels.precompile(
        kernels.gemm, floats(M, 8), floats(9, 8)
    ),
    "x is a spec, which has no elements": lambda: kernels.scan(floats(8)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message, monkeypatch):
    monkeypatch.setattr(precompile, "MOST_VARIANTS", 4)
    with pytest.raises(wl.ArgumentError, match=message):
        MISTAKES[message]()


@pytest.mark.parametrize("function", host._ON_INDICES)
def test_the_host_s_quick_index_arithmetic_is_the_ir_s(function):
    builder, (low, high) = Builder(Block()), int64.bounds
    op = builder.apply(function, Value(Tile(int64)), Value(Tile(int64))).op
    for pair in product([low, low + 1, -7, -1, 0, 1, 3, 2**32 + 1, high], repeat=2):
        expected = arithmetic.apply(function, [np.asarray(x, np.int64) for x in pair], int64)
        assert host._function(op)(*pair) == expected, pair


@wl.kernel
def offset_rows(offsets: wl.Tensor, x: wl.Tensor):
    for row in wl.grid(offsets.shape[0]):
        for i in wl.parallel(x.shape[1]):
            x[row, i] = offsets[row]


def test_a_refusal_names_a_fact_that_the_code_uses():
    specs = wl.spec(16, "float32"), wl.spec((16, 64), "float32")
    built = offset_rows.compile(*specs, target="sm_90a")
    with pytest.raises(wl.ArgumentError, match="x has size 63"):
        built.emulate(np.zeros(3, np.float32), np.zeros((3, 63), np.float32))
