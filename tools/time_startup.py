"""Time compiling and starting, beside Triton. It needs a GPU, PyTorch and Triton.

Each figure comes from a new process that has PyTorch and its tensors ready, and is the median of
`--repeats` such processes. `first result` runs from before the import to the first kernel's end,
with the disk cache filled. `cold compile` starts from an empty cache, once another kernel has run.
"""

from __future__ import annotations

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import product
from typing import Any

KERNELS, COMPILERS = ("gemm", "attention"), ("warploom", "triton")
SIDE, HEADS = 4096, (4, 16, 4096, 128)


def ours(kernel: str) -> Callable[..., Any]:
    from warploom import kernels

    return lambda *tensors: getattr(kernels, kernel)(*tensors[:-1], out=tensors[-1])


def tritons(kernel: str) -> Callable[..., Any]:
    """The benchmark's Triton kernel, in the first of its configurations."""
    from warploom.bench import Case, triton_peer

    sizes = {
        "vecadd": {"n": SIDE},
        "gemm": dict.fromkeys("mnk", SIDE),
        "attention": dict(zip(("batch", "heads", "length", "size"), HEADS, strict=True)),
    }
    return next(iter(triton_peer.variants(Case.of(kernel, "bfloat16", **sizes[kernel])).values()))


def child(compiler: str, kernel: str, cold: bool) -> float:
    import torch

    def tensors(count: int, *shape: int) -> list[Any]:
        return [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(count)]

    find = ours if compiler == "warploom" else tritons
    if compiler == "triton":
        import warploom.bench  # noqa: F401  Triton's time should not include our imports.
    arguments = tensors(3, SIDE, SIDE) if kernel == "gemm" else tensors(4, *HEADS)
    if cold:
        find("vecadd")(*tensors(3, SIDE))
    torch.cuda.synchronize()
    start = time.perf_counter()
    find(kernel)(*arguments)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(compiler: str, kernel: str) -> tuple[float, float]:
    """A cold compile, and then a first result from the cache that it filled."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"WARPLOOM_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        command = [sys.executable, __file__, "--child", compiler, kernel]
        cold, warm = (
            float(subprocess.check_output([*command, mode], env=environment))
            for mode in ("cold", "warm")
        )
    return cold, warm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        compiler, kernel, mode = options.child
        print(child(compiler, kernel, mode == "cold"))
        return
    # pip compiles what it installs, but a checkout may have no bytecode.
    compileall.compile_dir(find_spec("warploom").submodule_search_locations[0], quiet=1)
    pairs = list(product(COMPILERS, KERNELS))
    with ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1)) as pool:
        runs = {pair: [] for pair in pairs}
        for pair in pairs * options.repeats:
            runs[pair].append(pool.submit(measure, *pair))
    for kernel, (place, what) in product(KERNELS, enumerate(("cold compile", "first result"))):
        mine, theirs = (
            statistics.median(run.result()[place] for run in runs[compiler, kernel])
            for compiler in COMPILERS
        )
        print(f"{kernel} {what}: {mine:.2f} s, Triton {theirs:.2f} s, ratio {mine / theirs:.2f}")


if __name__ == "__main__":
    main()
