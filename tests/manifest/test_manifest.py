"""`warploom compile`'s manifest, and the C example that launches from it."""

import ctypes
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from warploom import runtime
from warploom.cli import main
from warploom.cli.subject import load_subject
from warploom.errors import RunError
from warploom.ir import logs
from warploom.kernels.accuracy import compare
from warploom.runtime import libcuda
from warploom.runtime.cuda import CudaDevice

from ..runtime.stand_in import Map, headers

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"
SCAN = f"{EXAMPLES}/two_pass_scan.py"
SMALL = "vecadd", "n=100", "float32"

CALLS = {
    "gemm in persistent clusters": ("gemm", "m=2048,n=2560,k=128", "bfloat16"),
    "gemm with ragged edges": ("gemm", "m=200,n=136,k=72,transposed_b=1", "float16"),
    "gemm with a split sum": ("gemm", "m=64,n=64,k=4096", "float16", '"split": {"k": 4}'),
    "gemm in fp8": ("gemm", "m=1024,n=256,k=256", "float8_e4m3fn"),
    "attention": ("attention", "length=200,causal=1", "bfloat16"),
    "persistent blocks": ("vecadd", "n=3000000", "float32", '"persistent": true'),
    "three launches": (SCAN, "n=50000", "float32"),
    "three loops in a cooperative launch": (SCAN, "n=50000", "float32", '"persistent": true'),
    "stream-K": ("gemm", "m=640,n=640,k=2048", "bfloat16", '"stream_k": true'),
    "dynamic tiles": ("vecadd", "n=3000000", "float32", '"persistent": true, "dynamic": true'),
    "additions by TMA": (f"{HERE}/subjects.py:added_products", "", "float16"),
    "im2col": (f"{HERE}/subjects.py:shifted_product", "", "float16"),
    "a queue": (f"{EXAMPLES}/breadth_first_search.py", "", "float32"),
    "a print and an assert": (f"{HERE}/subjects.py:chatty", "n=2", "float32"),
    "overlaps and numbers": (f"{HERE}/subjects.py:größe", "", "float32"),
}


@pytest.fixture(autouse=True)
def _in_a_directory_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("WARPLOOM_EMULATE", raising=False)


def compile_(kernel, shape, dtype, choices=None, target="sm_90a"):
    """Runs the command. Gives the manifest's path, and the kernel with its arguments."""
    schedule = choices and f'{{"version": 1, {choices}}}'
    options = ["--shape", shape, "--dtype", dtype, "--target", target, "--out", "my out"]
    with pytest.raises(SystemExit, match="0"):
        main(["compile", kernel, *options, *["--schedule", schedule] * bool(schedule)])
    subject = load_subject(kernel, shape, dtype, schedule)
    return Path("my out", f"{subject.name}.{target}.json"), subject


def tensor_in(data, argument, dtype):
    strides = [stride * dtype.itemsize for stride in argument["strides"]]
    return np.ndarray(argument["shape"], dtype, data, argument["offset"], strides)


def write_files(path, subject):
    """Puts each buffer in a file, as the manifest lays it out, and gives the NAME=FILE words."""
    manifest = json.loads(path.read_text())
    buffers = [bytearray(buffer["bytes"]) for buffer in manifest["buffers"]]
    words = {}
    for argument, array in zip(manifest["arguments"], subject.arguments, strict=True):
        if argument["kind"] == "tensor":
            number = argument["buffer"]
            if array.size:
                tensor_in(buffers[number], argument, array.dtype)[...] = array
            Path(f"{number}.bin").write_bytes(buffers[number])
            words[number] = f"{argument['name']}={number}.bin"
    return list(words.values())


def cc(*arguments):
    header = headers()
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", f"-I{header}", f"-I{EXAMPLES / 'c'}"]
    subprocess.run(["cc", *flags, *arguments], check=True, timeout=120)


@pytest.fixture(scope="module")
def harness(_stand_in_library, tmp_path_factory):
    path = tmp_path_factory.mktemp("harness") / "harness.o"
    cc("-c", "-fPIC", HERE / "harness.c", "-o", path)
    return path


@pytest.fixture
def example(harness, driver, tmp_path):
    """Runs the example on the stand-in driver, in this process, and gives its exit status."""
    cc("-shared", harness, libcuda.LIBRARY, "-o", tmp_path / "example.so")
    library = ctypes.CDLL(str(tmp_path / "example.so"))

    def run(*words):
        words = [str(word).encode() for word in ("launch", *words)]
        return library.run(len(words), (ctypes.c_char_p * len(words))(*words))

    run.attribute_mask = ctypes.c_uint.in_dll(library, "attribute_mask")
    return run


