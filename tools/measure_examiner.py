"""Measures on the GPU how much the examiner and tracing disturb what they observe.

python tools/measure_examiner.py
"""

import json
import tempfile
from itertools import pairwise
from statistics import median

import ml_dtypes
import numpy as np

from warploom import runtime, scheduling, trace
from warploom.kernels.catalog import KERNELS
from warploom.runtime import copies

BENCHMARKS, KERNELS_EACH = 8, 20


def microseconds(seconds: list[float]) -> str:
    low, middle, high = np.percentile(seconds, [0, 50, 100]) * 1e6
    return f"median {middle:.1f} us ({low:.1f} to {high:.1f}, {len(seconds)} samples)"


def measure_launches(stagger: float) -> None:
    """Eight benchmarks each launch a row of kernels, whose releases are `stagger` seconds apart."""
    kernel = {"kernel_label": "K", "duration": 500_000, "block_count": 4, "thread_count": 256}
    common = {"filename": "./bin/multikernel.so", "additional_info": [kernel] * KERNELS_EACH}
    benchmarks = [common | {"release_time": 0.05 + n * stagger} for n in range(BENCHMARKS)]
    settings = {"name": "launches", "max_iterations": 1, "max_time": 0, "do_warmup": True}
    scenario = scheduling.parse_scenario(json.dumps(settings | {"benchmarks": benchmarks}))
    with tempfile.TemporaryDirectory() as directory:
        logs = list(scheduling.run(scenario, directory).values())
    figures = {"release to first launch": [], "release to first block": []}
    figures |= {"launch to launch": [], "between launch calls": [], "kernel to kernel": []}
    for log in logs:
        release, kernels = log.start_time + log.release_time, log.kernels
        figures["release to first launch"].append(kernels[0].launch_times[0] - release)
        figures["release to first block"].append(kernels[0].starts.min() - release)
        for one, other in pairwise(kernels):
            figures["launch to launch"].append(other.launch_times[0] - one.launch_times[0])
            figures["between launch calls"].append(other.launch_times[0] - one.launch_times[1])
            figures["kernel to kernel"].append(other.starts.min() - one.ends.max())
    print(f"{logs[0].device}, releases {stagger * 1e3:g} ms apart:")
    for name, seconds in figures.items():
        print(f"  {name}: {microseconds(seconds)}")
    print(f"  clock error {logs[0].clock_error * 1e6:.1f} us, step {logs[0].clock_step * 1e9:g} ns")


def measure_tracing() -> None:
    device = runtime.get_device()
    a = (
        np.random.default_rng(0)
        .standard_normal((4096, 4096), np.float32)
        .astype(ml_dtypes.bfloat16)
    )
    arguments = a, a.copy(), np.zeros_like(a)
    built = KERNELS["gemm"].compile(*arguments)
    tracer = built.tracer(device, *arguments)
    plain = built._prepare(device, tracer.call).plan
    views = list(tracer.call.views.values())
    with copies.on_device(device, views, ()) as addresses, tracer.records() as (records, _):
        with_records = [*addresses, records]
        contenders = {
            "plain": lambda: plain.launch(addresses, (), 0),
            "traced": lambda: tracer.plan.launch(with_records, (), 0),
        }
        rounds = [runtime.time_interleaved(contenders, 0, repeats=100) for _ in range(5)]
    before, after = (median(each[name].median for each in rounds) for name in contenders)
    print(f"{device.name}, gemm at 4096 cubed in bfloat16:")
    print(f"  {before * 1e6:.1f} us plain, {after * 1e6:.1f} us traced: {after / before - 1:+.2%}")
    print(f"  {trace.summarise(built.trace(*arguments))[0]}")


if __name__ == "__main__":
    measure_launches(0.001)
    measure_launches(0)
    measure_tracing()
