"""Speed-up maps, which show where the winner changes, and block timelines, which show why."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from warploom.bench.charts import WIDTH
from warploom.bench.persistent.results import Point, Role, Sweep
from warploom.trace import Trace

_STYLE: Any = {"text.parse_math": False, "font.size": 9}
_OTHERS: dict[Role, str] = {"conventional": "over conventional", "rival": "over the best rival"}
_REACH = 8
"""Colours stop deepening at this factor."""
_LAUNCH_COLOURS = "#0072b2", "#d55e00", "#009e73"


def speed_up_map(sweep: Sweep, title: str) -> bytes | None:
    """As PNG, if there is anything to compare: a row of panels for each other style."""
    others = [role for role in _OTHERS if any(sweep.gain(x, role) for x in sweep.points)]
    if not others or len(sweep.points) < 2:
        return None
    *outer, across = sweep.values
    up = outer.pop() if outer else None
    panels = [{name: value} for name in outer for value in sweep.values[name]] or [{}]
    lines = [{up: value} for value in sweep.values[up]] if up else [{}]
    with matplotlib.rc_context(_STYLE):
        height = 1.3 + len(others) * (0.7 + 0.36 * len(lines))
        figure = Figure(figsize=(WIDTH, height), layout="constrained")
        grid = figure.subplots(len(others), len(panels), squeeze=False)
        for role, row in zip(others, grid, strict=True):
            for panel, axes in zip(panels, row, strict=True):
                cells = [[panel | y | {across: x} for x in sweep.values[across]] for y in lines]
                image = _panel(axes, sweep, cells, role)
                axes.set_title(", ".join([_OTHERS[role], *(f"{k}={v}" for k, v in panel.items())]))
                axes.set(xlabel=across, ylabel=up)
                axes.set_xticks(range(len(cells[0])), [f"{x:,}" for x in sweep.values[across]])
                axes.set_yticks(range(len(lines)), [f"{y[up]:,}" if up else "" for y in lines])
        bar = figure.colorbar(image, ax=grid, location="bottom", aspect=60, shrink=0.6)
        bar.set_ticks([1 / _REACH, 1, _REACH], labels=["persistent loses", "1", "persistent wins"])
        bar.minorticks_off()
        return _png(figure, title)


def _panel(axes: Axes, sweep: Sweep, cells: Sequence[Sequence[Point]], over: Role) -> AxesImage:
    gains = np.array([[sweep.gain(point, over) or np.nan for point in row] for row in cells])
    for (y, x), gain in np.ndenumerate(gains):
        colour = "white" if abs(np.log(gain)) > 0.6 * np.log(_REACH) else "black"
        text = "no time" if np.isnan(gain) else f"{gain:.2f}"
        axes.text(x, y, text, ha="center", va="center", color=colour)
    side = np.sign(gains - 1)
    for y, x in np.argwhere(side[:, :-1] * side[:, 1:] < 0):
        axes.vlines(x + 0.5, y - 0.5, y + 0.5, "black", linewidth=2)
    for y, x in np.argwhere(side[:-1] * side[1:] < 0):
        axes.hlines(y + 0.5, x - 0.5, x + 0.5, "black", linewidth=2)
    axes.tick_params(length=0)
    norm = LogNorm(1 / _REACH, _REACH)
    return axes.imshow(gains, "RdBu", norm, aspect="auto", origin="lower")


def timeline(traces: Sequence[Trace], title: str) -> bytes:
    """As PNG: each version's blocks on the multiprocessors, a colour a launch, on one scale."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(WIDTH, 0.8 + 2.1 * len(traces)), layout="constrained")
        column = figure.subplots(len(traces), sharex=True, squeeze=False)[:, 0]
        ends = [_blocks(axes, trace) for axes, trace in zip(column, traces, strict=True)]
        column[-1].set(xlabel="Microseconds from the first block's start", xlim=(0, max(ends)))
        return _png(figure, title)


def _blocks(axes: Axes, trace: Trace) -> float:
    """Blocks that share a multiprocessor at one time share its height. Gives the last one's end."""
    blocks = sorted(
        (start * 1e6, end * 1e6, sm, number)
        for number, kernel in enumerate(trace.kernels)
        for start, end, sm in zip(kernel.starts, kernel.ends, kernel.sms, strict=True)
    )
    busy_until: defaultdict[int, list[float]] = defaultdict(list)
    lanes = []
    for start, end, sm, _ in blocks:
        own = busy_until[sm]
        lanes.append(next((lane for lane, until in enumerate(own) if until <= start), len(own)))
        own[lanes[-1] : lanes[-1] + 1] = [end]
    height, boxes = 1 / (max(lanes) + 1), []
    for (start, end, sm, _), lane in zip(blocks, lanes, strict=True):
        low, high = sm + lane * height, sm + (lane + 1) * height
        boxes.append([(start, low), (end, low), (end, high), (start, high)])
    colours = [_LAUNCH_COLOURS[number % len(_LAUNCH_COLOURS)] for *_, number in blocks]
    axes.add_collection(PolyCollection(boxes, facecolors=colours, linewidths=0, snap=False))
    last, launches = float(max(end for _, end, _, _ in blocks)), len(trace.kernels)
    counts = f"{launches} launch{'es' * (launches != 1)}, {len(blocks):,} blocks"
    axes.set(ylim=(0, trace.multiprocessors), ylabel="Multiprocessor")
    axes.set_title(f"{trace.title}: {counts}, {last:,.1f} µs", loc="left")
    return last


def _png(figure: Figure, title: str) -> bytes:
    figure.suptitle(title, fontweight="bold")
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=160, metadata={"Software": None})
    return image.getvalue()
