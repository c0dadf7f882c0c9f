"""The figures that Warploom's persistent code must reach, each beside its bound."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import linear_regression
from typing import NamedTuple

from warploom.bench.persistent.results import Role, Row, Sweep

BARRIER_COST = 1.1
SEARCH_GAIN = 3.0
STREAM_K_GAIN = 1.3
SUITE_SECONDS = 120
UNKNOWN = "not measured"


class Bound(NamedTuple):
    figure: str
    bound: str
    measured: str = ""
    verdict: str = UNKNOWN

    def found(self, measured: str, holds: bool) -> Bound:
        return self._replace(measured=measured, verdict="holds" if holds else "MISSED")


def bounds(rows: Sequence[Row], seconds: float | None = None) -> list[Bound]:
    """`seconds` is how long the run took, if it was of the whole suite."""
    whole = Bound("The whole suite", f"under {SUITE_SECONDS} s")
    search = "Search from a queue, over a launch a level", SEARCH_GAIN, "the while node"
    stream_k = "Stream-K, over a tile a block", STREAM_K_GAIN, "the default schedule"
    return [
        *_barrier(Sweep(rows, "barrier")),
        _gain(Sweep(rows, "search"), *search),
        _gain(Sweep(rows, "stream-k"), *stream_k),
        _census([row for row in rows if row.experiment == "census"]),
        whole if seconds is None else whole.found(f"{seconds:.0f} s", seconds < SUITE_SECONDS),
    ]


def _barrier(sweep: Sweep) -> list[Bound]:
    blank = Bound("A grid barrier's cost, over grid.sync()'s", f"at most {BARRIER_COST}x")
    found = []
    for per_sm in sweep.values.get("per_sm", ()):
        bound = blank._replace(figure=f"{blank.figure}, per_sm={per_sm}")
        ours, theirs = _slope(sweep, per_sm, "persistent"), _slope(sweep, per_sm, "rival")
        if ours > 0 and theirs > 0:
            measured = f"{ours / theirs:.3f}x: {ours:.3f} us against {theirs:.3f}"
            bound = bound.found(measured, ours <= BARRIER_COST * theirs)
        found.append(bound)
    return found or [blank]


def _slope(sweep: Sweep, per_sm: int, role: Role) -> float:
    """Microseconds a phase, which leaves out what a call costs. It is 0 if a time is missing."""
    phases = sweep.values["phases"]
    times = [sweep.time({"per_sm": per_sm, "phases": count}, role) or 0 for count in phases]
    return linear_regression(phases, times).slope if all(times) and len(times) > 1 else 0


def _gain(sweep: Sweep, figure: str, least: float, rival: str) -> Bound:
    bound, point = Bound(figure, f"at least {least:g}x"), sweep.corner(*sweep.values)
    if (gain := sweep.gain(point, "conventional")) is None:
        return bound
    ours, theirs = sweep.time(point, "persistent"), sweep.time(point, "conventional")
    measured = f"{gain:.2f}x: {ours:,.1f} us against {theirs:,.1f}"
    if other := sweep.gain(point, "rival"):
        measured += f"; {other:.2f}x {rival}"
    return bound.found(measured, gain >= least)


def _census(rows: Sequence[Row]) -> Bound:
    bound = Bound("Items through one queue", "each exactly once")
    if not rows:
        return bound
    row = rows[-1]
    if row.median_us is None:
        return bound.found(f"{row.status}: {row.note}", False)
    return bound.found(f"{row.parameters['items']:,} items in {row.median_us:,.1f} us", True)
