"""A scene as one HTML page that zooms, and needs no other file and no network."""

from __future__ import annotations

import html
import json
from importlib.resources import files

import numpy as np

from warploom.scheduling.plots.scene import Scene


def to_page(scene: Scene) -> str:
    blocks, (block, bottom, height) = scene.blocks, scene.boxes
    starts, ends = (np.rint(times[block] * 1e9).tolist() for times in (blocks.start, blocks.end))
    data = {
        "names": scene.names,
        "colours": scene.colours,
        "lanes": scene.multiprocessors,
        "laneWarps": scene.lane_warps,
        "span": [seconds * 1e9 for seconds in scene.span],
        "kernels": [
            {"owner": owner, "name": run.name, "threads": run.threads, "shared": run.shared_bytes}
            for owner, run in scene.kernels
        ],
        "boxes": {
            "kernel": blocks.kernel[block].tolist(),
            "number": blocks.number[block].tolist(),
            "sm": blocks.sm[block].tolist(),
            "start": list(map(int, starts)),
            "end": list(map(int, ends)),
            "bottom": bottom.tolist(),
            "height": height.tolist(),
        },
    }
    # With no `<` in it, no label can end the script element.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    head, tail = (files(__package__) / "page.html").read_text("utf-8").split("{{data}}")
    return head.replace("{{title}}", html.escape(scene.title)) + text + tail
