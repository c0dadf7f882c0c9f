"""The runtime on a real GPU."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import warploom as wl
from warploom import runtime

from ..runtime.stand_in import Producer
from . import examples

pytestmark = pytest.mark.gpu
SIZE = 100_003
DELAY_CYCLES = 200_000_000
"""Keeps a stream busy for long enough that work on any other would overtake it."""


@pytest.fixture(autouse=True)
def _not_emulated(monkeypatch):
    monkeypatch.delenv("WARPLOOM_EMULATE", raising=False)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


def test_the_device_is_the_one_that_pytorch_sees(torch):
    device, properties = runtime.get_device(), torch.cuda.get_device_properties(0)
    assert (device.name, device.memory_bytes) == (properties.name, properties.total_memory)
    assert device.target.multiprocessors == properties.multi_processor_count
    assert device.target.name.rstrip("a") == f"sm_{properties.major}{properties.minor}"


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_numpy_arrays_by_copy(dtype):
    kernel, memory = wl.kernel(examples.add), (np.arange(2 * SIZE + 1) % 64).astype(dtype)
    expected, ones = memory.copy(), np.broadcast_to(dtype(1), (SIZE,))
    expected[1::2] += dtype(1)
    kernel(memory[1::2], ones, memory[1::2])
    kernel(memory[:0], memory[:0], memory[:0])
    np.testing.assert_array_equal(memory, expected)


WRAPPERS = {
    "pytorch": lambda tensor: tensor,
    "dlpack": Producer,
    "interface": lambda t: SimpleNamespace(__cuda_array_interface__=t.__cuda_array_interface__),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_arrays_run_in_place_on_a_side_stream(torch, wrapper):
    kernel, side = wl.kernel(examples.affine), torch.cuda.Stream()
    with torch.cuda.stream(side):
        x, y = torch.zeros(2, SIZE, device="cuda")
        for value in (1.0, 2.0, 3.0):
            torch.cuda._sleep(DELAY_CYCLES)
            x.fill_(value)
            kernel(WRAPPERS[wrapper](x), WRAPPERS[wrapper](y), value, 1)
            assert (y == value * value + 1).all().item()
        assert runtime.current_stream(x) == side.cuda_stream


def test_cupy_arrays_run_in_place_on_a_side_stream():
    cupy = pytest.importorskip("cupy")
    kernel = wl.kernel(examples.affine)
    with cupy.cuda.Stream(non_blocking=True) as side:
        x = cupy.arange(2 * SIZE, dtype=cupy.float32)[::2]
        y = runtime.empty_like(x, (SIZE,), wl.float32)
        for scale in (1.0, 2.0, 4.0):
            kernel(x, y, scale)
            assert bool((y == x * scale).all())
        assert runtime.current_stream(x) == side.ptr


def test_pytorch_and_cupy_in_one_call_on_different_streams(torch):
    cupy = pytest.importorskip("cupy")
    kernel = wl.kernel(examples.affine)
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        x, y = torch.zeros(SIZE, device="cuda"), cupy.zeros(SIZE, cupy.float32)
        for value in (1.0, 2.0):
            torch.cuda._sleep(DELAY_CYCLES)
            kernel(x.fill_(value), y, 3.0)
            assert bool((y == 3 * value).all())


def test_a_result_for_a_bare_producer_goes_back_through_dlpack(torch):
    x = torch.arange(100, device="cuda", dtype=torch.bfloat16)
    result = runtime.empty_like(Producer(x), (100,), wl.bfloat16)
    wl.kernel(examples.add)(Producer(x), Producer(x), result)
    assert torch.equal(torch.from_dlpack(result), x + x)
    assert result.numpy().astype(float).tolist() == (x + x).tolist()


@pytest.mark.parametrize("dtype", ["float32", "int32"], ids=["first call", "after a call"])
def test_a_graph_captures_a_kernel_with_a_temporary(torch, dtype):
    """Each case has a dtype of its own, so that the first loads its binary during the capture."""
    kernel, graph = wl.kernel(examples.reverse), torch.cuda.CUDAGraph()
    x, y = (torch.arange(SIZE, device="cuda", dtype=getattr(torch, dtype)) for _ in range(2))
    if dtype == "int32":
        kernel(x, y)
    with torch.cuda.graph(graph):
        kernel(x, y)
    for _ in range(3):
        x += 1
        graph.replay()
        assert torch.equal(y, 2 * x.flip(0))


def test_tensor_maps_follow_new_addresses_and_a_graph_keeps_its_own(torch):
    kernel, graph = wl.kernel(examples.gemm), torch.cuda.CUDAGraph()
    sets = torch.randint(-1, 2, (3, 3, 256, 256), device="cuda").bfloat16()
    with torch.cuda.graph(graph):
        kernel(*sets[0])
    for arrays in sets[1:]:
        kernel(*arrays)
    graph.replay()
    for a, b, c in sets:
        assert torch.equal(c.double(), a.double() @ b.double())


def test_a_persistent_launch_in_clusters(torch):
    if runtime.get_device().target.blocks_per_cluster < 2:
        pytest.skip("this GPU has no clusters")
    kernel = wl.kernel(examples.gemm).with_schedule(wl.Schedule().cluster(m=2).persistent())
    a = torch.randint(-1, 2, (4096, 256), device="cuda").bfloat16()
    c = runtime.empty_like(a, (4096, 4096), wl.bfloat16)
    kernel(a, a.T, c)
    assert torch.equal(c.double(), a.double() @ a.T.double())


def test_threads_without_a_context_share_a_kernel(torch):
    kernel, x = wl.kernel(examples.affine), torch.ones(4096, device="cuda")
    outputs = torch.zeros(200, 4096, device="cuda")
    rows = list(outputs)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: kernel(x, rows[n], float(n)), range(200)))
    assert torch.equal(outputs, torch.arange(200.0, device="cuda")[:, None].expand_as(outputs))


def test_compiled_code_for_the_plain_target_runs(torch):
    plain = "sm_{}{}".format(*torch.cuda.get_device_capability())
    if plain != "sm_90":
        pytest.skip("only Hopper has a plain target beside its own")
    a, c = torch.rand(2, 4096, device="cuda")
    wl.kernel(examples.add).compile(a, a, c, target=plain)(a, a, c)
    assert torch.equal(c, a + a)


def test_the_timer_runs_each_contender_and_reads_the_events(torch):
    counts = torch.zeros(2, device="cuda")
    contenders = {"first": lambda: counts[0].add_(1), "second": lambda: counts[1].add_(1)}
    stream = runtime.current_stream(counts)
    timings = runtime.time_interleaved(contenders, stream, warmups=2, repeats=5)
    assert counts.tolist() == [7, 7]
    assert all(0 < timing.low <= timing.median <= timing.high for timing in timings.values())


def test_each_kernel_of_a_chain_sees_all_that_the_last_one_wrote(torch):
    @wl.kernel
    def reverse_and_count(x: wl.Tensor, y: wl.Tensor):
        for i in wl.parallel(x.shape[0]):
            y[i] = x[x.shape[0] - 1 - i] + 1

    start = torch.arange(SIZE, device="cuda", dtype=torch.int32)
    a, b = start.clone(), torch.empty_like(start)
    reverse_and_count(a, b)
    torch.cuda._sleep(DELAY_CYCLES)  # The launches queue up, and then follow each other closely.
    for _ in range(200):
        reverse_and_count(a, b)
        reverse_and_count(b, a)
    assert torch.equal(a, start + 400)