def record(driver, path):
    """Notes each launch in terms that do not depend on where its memory is.

    The PTX gives the size of each parameter. An address becomes its rank by first use, its
    alignment and the bytes there.
    """
    ptx, seen, launches = path.with_suffix(".ptx").read_text(), {}, []
    kinds = {
        each["entry"]: ["buffer" in parameter for parameter in each["parameters"]]
        for each in json.loads(path.read_text())["launches"]
    }

    def located(address):
        contents = address and ctypes.string_at(address, 4)
        return seen.setdefault(address, len(seen)), address % 16, contents

    def on_launch(name, grid, threads, shared_bytes, stream, device, places):
        declared = re.search(rf"\.entry {re.escape(name.decode())}\((.*?)\)", ptx, re.S)[1]
        sizes = re.findall(r"\.[usfb](\d+) [^,\[]*(?:\[(\d+)\])?", declared)
        parameters = []
        for number, ((bits, count), is_address) in enumerate(
            zip(sizes, kinds[name.decode()], strict=True)
        ):
            size = ctypes.sizeof(Map) if count else int(bits) // 8
            data = ctypes.string_at(places[number], size)
            if count or is_address:
                data = located(int.from_bytes(data[:8], "little")), data[8:]
            parameters.append(data)
        launches.append((name, grid, threads, shared_bytes, parameters))
        return 0

    driver.on_launch(on_launch)
    return launches


@pytest.mark.parametrize(
    ("name", "target"), [*((name, "sm_90a") for name in CALLS), ("attention", "sm_80")]
)
def test_the_example_launches_as_the_runtime_does(name, target, example, driver, monkeypatch):
    driver["major"] = int(target[3])
    path, subject = compile_(*CALLS[name], target=target)
    words, blocks, launcher = write_files(path, subject), [], CudaDevice.launcher
    monkeypatch.setattr(CudaDevice, "launcher", lambda *x: blocks.append(x[3]) or launcher(*x))

    wanted = record(driver, path)
    subject.kernel.compile(*subject.arguments, target=target)(*subject.arguments)
    queries = {line for line in driver.log if line.startswith("occupancy")}
    kept = driver["allocations"]
    assert kept <= ("cooperative" in name), "the runtime keeps only a stream's counters"
    driver.log.clear()
    found = record(driver, path)
    assert example(path, *words) == 0
    assert len(wanted) == len(json.loads(path.read_text())["launches"]) > 0
    assert found == wanted
    assert {line for line in driver.log if line.startswith("occupancy")} == queries
    early, cooperative = blocks[-1].early, blocks[-1].cooperative
    mask = early << libcuda.LAUNCH_EARLY | cooperative << libcuda.LAUNCH_COOPERATIVE
    assert example.attribute_mask.value == mask
    assert (driver["allocations"], driver.library.context_depth()) == (kept, 0)


def test_a_map_that_tma_adds_to_is_of_float32_and_needs_version_2():
    manifest = json.loads(compile_(*CALLS["additions by TMA"])[0].read_text())
    assert manifest["version"] == 2
    assert [each["buffer"] for each in manifest["tensor_maps"] if each.get("float32")] == [2]


def test_gemm_s_manifest():
    path, _ = compile_(*CALLS["gemm in persistent clusters"])
    manifest = json.loads(path.read_text())
    (launch,) = manifest["launches"]
    assert (manifest["version"], manifest["binary"]) == (1, "gemm.sm_90a.cubin")
    assert manifest["arguments"][1] == {
        "name": "b",
        "kind": "tensor",
        "dtype": "bfloat16",
        "shape": [128, 2560],
        "strides": [2560, 1],
        "buffer": 1,
        "offset": 0,
    }
    assert [buffer["written"] for buffer in manifest["buffers"]] == [False, False, True]
    assert {each["buffer"] for each in manifest["tensor_maps"]} == {0, 1, 2}
    assert (launch["persistent"], launch["cluster"]) == (True, 2)


def test_several_loops_become_one_cooperative_launch():
    manifest = json.loads(compile_(*CALLS["three loops in a cooperative launch"])[0].read_text())
    assert [launch["cooperative"] for launch in manifest["launches"]] == [True]


def test_a_counter_is_zeroed():
    manifest = json.loads(compile_(*CALLS["dynamic tiles"])[0].read_text())
    assert [each["arguments"] for each in manifest["buffers"] if each["zeroed"]] == [[]]


def test_overlapping_tensors_share_a_buffer_and_every_value_is_json():
    manifest = json.loads(compile_(*CALLS["overlaps and numbers"])[0].read_text())
    buffers = [(buffer["arguments"], buffer["bytes"]) for buffer in manifest["buffers"]]
    assert buffers == [(["x", "y"], 8004), (["empty"], 0), ([], 4000)]
    shown = [each.get("value", each.get("offset")) for each in manifest["arguments"]]
    assert shown == [8000, 4, 0, 0.7, "-inf", 2, "abs"]
    assert len(manifest["launches"]) == 4


def test_specs_stand_for_arrays_and_amd_has_a_manifest_too():
    path, _ = compile_(f"{HERE}/subjects.py:double", "", "float32", target="gfx942")
    manifest = json.loads(path.read_text())
    assert path.with_name(manifest["binary"]).is_file()
    assert [buffer["bytes"] for buffer in manifest["buffers"]] == [1 << 36] * 2
    assert manifest["launches"][0]["threads"] % 64 == 0


