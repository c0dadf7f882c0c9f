"""Traces as the JSON logs of UNC's cuda_scheduling_examiner.

Its viewers take any record without `cpu_times` for a kernel, so Warploom adds keys and never
records. The header's additions are all under the key `warploom`.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np
from numpy.typing import NDArray

from warploom.errors import ArgumentError, WarploomError
from warploom.files import has_contents, read_text, write_whole
from warploom.trace.documents import MOST_NESTING, Node, parse
from warploom.trace.records import SPAN, Detail, Iteration, KernelRun, Site, SiteKind, Trace

FORMAT_VERSION = 1
MOST_BYTES = 256 * 2**20
MOST_MULTIPROCESSORS = 4096
LOGGED_THREADS_PER_SM = 2048
"""`max_resident_threads` is this many for each SM on any chip, and the viewers divide by it."""
_LATEST = 1e12
_PHASES = ("copy_in_times", "execute_times", "copy_out_times")


def to_json(trace: Trace) -> str:
    """The text of a log, with a line for each record."""
    header = {
        "scenario_name": trace.scenario,
        "benchmark_name": trace.benchmark,
        "label": trace.label,
        "max_resident_threads": trace.multiprocessors * LOGGED_THREADS_PER_SM,
        "data_size": trace.data_size,
        "release_time": trace.release_time,
        "PID": trace.process,
        "TID": trace.thread,
        "warploom": {
            "version": FORMAT_VERSION,
            "device": trace.device,
            "threads_per_multiprocessor": trace.threads_per_multiprocessor,
            "simulated": trace.simulated,
            "start_time": trace.start_time,
            "clock_error": trace.clock_error,
            "clock_step": trace.clock_step,
            "stopped": trace.stopped,
            **({} if trace.overhead is None else {"overhead": trace.overhead}),
        },
    }
    lines = [f'"{key}": {json.dumps(value)},' for key, value in header.items() if value is not None]
    records = ",\n".join(["{}", *_records(trace.iterations)])
    return "\n".join(["{", *lines, f'"times": [{records}', "]}", ""])


def write_trace(trace: Trace, path: str | os.PathLike[str]) -> None:
    write_whole(path, to_json(trace))


def refuse_to_replace(paths: Iterable[Path], option: str) -> None:
    """Let a new log replace only a simulated one. `option` is how the user would insist."""
    for path in filter(has_contents, paths):
        try:
            problem = "" if read_trace(path).simulated else "is a recorded log"
        except WarploomError:
            problem = "is not a log"
        if problem:
            hint = f"choose another place, or give {option} to replace it"
            raise ArgumentError(f"will not overwrite {path}, which {problem}", hint=hint)


def read_trace(path: str | os.PathLike[str]) -> Trace:
    """One log, by Warploom or by the original examiner."""
    return _trace(_document(path))


def read_traces(paths: Iterable[str | os.PathLike[str]]) -> dict[Path, Trace]:
    """Logs by their paths. A directory stands for its `.json` files, less any configuration."""
    traces = {}
    for path in map(Path, paths):
        if not path.is_dir():
            traces[path] = read_trace(path)
            continue
        documents = ((file, _document(file)) for file in sorted(path.glob("*.json")))
        found = {file: _trace(root) for file, root in documents if "times" in root}
        if not found:
            raise ArgumentError(f"{path} holds no logs")
        traces |= found
    return traces


def _records(iterations: Iterable[Iteration]) -> Iterator[str]:
    for iteration in iterations:
        spans = [iteration.copy_in, iteration.execute, iteration.copy_out]
        spans.append((iteration.copy_in[0], iteration.copy_out[1]))
        yield _object(dict(zip([*_PHASES, "cpu_times"], map(_seconds, spans), strict=True)))
        for kernel in iteration.kernels:
            members = {
                "kernel_name": json.dumps(kernel.name),
                "block_count": kernel.blocks,
                "thread_count": kernel.threads,
                "shared_memory": kernel.shared_bytes,
                "cuda_launch_times": _seconds(kernel.launch_times),
                "block_times": _seconds(np.c_[kernel.starts, kernel.ends].ravel().tolist()),
                "block_smids": json.dumps(kernel.sms.tolist(), separators=(",", ":")),
                "cpu_core": kernel.cpu_core,
            }
            if kernel.resident:
                members["resident_blocks"] = kernel.resident
            if kernel.detail:
                members["detail"] = _detail_text(kernel.detail)
            yield _object(members)


def _detail_text(detail: Detail) -> str:
    spans = detail.spans
    members = {"sites": [site._asdict() for site in detail.sites]}
    members |= {f"span_{name}s": spans[name].tolist() for name in ("block", "site", "depth")}
    texts = {key: json.dumps(items, separators=(",", ":")) for key, items in members.items()}
    times = _seconds(np.c_[spans["start"], spans["end"]].ravel().tolist())
    return _object(texts | {"span_times": times})


def _seconds(times: Iterable[float]) -> str:
    return f"[{','.join(map('{:.9f}'.format, times))}]"


def _object(members: dict[str, Any]) -> str:
    return "{" + ", ".join(f'"{key}": {text}' for key, text in members.items()) + "}"


def _document(path: str | os.PathLike[str]) -> Node:
    return parse(read_text(path, MOST_BYTES), str(path))


def _trace(root: Node) -> Trace:
    if "times" not in root:
        root.refuse('is not a log: it lacks the key "times"')
    most_threads = MOST_MULTIPROCESSORS * LOGGED_THREADS_PER_SM
    threads = root.get("max_resident_threads").integer(0, most_threads)
    iterations = _iterations(root.get("times"))
    # SM ids need not be contiguous, so one may lie past the count.
    ids = [int(kernel.sms.max(initial=0)) for each in iterations for kernel in each.kernels]
    trace = Trace(
        root.get("scenario_name").text(),
        root.get("benchmark_name").text(),
        max(threads // LOGGED_THREADS_PER_SM, max(ids, default=0) + 1),
        iterations,
        label=root.get("label").text() if "label" in root else None,
        data_size=root.get("data_size", 0).integer(0, 2**64 - 1),
        release_time=root.get("release_time", 0).number(),
        process=root.get("PID", 0).integer(),
        thread=root.get("TID").integer() if "TID" in root else None,
    )
    return _with_additions(trace, root.get("warploom")) if "warploom" in root else trace


def _with_additions(trace: Trace, ours: Node) -> Trace:
    if (version := ours.get("version").integer()) != FORMAT_VERSION:
        ours.refuse(f"has version {version}, and this Warploom reads version {FORMAT_VERSION}")

    def optional(key: str) -> float | None:
        node = ours.get(key, None)
        return None if node.value is None else node.number()

    return replace(
        trace,
        device=ours.get("device", "").text(),
        threads_per_multiprocessor=ours.get("threads_per_multiprocessor", 2048).integer(1, 2**20),
        simulated=ours.get("simulated", False).flag(),
        start_time=optional("start_time"),
        clock_error=optional("clock_error"),
        clock_step=optional("clock_step"),
        stopped=ours.get("stopped", "").text(),
        overhead=optional("overhead"),
    )


def _iterations(times: Node) -> tuple[Iteration, ...]:
    found: list[tuple[Iteration, list[KernelRun]]] = []
    for record in times.items():
        if "cpu_times" in record:
            phases = (record.get(key, record.value["cpu_times"]) for key in _PHASES)
            found.append((Iteration(*(tuple(_numbers(phase, 2).tolist()) for phase in phases)), []))
        elif record.value:
            if not found:
                record.refuse("is a kernel's record, with no record of cpu_times before it")
            found[-1][1].append(_kernel(record))
    return tuple(replace(iteration, kernels=tuple(kernels)) for iteration, kernels in found)


def _kernel(record: Node) -> KernelRun:
    blocks = record.get("block_count").integer()
    times, ids = _numbers(record.get("block_times"), 2 * blocks), record.get("block_smids")
    sms = _below(MOST_MULTIPROCESSORS, ids, blocks)
    return KernelRun(
        record.get("kernel_name", "").text(),
        record.get("thread_count").integer(0, 2**31),
        record.get("shared_memory", 0).integer(),
        tuple(_numbers(record.get("cuda_launch_times", [0, 0, 0]), 3).tolist()),
        times[0::2],
        times[1::2],
        sms,
        record.get("cpu_core", -1).integer(-1),
        record.get("resident_blocks", 0).integer(),
        _detail(record.get("detail"), blocks) if "detail" in record else None,
    )


def _detail(node: Node, blocks: int) -> Detail:
    sites = tuple(map(_site, node.get("sites").items()))
    depths = node.get("span_depths")
    if not isinstance(depths.value, list):
        depths.expected("an array")
    spans = np.zeros(count := len(depths.value), SPAN)
    spans["block"] = _below(blocks, node.get("span_blocks"), count)
    spans["site"] = _below(len(sites), node.get("span_sites"), count)
    spans["depth"] = _below(MOST_NESTING, depths, count)
    spans["start"], spans["end"] = _numbers(node.get("span_times"), 2 * count).reshape(-1, 2).T
    is_role = np.array([site.kind == "role" for site in sites], bool)[spans["site"]]
    if (np.diff(spans["depth"], prepend=-1) > 1).any() or (is_role != (spans["depth"] == 0)).any():
        depths.refuse("must be 0 for roles alone, start at 0, and rise by at most 1 at a time")
    return Detail(sites, spans)


def _site(node: Node) -> Site:
    kind = cast(SiteKind, node.get("kind").choice(get_args(SiteKind)))
    place = node.get("file").text(), node.get("line").integer()
    return Site(kind, node.get("what").text(), *place, node.get("op", "").text())


def _below(limit: int, node: Node, count: int) -> NDArray[np.int64]:
    numbers = _numbers(node, count)
    if ((numbers < 0) | (numbers >= limit) | (numbers % 1 != 0)).any():
        node.refuse(f"must hold whole numbers from 0 to {limit - 1}")
    return numbers.astype(np.int64)


def _numbers(node: Node, count: int) -> NDArray[np.float64]:
    if not isinstance(node.value, list) or len(node.value) != count:
        node.expected(f"an array of {count:,} numbers")
    if not all(type(x) in (int, float) and -_LATEST < x < _LATEST for x in node.value):
        for item in node.items():
            item.number(-_LATEST, _LATEST)
    return np.array(node.value, np.float64)
