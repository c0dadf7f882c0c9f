"""Says how much slower the cost model's first choice is than the best trial. It needs no GPU.

    python -m tools.score_cost_model trials.csv [--fit]

Run it from the top of the repository. `--fit` also prints the rates for `targets/rates.py` that
explain the times best. Score them on trials of another seed before trusting them.
"""

from __future__ import annotations

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from math import inf, prod
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from tools.trials import Case, Row, read_rows
from warploom import Schedule, passes
from warploom.errors import ArgumentError, WarploomError
from warploom.jit.tuning.space import Forecast, Space
from warploom.targets.rates import NUMBERS, Rates

FITTED = [name for name in NUMBERS if not name.endswith("multiply_adds")]
"""The multipliers' rates are the chip's peaks, and set the scale of the rest."""
NUDGE, RESTRAINT, ROUNDS = 0.02, 0.02, 8
"""The step of a derivative, the pull towards the table's rates, and the most rounds of a fit."""
EMPHASIS = 3
"""A trial's weight falls with this power of its time, since the fast ones decide the choice."""
CHOOSING, TIE = 0.4, 0.02
"""The weight of a wrong choice beside that of a wrong time, and the width of a tie."""


class Trial(NamedTuple):
    """A schedule as the default's choice weighs it: a loop, with its sum in so many parts."""

    forecast: Forecast
    parts: int
    seconds: float

    def cycles(self, rates: Rates) -> float:
        model = self.forecast.models[-1]
        model.rates = rates
        return rates.launch_cycles + model.cycles(self.forecast.choice, self.parts)


class Timed(NamedTuple):
    """One call's trials."""

    case: Case
    trials: list[Trial]
    default: Trial | None
    """The one that this compiler would choose, if that was timed."""

    @staticmethod
    def of(rows: list[Row]) -> Timed:
        case, (variant, call, _) = rows[0].case, rows[0].case.trace()
        space = Space(variant.traced.program, passes.Context(rows[0].target, sizes=call.sizes))
        trials = {}
        for _, _, _, schedule, seconds in (row for row in rows if row.schedule != Schedule()):
            whole = schedule.split(**{label: 1 for label, _ in schedule.splits})
            parts = prod(count for _, count in schedule.splits)
            trials[schedule] = Trial(space.forecast(whole), parts, seconds)
        own = _essence(space.forecast(Schedule()))
        alike = (x for x in trials if _essence(space.forecast(x)) == own)
        return Timed(case, list(trials.values()), trials.get(next(alike, Schedule())))

    @property
    def best(self) -> float:
        return min(trial.seconds for trial in self.trials)

    def slowdown(self, rates: Rates) -> float:
        """The time of the model's first choice, where the best trial takes 1."""
        first = min(self.trials, key=lambda trial: (trial.forecast.spills, trial.cycles(rates)))
        return first.seconds / self.best

    def errors(self, rates: Rates) -> np.ndarray:
        """Weighted logarithms of the model's time over the true one, less their mean.

        The last is the root of what the model's choice loses, with near ties chosen by lot.
        """
        pairs = [(x.cycles(rates), x.seconds) for x in self.trials if not x.forecast.spills]
        if not (pairs := [(cycles, time / self.best) for cycles, time in pairs if cycles < inf]):
            return np.zeros(0)
        cycles, losses = np.log(pairs).T
        weights, odds = _shares(-EMPHASIS * losses), _shares(-cycles / TIE)
        errors = (cycles - losses - (cycles - losses) @ weights) * np.sqrt(weights)
        return np.append(errors, CHOOSING * np.sqrt(odds @ losses + TIE**2))


def _shares(logarithms: np.ndarray) -> np.ndarray:
    sizes: np.ndarray = np.exp(logarithms - logarithms.max())
    return sizes / sizes.sum()


def _essence(forecast: Forecast) -> object:
    """What two schedules share if they come to the same code for the loop with the most work."""
    choice, info = forecast.choice, forecast.models[-1].info
    blocks = info.tiles(choice.tiles), prod(choice.cluster.values())
    return choice.tiles, choice.warps, choice.teams, choice.persistent, blocks


def by_call(rows: Iterable[Row]) -> list[Timed]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.case].append(row)
    return [timed for group in groups.values() if (timed := Timed.of(group)).trials]


def fit(calls: list[Timed], start: Rates) -> Rates:
    """Gauss-Newton steps on the rates' logarithms. Those that no trial depends on are assumed."""

    def rates_at(logs: np.ndarray) -> Rates:
        numbers = {
            x: getattr(start, x) * float(np.exp(n)) for x, n in zip(FITTED, logs, strict=True)
        }
        return replace(start, **numbers | {"hidden_epilogue": min(numbers["hidden_epilogue"], 1.0)})

    def errors(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([*(x.errors(rates_at(logs)) for x in calls), RESTRAINT * logs])

    logs, felt = np.zeros(len(FITTED)), np.zeros(len(FITTED), bool)
    for _ in range(ROUNDS):
        now = errors(logs)
        slopes = np.stack([now - errors(logs - x) for x in NUDGE * np.eye(len(logs))], 1) / NUDGE
        felt |= (abs(slopes[: -len(logs)]) > 1e-9).any(0)
        step = np.linalg.lstsq(slopes, -now)[0].clip(-1, 1)
        tries = (logs + step * share for share in (1, 1 / 2, 1 / 4, 1 / 8))
        better = next((x for x in tries if np.square(errors(x)).sum() < now @ now), None)
        if better is None:
            break
        logs = better
    known = {name for name, matters in zip(FITTED, felt, strict=True) if matters}
    return replace(rates_at(logs), assumed=start.assumed - known)


def report(calls: list[Timed], rates: Rates) -> None:
    print("  model  default  best, us  call")
    slowdowns = [timed.slowdown(rates) for timed in calls]
    for timed, slowdown in zip(calls, slowdowns, strict=True):
        best = timed.best
        default = f"{timed.default.seconds / best - 1:+8.1%}" if timed.default else ""
        print(f"{slowdown - 1:+7.1%} {default:8} {best * 1e6:9.1f}  {timed.case}")
    print(f"of all trials, the model's first is {summary(slowdowns)}")
    if defaults := [x.default.seconds / x.best for x in calls if x.default]:
        print(f"the default, where it was timed, is {summary(defaults)}")


def summary(slowdowns: list[float]) -> str:
    mean, worst = geometric_mean(slowdowns) - 1, max(slowdowns) - 1
    return f"{mean:.1%} slower than the best of {len(slowdowns)} calls, and at worst {worst:.1%}"


def score(path: Path, fitting: bool) -> None:
    cards = defaultdict(list)
    for row in read_rows(path):
        cards[row.card].append(row)
    if not cards:
        raise ArgumentError(f"{path} has no trials")
    for card, rows in cards.items():
        if not (calls := by_call(rows)):
            raise ArgumentError(f"{path} has only the defaults of the {card}, and no rivals")
        rates = rows[0].target.rates
        print(f"{card}, {len(rows)} trials")
        report(calls, rates)
        if fitting:
            fitted = fit(calls, rates)
            print(f"fitted: {summary([timed.slowdown(fitted) for timed in calls])}")
            for name in NUMBERS:
                print(f"    {name}={getattr(fitted, name):.4g},  # was {getattr(rates, name):g}")
            print(f'    source="Fitted to {len(rows)} trials on the {card}.",')
            print(f"    assumed=frozenset({sorted(fitted.assumed)}),")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", type=Path)
    parser.add_argument("--fit", action="store_true", help="fit the device table's rates")
    options = parser.parse_args()
    try:
        score(options.csv, options.fit)
    except WarploomError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
