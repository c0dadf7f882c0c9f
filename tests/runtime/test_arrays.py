"""Views of each framework's arrays, new arrays like them, and copies of host arrays."""

import gc
import subprocess
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from warploom import runtime
from warploom.errors import ArgumentError
from warploom.ir.dtypes import DTYPES, bfloat16, float16, float32
from warploom.runtime import copies, frameworks
from warploom.runtime.arrays import as_dtype
from warploom.runtime.dlpack import DeviceArray

from .stand_in import STREAM, CupyArray, Producer, TorchTensor, aligned, install_frameworks

GRID = np.arange(48, dtype=np.float32).reshape(6, 8)
VIEWS = {
    "plain": GRID,
    "transposed": GRID.T,
    "every other": GRID[1:, ::2],
    "reversed": GRID[::-1, ::-3],
    "broadcast": np.broadcast_to(GRID[0], (3, 8)),
    "no axes": GRID[2, 3, ...],
    "empty": GRID[:, :0],
}


@pytest.mark.parametrize("wrap", [lambda array: array, Producer], ids=["numpy", "dlpack"])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_has_the_same_elements_without_a_copy(name, wrap):
    array = VIEWS[name]
    view = runtime.view(wrap(array))
    np.testing.assert_array_equal(view.numpy(), array, strict=True)
    assert np.shares_memory(view.numpy(), array) or not array.size
    assert (view.device, view.read_only) == (None, name == "broadcast")
    assert view.overlaps_itself == (name == "broadcast")
    low, high = np.lib.array_utils.byte_bounds(array)
    assert view.reach == ((low - view.address, high - view.address) if array.size else (0, 0))


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_every_dtype_is_known_by_all_its_spellings(dtype):
    spellings = dtype, dtype.name, f"torch.{dtype.name}", dtype.numpy, dtype.numpy.type
    assert [as_dtype(spelling) for spelling in spellings] == [dtype] * 5
    assert runtime.view(np.ones(3, dtype.numpy)).numpy().dtype == dtype.numpy


def test_a_sliding_window_overlaps_itself():
    assert runtime.view(np.lib.stride_tricks.sliding_window_view(GRID[0], 3)).overlaps_itself


def test_a_producer_that_predates_versions_is_understood():
    class Old(Producer):
        def __dlpack__(self, stream=None):
            return self.array.__dlpack__()

    np.testing.assert_array_equal(runtime.view(Old(GRID.T)).numpy(), GRID.T)


class Elsewhere(Producer):
    def __dlpack_device__(self):
        return 8, 0


@pytest.mark.parametrize(
    ("array", "message"),
    [
        ([1.0], "x must be an array, not list"),
        (np.zeros(2, np.complex64), "x has the unsupported dtype complex64"),
        (np.zeros(2, ml_dtypes.float8_e3m4), "x has the unsupported dtype float8_e3m4"),
        (np.zeros(2, ">f4"), "x is byte-swapped"),
        (np.zeros(9, np.uint8)[1:].view(np.float32), "x is misaligned"),
        (np.zeros(4, "f4,u1")["f0"], "x is misaligned"),
        (Producer(np.zeros(2, np.complex64)), "x has the unsupported dtype .DLPack code 5"),
        (Producer(np.zeros(2, ">f4")), "x cannot be shared through DLPack"),
        (Elsewhere(GRID), "x is on DLPack device type 8"),
        (SimpleNamespace(__cuda_array_interface__={}), "x has a malformed"),
    ],
)
def test_an_unusable_array_is_refused_by_name(array, message):
    with pytest.raises(ArgumentError, match=message):
        runtime.view(array, "x")


def test_cpu_tensors_of_pytorch_are_host_arrays():
    torch = pytest.importorskip("torch")
    tensor = torch.arange(12.0, requires_grad=True).bfloat16().reshape(3, 4).T[1:]
    for view in (runtime.view(tensor), runtime.view(Producer(tensor.detach()))):
        assert (view.device, view.dtype, view.strides) == (None, bfloat16, (1, 4))
        assert view.numpy().astype(float).tolist() == tensor.tolist()
    made = runtime.empty_like(tensor, (2, 5), float16)
    assert (made.shape, made.dtype, made.requires_grad) == ((2, 5), torch.float16, False)
    unusable = {
        "no dense tensor": torch.eye(2).to_sparse(),
        "on the device meta": torch.empty(2, device="meta"),
        "lazily negated": torch.ones(2, dtype=torch.complex64).conj().imag,
        "unsupported dtype torch.complex64": torch.ones(2, dtype=torch.complex64),
    }
    for message, bad in unusable.items():
        with pytest.raises(ArgumentError, match=message):
            runtime.view(bad)


