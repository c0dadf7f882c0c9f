"""Time `precompile` for a linear layer, and then its first call at every token count.

It needs a GPU and PyTorch. One process fills an empty disk cache. A second only calls the kernel.
A third runs `precompile` again before its calls, as a server would when it starts. The exit status
is 1 if any call chose a schedule, compiled or gave a wrong result.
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
from pathlib import Path
from unittest import mock

import warploom as wl
from warploom import codegen, passes
from warploom.processes import usable_cores

TOKENS, WIDTH = range(1, 8193), 4096
CHECK_EVERY, TOLERANCE = 61, 2**-7
"""The tolerance is a share of the largest result."""


def precompile(linear: wl.Kernel, label: str) -> None:
    rows, weights = wl.spec((TOKENS, WIDTH), "bfloat16"), wl.spec((WIDTH, WIDTH), "bfloat16")
    start = time.perf_counter()
    count = linear.precompile(rows, weights, rows)
    seconds = time.perf_counter() - start
    print(f"precompile {label}: {count} binaries in {seconds:.2f} s on {usable_cores()} cores")


def call_all(linear: wl.Kernel, precompile_first: bool) -> bool:
    import torch

    torch.manual_seed(0)
    x = torch.randn(TOKENS[-1], WIDTH, dtype=torch.bfloat16, device="cuda")
    w = torch.randn(WIDTH, WIDTH, dtype=torch.bfloat16, device="cuda") / WIDTH**0.5
    out, expected = torch.empty_like(x), x.float() @ w.float().T
    allowed = TOLERANCE * expected.abs().max().item()
    if precompile_first:
        precompile(linear, "from the full cache")
    seconds, right = {}, {}
    with (
        mock.patch.object(codegen, "build", wraps=codegen.build) as build,
        mock.patch.object(passes, "run", wraps=passes.run) as run,
    ):
        for tokens in TOKENS:
            if is_checked := tokens <= 130 or tokens % CHECK_EVERY == 0 or tokens == TOKENS[-1]:
                out.fill_(torch.nan)
            arguments = x[:tokens], w, out[:tokens]
            torch.cuda.synchronize()
            start = time.perf_counter()
            linear(*arguments)
            seconds[tokens] = time.perf_counter() - start
            if is_checked:
                error = (out[:tokens] - expected[:tokens]).abs().max().item()
                right[tokens] = error <= allowed and bool(out[tokens:].isnan().all())
    wrong = [tokens for tokens, is_right in right.items() if not is_right]
    slowest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:4]
    percentiles = statistics.quantiles(seconds.values(), n=100)
    print(f"{len(seconds):,} first calls in a new process{', after that' * precompile_first}:")
    print(f"  {build.call_count} compiles and {run.call_count} runs of passes")
    print(f"  {len(right)} results checked, {len(wrong)} wrong", *wrong[:10])
    print(
        f"  median {1e3 * percentiles[49]:.2f} ms, 99th percentile {1e3 * percentiles[98]:.2f} ms"
    )
    print("  slowest:", ", ".join(f"{1e3 * seconds[n]:.1f} ms at {n} tokens" for n in slowest))
    return not (build.called or run.called or wrong)


def main() -> bool:
    steps = "fill", "call", "serve"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", choices=steps, help=argparse.SUPPRESS)
    if step := parser.parse_args().child:
        sys.path.append(str(Path(__file__).resolve().parents[1]))
        from benchmarks.workloads.inference import linear_kernel

        if step != "fill":
            return call_all(linear_kernel, precompile_first=step == "serve")
        precompile(linear_kernel, "from an empty cache")
        return True
    # pip compiles what it installs, but a checkout may have no bytecode.
    compileall.compile_dir(Path(wl.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"WARPLOOM_CACHE_DIR": cache}
        commands = ([sys.executable, __file__, "--child", step] for step in steps)
        statuses = [subprocess.call(command, env=environment) for command in commands]
    return not any(statuses)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
