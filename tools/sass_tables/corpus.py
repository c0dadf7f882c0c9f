"""The cubins that the learner sees, and those that it must not. Each is compiled once and kept."""

from __future__ import annotations

import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from tools.sass_tables import cuda_kernels, ptx_kernels
from warploom.errors import ToolError, WarploomError
from warploom.files import write_whole
from warploom.ir.dtypes import DTYPES
from warploom.kernels.catalog import KERNELS
from warploom.sass.architectures import ARCHITECTURES
from warploom.toolchain import find_tool

DIRECTORY = Path("build/sass-corpus")
TABLES = sorted({architecture.table for architecture in ARCHITECTURES.values()})
TRAINING_SEED = 1
FIRST_HELD_OUT_SEED = 1000
KERNELS_A_MODULE = 60


def training(directory: Path, target: str) -> list[Path]:
    drawn = directory / target / "training-ptx.cubin"
    if not drawn.exists():
        _compile_what_is_legal(ptx_kernels.module(TRAINING_SEED, 330, target), drawn, target)
    calls = {drawn.with_name(f"calls{option}.cubin"): option for option in ("-O3", "-G")}
    for cubin, option in calls.items():
        if not cubin.exists():
            source = Path(__file__).with_name("calls.cu")
            find_tool("nvcc").run("-cubin", option, f"-arch={target}", source, "-o", cubin)
    return [drawn, cuda_module(directory, target, TRAINING_SEED), *calls]


def held_out(directory: Path, target: str, modules: int) -> dict[str, list[Path]]:
    """By where they come from. Triton's are left out where it is not installed."""
    seeds = range(FIRST_HELD_OUT_SEED, FIRST_HELD_OUT_SEED + modules)
    found = {
        "CUDA C++": [cuda_module(directory, target, seed) for seed in seeds],
        "library": _kept(directory / target / "library", _library(target)),
    }
    if find_spec("triton"):
        from tools.sass_tables import triton_kernels

        built = triton_kernels.cubins(_capability(target))
        found["Triton"] = _kept(directory / target / "triton", built)
    return found


def cuda_module(directory: Path, target: str, seed: int, kernels: int = KERNELS_A_MODULE) -> Path:
    """Targets from sm_80 on share the PTX, as nvcc's front end takes as long as ptxas."""
    cubin = directory / target / f"cuda-{seed}.cubin"
    virtual = f"compute_{min(_capability(target), 80)}"
    ptx = directory / virtual / f"cuda-{seed}.ptx"
    if not ptx.exists():
        write_whole(ptx.with_suffix(".cu"), cuda_kernels.module(seed, kernels))
        find_tool("nvcc").run("-w", "-ptx", f"-arch={virtual}", ptx.with_suffix(".cu"), "-o", ptx)
    if not cubin.exists():
        cubin.parent.mkdir(exist_ok=True)
        find_tool("ptxas").run(f"-arch={target}", ptx, "-o", cubin)
    return cubin


def _capability(target: str) -> int:
    return int(target.removeprefix("sm_").rstrip("a"))


def _compile_what_is_legal(ptx: str, cubin: Path, target: str) -> None:
    lines, source = ptx.split("\n"), cubin.with_suffix(".ptx")
    while True:
        write_whole(source, "\n".join(lines))
        finished = find_tool("ptxas").run(f"-arch={target}", source, "-o", cubin, check=False)
        if not finished.returncode:
            return
        refused = [int(n) - 1 for n in re.findall(r"line (\d+); (?:error|fatal)", finished.stderr)]
        if not any(lines[number] for number in refused):
            raise ToolError(f"ptxas refuses {source}:\n{finished.stderr[:2000]}")
        for number in refused:
            lines[number] = ""


def _library(target: str) -> Iterator[tuple[str, bytes]]:
    for name, kernel in KERNELS.items():
        assert kernel.make_inputs
        for dtype in ("float16", "bfloat16", "float32"):
            arguments = kernel.make_inputs(dtype=DTYPES[dtype].numpy)
            try:
                yield f"{name}-{dtype}", kernel.compile(*arguments, target=target).binary
            except WarploomError as error:
                print(f"{target}: left out {name} in {dtype}: {error.message}")


def _kept(directory: Path, cubins: Iterator[tuple[str, bytes]]) -> list[Path]:
    if not directory.exists():
        for name, cubin in list(cubins):
            write_whole(directory / f"{name}.cubin", cubin)
    return sorted(directory.glob("*.cubin"))
