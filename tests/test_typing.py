"""What a type checker and an editor make of a user's code. `mypy` itself covers the examples."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

CALLS = """
from typing import assert_type

import numpy as np

from warploom import bench, kernels, listing, runtime, sass, scheduling, trace
from warploom.targets import get_target


@wl.kernel
def scale(x: wl.Tensor, y: wl.Tensor, factor: float, negate: bool = False) -> None:
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        assert_type(m, wl.Axis)
        assert_type(2 * wl.exp(x[m, n]).astype(wl.float16) + 1, wl.Tile)
        assert_type(wl.max(x[m, n], n) > 0, wl.Tile)
        total: wl.Tile | float = 0.0
        total += wl.sum(x[m, n], n)
        y[m, n] = -total if negate else x[m, n] * factor


a = np.zeros((4, 4), np.float32)
gemm(a, a, a)
scale(a, y=kernels.softmax(a), factor=2)
fast = scale.with_schedule(wl.Schedule().tile(m=128).warps(8))
fast(a, a, 2.0, negate=True)
scale.grad("x")(a, a, 2.0, grad_y=a, grad_x=a)
backward = gemm.grad("a", "b", deterministic=True).with_schedule(wl.Schedule().warps(8))
backward(a, a, a, a, a, a)
any_kernels: list[wl.Kernel] = [gemm, fast, backward]
built = gemm.compile(a, a, wl.spec((4, 4), "float32"), target="sm_90a")
assert_type(built.binary, bytes)
assert_type(built.stages["ptx"], str)
assert_type(built, wl.Compiled)
assert_type(built.resources.registers, int)
assert_type(gemm.tune(a, a, a).schedule, wl.Schedule)
assert_type(built.trace(a, a, a), trace.Trace)
assert_type(sass.assemble(sass.disassemble(built.binary)).cubin, bytes)
assert_type(listing.read("ptx", "").lines, list[listing.Line])
assert_type(bench.read_csv("results.csv"), list[bench.Row])
assert_type(runtime.time_interleaved({}, 0)["one"].median, float)
logs = scheduling.simulate(scheduling.read_scenario("two.json"), get_target("sm_90"))
assert_type(logs, dict[str, trace.Trace])


@wl.kernel
def visit(visits: wl.Tensor) -> None:
    todo = wl.queue(visits.shape[0])
    todo.push(0)
    for i, node in wl.drain(todo):
        assert_type(i, wl.Axis)
        assert node >= 0, f"{node} is negative"
        todo.push(node + 1, where=wl.atomic_add(visits, node, 1) == 0)
"""

MISTAKES = """
gemm(a, a)  # call-arg
scale(a, a, "two")  # arg-type
fast(a, a, 2.0, negated=True)  # call-arg
gemm.with_schedule("fast")  # arg-type
gemm.grad(["a"])  # arg-type
wl.Schedule().warps("8")  # arg-type
wl.softmax  # attr-defined


@wl.kernel
def wrong(x: wl.Tensor) -> None:
    for m, n in wl.parallel(x.shape[0], x.size):  # union-attr
        wl.exp(x)  # arg-type
        wl.sum(x[m, n], 1)  # arg-type
        wl.dot(x[m, n], x[m, n])  # call-arg
        wl.dot(x[m, n], x[m, n], n, precision="rough")  # arg-type
        wl.atomic_add(x, (m, n), 1, order="strict")  # arg-type
        x[m, n].astype("float32")  # arg-type
        x[m, n] + "1"  # arg-type
        x[m, 1:]  # index
"""


@pytest.fixture
def readme():
    """The README's kernel."""
    return re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)[0]


def test_mypy_flags_the_mistakes_and_nothing_else(readme, tmp_path):
    pytest.importorskip("mypy", reason="needs mypy")
    text = readme + CALLS + MISTAKES
    (tmp_path / "user.py").write_text(text)
    # The project's settings are --strict, and sharing them shares the linter's cache.
    command = [sys.executable, "-m", "mypy", "--strict", tmp_path / "user.py"]
    environment = os.environ | {"MYPYPATH": str(ROOT / "src")}
    report = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    found = set(re.findall(r"user\.py:(\d+): error: .*\[([\w-]+)\]$", report.stdout, re.M))
    lines = enumerate(text.splitlines(), 1)
    wanted = {(str(number), line.split("# ")[1]) for number, line in lines if "  # " in line}
    assert found == wanted, report.stdout + report.stderr


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("wl.", {"kernel", "parallel", "bfloat16", "Schedule"}),
        ("gemm.", {"compile", "with_schedule", "tune", "grad"}),
        ("wl.Schedule().warps(8).", {"tile", "stages"}),
        ("def f(x: wl.Tensor):\n    x.", {"shape", "dtype", "ndim"}),
        ("def f(x: wl.Tensor):\n    wl.exp(x[0]).", {"astype", "bitcast"}),
        ("for k in wl.serial(4):\n    k.", {"start", "stop"}),
    ],
)
def test_an_editor_completes(readme, typed, offered, tmp_path, monkeypatch):
    jedi = pytest.importorskip("jedi", reason="needs Jedi")
    monkeypatch.setattr(jedi.settings, "cache_directory", str(tmp_path))
    script = jedi.Script(readme + typed, project=jedi.Project(ROOT / "src"))
    assert offered <= {completion.name for completion in script.complete()}
