"""Draws points as charts, with matplotlib."""

from __future__ import annotations

import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from warploom.bench.cases import PEERS
from warploom.bench.points import Point

TITLES = {
    "roofline": "Roofline",
    "gemm": "Square gemm against size",
    "products": "Other matrix products",
    "attention": "Attention",
    "bandwidth": "Memory-bound kernels",
}
MOST_CASES = 60
MOST_PANELS = 4
WIDTH = 9.0
"""Inches."""

_OURS = "warploom"
_COLOURS = (
    "#d55e00",
    "#0072b2",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#332288",
    "#e69f00",
    "#888888",
    "#222222",
)
"""Told apart with any colour vision."""
_MARKERS = "osD^vP<Xx"
_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}
_PLAIN = FuncFormatter(lambda value, _: f"{value:g}")
_LINE: dict[str, Any] = {"color": "#555555", "linestyle": "--", "linewidth": 1}


def draw(chart: str, points: Sequence[Point], device: str) -> bytes:
    """One chart as PNG."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About letters that the font lacks.
        figure = Figure(figsize=(WIDTH, 4.2), layout="constrained")
        {"roofline": _roofline, "gemm": _against_size}.get(chart, _by_case)(figure, points)
        figure.suptitle(f"{TITLES[chart]}, {_clipped(device)}", fontweight="bold")
        handles = {
            line.get_gid(): line for axes in figure.axes for line in axes.lines if line.get_gid()
        }
        labels = [_clipped(str(name)) for name in handles]
        figure.legend(handles.values(), labels, loc="outside lower center", ncols=7)
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=160, metadata={"Software": None})
    return image.getvalue()


def _clipped(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 48 else f"{line[:45]}..."


def _grouped(points: Iterable[Point], key: Callable[[Point], str]) -> dict[str, list[Point]]:
    groups = defaultdict(list)
    for point in points:
        groups[key(point)].append(point)
    return groups


def _series(points: Sequence[Point]) -> dict[str, list[Point]]:
    return _grouped((point for point in points if point.case), lambda point: point.series)


def _look(name: str, others: Iterable[str], known: Sequence[str] = (_OURS, *PEERS)) -> Any:
    """A contender looks the same in every chart."""
    place = [*known, *(other for other in others if other not in known)].index(name)
    return {
        "gid": name,
        "color": _COLOURS[place % len(_COLOURS)],
        "marker": _MARKERS[(place + place // len(_COLOURS)) % len(_MARKERS)],
        "markersize": 7 if name == _OURS else 5,
        "zorder": 4 if name == _OURS else 3,
    }


def _named(ceiling: Point) -> str:
    return f"{ceiling.series}, {ceiling.rate:,.0f} {ceiling.unit}"


def _label(axes: Axes, text: str, place: tuple[float, float], **options: Any) -> None:
    axes.annotate(text, place, (0, 3), textcoords="offset points", color="#555555", **options)


def _roofline(figure: Figure, points: Sequence[Point]) -> None:
    axes, series = figure.subplots(), _series(points)
    figure.set_figheight(5)
    for name, own in series.items():
        look = _look(name, series, known=())
        axes.plot([x.x or 0 for x in own], [x.rate for x in own], linestyle="", **look)
    across = [point.x for point in points if point.x]
    left, right = min(*across, 1) / 2, max(*across, 1000) * 2
    memory = [point for point in points if not point.case and point.unit == "GB/s"]
    peaks = [point for point in points if not point.case and point.unit != "GB/s"]
    slope = memory[0].rate / 1000 if memory else None
    axes.set(xscale="log", yscale="log", xlim=(left, right), ylabel="TFLOP/s")
    for peak in peaks:
        axes.plot([peak.rate / slope if slope else left, right], [peak.rate] * 2, **_LINE)
        _label(axes, _named(peak), (right, peak.rate), ha="right")
    if slope:
        reach = np.array([left, max((peak.rate / slope for peak in peaks), default=right)])
        axes.plot(reach, reach * slope, **_LINE)
        middle = float(np.sqrt(reach.prod()))
        _label(axes, f"{_named(memory[0])}  ", (middle, middle * slope), ha="right")
    axes.set_xlabel("Operations a byte, with each input and output counted once")
    axes.margins(y=0.08)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_PLAIN)
        axis.set_minor_locator(NullLocator())


def _against_size(figure: Figure, points: Sequence[Point]) -> None:
    panels = list(_grouped(points, lambda point: point.panel).items())[:MOST_PANELS]
    for axes, (dtype, own) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
    ):
        for name, line in _series(own).items():
            line.sort(key=lambda point: point.x or 0)
            sizes, look = [point.x for point in line], _look(name, _series(points))
            axes.plot(sizes, [point.rate for point in line], **look)
            lows, highs = [point.low for point in line], [point.high for point in line]
            axes.fill_between(sizes, lows, highs, color=look["color"], alpha=0.15, linewidth=0)
        ticks = sorted({point.x for point in own if point.x})
        for ceiling in (point for point in own if not point.case):
            axes.axhline(ceiling.rate, **_LINE)
            _label(axes, _named(ceiling), (ticks[0], ceiling.rate))
        axes.set(xscale="log", title=_clipped(dtype), xlabel="m = n = k", ylabel=own[0].unit)
        axes.set_ylim(0, 1.1 * max(point.high for point in own))
        axes.set_xticks(ticks, [f"{size:.0f}" for size in ticks])
        axes.xaxis.set_minor_locator(NullLocator())


def _by_case(figure: Figure, points: Sequence[Point]) -> None:
    """A row for each case. Each contender has its own height there, so that none hides another."""
    cases = list(dict.fromkeys(point.case for point in points if point.case))[:MOST_CASES]
    axes, series = figure.subplots(), _series(points)
    figure.set_figheight(1.5 + 0.42 * len(cases))
    for number, (name, own) in enumerate(series.items()):
        shown, look = [point for point in own if point.case in cases], _look(name, series)
        offset = 0.85 * ((number + 0.5) / len(series) - 0.5)
        heights = [cases.index(point.case) + offset for point in shown]
        axes.plot([point.rate for point in shown], heights, linestyle="", **look)
        axes.hlines(heights, [x.low for x in shown], [x.high for x in shown], look["color"], lw=1)
    for row in range(0, len(cases), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f3f3f3", linewidth=0, zorder=0)
    for ceiling in (point for point in points if not point.case):
        axes.axvline(ceiling.rate, **_LINE)
        _label(axes, _named(ceiling), (ceiling.rate, -0.5), ha="right", annotation_clip=False)
    axes.set_yticks(range(len(cases)), [_clipped(case) for case in cases])
    axes.set(ylim=(len(cases) - 0.5, -0.5), xlabel=points[0].unit)
    axes.set_xlim(0, 1.04 * max(point.high for point in points))
    axes.grid(axis="y", visible=False)