def test_the_manual_has_every_key():
    keys, page = set(), (HERE.parents[1] / "docs/manifest.md").read_text()
    for name in ("a print and an assert", "attention"):
        json.loads(compile_(*CALLS[name])[0].read_text(), object_hook=keys.update)
    assert [key for key in keys if f"`{key}`" not in page and f'"{key}"' not in page] == []


def test_files_go_in_and_come_out(example, driver):
    path, _ = compile_(*SMALL)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    places = json.loads(path.read_bytes())["launches"][0]["parameters"]

    def add(name, grid, threads, shared_bytes, stream, device, cells):
        a, b, out = (
            np.ctypeslib.as_array(ctypes.POINTER(ctypes.c_float).from_address(cells[number]), [100])
            for wanted in range(3)
            for number, place in enumerate(places)
            if place.get("buffer") == wanted
        )
        out[:] = a + b + 1
        return 0

    driver.on_launch(add)
    np.arange(100, dtype=np.float32).tofile("my ä.bin")
    assert example(path, "a=my ä.bin", "c=sum.bin") == 0
    assert np.fromfile("sum.bin", np.float32).tolist() == list(range(1, 101))


@pytest.mark.parametrize("n", [2, 4])
def test_the_example_reports_what_the_emulator_does(n, example, driver, capfd, monkeypatch):
    """The emulator fills the logs, and the stand-in's launch copies them in."""
    path, subject = compile_(f"{HERE}/subjects.py:chatty", f"n={n}", "float32")
    tables, read, error = {}, logs.read, ""

    def spy(messages, fetch):
        tables[messages[0].kind] = fetch(1 + n).copy()
        return read(messages, fetch)

    monkeypatch.setattr(logs, "read", spy)
    capfd.readouterr()
    try:
        subject.kernel.compile(*subject.arguments).emulate(*subject.arguments)
    except RunError as failure:
        error = f"{failure.location}: {failure.message}\n"
    printed = capfd.readouterr().out
    assert "[i=1] {größe} 1.5 True -1\n" in printed
    assert ("2.5 is too large" in error) == (n == 4)
    manifest = json.loads(path.read_text())
    kinds = {log["buffer"]: log["kind"] for log in manifest["logs"]}

    def fill(name, grid, threads, shared_bytes, stream, device, cells):
        for number, place in enumerate(manifest["launches"][0]["parameters"]):
            if kind := kinds.get(place.get("buffer")):
                address = ctypes.c_void_p.from_address(cells[number])
                ctypes.memmove(address, tables[kind].ctypes.data, tables[kind].nbytes)
        return 0

    driver.on_launch(fill)
    assert example(path, "y=y.bin") == bool(error)
    assert capfd.readouterr() == (printed, error)
    assert Path("y.bin").exists() != bool(error)


@pytest.mark.parametrize(
    ("old", "new", "word", "message"),
    [
        ('"version": 1', '"version": 3', "", "is not of version 1 or 2"),
        ('"version": 1', '"version" 1', "", "expected a colon at byte 14"),
        ('"version": 1', '"version": ' + "[" * 99, "", "expected less nesting"),
        ('"threads"', '"thread"', "", '"threads" is missing from launches'),
        ('"threads": ', '"threads": -', "", '"threads" must be a whole number below 1025'),
        ('"buffer": 2', '"buffer": 3', "", '"buffer" must be a whole number below 3'),
        ('"hex": "', '"hex": "x', "", '"hex" must be 1 to 8 bytes'),
        (".cubin", "\\u00e9\\ud83d\\ude00\\t", "", "cannot read my out/vecadd.sm_90aé😀\t"),
        (".cubin", ".json", "", "cuModuleLoadData failed"),
        ("", "", "z=short.bin", "z=short.bin is not NAME=FILE"),
        ("", "", "a=short.bin", "short.bin has 3 bytes, not 400"),
        ("", "", "a=absent.bin", "cannot read absent.bin"),
        ("", "", "c=no/where.bin", "cannot write no/where.bin"),
    ],
)
def test_the_example_names_a_mistake(old, new, word, message, example, capfd):
    path, _ = compile_(*SMALL)
    path.write_text(path.read_text().replace(old, new))
    Path("short.bin").write_text("abc")
    assert example(path, *word.split()) == 1
    assert message in capfd.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_the_example_computes_what_the_runtime_does(name):
    target = runtime.get_device().target.name
    path, subject = compile_(*CALLS[name], target=target)
    loaded = re.search(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0]
    cc("-O2", EXAMPLES / "c/launch.c", loaded, "-o", "launch")
    subprocess.run(["./launch", path, *write_files(path, subject)], check=True, timeout=120)

    built = subject.kernel.compile(*subject.arguments, target=target)
    built(*subject.arguments)
    described = json.loads(path.read_text())["arguments"]
    for argument, array in zip(described, subject.arguments, strict=True):
        if argument["name"] in built.outputs:
            data = Path(f"{argument['buffer']}.bin").read_bytes()
            assert array.any()
            assert compare(tensor_in(data, argument, array.dtype), array.astype(np.float64)).passed