def test_no_framework_is_imported():
    code = (
        f"import sys; sys.path[:] = {sys.path!r}; import numpy; from warploom import runtime;"
        "runtime.view(numpy.zeros(1)); print({'torch', 'cupy'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120)
    assert result.stdout.strip() == b"set()", result.stderr


def test_each_framework_has_its_own_current_stream(monkeypatch):
    streams = install_frameworks(monkeypatch)
    streams.torch, streams.cupy = STREAM, STREAM + 16
    assert runtime.current_stream(TorchTensor(GRID)) == STREAM
    assert runtime.current_stream(CupyArray(GRID)) == STREAM + 16
    assert runtime.current_stream(GRID) == 0
    assert runtime.view(CupyArray(GRID.T, device=1))[1:5] == ((8, 6), (1, 8), float32, 1)


def test_mixed_devices_are_refused_by_name(monkeypatch):
    install_frameworks(monkeypatch)
    with pytest.raises(ArgumentError, match="a is on GPU 0, but b is on GPU 1"):
        frameworks.views({"a": TorchTensor(GRID), "b": CupyArray(GRID, device=1)})
    with pytest.raises(ArgumentError, match="a is on the host, but b is on GPU 0"):
        frameworks.views({"a": Producer(GRID), "b": TorchTensor(GRID)})


def test_a_producer_is_told_the_stream_of_the_call(driver, monkeypatch):
    streams = install_frameworks(monkeypatch)
    producer = Producer(DeviceArray(runtime.get_device(), (4,), float32))
    runtime.view(producer)
    streams.cupy = STREAM
    runtime.view(producer)
    streams.torch = STREAM + 16
    frameworks.views({"a": producer, "b": CupyArray(GRID)})
    runtime.view(producer)
    assert producer.streams == [1, STREAM, STREAM, STREAM + 16]


def test_the_cuda_array_interface(driver):
    interface = {"data": (4096, True), "shape": [2, 3], "typestr": "<V2", "stream": STREAM}
    array = SimpleNamespace(__cuda_array_interface__=interface)
    assert runtime.view(array)[:7] == (4096, (2, 3), (3, 1), bfloat16, 0, True, STREAM)
    interface |= {"typestr": "<f4", "strides": (4, 8)}
    assert runtime.view(array)[2:4] == ((1, 2), float32)


def test_a_result_like_a_bare_producer_lives_as_long_as_its_capsule(driver):
    prototype = Producer(DeviceArray(runtime.get_device(1), (1,), float32))
    made = runtime.empty_like(prototype, (2, 3), "bfloat16")
    view = runtime.view(made)
    assert view[:6] == (made.address, (2, 3), (3, 1), bfloat16, 1, False)
    view.numpy()[...] = 1.5
    assert made.numpy().tolist() == [[1.5] * 3] * 2
    del made, prototype
    gc.collect()
    assert driver["allocations"] == 1
    del view
    assert driver["allocations"] == 0


def test_results_come_from_a_producer_s_own_namespace():
    class Spaced(Producer):
        device = "cpu"

        def __array_namespace__(self):
            return SimpleNamespace(float32="f4", empty=lambda *a, **k: Spaced(np.empty(*a, **k)))

    assert runtime.empty_like(Spaced(GRID), (3,), float32).array.dtype == np.float32
    assert runtime.empty_like(Spaced(GRID), (3,), bfloat16).dtype == ml_dtypes.bfloat16


def test_copies_keep_strides_alignment_and_overlaps(driver):
    memory = aligned(64)
    memory[:] = np.arange(64)
    arrays = [memory[3:20], memory[25:9:-2], memory[41:50], memory[:0]]
    views = [runtime.view(array) for array in arrays]
    with copies.on_device(runtime.get_device(), views, written=[]) as addresses:
        for view, array, address in zip(views[:3], arrays, addresses, strict=False):
            assert address != view.address and address % 16 == view.address % 16
            np.testing.assert_array_equal(view._replace(address=address).numpy(), array)
        assert addresses[1] - addresses[0] == 22 * 4
        assert driver["allocations"] == 2
    assert driver["allocations"] == 0
    assert not any(line.startswith("download") for line in driver.log)


@pytest.mark.parametrize("part", [np.s_[1:3], np.s_[::-1, 1::3], np.s_[::-1, ::-1], np.s_[:0]])
def test_only_a_written_view_s_own_elements_come_back(driver, part):
    memory, expected = GRID.copy(), GRID.copy()
    views = [runtime.view(memory), runtime.view(memory[part])]
    with copies.on_device(runtime.get_device(), views, written=[1]) as addresses:
        views[0]._replace(address=addresses[0]).numpy()[...] += 100
    expected[part] += 100
    np.testing.assert_array_equal(memory, expected)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_fp8_comes_from_pytorch_and_through_dlpack(name):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([0.5, 2.0, 64.0]).to(getattr(torch, name))
    other = SimpleNamespace(
        __dlpack__=tensor.__dlpack__, __dlpack_device__=tensor.__dlpack_device__
    )
    for view in map(runtime.view, (tensor, other)):
        assert view.dtype is DTYPES[name] and view.numpy().tolist() == [0.5, 2.0, 64.0]
