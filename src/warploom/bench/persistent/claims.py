"""What Gupta, Stuart and Owens found in 2012, as tests of a study's rows.

A gain is the speed of the fastest persistent version over the fastest conventional one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from warploom.bench.persistent.bounds import UNKNOWN
from warploom.bench.persistent.catalog import USE_CASES
from warploom.bench.persistent.results import ROLES, Point, Role, Row, Sweep, written

MARGIN = 1.05
"""Times within this factor are a tie."""
NEAR_TEN = 5
MANY = 0.2


class Claim(NamedTuple):
    claim: str
    verdict: str = UNKNOWN
    gain: str = ""
    over_rival: str = ""
    where: str = ""


class Tally(NamedTuple):
    """At how many of an experiment's points each style is the fastest, by more than the margin."""

    experiment: str
    conventional: int
    persistent: int
    rival: int
    tie: int


def claims(rows: Sequence[Row]) -> list[Claim]:
    sweeps = [Sweep(rows, experiment.name) for experiment in USE_CASES]
    handoff, complete, tilted, total, stages, phases = sweeps
    return [
        _wins("Handing over on the device wins on small, light work", handoff),
        _shrinks("That gain erodes as blocks multiply", handoff, "blocks"),
        _wins("Balancing in software wins on small irregular work", tilted, "depth"),
        _wins("It wins on deep regular recursion with few inputs", complete, "depth"),
        _shrinks("That gain shrinks as the inputs grow", complete, "inputs", "depth"),
        _wins("Keeping partial sums on the chip gains", total, "n"),
        _wins("Keeping a stage's results on the chip gains", stages, "percent"),
        _wins("A barrier beats a launch a phase", phases, "phases"),
        _shrinks("That gain shrinks as the work grows", phases, "fmas", "phases"),
        *_overall(sweeps),
    ]


def tallies(rows: Sequence[Row]) -> list[Tally]:
    found = []
    for experiment in USE_CASES:
        sweep = Sweep(rows, experiment.name)
        winners = [_winner(sweep, point) for point in sweep.points]
        if any(winners):
            found.append(Tally(experiment.name, *map(winners.count, (*ROLES, "tie"))))
    return found


def _winner(sweep: Sweep, point: Point) -> str:
    """Nothing, unless every style has a time."""
    times = sorted((sweep.time(point, role) or 0, role) for role in ROLES)
    (first, winner), (second, _) = times[:2]
    return "" if not first else winner if second > MARGIN * first else "tie"


def _verdict(ratio: float) -> str:
    return "holds" if ratio > MARGIN else "does not hold" if ratio < 1 / MARGIN else "a tie"


def _shown(sweep: Sweep, over: Role, *points: Point) -> str:
    gains = [sweep.gain(point, over) for point in points]
    return " to ".join(f"{gain:.2f}x" for gain in gains) if all(gains) else ""


def _wins(claim: str, sweep: Sweep, *greatest: str) -> Claim:
    point = sweep.corner(*greatest)
    if (gain := sweep.gain(point, "conventional")) is None:
        return Claim(claim)
    gains = _shown(sweep, "conventional", point), _shown(sweep, "rival", point)
    return Claim(claim, _verdict(gain), *gains, written(point))


def _shrinks(claim: str, sweep: Sweep, along: str, *greatest: str) -> Claim:
    ends = sweep.corner(*greatest), sweep.corner(along, *greatest)
    first, last = (sweep.gain(point, "conventional") for point in ends)
    if first is None or last is None:
        return Claim(claim)
    gains = _shown(sweep, "conventional", *ends), _shown(sweep, "rival", *ends)
    where = f"{written(ends[0])} to {along}={ends[1][along]}"
    return Claim(claim, _verdict(first / last), *gains, where)


def _overall(sweeps: Sequence[Sweep]) -> list[Claim]:
    """They need a time from every use case."""
    best, many = Claim("Gains reach about ten times"), Claim("The style loses in many cases")
    gains, over_rival = _gains(sweeps, "conventional"), _gains(sweeps, "rival")
    if not gains:
        return [best, many]

    def losses(ratios: Sequence[float]) -> int:
        return sum(ratio < 1 / MARGIN for ratio in ratios)

    def verdict(holds: bool) -> str:
        return "holds" if holds else "does not hold"

    peaks = [f"{max(x):.2f}x" if x else "" for x in (gains, over_rival)]
    lost = [f"{losses(x)} of {len(x)} lose" if x else "" for x in (gains, over_rival)]
    return [
        Claim(best.claim, verdict(max(gains) >= NEAR_TEN), peaks[0], peaks[1], "the best point"),
        Claim(
            many.claim, verdict(losses(gains) >= MANY * len(gains)), lost[0], lost[1], "all points"
        ),
    ]


def _gains(sweeps: Sequence[Sweep], over: Role) -> list[float]:
    each = [[gain for point in x.points if (gain := x.gain(point, over))] for x in sweeps]
    return [gain for gains in each for gain in gains] if all(each) else []
