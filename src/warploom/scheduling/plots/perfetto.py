"""A scene in the Trace Event format, which Perfetto opens. Times are microseconds."""

from __future__ import annotations

import json
from collections.abc import Iterator

import numpy as np

from warploom.scheduling.plots.scene import Scene

_HOST = 1
"""The process id of the host's tracks. Those of the SMs follow it."""


def to_perfetto(scene: Scene) -> str:
    """A process for each SM, with a track for each place in its lane, and one for the host."""
    events = [*_host_events(scene), *_block_events(scene)]
    return json.dumps({"traceEvents": events, "otherData": {"scenario": scene.title}})


def _name(kind: str, name: str, process: int, thread: int = 0) -> dict[str, object]:
    return {
        "ph": "M",
        "name": f"{kind}_name",
        "pid": process,
        "tid": thread,
        "args": {"name": name},
    }


def _slice(name: str, start: float, end: float, process: int, thread: int) -> dict[str, object]:
    first, last = round(start * 1e9), round(end * 1e9)
    times = {"ts": first / 1e3, "dur": (last - first) / 1e3}
    return {"ph": "X", "name": name, "pid": process, "tid": thread, **times}


def _host_events(scene: Scene) -> Iterator[dict[str, object]]:
    yield _name("process", "Host", _HOST)
    for thread, (trace, name) in enumerate(zip(scene.traces, scene.names, strict=True), 1):
        yield _name("thread", name, _HOST, thread)
        for iteration in trace.iterations:
            spans = [(x, getattr(iteration, x)) for x in ("copy_in", "execute", "copy_out")]
            spans += [(f"launch {run.name}", run.launch_times[:2]) for run in iteration.kernels]
            for what, (start, end) in spans:
                if end > start:
                    yield _slice(what, start - scene.origin, end - scene.origin, _HOST, thread)


def _block_events(scene: Scene) -> Iterator[dict[str, object]]:
    _, first_boxes = np.unique(scene.boxes.block, return_index=True)
    columns = [column.tolist() for column in (*scene.blocks, scene.boxes.bottom[first_boxes])]
    names = [f"{scene.names[owner]}: {run.name}" for owner, run in scene.kernels]
    tracks: dict[tuple[int, int], int] = {}
    for kernel, number, sm, start, end, place in zip(*columns, strict=True):
        # Perfetto takes a thread id to name one thread in the whole trace.
        thread = tracks.setdefault((sm, place), len(tracks) + 10_000)
        details = {"block": number, "threads": scene.kernels[kernel][1].threads}
        yield _slice(names[kernel], start, end, _HOST + 1 + sm, thread) | {"args": details}
    for sm in {sm for sm, _ in tracks}:
        yield _name("process", f"SM {sm:03}", _HOST + 1 + sm)
    for (sm, place), thread in tracks.items():
        yield _name("thread", f"place {place:02}", _HOST + 1 + sm, thread)
