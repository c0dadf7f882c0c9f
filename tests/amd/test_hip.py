"""The HIP runtime, against HIP's own headers and a stand-in library that is built from them."""

import ctypes
import re
import shutil
import struct
import subprocess
from ctypes import POINTER, c_char_p, c_float, c_int, c_uint, c_void_p
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import warploom as wl
from warploom import runtime
from warploom.cli import main
from warploom.errors import DeviceError, LimitError
from warploom.ir import ops
from warploom.ir.rewrite import parameters
from warploom.kernels.catalog import KERNELS
from warploom.runtime import discovery, dlpack, libcuda, libhip
from warploom.runtime.device import BlockShape

from ..runtime.stand_in import STREAM, Producer, TorchTensor, aligned, install_frameworks
from .tools import hip_flags, metadata

ON_LAUNCH = ctypes.CFUNCTYPE(None, c_char_p, POINTER(c_uint), c_void_p, c_void_p)
C_TYPES = {kind: "void *" for kinds in libhip.SIGNATURES.values() for kind in kinds}
C_TYPES |= {
    c_int: "int",
    c_uint: "unsigned",
    ctypes.c_ubyte: "unsigned char",
    ctypes.c_size_t: "size_t",
    POINTER(c_float): "float *",
}


class StandIn:
    def __init__(self, path):
        self.library, self.launches = ctypes.CDLL(str(path)), []
        self.kernel = lambda packed: None
        self._hook = ON_LAUNCH(self._launched)
        c_void_p.in_dll(self.library, "on_launch").value = ctypes.cast(self._hook, c_void_p).value

    def _launched(self, name, shape, stream, arguments):
        self.launches.append((name.decode(), shape[:7], stream or 0, self["device"]))
        self.kernel(ctypes.string_at(arguments, 1024))

    def __getitem__(self, name):
        return c_int.in_dll(self.library, name).value

    def __setitem__(self, name, value):
        kind = ctypes.c_char * 64 if isinstance(value, bytes) else c_int
        kind.in_dll(self.library, name).value = value

    def follow(self, arguments):
        """Pack arguments as a kernel's metadata says."""
        self["argument_count"] = len(arguments)
        for name in ("offset", "size"):
            table = (c_int * len(arguments)).in_dll(self.library, f"{name}s")
            table[:] = [argument[name] for argument in arguments]


@pytest.fixture(scope="module")
def built_library(tmp_path_factory):
    path, source = (
        tmp_path_factory.mktemp("hip") / "hip.so",
        Path(__file__).with_name("hip_stand_in.c"),
    )
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-Wmissing-prototypes", *hip_flags()]
    subprocess.run(["cc", *flags, source, "-o", path], check=True, timeout=120)
    return path


@pytest.fixture
def no_drivers(monkeypatch, tmp_path):
    monkeypatch.setattr(libcuda, "LIBRARY", str(tmp_path / "absent.so"))
    monkeypatch.setattr(libhip, "candidates", lambda: [str(tmp_path / "hip.so")])
    monkeypatch.setattr(discovery, "_search", cache(discovery._search.__wrapped__))
    monkeypatch.delenv("WARPLOOM_EMULATE", raising=False)


@pytest.fixture
def hip(built_library, no_drivers, tmp_path):
    """Two MI300-like GPUs."""
    return StandIn(shutil.copy(built_library, tmp_path / "hip.so"))


