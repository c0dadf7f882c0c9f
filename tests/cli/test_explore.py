"""`warploom explore`: its files, and what it says of the compiler's choices."""

import json
import re
from pathlib import Path

import pytest

from warploom import passes
from warploom.jit import stages

GEMM = "gemm", "--dtype", "bfloat16", "--schedule", '{"version": 1, "tile": {"m": 64, "n": 64}}'
TWO_KINDS_OF_DOT = """\
import numpy as np
import warploom as wl

@wl.kernel
def mixed(x: wl.Tensor, y: wl.Tensor, z: wl.Tensor):
    k = wl.whole(x.shape[1])
    for m, n in wl.parallel(*z.shape):
        z[m, n] = wl.dot(x[m, k], x[k, n], k) * wl.dot(y[m, k], y[k, n], k)

@mixed.inputs
def inputs():
    return [np.zeros((32, 32), dtype) for dtype in (np.float16, np.float32, np.float32)]
"""


@pytest.fixture
def remarks(warploom, monkeypatch):
    """What is said of a kernel, as `topic: text`. nvdisasm is slow, and is left out."""
    monkeypatch.setenv("WARPLOOM_NVDISASM", "absent")

    def explore(*arguments, target="sm_90a"):
        outcome = warploom("explore", *arguments, "--target", target, "--out", "out", "--json")
        assert "There is no sass" in outcome.err
        return "\n".join(f"{x['topic']}: {x['text']}" for x in outcome.json["remarks"])

    return explore


def test_the_files_of_a_users_kernel(warploom, user_file):
    assert warploom("explore", user_file(), "--target", "sm_86", "--out", "my out").status == 0
    out = Path("my out")
    index = (out / "index.md").read_text("utf-8")
    assert {*re.findall(r"\]\((.*?)\)", index), "index.md"} == {path.name for path in out.iterdir()}
    assert len(list(out.glob("*.ir"))) == len(passes.PASSES) + 1
    assert "EXIT" in next(out.glob("*.sass")).read_text()
    assert "### größe.py:9\n\n    y[i] = 2 * x[i]\n\n- load: x, " in index

    resources = json.loads((out / "resources.json").read_text())
    (launch,) = resources["launches"]
    assert (resources["warp_width"], launch["spill_bytes"]) == (32, 0)
    assert launch["constant_bytes"] > 16
    assert launch["occupancy"]["most_warps"] == 48


def test_which_loads_became_tma_and_why_not_the_others(remarks):
    said = remarks(*GEMM, "--shape", "m=128,n=128,k=258")
    assert re.search(r"load: a, .* 4 bytes an instruction", said)
    assert "load: a: not TMA, as its rows are not known to start" in said
    assert re.search(r"load: b, .*: TMA into a pipeline", said)
    assert re.search(r"dot: .*: wgmma_bf16", said)
    assert re.search(r"schedule: tiles of .*m=64", said)


def test_on_a_chip_without_tma(remarks):
    said = remarks(*GEMM, target="sm_80")
    assert re.search(r"load: a, .*cp.async.*16 bytes an instruction", said)
    assert "TMA" not in said
    assert "banks: ldmatrix: no bank conflicts" in said


def test_an_amd_target(warploom):
    found = warploom("explore", "softmax", "--target", "gfx942", "--out", "out", "--json").json
    assert (found["warp_width"], found["launches"][0]["occupancy"]["most_warps"]) == (64, 32)
    assert Path("out/kernel.hsaco").read_bytes().startswith(b"\x7fELF")


def test_why_an_access_is_narrow(remarks, user_file):
    said = remarks(user_file({"2 * x[i]": "x[5 * i]"}), "--shape", "n=4096")
    assert re.search(r"load: x, .* 4 bytes an instruction.*no axis is contiguous", said)
    assert re.search(r"store: y, .* 16 bytes an instruction \(4 along i\)", said)


def test_a_layout_conversion(remarks):
    Path("mixed.py").write_text(TWO_KINDS_OF_DOT)
    said = remarks("mixed.py:mixed")
    assert "goes through shared memory, from lanes(" in said
    assert 'float32 only with precision="tf32"' in said


def test_a_stage_that_does_not_parse_back_is_an_error(warploom, monkeypatch):
    printed = stages.to_text
    monkeypatch.setattr(stages, "to_text", lambda program: printed(program) + "\n")
    outcome = warploom("explore", "vecadd", "--out", "out")
    assert (outcome.status, Path("out").exists()) == (1, False)
    assert "does not parse back" in outcome.err
