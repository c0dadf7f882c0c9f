"""The original examiner's stock plugins, each as a routine made from a benchmark's settings."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import isqrt, prod

import numpy as np
from numpy.typing import NDArray

from warploom.scheduling import scripted
from warploom.scheduling.actions import Action, Buffer, Copy, HostWalk, Launch, Routine, Wait
from warploom.scheduling.config import MOST_NANOSECONDS, Benchmark
from warploom.scheduling.custom import Loader

MOST_DATA_BYTES = 2**36
_SHARED_LIBRARY = re.compile(r"\.so(\.[0-9.]+)?$")
_HOST_LOADS = 1_000_000
_MOST_WARMING_LOADS = 1 << 16


def stock_routine(benchmark: Benchmark) -> Routine | None:
    """What a benchmark does, if it names a stock plugin other than `task_host`."""
    make = PLUGINS.get(benchmark.plugin or "")
    if make is None:
        return None
    routine = make(benchmark)
    for mask in (launch.mask for launch in routine.launches):
        if mask and routine.null_stream:
            problem = "cannot be honoured, as the NULL stream belongs to the whole GPU"
            benchmark.node.get("sm_mask").refuse(problem, "use a workload with its own stream")
    return routine


def is_binary(benchmark: Benchmark) -> bool:
    """Whether a benchmark names a shared library that is not built in."""
    built_in = benchmark.nested or benchmark.plugin in PLUGINS
    return not built_in and bool(_SHARED_LIBRARY.search(benchmark.filename))


def check_workload(benchmark: Benchmark, loader: Loader | None) -> None:
    """Refuse a workload that does not exist, or a stock one whose settings are malformed."""
    if benchmark.nested or stock_routine(benchmark):
        return
    filename = benchmark.node.get("filename")
    if not is_binary(benchmark):
        if loader is None:
            filename.refuse("names Python code, and no loader was given")
    elif "/" in benchmark.filename and not os.path.exists(benchmark.filename):  # noqa: PTH110
        (nearest,) = difflib.get_close_matches(benchmark.plugin or "", PLUGINS, n=1, cutoff=0)
        problem = f"is {benchmark.filename}, which is neither a file nor a stock plugin"
        filename.refuse(problem, f"the nearest stock plugin is ./bin/{nearest}.so")


def _launch(benchmark: Benchmark, name: str, entry: str, *arguments: int | Buffer) -> Launch:
    grid, block = benchmark.grid, benchmark.block
    return Launch(benchmark.node, name, entry, grid, block, arguments, mask=benchmark.mask)


def _awaited(name: str, launch: Launch) -> Routine:
    return Routine(name, (launch, Wait()), logs_wait=True)


def _count(benchmark: Benchmark, default: int) -> int:
    return benchmark.node.get("additional_info", default).integer(0, MOST_NANOSECONDS)


def _data_size(benchmark: Benchmark, least: int) -> int:
    return benchmark.node.get("data_size").integer(least, MOST_DATA_BYTES)


def _spin(benchmark: Benchmark) -> Launch:
    nanoseconds = _count(benchmark, 10_000_000)
    return replace(_launch(benchmark, "GPUSpin", "spin", nanoseconds), duration=nanoseconds / 1e9)


def _timer_spin(benchmark: Benchmark) -> Routine:
    return _awaited("Timer Spin", _spin(benchmark))


def _default_stream_spin(benchmark: Benchmark) -> Routine:
    return Routine("Timer Spin (default stream)", (_spin(benchmark),), null_stream=True)


def _shared_memory_spin(benchmark: Benchmark) -> Routine:
    info = benchmark.node.get("additional_info")
    info.allow(("duration", "shared_memory_size"))
    info.get("shared_memory_size")  # Only here is it required.
    launch = scripted.spin(benchmark, info, "SharedMem_GPUSpin")
    return _awaited("Timer Spin (shared memory)", launch)


def _counter_spin(benchmark: Benchmark) -> Routine:
    trips = _count(benchmark, 1_000_000)
    return _awaited("Counter Spin", _launch(benchmark, "CounterSpin", "count", trips, Buffer(8)))


def _mandelbrot(benchmark: Benchmark) -> Routine:
    side = isqrt(_data_size(benchmark, 1))
    image, on_host = Buffer(side**2), Buffer(side**2, on_host=True)
    iterations = _count(benchmark, 1000)
    launch = _launch(benchmark, "BasicMandelbrot", "mandelbrot", iterations, image, side)
    launch = replace(launch, grid=(-(-(side**2) // max(launch.threads, 1)), 1, 1))
    return replace(_awaited("Mandelbrot Set", launch), copy_out=(Copy(on_host, image, side**2),))


def _ring(length: int, shuffled: bool) -> NDArray[np.int64]:
    """Each entry holds the index of the next. They make one cycle, the same in every run."""
    order = np.random.default_rng(0).permutation(length) if shuffled else np.arange(length)
    ring = np.empty(length, np.int64)
    ring[order[:-1]], ring[order[-1]] = order[1:], order[0]
    return ring


def _walk(name: str, shuffled: bool, benchmark: Benchmark) -> Routine:
    length = _data_size(benchmark, 8) // 8
    ring, total = Buffer(8 * length, contents=partial(_ring, length, shuffled)), Buffer(8)
    launch = _launch(benchmark, "WalkKernel", "walk", _count(benchmark, 1000), ring, length, total)
    arguments = min(length, _MOST_WARMING_LOADS), ring, length, total
    warming = replace(launch, grid=(1, 1, 1), block=(1, 1, 1), arguments=arguments)
    return replace(_awaited(name, launch), setup=(warming,))


def _host_walk(name: str, shuffled: bool, benchmark: Benchmark) -> Routine:
    length = _data_size(benchmark, 8) // 8
    ring = Buffer(8 * length, on_host=True, contents=partial(_ring, length, shuffled))
    return Routine(name, (HostWalk(ring, _HOST_LOADS),))


def _matrix_multiply(benchmark: Benchmark) -> Routine:
    info = benchmark.node.get("additional_info")
    info.allow(("matrix_width", "skip_copy"))
    width = info.get("matrix_width").integer(1, 2**16)
    size = 4 * width**2

    def contents() -> NDArray[np.float32]:
        return np.random.default_rng(0).random(width**2, np.float32)

    a, b, c = Buffer(size, contents=contents), Buffer(size, contents=contents), Buffer(size)
    x, y, _ = block = benchmark.block
    if prod(block) == 0 or block[2] != 1:
        benchmark.node.get("thread_count").expected("one or two counts above 0")
    launch = _launch(benchmark, "matrix_multiply", "multiply", width, a, b, c)
    routine = _awaited("Matrix Multiply", replace(launch, grid=(-(-width // x), -(-width // y), 1)))
    if info.get("skip_copy", False).flag():
        return routine
    operand, product = Buffer(size, True, contents), Buffer(size, True)
    copy_in: tuple[Action, ...] = Copy(a, operand, size), Copy(b, operand, size), Wait()
    return replace(routine, copy_in=copy_in, copy_out=(Copy(product, c, size),))


PLUGINS: dict[str, Callable[[Benchmark], Routine]] = {
    "timer_spin": _timer_spin,
    "timer_spin_default_stream": _default_stream_spin,
    "sharedmem_timer_spin": _shared_memory_spin,
    "counter_spin": _counter_spin,
    "mandelbrot": _mandelbrot,
    "inorder_walk": partial(_walk, "In-order Walk", False),
    "random_walk": partial(_walk, "Random Walk", True),
    "cpu_inorder_walk": partial(_host_walk, "CPU in-order walk", False),
    "cpu_random_walk": partial(_host_walk, "CPU random walk", True),
    "matrix_multiply": _matrix_multiply,
    "multikernel": scripted.multikernel,
    "stream_action": scripted.stream_action,
}
