"""The manual's Python and commands run as they are printed, on the emulator."""

import re
import shlex
import shutil
import subprocess
import textwrap
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import typer

import warploom as wl
from warploom import cli, runtime
from warploom.toolchain import find_tool
from warploom.trace.logs import to_json

from ..cli.conftest import warploom  # noqa: F401
from ..trace.samples import detailed
from .pages import PAGES, ROOT, block, blocks

pytestmark = pytest.mark.filterwarnings("ignore::warploom.EmulationWarning")
SAMPLES = ROOT / "src/warploom/pad/samples"
ONES = np.ones((3, 40), np.float32)


@pytest.fixture(autouse=True)
def _files_that_the_pages_speak_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WARPLOOM_EMULATE", "1")
    saxpy, log = (SAMPLES / "saxpy.cu").read_text(), ROOT / "tests/trace/original/priority_1_0.json"
    results = (ROOT / "docs/performance/results.csv").read_text().splitlines(keepends=True)
    files = {
        "layer.py": block("tutorial.md", "python", "# layer.py"),
        "small.json": block("tutorial.md", "json", '{"version"'),
        "scenario.json": block("tutorial.md", "json", "{\n"),
        "scale.py": block("command-line.md", "python", "import numpy"),
        "two.json": block("scheduling.md", "json", "{"),
        "gemm.py": (SAMPLES / "gemm.py").read_text(),
        "kernel.cu": saxpy,
        "old.cu": saxpy,
        "new.cu": saxpy.replace("+ y[i]", "- y[i]"),
        "lib.cu": "template <class T> __global__ void scale(T* x) { *x *= TILE; }",
        "results.csv": "".join(results[:2]),
        "trace.json": log.read_text(),
        "detail.json": to_json(detailed()),
        "gemm.json": log.read_text(),
    }
    for name, text in files.items():
        Path(name).write_text(text, "utf-8")
    Path("include").mkdir()
    Path("examples").symlink_to(ROOT / "examples")


def skip_without_mlir(text):
    if re.search(r"via\W+mlir", text):
        pytest.importorskip("mlir", reason="needs the extra for MLIR")


def execute(text, names, file):
    Path(file).write_text(text, "utf-8")
    exec(compile(text, Path(file).absolute(), "exec"), names)


def surroundings(page):
    """The names that a page's code takes for granted."""
    names = {"np": np, "a": ONES, "b": ONES.T.copy(), "c": np.zeros((3, 3), np.float32)}
    execute(block("README.md", "python", ""), names, "readme.py")
    if page == "ir.md":
        names["text"] = block(page, "", "warploom-ir")
    elif page == "emulator.md":
        names["program"] = names["gemm"].compile(*map(names.get, "abc")).stages.program("tile-ir")
    elif page == "assembler.md":
        names["source"] = block(page, "sass", "")
    elif page == "pad.md":
        names["source"] = Path("kernel.cu").read_text()
    return names


SUM = "for m in wl.parallel(x.shape[0]):\n{}    out[m] = total"
BODIES = {
    "total": (SUM, {"x": ONES, "out": np.zeros(3)}, [40] * 3),
    "for row": ("{}", {"offsets": np.array([0, 1, 3]), "out": np.full(3, 9)}, [0, 1, 1]),
    "for i": ("{}", {"label": np.array([1, 1, 0]), "counts": np.zeros(2)}, [1, 2]),
    "for m, n": ("{}", {"x": ONES, "dw": np.zeros(40)}, [3] * 40),
    "for m": ("{}", {"where": np.array([1]), "table": np.array([0, 1.25])}, [0, 1.25]),
}
"""For code from within a kernel: what goes round it, the arguments, and the last one's values."""

KERNEL_CALLS = {
    "gemm": ([ONES, ONES.T, np.zeros((3, 3))], [[40] * 3] * 3),
    "visit_tree": ([np.zeros(7, np.int32)], [1] * 7),
    "halve_until_small": ([np.array([8.0, 2]), np.array([8.0])], [1]),
}
NEEDS_A_GPU = (".tune(", "launch_cubin(", "bench.Experiment(", "scheduling.run(", "\nbuilt(")


def run_body(text, names, frame, arguments, wanted):
    body = frame.format(text if frame == "{}" else textwrap.indent(text, "    "))
    head = f"@wl.kernel\ndef body({', '.join(f'{name}: wl.Tensor' for name in arguments)}):\n"
    execute(head + textwrap.indent(body, "    "), names, "body.py")
    check_call(names["body"], arguments.values(), wanted)


