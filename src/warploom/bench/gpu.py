"""The card that a benchmark runs on: its stream, its graphs and its two clocks."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from statistics import median
from typing import Any

import warploom
from warploom import runtime
from warploom.errors import DeviceError, ToolError
from warploom.runtime import Timing

Runs = Mapping[str, Callable[[], object]]


class Gpu:
    """The first GPU, through PyTorch. All of a benchmark's work goes on one stream of its own."""

    device = "cuda:0"

    def __init__(self, torch: Any, card: runtime.Device) -> None:
        self._cuda, self.name, self.memory_bytes = torch.cuda, card.name, card.memory_bytes
        self.multiprocessors = card.target.multiprocessors
        self.software = software(card, f"PyTorch {torch.__version__}", *_installed("Triton"))
        self.l2_bytes: int = self._cuda.get_device_properties(self.device).L2_cache_size
        self._stream = self._cuda.Stream(self.device)

    @contextmanager
    def active(self, doing: str) -> Iterator[None]:
        """Work on the stream, and wait for it at the end. After a fault, nothing more can run."""
        with self._cuda.stream(self._stream):
            try:
                yield
                self._stream.synchronize()
            except RuntimeError as error:
                reason = str(error).partition("\n")[0]
                raise DeviceError(f"the GPU failed while {doing}: {reason}") from error

    def release_memory(self) -> None:
        """Give back what dropped graphs held, which nothing else can use."""
        self._cuda.empty_cache()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that replays the work as one graph."""
        graph = self._cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            work()
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
        replay: Callable[[], None] = graph.replay
        return replay

    def time_device(self, runs: Runs, warmups: int, repeats: int) -> dict[str, Timing]:
        stream = self._stream.cuda_stream
        return runtime.time_interleaved(runs, stream, warmups=warmups, repeats=repeats)

    def time_host(self, runs: Runs, warmups: int, repeats: int) -> dict[str, Timing]:
        """How long each run keeps the calling thread, from an idle GPU."""
        samples: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(warmups + repeats):
            for name, run in runs.items():
                self._stream.synchronize()
                start = time.perf_counter()
                run()
                samples[name].append(time.perf_counter() - start)
        kept = {name: times[warmups:] for name, times in samples.items()}
        return {name: Timing(median(times), min(times), max(times)) for name, times in kept.items()}


def software(card: runtime.Device, *peers: str) -> str:
    """The versions that a result depends on."""
    own = f"Warploom {warploom.__version__}", f"driver for {card.platform} {card.driver_version}"
    return "; ".join([*own, *peers])


def _installed(package: str) -> list[str]:
    try:
        return [f"{package} {metadata.version(package)}"]
    except metadata.PackageNotFoundError:
        return []


@cache
def open_gpu() -> Gpu:
    """Raises NoDeviceError without a GPU, and ToolError without PyTorch for it."""
    card = runtime.get_device()
    build = "ROCm" if card.platform == "HIP" else "CUDA: pip install torch"
    hint = f"install PyTorch built for {build}"
    try:
        import torch
    except ImportError as error:
        raise ToolError(f"benchmarks need PyTorch: {error}", hint=hint) from None
    if not torch.cuda.is_available():
        raise ToolError(f"PyTorch {torch.__version__} cannot use the {card.name}", hint=hint)
    return Gpu(torch, card)
