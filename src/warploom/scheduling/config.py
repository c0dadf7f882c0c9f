"""A scenario, as read from a configuration of UNC's cuda_scheduling_examiner."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from warploom.files import read_text
from warploom.runtime.streams import Dimensions
from warploom.scheduling.masks import Mask, read_mask
from warploom.trace.documents import Node, parse

MOST_BYTES = 4 * 2**20
MOST_BENCHMARKS = 256
MOST_SECONDS = 10**6
MOST_NANOSECONDS = MOST_SECONDS * 10**9
NO_PRIORITY = -100
"""What the original's plugins are given where `stream_priority` is absent."""

_SCENARIO_KEYS = (
    *("name", "max_iterations", "max_time", "cuda_device", "benchmarks", "use_processes"),
    *("base_result_directory", "pin_cpus", "do_warmup", "sync_every_iteration"),
)
_BENCHMARK_KEYS = (
    *("filename", "log_name", "label", "thread_count", "block_count", "data_size"),
    *("additional_info", "max_iterations", "max_time", "release_time", "cpu_core"),
    *("stream_priority", "mps_thread_percentage", "sm_mask", "terminator", "block_duration"),
)


@dataclass(frozen=True)
class Benchmark:
    """One entry of `benchmarks`. A cap of 0 is no cap."""

    node: Node
    """The entry itself, from which a workload reads `additional_info`."""
    filename: str
    log_name: str
    label: str | None
    block: Dimensions
    grid: Dimensions
    data_size: int
    max_iterations: int
    max_time: float
    release_time: float
    cpu_core: int | None
    priority: int | None
    mps_percentage: float
    mask: Mask | None
    terminator: bool
    block_duration: float | None
    """Seconds, for the simulator, where the workload does not say."""
    nested: Scenario | None = None
    """What a `task_host` runs."""

    @property
    def plugin(self) -> str | None:
        """NAME, if the file is `./bin/NAME.so` or is a `NAME.so` that does not exist."""
        path = PurePath(self.filename.replace("\\", "/"))
        by_name = path.parent == PurePath("bin") or not os.path.exists(self.filename)  # noqa: PTH110
        return path.stem if path.suffix == ".so" and by_name else None

    @property
    def title(self) -> str:
        return f"{self.node.path} ({self.label or self.filename})"


@dataclass(frozen=True)
class Scenario:
    name: str
    device: int
    benchmarks: tuple[Benchmark, ...]
    use_processes: bool
    directory: str
    pin_cpus: bool
    warm_up: bool
    sync_every_iteration: bool

    def walk(self) -> Iterator[tuple[Scenario, Benchmark]]:
        """Every benchmark at any depth, with the scenario that lists it."""
        for benchmark in self.benchmarks:
            yield self, benchmark
            if benchmark.nested:
                yield from benchmark.nested.walk()

    def log_paths(self, directory: str | os.PathLike[str] | None = None) -> dict[str, Path]:
        """Each benchmark's log, by its place. `directory` stands in for every result directory."""
        owners: dict[Path, str] = {}
        paths = {}
        for scenario, benchmark in self.walk():
            base = scenario.directory if directory is None else directory
            path = Path(os.path.normpath(Path(base, benchmark.log_name)))
            if path in owners and path != Path(os.devnull):
                problem = f"would write its log over that of {owners[path]}, at {path}"
                benchmark.node.refuse(problem, "give each a log_name of its own")
            owners[path], paths[benchmark.node.path] = benchmark.node.path, path
        return paths


def read_scenario(path: str | os.PathLike[str]) -> Scenario:
    """A configuration file."""
    return parse_scenario(read_text(path, MOST_BYTES), str(path))


def parse_scenario(text: str, name: str = "the configuration") -> Scenario:
    scenario = _scenario(parse(text, name))
    if (count := sum(1 for _ in scenario.walk())) > MOST_BENCHMARKS:
        Node(None, name).refuse(f"has {count} benchmarks, but the limit is {MOST_BENCHMARKS}")
    return scenario


def dimensions(node: Node) -> Dimensions:
    """A count, or an array of up to three. Zero is for workloads that ignore it."""
    parts = node.items(1, 3) if isinstance(node.value, list) else [node]
    x, y, z, *_ = *(part.integer(0, 2**31 - 1) for part in parts), 1, 1
    return x, y, z


def _scenario(root: Node) -> Scenario:
    root.allow(_SCENARIO_KEYS)
    name = root.get("name").text()
    caps = root.get("max_iterations").integer(), max(root.get("max_time").number(), 0)
    entries = root.get("benchmarks").items(1, MOST_BENCHMARKS)
    return Scenario(
        name,
        root.get("cuda_device", 0).integer(0, 2**31 - 1),
        tuple(_benchmark(entry, index, *caps) for index, entry in enumerate(entries)),
        root.get("use_processes", False).flag(),
        _path(root.get("base_result_directory", "./results")),
        root.get("pin_cpus", False).flag(),
        root.get("do_warmup", False).flag(),
        root.get("sync_every_iteration", False).flag(),
    )


def _benchmark(node: Node, index: int, max_iterations: int, max_time: float) -> Benchmark:
    node.allow(_BENCHMARK_KEYS)
    filename = _path(node.get("filename"))
    iterations = node.get("max_iterations", -1).integer(-(2**63))
    seconds = node.get("max_time", -1).number()
    core = node.get("cpu_core", -1).integer(-1)
    priority = node.get("stream_priority", NO_PRIORITY).integer(-(2**31), 2**31 - 1)
    percentage = node.get("mps_thread_percentage", 100)
    if percentage.number(0, 100) == 0:
        percentage.expected("above 0")
    duration = node.get("block_duration", 0).integer(0, MOST_NANOSECONDS) / 1e9
    benchmark = Benchmark(
        node,
        filename,
        _path(node.get("log_name", f"{PurePath(filename).stem}_{index}.json")),
        label=node.get("label").text() if "label" in node else None,
        block=dimensions(node.get("thread_count", 0)),
        grid=dimensions(node.get("block_count", 0)),
        data_size=node.get("data_size", 0).integer(0, 2**64 - 1),
        max_iterations=max_iterations if iterations < 0 else iterations,
        max_time=max_time if seconds < 0 else seconds,
        release_time=node.get("release_time", 0).number(0, MOST_SECONDS),
        cpu_core=None if core < 0 else core,
        priority=None if priority == NO_PRIORITY else priority,
        mps_percentage=percentage.number(),
        mask=read_mask(node),
        terminator=node.get("terminator", False).flag(),
        block_duration=duration if "block_duration" in node else None,
    )
    if benchmark.plugin != "task_host":
        return benchmark
    if benchmark.mask:
        node.get("sm_mask").refuse("cannot reach a nested scenario", "mask its benchmarks instead")
    return replace(benchmark, nested=_scenario(node.get("additional_info")))


def _path(node: Node) -> str:
    if not node.text() or "\0" in node.value:
        node.expected("a path")
    return node.text()