def test_structures_constants_and_signatures_are_those_of_the_headers(tmp_path):
    facts = [f"sizeof(hipDeviceProp_t) == {ctypes.sizeof(libhip.Properties)}"]
    for name, _ in libhip.Properties._fields_:
        if not name.startswith("_"):
            field = getattr(libhip.Properties, name)
            facts.append(f"offsetof(hipDeviceProp_t, {name}) == {field.offset}")
            facts.append(f"sizeof(((hipDeviceProp_t *)0)->{name}) == {field.size}")
    facts.append(f"HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL == {libhip.POINTER_DEVICE_ORDINAL}")
    facts.append(f"hipEventDisableTiming == {libhip.EVENT_DISABLE_TIMING}")
    facts.append(f"hipStreamCaptureModeRelaxed == {libhip.CAPTURE_MODE_RELAXED}")
    lines = ["#include <stddef.h>", "#include <hip/hip_runtime_api.h>"]
    lines += [f'_Static_assert({fact}, "");' for fact in facts]
    # A call with arguments of the wrong number, kind or width draws an error or a warning.
    for name, kinds in libhip.SIGNATURES.items():
        declared = ", ".join(f"{C_TYPES[kind]} a{n}" for n, kind in enumerate(kinds))
        passed = ", ".join(f"a{n}" for n in range(len(kinds)))
        lines.append(f"int call_{name}({declared}) {{ return (int){name}({passed}); }}")
    (source := tmp_path / "facts.c").write_text("\n".join(lines))
    flags = ["-fsyntax-only", "-Wconversion", "-Wtraditional-conversion", "-Wno-sign-conversion"]
    finished = subprocess.run(["cc", *flags, *hip_flags(), source], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    # Only a byte must draw one, as it would be widened but for the prototype.
    expected = [
        f"passing argument {number} of {name} with different width due to prototype"
        for name, kinds in libhip.SIGNATURES.items()
        for number, kind in enumerate(kinds, 1)
        if kind is ctypes.c_ubyte
    ]
    warnings = re.findall(r"warning: ([^[\n]*)", finished.stderr)
    assert [" ".join(re.findall(r"\w+", each)) for each in warnings] == expected


def test_without_either_driver_a_command_that_needs_a_gpu_exits_77(no_drivers, capsys):
    with pytest.raises(SystemExit) as exit_:
        main(["run", "vecadd", "--target", "gfx942", "--gpu"])
    assert exit_.value.code == 77
    assert "nor is AMD's HIP runtime" in " ".join(capsys.readouterr().err.split())


def test_a_runtime_without_a_gpu_gives_its_reason(hip):
    hip["device_count"] = 0
    assert runtime.why_no_device().endswith(
        "hipGetDeviceCount failed: no device (hipErrorNoDevice)"
    )


def test_a_runtime_that_lacks_a_function_is_too_old(hip, monkeypatch):
    monkeypatch.setitem(libhip.SIGNATURES, "hipFromTheFuture", ())
    assert runtime.why_no_device().endswith("older than ROCm 6: it has no hipFromTheFuture")


@pytest.mark.parametrize(("chip", "units"), [(b"gfx942:sramecc+:xnack-", 38), (b"gfx1101", 76)])
def test_the_runtime_names_the_chip_and_counts_its_compute_units(hip, chip, units):
    hip["chip"] = chip
    device = runtime.get_device(1)
    assert (device.name, device.memory_bytes, device.driver_version) == (
        "Stand-in 1",
        192 << 30,
        "6.3",
    )
    assert (device.target.name, device.target.multiprocessors) == (
        chip.decode().split(":")[0],
        units,
    )


def test_an_unknown_chip_is_refused(hip):
    hip["chip"] = b"gfx803"
    with pytest.raises(DeviceError, match=r"is a gfx803, .* knows gfx1100"):
        _ = runtime.get_device().target


@wl.kernel
def mixed(shift: float, x: wl.Tensor, count: int, y: wl.Tensor, factor: float) -> None:
    for i in wl.parallel(x.shape[0]):
        y[i] = wl.where(wl.index(i) < count, x[i] * factor + shift, 0.0)


def test_pytorch_tensors_run_in_place_with_each_argument_at_its_offset(hip, monkeypatch, tmp_path):
    install_frameworks(monkeypatch).torch = STREAM
    x, y = (TorchTensor(aligned(5000), device=1) for _ in range(2))
    built = mixed.compile(0.5, x, 77, y, 3.0)
    (kernel,) = metadata(built.binary, tmp_path)
    hip.follow(kernel["args"])
    segments = []
    hip.kernel = segments.append
    built(0.5, x, 77, y, 3.0)

    # Every parameter has its natural size and alignment, which is what `struct` gives it.
    (launch,) = built.stages.program("unroll").body.find(ops.Launch)
    kinds = {"i64": "q", "f32": "f"}
    layout = "".join(kinds.get(str(value.type), "P") for value in parameters(launch))
    assert struct.calcsize(layout) == kernel["kernarg_segment_size"]
    found = struct.unpack_from(layout, segments[0])
    assert found == (5000, x.data_ptr(), 3.0, 0.5, 77, y.data_ptr())

    ((name, shape, stream, device),) = hip.launches
    assert (name, stream, device, hip["device"]) == (kernel["name"], STREAM, 1, 0)
    assert shape[1:] == [1, 1, kernel["max_flat_workgroup_size"], 1, 1, 0]


def test_numpy_arrays_go_there_and_back(hip, tmp_path):
    x, y = aligned(64) + 2, aligned(64)
    built = mixed.compile(0.0, x, 0, y, 0.0)
    arguments = metadata(built.binary, tmp_path)[0]["args"]
    hip.follow(arguments)

    def copy(packed):
        places = [each["offset"] for each in arguments if each["value_kind"] == "global_buffer"]
        source, destination = (struct.unpack_from("P", packed, place)[0] for place in places)
        ctypes.memmove(destination, source, x.nbytes)

    hip.kernel = copy
    for _ in range(2):
        built(0.0, x, 0, y, 0.0)
    np.testing.assert_array_equal(y, 2)
    assert (hip["allocations"], hip["modules"]) == (0, 1)


def test_temporaries_and_loading_work_during_a_capture(hip, monkeypatch):
    install_frameworks(monkeypatch).torch = 16
    hip["capturing"] = 1
    held = []
    hip.kernel = lambda packed: held.append(hip["allocations"])
    arguments = KERNELS["scan"].make_inputs(dtype=np.dtype("float32"))
    KERNELS["scan"](*(TorchTensor(x) if isinstance(x, np.ndarray) else x for x in arguments))
    assert (held, hip["allocations"]) == ([1], 0)
    assert runtime.get_device().is_capturing(0)


def test_a_persistent_launch_starts_the_blocks_that_fit(hip, monkeypatch):
    install_frameworks(monkeypatch)
    x = TorchTensor(aligned(2**16))
    mixed.with_schedule(wl.Schedule().tile(i=256).warps(4).persistent())(0.0, x, 0, x, 0.0)
    assert hip.launches[0][1][0] == 38 * 2


def test_stream_k_is_a_cooperative_launch(hip, monkeypatch):
    install_frameworks(monkeypatch)
    matrices = [TorchTensor(aligned((256, 256))) for _ in range(3)]
    wl.kernel(KERNELS["gemm"].function).with_schedule(wl.Schedule().stream_k())(*matrices)
    assert len(hip.launches) == hip["cooperative_launches"] == 1


def test_failures_name_the_call(hip):
    device, x = runtime.get_device(), aligned(64)
    with pytest.raises(DeviceError, match="code for sm_80 does not run on GPU 0"):
        mixed.compile(0.0, x, 0, x, 0.0, target="sm_80")(0.0, x, 0, x, 0.0)
    with pytest.raises(DeviceError, match="hipModuleLoadData failed"):
        device.load(b"no code object at all", "kernel")
    with pytest.raises(LimitError, match="4294967296 threads a grid"):
        device.launcher(1, 2**24, BlockShape(256), [])
    hip["launch_status"] = 1
    with pytest.raises(
        DeviceError, match=re.escape("hipModuleLaunchKernel failed: something else")
    ):
        mixed.compile(0.0, x, 0, x, 0.0)(0.0, x, 0, x, 0.0)
    assert hip["allocations"] == 0


def test_events_time_and_order_work(hip):
    clock = c_float.in_dll(hip.library, "clock_ms")

    def work():
        clock.value += 4

    assert runtime.time_interleaved({"work": work}, STREAM)["work"] == (0.004, 0.004, 0.004)
    runtime.get_device().order(0, STREAM)
    assert (hip["waits"], hip["events"]) == (1, 0)
    assert discovery.device_holding(4096) == 1


def test_dlpack_speaks_of_rocm_and_its_default_stream(hip):
    array = dlpack.DeviceArray(runtime.get_device(1), (4,), wl.float32)
    producer = Producer(array)
    assert producer.__dlpack_device__() == (10, 1)
    assert (runtime.view(producer).device, producer.streams) == (1, [0])
