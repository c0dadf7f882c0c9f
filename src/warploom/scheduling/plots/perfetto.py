"""A scene in the Trace Event format, which Perfetto opens. Times are microseconds."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from warploom.scheduling.plots.scene import Scene, crop
from warploom.trace.breakdown import site_label
from warploom.trace.picture import chosen_blocks
from warploom.trace.records import Detail, Site, Span

_HOST = 1
"""The process id of the host's tracks. Those of the SMs follow it."""


def to_perfetto(
    scene: Scene,
    *,
    start: float | None = None,
    end: float | None = None,
    blocks: Collection[int] | None = None,
) -> str:
    """A process for each SM, with a track for each place in its lane, and one for the host.

    It holds, uncut, what runs at some time from `start` to `end`, in seconds. Where there is
    detail, each place has a track for each role too, of the `blocks` of those numbers.
    """
    scene.window(start, end)  # Refuses a range that holds no time.
    kept = crop(start, end)
    events = [*_host_events(scene, kept), *_block_events(scene, kept)]
    if scene.has_detail:
        events += _detail_events(scene, kept, blocks)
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


def _host_events(scene: Scene, kept: Span) -> Iterator[dict[str, object]]:
    yield _name("process", "Host", _HOST)
    for thread, (trace, name) in enumerate(zip(scene.traces, scene.names, strict=True), 1):
        yield _name("thread", name, _HOST, thread)
        for iteration in trace.iterations:
            spans = [(x, getattr(iteration, x)) for x in ("copy_in", "execute", "copy_out")]
            spans += [(f"launch {run.name}", run.launch_times[:2]) for run in iteration.kernels]
            for what, times in spans:
                start, end = (time - scene.origin for time in times)
                if end > start and end >= kept[0] and start <= kept[1]:
                    yield _slice(what, start, end, _HOST, thread)


def _places(scene: Scene) -> NDArray[np.int64]:
    _, first_boxes = np.unique(scene.boxes.block, return_index=True)
    return scene.boxes.bottom[first_boxes]


def _block_events(scene: Scene, kept: Span) -> Iterator[dict[str, object]]:
    seen = (scene.blocks.end >= kept[0]) & (scene.blocks.start <= kept[1])
    columns = [column[seen].tolist() for column in (*scene.blocks, _places(scene))]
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


def _detail_events(
    scene: Scene, kept: Span, blocks: Collection[int] | None
) -> Iterator[dict[str, object]]:
    runs, tracks = [run for _, run in scene.kernels], dict[tuple[int, int, str], int]()
    chosen, places = set(chosen_blocks(runs, blocks)), _places(scene)
    for number, run in enumerate(runs):
        detail, own = run.detail or Detail.empty(), places[scene.blocks.kernel == number].tolist()
        role, sms = Site("role", ""), run.sms.tolist()
        for block, index, depth, *times in detail.spans.tolist():
            site, (start, end) = detail.sites[index], (time - scene.origin for time in times)
            role = role if depth else site
            if (number, block) in chosen and kept[0] <= end and start <= kept[1] and start < end:
                thread = tracks.setdefault((sms[block], own[block], role.what), len(tracks) + 10**7)
                name = site_label(site, role.file) + " (in all)" * (site.kind == "sum")
                event = _slice(name, start, end, _HOST + 1 + sms[block], thread)
                yield event | {"cat": site.kind, "args": {"block": block}}
    for (sm, place, name), thread in tracks.items():
        yield _name("thread", f"place {place:02}: {name}", _HOST + 1 + sm, thread)
