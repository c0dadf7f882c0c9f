"""A scene as one HTML page that zooms, and needs no other file and no network."""

from __future__ import annotations

import html
import json
from collections.abc import Collection
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from warploom.scheduling.plots.scene import Lanes, Scene


def to_page(
    scene: Scene,
    *,
    start: float | None = None,
    end: float | None = None,
    detail: bool = False,
    blocks: Collection[int] | None = None,
) -> str:
    """The page holds every block, and opens on the seconds from `start` to `end`.

    With `detail` it shows the roles of the `blocks` of those numbers instead.
    """
    window = scene.window(start, end)
    span = min(scene.span[0], window[0]), max(scene.span[1], window[1])
    data = _detail(scene, blocks) if detail else _blocks(scene)
    data |= {"span": [x * 1e9 for x in span], "window": [x * 1e9 for x in window]}
    # With no `<` in it, no label can end the script element.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    head, tail = (files(__package__) / "page.html").read_text("utf-8").split("{{data}}")
    return head.replace("{{title}}", html.escape(scene.title)) + text + tail


def _nanoseconds(seconds: NDArray[np.float64]) -> list[int]:
    return list(map(int, np.rint(seconds * 1e9).tolist()))


def _blocks(scene: Scene) -> dict[str, object]:
    blocks, (block, bottom, height) = scene.blocks, scene.boxes
    return {
        "names": scene.names,
        "colours": scene.colours,
        "fittedLanes": scene.lanes(fitted=True)._asdict(),
        "allLanes": scene.lanes(fitted=False)._asdict(),
        "sparse": scene.is_sparse,
        "kernels": [
            {"owner": owner, "name": run.name, "threads": run.threads, "shared": run.shared_bytes}
            for owner, run in scene.kernels
        ],
        "boxes": {
            "kernel": blocks.kernel[block].tolist(),
            "number": blocks.number[block].tolist(),
            "sm": blocks.sm[block].tolist(),
            "start": _nanoseconds(blocks.start[block]),
            "end": _nanoseconds(blocks.end[block]),
            "bottom": bottom.tolist(),
            "height": height.tolist(),
        },
    }


def _detail(scene: Scene, blocks: Collection[int] | None) -> dict[str, object]:
    """Activities stand in for kernels, and rows for SMs, which the page counts from the bottom."""
    rows, activities, boxes, caption = scene.picture(blocks)
    caption += "; a pale part of a row's height is the share of a loop's run that it spent waiting"
    lanes = Lanes(list(range(len(rows))), 1, caption)._asdict()
    return {
        "names": [label for label, _ in activities],
        "colours": [colour for _, colour in activities],
        "fittedLanes": lanes,
        "allLanes": lanes,
        "rows": [", ".join(row) for row in reversed(rows)],
        "kernels": [{"owner": n, "name": label} for n, (label, _) in enumerate(activities)],
        "boxes": {
            "kernel": boxes["activity"].tolist(),
            "number": boxes["block"].tolist(),
            "sm": (len(rows) - 1 - boxes["row"]).tolist(),
            "place": boxes["sm"].tolist(),
            **{edge: _nanoseconds(boxes[edge]) for edge in ("start", "end")},
            **{side: boxes[side].round(3).tolist() for side in ("bottom", "height")},
        },
    }
