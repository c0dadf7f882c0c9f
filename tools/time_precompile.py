"""Time `precompile` for a linear layer, and then its first call at every token count.

It needs a GPU and PyTorch. One process fills an empty disk cache and makes some first calls, as a
server would. A new process then makes them all, with only the disk cache to help it. The exit
status is 1 if any call chose a schedule, compiled or gave a wrong result.
"""

from __future__ import annotations

import argparse
import compileall
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

import warploom as wl
from warploom import codegen, passes
from warploom.processes import usable_cores

TOKENS, WIDTH = range(1, 8193), 4096
CHECK_EVERY, TOLERANCE = 61, 2**-7
"""The tolerance is a share of the largest result."""


class Collector:
    """Adds up the time that Python's garbage collector takes."""

    def __init__(self) -> None:
        self.seconds = 0.0
        gc.callbacks.append(self._note)

    def _note(self, phase: str, _: object) -> None:
        self.seconds += time.perf_counter() * (-1 if phase == "start" else 1)


def precompile(linear: wl.Kernel) -> None:
    rows, weights = wl.spec((TOKENS, WIDTH), "bfloat16"), wl.spec((WIDTH, WIDTH), "bfloat16")
    start = time.perf_counter()
    count = linear.precompile(rows, weights, rows)
    seconds = time.perf_counter() - start
    print(f"precompile: {count} binaries in {seconds:.2f} s on {usable_cores()} cores")


def call_all(linear: wl.Kernel, counts: range, where: str) -> bool:
    torch.manual_seed(0)
    x = torch.randn(TOKENS[-1], WIDTH, dtype=torch.bfloat16, device="cuda")
    w = torch.randn(WIDTH, WIDTH, dtype=torch.bfloat16, device="cuda") / WIDTH**0.5
    out, expected = torch.empty_like(x), x.float() @ w.float().T
    allowed = TOLERANCE * expected.abs().max().item()
    seconds, own, right, collector = {}, {}, {}, Collector()
    with (
        mock.patch.object(codegen, "build", wraps=codegen.build) as build,
        mock.patch.object(passes, "run", wraps=passes.run) as run,
    ):
        for tokens in counts:
            if is_checked := tokens <= 130 or tokens % CHECK_EVERY == 0 or tokens == counts[-1]:
                out.fill_(torch.nan)
            arguments = x[:tokens], w, out[:tokens]
            torch.cuda.synchronize()
            collected, start = collector.seconds, time.perf_counter()
            linear(*arguments)
            seconds[tokens] = time.perf_counter() - start
            own[tokens] = seconds[tokens] - (collector.seconds - collected)
            if is_checked:
                error = (out[:tokens] - expected[:tokens]).abs().max().item()
                right[tokens] = error <= allowed and bool(out[tokens:].isnan().all())
    wrong = [tokens for tokens, is_right in right.items() if not is_right]
    median, high = (1e3 * statistics.quantiles(seconds.values(), n=100)[n] for n in (49, 98))
    print(f"{len(seconds):,} first calls in {where}:")
    print(f"  {build.call_count} compiles and {run.call_count} runs of passes")
    print(f"  {len(right)} results checked, {len(wrong)} wrong", *wrong[:10])
    print(f"  median {median:.2f} ms, 99th percentile {high:.2f} ms")
    for label, times in ("slowest", seconds), ("without Python's garbage collector", own):
        slowest = sorted(times, key=times.__getitem__, reverse=True)[:3]
        print(f"  {label}:", ", ".join(f"{1e3 * times[n]:.1f} ms at {n} tokens" for n in slowest))
    sys.stdout.flush()
    return not (build.called or run.called or wrong)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    is_child = parser.parse_args().child
    sys.path.append(str(Path(__file__).resolve().parents[1]))
    from benchmarks.workloads.inference import linear_kernel

    if is_child:
        return call_all(linear_kernel, TOKENS, "a new process")
    # pip compiles what it installs, but a checkout may have no bytecode.
    compileall.compile_dir(Path(wl.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["WARPLOOM_CACHE_DIR"] = cache
        precompile(linear_kernel)
        passed = call_all(linear_kernel, TOKENS[::16], "the same process")
        return subprocess.call([sys.executable, __file__, "--child"]) == 0 and passed


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
