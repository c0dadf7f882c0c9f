"""What reaches the driver when a plan is launched."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_double, c_float, c_int32, c_int64, c_uint16, c_uint64, string_at

import pytest

from warploom import runtime
from warploom.errors import DeviceError, LimitError
from warploom.ir import Tile, host, ops
from warploom.ir.dtypes import bfloat16, float32, float64, int8, int32, int64
from warploom.ir.host import Strided
from warploom.runtime.plan import Plan

from .programs import Host, tensor_type
from .stand_in import STREAM, Map

IMAGE = b"\x7fELF\0binary"
A, B, C = (0x7F00_0000_0000 + (number << 20) for number in range(3))
VECTOR = Strided((100,), (1,))


def plan_of(build, *arguments, device=0):
    names = {op: f"kernel{n}" for n, op in enumerate(build.program.body.find(ops.Launch))}
    tensors = sum(isinstance(argument, Strided) for argument in arguments)
    work = host.run(build.program, arguments)
    return Plan(runtime.get_device(device), work, IMAGE, names, tensors)


def test_each_parameter_arrives_in_its_own_width(driver):
    build = Host(x=tensor_type(), n=Tile(int64), y=tensor_type(), scale=Tile(float64))
    x, n, y, scale = build.arguments
    narrow = [build.cast(n, int32), build.cast(scale, float32), build.cast(scale, bfloat16)]
    build.launch(5, y, n, x, scale, build.less(n, 0), *narrow, warps=12, shared_bytes=200_000)
    driver.expect = [c_uint64, c_int64, c_uint64, c_double, c_bool, c_int32, c_float, c_uint16]
    plan_of(build, VECTOR, -(2**40) - 3, VECTOR, 1.5).launch([A, B], [1.5], STREAM)
    parameters = [B, -(2**40) - 3, A, 1.5, True, -3, 1.5, 0x3FC0]
    assert driver.launches == [("kernel0", 5, 384, 200_000, STREAM, 0, parameters)]


def test_addresses_floats_and_streams_change_between_launches(driver):
    build = Host(x=tensor_type(), scale=Tile(float64))
    build.launch(1, build.arguments[0], build.mul(build.cast(build.arguments[1], float32), 2.0))
    driver.expect = [c_uint64, c_float]
    plan = plan_of(build, VECTOR, 1.0)
    calls = [(A, 1.0, STREAM), (B, 1.0, 0), (B, 0.0, 0), (B, -0.0, 2), (A, math.nan, 0), (A, 3, 0)]
    for address, scale, stream in calls:
        plan.launch([address], [scale], stream)
    found = [(*launch.parameters, launch.stream) for launch in driver.launches]
    assert repr(found) == repr([(address, 2.0 * scale, on) for address, scale, on in calls])


def test_a_tensor_map_is_encoded_once_and_then_moved(driver):
    build = Host(x=tensor_type(2, bfloat16), y=tensor_type())
    x, y = build.arguments
    build.launch(1, y, build.tensor_map(x, (0, 1), (64, 8), 128))
    driver.expect = [c_uint64, Map]
    plan = plan_of(build, Strided((200, 30), (1, 256)), VECTOR)
    for addresses in ([A, B], [A, C], [C, B]):
        plan.launch(addresses, [], 0)
    assert [line for line in driver.log if line in ("encode", "replace")] == ["encode", "replace"]
    maps = [launch.parameters[1] for launch in driver.launches]
    assert [each.address for each in maps] == [A, A, C]
    assert (maps[2].sizes[:2], maps[2].strides[0], maps[2].box[:2]) == ([200, 30], 512, [64, 8])
    assert (maps[2].rank, maps[2].width, maps[2].swizzle) == (2, 2, 128)


@pytest.mark.parametrize("dtype", [int8, bfloat16, float32, float64])
def test_dimensions_of_size_one_get_a_legal_stride(driver, dtype):
    build = Host(x=tensor_type(3, dtype))
    build.launch(1, build.tensor_map(build.arguments[0], (2, 1, 0), (16, 1, 1)))
    driver.expect = [Map]
    plan_of(build, Strided((1, 1, 32), (0, 3, 1))).launch([A], [], 0)
    (encoded,) = driver.launches[0].parameters
    assert (encoded.width, encoded.strides[:2]) == (dtype.bytes, [32 * dtype.bytes] * 2)


def test_a_refused_address_does_not_spoil_the_next_launch(driver):
    build = Host(x=tensor_type(), y=tensor_type())
    build.launch(1, *(build.tensor_map(tensor, (0,), (4,)) for tensor in build.arguments))
    driver.expect = [Map, Map]
    plan = plan_of(build, VECTOR, VECTOR)
    plan.launch([A, B], [], 0)
    with pytest.raises(DeviceError, match="cuTensorMapReplaceAddress failed"):
        plan.launch([C, B + 4], [], 0)
    plan.launch([A, B], [], 0)
    assert [each.address for each in driver.launches[-1].parameters] == [A, B]


def two_steps():
    build = Host(x=tensor_type())
    size = build.size(build.arguments[0])
    first, second = build.temporary(size), build.temporary(size)
    build.launch(size, first, second)
    build.launch(size, second, build.arguments[0])
    return build


def test_temporaries_are_stream_ordered_even_in_a_first_call_under_capture(driver):
    driver["capturing"], driver.expect = 1, [c_uint64, c_uint64]
    plan_of(two_steps(), VECTOR).launch([A], [], STREAM)
    assert driver.log == [
        "retain 0",
        "load",
        "pool keeps 0xffffffffffffffff",
        f"allocate 1024 on {STREAM}",
        f"launch on {STREAM}",
        f"launch on {STREAM}",
        f"free on {STREAM}",
    ]
    (first, second), later = (launch.parameters for launch in driver.launches)
    assert first % 256 == 0 and second == first + 512 and later == [second, A]
    assert driver.library.capture_mode() == 0


def test_an_empty_call_touches_nothing(driver):
    plan_of(two_steps(), Strided((0,), (1,))).launch([0], [], STREAM)
    assert driver.log == ["retain 0"]


def test_a_failed_launch_names_the_fault_and_cleans_up(driver):
    driver.kernel = lambda: 700
    with pytest.raises(DeviceError, match=r"illegal memory access \(CUDA_ERROR_ILLEGAL_ADDRESS\)"):
        plan_of(two_steps(), VECTOR).launch([A], [], 0)
    assert driver["allocations"] == driver.library.context_depth() == 0


def test_temporaries_beyond_the_memory_are_refused(driver):
    with pytest.raises(LimitError, match="bytes of temporaries"):
        plan_of(two_steps(), Strided((2**48,), (1,)))


@pytest.mark.parametrize(("cluster", "blocks"), [(1, 2 * 114), (4, 4 * 25)])
def test_a_persistent_launch_starts_what_the_driver_says_is_resident(driver, cluster, blocks):
    build = Host()
    build.launch(4000, persistent=True, cluster=cluster, shared_bytes=70_000)
    plan_of(build).launch([], [], 0)
    assert driver.launches[0].grid == blocks
    assert driver.log[2].startswith("occupancy threads=128 shared=70000")


def cooperating(grid, persistent):
    build = Host()
    build.launch(grid, persistent=persistent, cooperative=True, shared_bytes=70_000)
    return plan_of(build)


@pytest.mark.parametrize("capturing", [0, 1])
def test_a_cooperative_launch_shrinks_to_its_streams_partition(driver, capturing):
    plan = cooperating(4000, persistent=True)
    driver["green_multiprocessors"], driver["capturing"] = 16, capturing
    for stream in (0, STREAM, 0):
        plan.launch([], [], stream)
    assert [launch.grid for launch in driver.launches] == [2 * 114, 2 * 16, 2 * 114]
    assert driver.log.count("cooperative") == 3


def test_a_fixed_grid_that_could_deadlock_is_refused(driver):
    with pytest.raises(LimitError, match=r"229 blocks .* could deadlock where 228 fit"):
        cooperating(229, persistent=False)
    driver["green_multiprocessors"] = 16
    with pytest.raises(LimitError, match=r"33 blocks .* could deadlock where 32 fit"):
        cooperating(33, persistent=False).launch([], [], STREAM)
    assert not driver.launches


def test_persistent_blocks_shrink_to_a_limit_that_only_the_driver_knows(driver):
    driver["most_cooperative_blocks"] = 100
    with pytest.raises(LimitError, match="101 blocks that wait for one another could deadlock"):
        cooperating(101, persistent=False).launch([], [], 0)
    plan = cooperating(4000, persistent=True)
    for _ in range(2):
        plan.launch([], [], 0)
    assert [87 < launch.grid <= 100 for launch in driver.launches] == [True, True]
    driver["most_cooperative_blocks"] = 0
    with pytest.raises(LimitError):
        plan.launch([], [], 0)


def test_only_zeroed_temporaries_are_cleared_and_before_the_launch(driver):
    build = Host()
    build.launch(1, build.workspace("a", int32, 100), build.workspace("b", int32, 3, zeroed=True))
    seen = []
    driver.expect = [c_uint64] * 2
    driver.kernel = lambda *buffers: seen.extend(string_at(address, 12) for address in buffers)
    plan_of(build).launch([], [], STREAM)
    assert seen[1] == bytes(12) != seen[0]


def stamping(driver, words, kind="stamped"):
    """A plan with one stamped temporary, and a function that launches it and gives its address."""
    build, driver.expect = Host(), [c_uint64]
    memory = build.workspace("totals", int64, words, zeroed=True)
    setattr(memory.op, kind, True)
    build.launch(1, memory)
    plan = plan_of(build)

    def launch(stream, capture=0):
        driver["capturing"] = capture
        plan.launch([], [], stream)
        return driver.launches[-1].parameters[0]

    return launch


def test_counters_never_get_memory_that_was_stamped(driver):
    stamped, restored = stamping(driver, 100), stamping(driver, 100, "restored")
    taken = stamped(STREAM), stamped(STREAM, capture=1)
    driver.library.end_graph(1)
    assert restored(STREAM) not in taken and restored(STREAM, capture=2) not in taken


@pytest.mark.parametrize("kind", ["stamped", "restored"])
def test_kept_memory_is_cleared_once_for_each_stream_and_each_graph(driver, kind):
    launch, owners = stamping(driver, 100, kind), [(0, 0), (STREAM, 0), (STREAM, 1), (STREAM, 2)]
    addresses = [launch(*owner) for owner in owners]
    assert len(set(addresses)) == 4 and all(string_at(x, 800) == bytes(800) for x in addresses)
    assert sum(line.startswith("fill") and f"on {STREAM}" in line for line in driver.log) == 1
    before = len(driver.log)
    assert [launch(*owner) for owner in owners] == addresses
    assert [line.split()[0] for line in driver.log[before:]] == ["launch"] * 4
    larger = stamping(driver, 100_000, kind)(STREAM)
    assert larger not in addresses and launch(STREAM) == larger


def test_a_graph_that_has_ended_leaves_its_stamped_memory_to_the_next(driver):
    launch = stamping(driver, 100)
    first, second = launch(STREAM, capture=1), launch(STREAM, capture=2)
    driver.library.end_graph(1)
    assert launch(STREAM, capture=3) == first
    assert launch(STREAM, capture=4) not in (first, second)


def test_a_stream_gets_stamped_memory_while_another_is_captured(driver):
    launch, driver["capturing_elsewhere"] = stamping(driver, 100), 1
    assert string_at(launch(STREAM), 800) == bytes(800)


def test_graphs_cannot_use_up_the_stamped_memory_of_streams(driver, monkeypatch):
    monkeypatch.setattr("warploom.runtime.stamped.MOST_BYTES", 64 << 10)
    launch = stamping(driver, 100)
    launch(STREAM, capture=1)
    launch(STREAM)
    before = len(driver.log)
    launch(STREAM)
    assert driver.log[before:] == [f"launch on {STREAM}"]


def test_past_its_limit_stamped_memory_is_cleared_for_each_call(driver, monkeypatch):
    monkeypatch.setattr("warploom.runtime.stamped.MOST_BYTES", 0)
    stamping(driver, 100)(STREAM)
    assert [line.split()[0] for line in driver.log[-4:]] == ["allocate", "fill", "launch", "free"]


def test_a_plan_runs_on_its_own_device_whichever_is_current(driver):
    plan = plan_of(two_steps(), VECTOR, device=1)
    with runtime.get_device(0).current():
        plan.launch([A], [], 0)
    assert [launch.device for launch in driver.launches] == [1, 1]


def test_a_binary_is_loaded_once_for_all_its_plans(driver):
    for size in (10, 20):
        plan_of(two_steps(), Strided((size,), (1,)))
    assert driver.log.count("load") == 1


def test_threads_without_a_context_do_not_mix_their_parameters(driver):
    build = Host(x=tensor_type(), scale=Tile(float64))
    for _ in range(2):
        build.launch(1, *build.arguments)
    driver.expect, driver.kernel = [c_uint64, c_double], lambda *_: time.sleep(0.0001)
    plan = plan_of(build, VECTOR, 0.0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: plan.launch([16 * n], [float(n)], n), range(200)))
    found = sorted((launch.stream, *launch.parameters) for launch in driver.launches)
    assert found == sorted([(n, 16 * n, n) for n in range(200)] * 2)