def check_call(kernel, arguments, wanted):
    arrays = [array.copy() for array in arguments]
    kernel(*arrays)
    assert arrays[-1].tolist() == wanted


# tests/pytorch runs that page's code, and checks its gradients.
@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "python") and x != "pytorch.md"])
def test_python(page):
    names = surroundings(page)
    for number, text in enumerate(blocks(page, "python")):
        skip_without_mlir(text)
        if "import torch" in text:
            pytest.importorskip("torch", reason="needs PyTorch")
            text = text.replace("4096", "64").replace('"cuda"', '"cpu"')
        text = text.replace("range(1, 8193)", "range(1, 3)")
        needs_a_gpu = any(call in text for call in NEEDS_A_GPU)
        if needs_a_gpu and runtime.devices():
            pytest.skip("it would use the GPU")
        if start := next((start for start in BODIES if text.startswith(start)), None):
            run_body(text, names, *BODIES[start])
        elif text.startswith("class Slot(Op"):
            assert text in (ROOT / "src/warploom/ir/ops/staging.py").read_text()
        else:
            with pytest.raises(wl.NoDeviceError) if needs_a_gpu else nullcontext():
                execute(text, names, f"block_{number}.py")
            for name in KERNEL_CALLS.keys() & re.findall(r"^def (\w+)", text, re.M):
                check_call(names[name], *KERNEL_CALLS[name])


def commands(page):
    """Each command's words, with the lines of output that are shown after it."""
    for text in blocks(page, "", "sh"):
        for part in re.split(r"^\$ ", text, flags=re.M)[1:] or text.splitlines():
            line, *shown = part.splitlines() or [""]
            if line.startswith(("warploom ", "sed ")):
                yield line, shown


ONLY_PARSED = re.compile(r"warploom (bench|tune|pad|sched run)\b|.* --(gpu|trace)\b")
"""These need a GPU, or serve until they are stopped."""
QUICKER = {"run gemm": "--shape m=64,n=64,k=64", "sched plot": "--kind html", "report": "--no-pdf"}


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))])
def test_commands(page, warploom):  # noqa: F811
    for name, source in [("libkernels.so", "new.cu"), ("old.so", "old.cu")] * (page == "pad.md"):
        flags = "-arch=sm_80", "-shared", "-cudart=none", "-cudadevrt=none", "-Xcompiler=-fPIC"
        find_tool("nvcc").run(*flags, source, "-o", name)
    for line, shown in commands(page):
        skip_without_mlir(line)
        _, name, *words = shlex.split(line, comments=True)
        if line.startswith("sed "):
            subprocess.run(line, shell=True, check=True, timeout=60)
            assert Path(words[-1]).read_text() != Path(words[-3]).read_text(), line
        elif ONLY_PARSED.match(line):
            typer.main.get_command(cli._application(name)).commands[name].make_context(name, words)
        else:
            if "recorded" in words:
                shutil.copytree("predicted", "recorded", dirs_exist_ok=True)
            more = next((x for start, x in QUICKER.items() if f"warploom {start}" in line), "")
            outcome = warploom(name, *words, *more.split())
            assert outcome.status == ("wrong.py" in words), f"{line}\n{outcome.err}"
            printed = " ".join((outcome.out + outcome.err).split())
            assert [x for x in shown if " ".join(x.split()) not in printed] == [], printed
            if "edited.cubin" in words and name == "view":
                assert re.search(r"^-.* FMUL .* 0\.125\n\+.* FMUL .* 0\.25$", outcome.out, re.M)


def test_the_ir_example_goes_through_passes(warploom):  # noqa: F811
    Path("gemm.ir").write_text(block("ir.md", "", "warploom-ir"))
    outcome = warploom("opt", "gemm.ir", "--passes", "canonicalize,cse,fuse,outline,reread,tile")
    assert re.search(r"dot\(.* : f32\[m:\d+, n:\d+\]", outcome.out), outcome.err


def test_the_schedules_are_read():
    texts = [path.read_text("utf-8") for path in PAGES.values()]
    schedules = re.findall(r'\{"version": 1(?:[^{}]|\{[^{}]*\})*\}', "".join(texts))
    assert len({wl.Schedule.from_json(text) for text in schedules}) >= 5
