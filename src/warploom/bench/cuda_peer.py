"""Builds `references.cu` with nvcc or hipcc, and launches its kernels on PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Callable
from ctypes import addressof, c_float, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from warploom import runtime
from warploom.bench.cases import Case
from warploom.errors import ArgumentError
from warploom.files import scratch_directory
from warploom.ir.dtypes import DTYPES
from warploom.kernels.layernorm import EPSILON
from warploom.runtime.device import BlockShape
from warploom.toolchain import find_tool

SOURCE = Path(__file__).with_name("references.cu")
THREADS = 256
SCAN_BLOCKS = 2048


@cache
def build(dtype: str, width: int, target: str) -> bytes:
    with scratch_directory({SOURCE.name: SOURCE.read_bytes()}) as directory:
        cubin = directory / "references.cubin"
        compiler, options = "nvcc", ["-cubin", f"-arch={target}"]
        if target.startswith("gfx"):
            compiler, options = "hipcc", ["--genco", "-O3", f"--offload-arch={target}"]
        options += ["-std=c++17", "-o", cubin.name]
        macros = [f"-DELEMENT={dtype}", f"-DWIDTH={width}"]
        find_tool(compiler).run(*options, *macros, SOURCE.name, directory=directory)
        return cubin.read_bytes()


def call_for(case: Case, vectorised: bool) -> Callable[..., None]:
    """A function of the case's tensors. It raises ToolError if the source cannot be built."""
    width = 16 // DTYPES[case.dtype].bytes if vectorised else 1
    divided = case.extents if case.kernel == "gemm" else case.extents[-1:]
    if any(size % width for size in divided):
        raise ArgumentError(f"it needs sizes that are multiples of {width}")
    device = runtime.get_device()
    image, vectors = build(case.dtype, width, device.target.name), [n // width for n in divided]

    def launch(name: str, blocks: int, *arguments: Any) -> None:
        values = [_parameter(argument) for argument in arguments]
        with device.current():
            function, places = device.load(image, name), list(map(addressof, values))
            start = device.launcher(function, blocks, BlockShape(THREADS), places)
            start(runtime.current_stream(arguments[0]))

    def scan(x: Any, y: Any) -> None:
        (n,) = vectors
        chunk = _blocks(n, SCAN_BLOCKS * THREADS) * THREADS
        totals = runtime.empty_like(x, (SCAN_BLOCKS,), "float32")
        launch("scan_totals", _blocks(n, chunk), x, totals, n, chunk)
        launch("scan_chunks", _blocks(n, chunk), x, totals, y, n, chunk)

    if case.kernel == "scan":
        return scan
    threads = vectors[0] * vectors[1] if case.kernel == "gemm" else vectors[0]
    blocks = case.extents[0] if len(case.extents) == 2 else _blocks(threads, THREADS)
    scalars = [*vectors, EPSILON] if case.kernel == "layernorm" else vectors
    return lambda *tensors: launch(case.kernel, blocks, *tensors, *scalars)


def _blocks(items: int, each: int) -> int:
    return -(-items // each)


def _parameter(argument: Any) -> c_int64 | c_float | c_void_p:
    if isinstance(argument, int):
        return c_int64(argument)
    return c_float(argument) if isinstance(argument, float) else c_void_p(argument.data_ptr())
