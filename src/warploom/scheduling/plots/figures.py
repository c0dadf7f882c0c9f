"""A scene as a PNG or an SVG. Matplotlib is imported only to draw."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warploom.errors import ArgumentError
from warploom.scheduling.plots.scene import Scene, crop, printable
from warploom.trace import Trace
from warploom.trace.picture import Activity
from warploom.trace.records import Span

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

TIME_KEYS = "block_times", "copy_in_times", "execute_times", "copy_out_times", "cpu_times"
_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "warploom",
    "font.size": 9,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}
_LABEL_BOX = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 0.6}
_WIDTH, _DOTS_PER_INCH = 12, 130
_MOST_SHAPES = 20_000
"""More than these make an SVG slow to open, so they go into it as an image."""
_MOST_OUTLINES, _MOST_LABELS, _MOST_MARKS = 6000, 120, 500
_MOST_TALL_LANES = 24
"""Up to this many lanes are drawn tall enough for labels."""
_SAMPLES, _BOXES_PER_PATH = 2000, 200
_LEGEND_ROWS_PER_INCH = 5
_MOST_ROW_NAMES, _MOST_ENTRIES, _ENTRIES_PER_INCH, _LEAST_NAMED = 12, 32, 6.4, 0.004

Floats = NDArray[np.float64]


class _View(NamedTuple):
    scene: Scene
    span: Span
    """The time axis."""
    crop: Span
    """A distribution counts what runs at some time in here."""
    key: str | None
    blocks: Collection[int] | None = None


def draw(
    scene: Scene,
    kind: str = "blocks",
    file_format: str = "png",
    *,
    start: float | None = None,
    end: float | None = None,
    key: str | None = None,
    blocks: Collection[int] | None = None,
) -> bytes:
    """One of `FIGURES`, or "detail" for the `blocks` of those numbers, as "png" or "svg".

    `start` and `end` crop the scenario, in seconds. `key` says which times a distribution is of.
    """
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    figures = FIGURES | {"detail": _detail}
    choices = (kind, figures), (file_format, ("png", "svg")), (key or TIME_KEYS[0], TIME_KEYS)
    for given, known in choices:
        if given not in known:
            raise ArgumentError(f"cannot plot {given!r}", hint=f"use one of {', '.join(known)}")
    view = _View(scene, scene.window(start, end), crop(start, end), key, blocks)
    with rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure, file = Figure((_WIDTH, 5), _DOTS_PER_INCH, layout="constrained"), io.BytesIO()
        figure.suptitle(scene.title, x=0.01, ha="left", fontsize=12)
        figures[kind](figure, view)
        # Laid out here, the figure is not drawn a first time just for that.
        ConstrainedLayoutEngine().execute(figure)
        figure.set_layout_engine(None)
        figure.savefig(file, format=file_format, metadata={"Date": None})
    return file.getvalue()


def _unit(seconds: float) -> tuple[float, str]:
    """What to multiply seconds by, and the name of the result."""
    return (
        (1, "s") if seconds >= 2 else (1e3, "ms") if seconds >= 2e-3 else (1e6, "\N{MICRO SIGN}s")
    )


def _time_axis(axes: Axes, view: _View) -> float:
    scale, unit = _unit(view.span[1] - view.span[0])
    axes.set_xlim(view.span[0] * scale, view.span[1] * scale)
    axes.set_xlabel(f"time ({unit})")
    return scale


def _legend(figure: Figure, scene: Scene) -> None:
    from matplotlib.patches import Patch

    rows = int(_LEGEND_ROWS_PER_INCH * figure.get_figheight()) + 5
    columns = -(-len(scene.names) // rows)
    longest = max(map(len, scene.names))
    figure.set_figwidth(_WIDTH + (columns - 1) * (0.6 + 0.08 * longest))
    patches = [Patch(color=colour) for colour in scene.colours]
    settings = {"ncols": columns, "frameon": False, "fontsize": 8, "labelspacing": 0.3}
    figure.legend(patches, scene.names, loc="outside right center", **settings)


def _blocks(figure: Figure, view: _View) -> None:
    """A lane for each SM, in which a block is as tall as its share of the SM's threads."""
    scene, axes = view.scene, figure.subplots()
    blocks, scale = scene.blocks, _time_axis(axes, view)
    sms, lane_warps, caption = scene.lanes(fitted=scene.is_sparse)
    lanes, tall = len(sms), len(sms) <= _MOST_TALL_LANES
    figure.set_figheight(min(max((0.45 if tall else 0.085) * lanes + 1, 5), 18))
    seen = (blocks.end >= view.span[0]) & (blocks.start <= view.span[1])
    block, bottom, height = (column[seen[scene.boxes.block]] for column in scene.boxes)
    per_warp = 0.86 / lane_warps
    low = np.searchsorted(sms, blocks.sm[block]) - 0.43 + bottom * per_warp
    left, right, high = (
        blocks.start[block] * scale,
        blocks.end[block] * scale,
        low + height * per_warp,
    )
    corners = np.stack([left, low, right, low, right, high, left, high], 1).reshape(-1, 4, 2)
    for owner, colour in enumerate(scene.colours):
        _add_boxes(axes, corners[scene.owners[block] == owner], colour, len(block))
    if len(block) <= _MOST_LABELS and tall:
        for index, x, y in zip(block, (left + right) / 2, (low + high) / 2, strict=True):
            name = printable(scene.kernels[blocks.kernel[index]][1].name, 20)
            label = f"{name}: {blocks.number[index]}"
            axes.text(
                x, y, label, ha="center", va="center", fontsize=7, clip_on=True, bbox=_LABEL_BOX
            )
    axes.hlines(np.arange(lanes + 1) - 0.5, *axes.get_xlim(), color="0.9", linewidth=0.3, zorder=0)
    marked = scene.kernels[:: len(scene.kernels) // _MOST_MARKS + 1]
    times = np.array([run.launch_times[0] - scene.origin for _, run in marked]) * scale
    tints = [scene.colours[owner] for owner, _ in marked]
    margin = max(0.012 * lanes, 0.15)
    axes.scatter(times, np.full(len(times), -0.5 - margin), 30, tints, marker="^")
    axes.set_ylim(-0.5 - 2 * margin, lanes - 0.5)
    axes.set_ylabel(f"SM ({caption})")
    axes.set_xlabel(f"{axes.get_xlabel()}; \N{BLACK UP-POINTING TRIANGLE} marks a launch")
    ticks = np.arange(0, lanes, -(-lanes // 35))
    axes.set_yticks(ticks, np.take(sms, ticks))
    _legend(figure, scene)


def _add_boxes(
    axes: Axes, corners: Floats, colour: str, in_figure: int, edges: bool = True
) -> None:
    """Boxes go many to a path, as a path for each would take most of the time."""
    from matplotlib.collections import PathCollection
    from matplotlib.colors import to_rgb
    from matplotlib.path import Path

    batches = (corners[at : at + _BOXES_PER_PATH] for at in range(0, len(corners), _BOXES_PER_PATH))
    shapes = PathCollection([Path.make_compound_path_from_polys(batch) for batch in batches])
    # An edge keeps a block that is shorter than a pixel in sight, and a dark one parts neighbours.
    edge = np.multiply(to_rgb(colour), 0.6 if in_figure <= _MOST_OUTLINES else 1)
    shapes.set(
        facecolor=colour, edgecolor=edge, linewidth=0.25 * edges, joinstyle="miter", in_layout=False
    )
    shapes.set_rasterized(in_figure > _MOST_SHAPES)
    axes.add_collection(shapes, autolim=False)


def _detail(figure: Figure, view: _View) -> None:
    """A panel for each role, with the rows of `trace.picture` and a legend of its own."""
    from matplotlib.patches import Patch

    rows, activities, boxes, caption = view.scene.picture(view.blocks)
    boxes = boxes[(boxes["end"] > view.span[0]) & (boxes["start"] < view.span[1])]
    boxes["start"], boxes["end"] = (np.clip(boxes[edge], *view.span) for edge in ("start", "end"))
    roles = {role: [n for n, row in enumerate(rows) if row[0] == role] for role, _ in rows}
    parts = [boxes[np.isin(boxes["row"], own)] for own in roles.values()]
    legends = [_entries(part, activities) for part in parts]
    heights = [
        max(min(0.22 * len(own), 2.6), (len(named) + 2) / _ENTRIES_PER_INCH)
        for own, named in zip(roles.values(), legends, strict=True)
    ]
    figure.set_figheight(min(max(sum(heights) + 1, 3), 24))
    panels = figure.subplots(len(roles), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    scale, thin = _time_axis(panels[-1], view), max(map(len, roles.values())) > _MOST_TALL_LANES
    pale = (
        "the paler a loop's run, the more" if thin else "the pale share of a run's height is what"
    )
    panels[-1].set_xlabel(f"{panels[-1].get_xlabel()}; {caption}; {pale} it waited")
    palette = np.array([int(colour[1:], 16) for _, colour in activities])
    for axes, (role, own), part, named in zip(panels, roles.items(), parts, legends, strict=True):
        _add_activities(axes, part, palette[part["activity"]], scale, thin)
        ticks = own[:: -(-len(own) // _MOST_ROW_NAMES)]
        axes.set_yticks(ticks, [rows[row][1] for row in ticks], fontsize=8)
        axes.set(ylim=(own[-1] + 0.5, own[0] - 0.5), ylabel=printable(role))
        axes.legend(
            [Patch(color=colour) for _, colour in named],
            [printable(label, 64) for label, _ in named],
            loc="center left",
            bbox_to_anchor=(1, 0.5),
            frameon=False,
            fontsize=8,
            labelspacing=0.25,
        )


def _entries(boxes: NDArray[np.void], activities: list[Activity]) -> list[Activity]:
    """Those that cover enough of a panel for its legend. One at several lines names none."""
    areas = np.bincount(boxes["activity"], (boxes["end"] - boxes["start"]) * boxes["height"])
    large = np.argsort(-areas)[:_MOST_ENTRIES].tolist()
    entries: dict[Activity, Activity] = {}
    for each in (activities[n] for n in sorted(large) if areas[n] > _LEAST_NAMED * areas.sum()):
        anywhere = each._replace(label=each.label.split(": ", 1)[-1])
        entries[anywhere] = anywhere if anywhere in entries else each
    return list(entries.values())


def _add_activities(
    axes: Axes, boxes: NDArray[np.void], colours: NDArray[np.int64], scale: float, thin: bool
) -> None:
    boxes, colours = _blended(boxes, colours) if thin else (boxes, colours)
    full, left, right = 1 if thin else 0.86, boxes["start"] * scale, boxes["end"] * scale
    low = boxes["row"] + full * (0.5 - boxes["bottom"])
    high = low - full * boxes["height"]
    corners = np.stack([left, low, right, low, right, high, left, high], 1).reshape(-1, 4, 2)
    for colour in np.unique(colours):
        _add_boxes(axes, corners[colours == colour], f"#{colour:06x}", len(boxes), edges=False)


def _blended(
    boxes: NDArray[np.void], colours: NDArray[np.int64]
) -> tuple[NDArray[np.void], NDArray[np.int64]]:
    """For rows too thin to divide: boxes that share a height become one, of their mean colour."""
    places = np.c_[boxes["row"], boxes["start"], boxes["end"]]
    _, firsts, groups = np.unique(places, axis=0, return_index=True, return_inverse=True)
    whole, mixed = boxes[firsts], np.zeros(len(firsts), np.int64)
    whole["bottom"], whole["height"] = 0, 1
    for shift in (0, 8, 16):
        level = np.bincount(groups.ravel(), (colours >> shift & 255) * boxes["height"], len(firsts))
        mixed |= np.clip(np.rint(level / 4) * 4, 0, 255).astype(np.int64) << shift
    return whole, mixed


def _running(view: _View) -> tuple[Floats, Floats]:
    """The edges of intervals, and each trace's mean number of running threads in each.

    The edges are the blocks' own times where those are few, and else evenly spaced.
    """
    scene, blocks = view.scene, view.scene.blocks
    edges = np.unique(np.clip(np.r_[blocks.start, blocks.end, view.span], *view.span))
    edges = edges if len(edges) <= _SAMPLES else np.linspace(*view.span, _SAMPLES)
    rows = []
    for owner in range(len(scene.traces)):
        own = scene.owners == owner
        times = np.r_[view.span[0], blocks.start[own], blocks.end[own]]
        order = np.argsort(times, kind="stable")
        level = np.cumsum(np.r_[0, scene.threads[own], -scene.threads[own]][order])
        area = np.r_[0, np.cumsum(level[:-1] * np.diff(times[order]))]
        rows.append(np.diff(np.interp(edges, times[order], area)) / np.diff(edges))
    return edges, np.array(rows)


def _timelines(figure: Figure, view: _View) -> None:
    """A strip for each trace with its running threads, all to one scale."""
    scene, axes = view.scene, figure.subplots()
    scale, (edges, running), count = _time_axis(axes, view), _running(view), len(scene.traces)
    figure.set_figheight(min(max(0.36 * count + 1, 3.5), 45))
    peak = max(running.max(), 1)
    for row, (trace, colour) in enumerate(zip(scene.traces, scene.colours, strict=True)):
        floor = count - 1 - row
        heights = floor + 0.85 * np.r_[running[row], 0] / peak
        axes.fill_between(edges * scale, floor, heights, step="post", color=colour, linewidth=0.4)
        began = scene.origin if trace.start_time is None else trace.start_time
        release = (began - scene.origin + trace.release_time) * scale
        axes.plot(release, floor - 0.06, "k^", markersize=4)
    peaks = running.max(axis=1)
    names = [f"{name} ({most:,.0f})" for name, most in zip(scene.names, peaks, strict=True)]
    axes.set_yticks(np.arange(count)[::-1] + 0.4, names)
    axes.tick_params(axis="y", length=0)
    axes.set(ylim=(-0.2, count), ylabel="running threads (peak)")
    axes.set_xlabel(f"{axes.get_xlabel()}; \N{BLACK UP-POINTING TRIANGLE} marks a release")


def _occupancy(figure: Figure, view: _View) -> None:
    scene, axes = view.scene, figure.subplots()
    scale, (edges, running) = _time_axis(axes, view), _running(view)
    percent = 100 * running / (scene.multiprocessors * scene.threads_per_multiprocessor)
    padded = np.c_[percent, percent[:, -1]]
    axes.stackplot(edges * scale, padded, colors=scene.colours, step="post", linewidth=0)
    axes.set(ylim=(0, None), ylabel="running threads (% of what the chip holds)")
    _legend(figure, scene)


def _intervals(trace: Trace, key: str) -> Floats:
    """A row of a start and an end for each block or iteration."""
    if key == "block_times":
        return np.vstack([np.zeros((0, 2)), *(np.c_[x.starts, x.ends] for x in trace.kernels)])
    spans = [
        (each.copy_in[0], each.copy_out[1])
        if key == "cpu_times"
        else getattr(each, key.removesuffix("_times"))
        for each in trace.iterations
    ]
    return np.array(spans, np.float64).reshape(-1, 2)


def _durations(trace: Trace, key: str, view: _View) -> Floats:
    (starts, ends), (first, last) = _intervals(trace, key).T, np.add(view.crop, view.scene.origin)
    return np.compress((ends >= first) & (starts <= last), ends - starts)


def _samples(view: _View, default: str) -> tuple[dict[int, Floats], str]:
    """Each trace's durations in a fitting unit, by its index, and their name for an axis."""
    key = view.key or (default if len(view.scene.owners) else "execute_times")
    found = dict(enumerate(_durations(trace, key, view) for trace in view.scene.traces))
    scale, unit = _unit(max(times.max(initial=0) for times in found.values()))
    name = f"{key.removesuffix('_times').replace('_', ' ')} time ({unit})"
    return {index: times * scale for index, times in found.items() if len(times)}, name


def _cdf(figure: Figure, view: _View) -> None:
    axes, (samples, name) = figure.subplots(), _samples(view, "block_times")
    for index, times in samples.items():
        shares = np.linspace(0, 1, min(len(times), _SAMPLES) + 1)
        steps = np.quantile(times, shares, method="closest_observation")
        axes.step(steps, 100 * shares, where="post", color=view.scene.colours[index])
    axes.set(xlabel=name, ylabel="% at or below", ylim=(0, 102))
    _legend(figure, view.scene)


def _density(figure: Figure, view: _View) -> None:
    """Histograms on a shared fine grid, each smoothed with a Gaussian of Scott's width."""
    axes, (samples, name) = figure.subplots(), _samples(view, "block_times")
    every = np.concatenate([*samples.values()] or [np.zeros(1)])
    margin = 0.1 * np.ptp(every) or 1e-3 * abs(every[0]) or 1.0
    edges = np.linspace(every.min() - margin, every.max() + margin, _SAMPLES // 2 + 1)
    centres, step = (edges[1:] + edges[:-1]) / 2, edges[1] - edges[0]
    for index, times in samples.items():
        width = max(times.std() * len(times) ** -0.2, 2 * step)
        bell = np.exp(-0.5 * (np.arange(1 - len(centres), len(centres)) * step / width) ** 2)
        smoothed = np.convolve(bell, np.histogram(times, edges)[0], "valid")
        density = smoothed / (len(times) * width * np.sqrt(2 * np.pi))
        axes.plot(centres, density, color=view.scene.colours[index])
    axes.set(xlabel=name, ylabel="density", ylim=(0, None))
    _legend(figure, view.scene)


def _scatter(figure: Figure, view: _View) -> None:
    """The least, the mean and the greatest time of each trace, against its label."""
    scene, axes, (samples, name) = view.scene, figure.subplots(), _samples(view, "execute_times")
    places = np.array([_as_number(trace.title) for trace in scene.traces])
    if not np.isfinite(places).all():
        places = np.arange(len(places), dtype=float)
        axes.set_xticks(places, scene.names, rotation=45, ha="right")
    for index, times in samples.items():
        colour, ends = scene.colours[index], [times.min(), times.max()]
        axes.plot([places[index]] * 2, ends, "_-", color=colour, markersize=9)
        axes.plot(places[index], times.mean(), "o", color=colour)
    axes.set(xlabel="label", ylabel=f"{name}: least, mean and greatest")


def _as_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return float("nan")


FIGURES: dict[str, Callable[[Figure, _View], None]] = {
    "blocks": _blocks,
    "timelines": _timelines,
    "occupancy": _occupancy,
    "cdf": _cdf,
    "density": _density,
    "scatter": _scatter,
}
