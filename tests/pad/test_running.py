"""Run: against the stand-in driver, and through the workers on a GPU."""

import base64
import ctypes
import re
from collections.abc import Callable
from importlib.resources import files

import numpy as np
import pytest

from tests.trace.samples import detailed
from warploom import runtime, sass
from warploom.errors import ArgumentError, DeviceError
from warploom.listing import Options
from warploom.pad import running
from warploom.pad.build import Build
from warploom.pad.request import Request
from warploom.pad.running import Argument, Launch
from warploom.runtime.cubins import launch_cubin

SAXPY = files("warploom.pad").joinpath("samples/saxpy.cu").read_text()
GEMM = files("warploom.pad").joinpath("samples/gemm.py").read_text()
ARGUMENTS = (
    Argument("a", "float32", "2.5"),
    Argument("x", "float32", "64", "index"),
    Argument("y", "float32", "64", "ones"),
    Argument("n", "int32", "0x40"),
)


def run_saxpy(arguments: tuple[Argument, ...], target: str = "sm_90a") -> running.Outcome:
    build = Build.make(Request("cuda", SAXPY, options=Options(target)), "ptx")
    launch = Launch((2, 1, 1), (32, 1, 1), 16, arguments)
    return running.run(build.request, build.assembly, "", launch)


def test_the_form_becomes_a_launch(driver) -> None:
    driver.expect = [ctypes.c_float, ctypes.c_uint64, ctypes.c_uint64, ctypes.c_int]
    driver.kernel = lambda *parameters: driver.pass_time(2)
    outcome = run_saxpy(ARGUMENTS)
    launch = driver.launches[0]
    assert (launch.grid, launch.threads, launch.shared_bytes) == (2, 32, 16)
    assert launch.parameters[::3] == [2.5, 64]
    assert outcome.outputs == {"x": list("012345"), "y": ["1"] * 6}
    assert outcome.timing.median == pytest.approx(0.002)


@pytest.mark.parametrize(
    ("last", "words"),
    [
        (Argument("n", "int64", "1"), "takes 4 bytes"),
        (Argument("n", "int32", "many"), "needs a value of int32"),
        (Argument("n", "int32", str(2**40), "zeros"), "may have from 1 to"),
    ],
)
def test_unfit_arguments_are_refused(driver, last: Argument, words: str) -> None:
    with pytest.raises(ArgumentError, match=words):
        run_saxpy((*ARGUMENTS[:3], last))
    assert not driver.launches


def test_code_for_another_chip_is_refused(driver) -> None:
    with pytest.raises(DeviceError, match="does not run on"):
        run_saxpy(ARGUMENTS, "sm_80")


@pytest.mark.gpu
def test_a_cuda_kernel_runs_after_one_that_faulted(client) -> None:
    target = client.next("gpu")["target"]
    launch = {"grid": "1, 2", "block": "8, 4", "arguments": [each._asdict() for each in ARGUMENTS]}
    client.compile(SAXPY.replace("y[i] =", "y[i + (1ll << 40)] ="), target=target)
    client.send("run", **launch)
    assert "ILLEGAL" in client.next("ran", "not run")["message"].upper()
    client.compile(SAXPY.replace("i < n", "blockIdx.y == 1 && threadIdx.y == 3"), target=target)
    client.send("run", **launch)
    reply = client.next("ran", "not run")
    assert reply["outputs"]["y"] == ["1", "3.5", "6", "8.5", "11", "13.5"]
    assert reply["timing"][0] > 0


def test_a_few_blocks_are_sent_in_detail_and_all_are_summed_up() -> None:
    detail = running._timeline(detailed(blocks=40))["detail"]
    assert detail["rows"][:2] == ["compute, block 0", "compute, block 6"]
    assert "over 40 blocks" in detail["summary"]
    labels = [label for label, _ in detail["activities"]]
    assert (1, labels.index("line 6: tiles"), 13_000, 16_000, 0, 1) in detail["boxes"]


@pytest.mark.gpu
def test_a_python_kernel_is_run_and_traced(client) -> None:
    target = client.next("gpu")["target"]
    client.compile(GEMM, "python", target=target, dtype="bfloat16")
    client.send("run")
    reply = client.next("ran", "not run")
    assert reply["outputs"] == {"c": ["2048"] * 6}
    assert len(reply["trace"]["blocks"]) == reply["trace"]["launches"][0]["blocks"] > 0
    client.send("run", detail=True)
    assert "loop over k" in client.next("ran", "not run")["trace"]["detail"]["summary"]


@pytest.mark.gpu
def test_a_backward_kernel_is_run_and_traced(client) -> None:
    client.compile(GEMM, "python", target=client.next("gpu")["target"], dtype="bfloat16", grad="a")
    client.send("run")
    reply = client.next("ran", "not run")
    assert [*reply["outputs"]] == ["grad_a"]
    assert float(reply["outputs"]["grad_a"][0]) != 0
    assert reply["trace"]["blocks"]


def edit_and_run(client, change: Callable[[str], str], origin: dict, **launch: object) -> dict:
    client.send("edit")
    editable = client.next("editable")
    client.compile(change(editable["text"]), "sass", cubin=editable["cubin"], origin=origin)
    client.send("run", **launch)
    return client.next("ran", "not run")


@pytest.mark.gpu
def test_edited_sass_is_compared_with_its_original(client) -> None:
    target = client.next("gpu")["target"]
    client.compile(SAXPY, target=target)
    launch = {"block": "64", "arguments": [each._asdict() for each in ARGUMENTS]}
    reply = edit_and_run(client, lambda text: re.sub(r"(FFMA R\d+, )", r"\1-", text), {}, **launch)
    assert reply["outputs"]["y"][:3] == ["1", "-1.5", "-4"]
    assert reply["differences"] == {"y": 63} and reply["original"][0] > 0

    origin = {"source": GEMM, "language": "python", "target": target, "dtype": "bfloat16"}
    client.compile(**origin)
    reply = edit_and_run(client, str, origin)
    assert reply["outputs"] == {"c": ["2048"] * 6} and reply["differences"] == {}


@pytest.mark.gpu
def test_an_exported_kernel_runs_with_its_constant_and_global_data(client) -> None:
    source = """__constant__ int table[4] = {2, 3, 5, 7};
    __device__ int more[4] = {10, 20, 30, 40};
    extern "C" __global__ void look_up(int* x) {
        x[threadIdx.x] = table[threadIdx.x] + more[threadIdx.x];
    }"""
    assert client.compile(source, target=runtime.get_device().target.name)["succeeded"]
    client.send("download", what="sass")
    text = base64.b64decode(client.next("download")["data"]).decode()
    edited = re.sub(r"(?m)^ +EXIT", r"    NOP\n\g<0>", text, count=1)
    assert edited != text
    out = np.zeros(4, np.int32)
    launch_cubin(sass.assemble(edited).cubin, "look_up", out, grid=1, block=4)
    assert out.tolist() == [12, 23, 35, 47]
