"""Checks candidates against the kernel's own schedule, and times those that agree with it.

It lives in the one process that uses the GPU, which is replaced when a candidate breaks it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from warploom.errors import DeviceError
from warploom.ir import DType
from warploom.ir.arithmetic import Array
from warploom.jit.checking import TOLERANCES
from warploom.jit.tuning.problem import Built, Problem
from warploom.jit.tuning.rig import Rig
from warploom.jit.tuning.store import Status
from warploom.runtime import Timing

_PIECE = 1 << 18
"""Elements compared at once, so that they stay in the CPU's cache."""


class Outcome(NamedTuple):
    status: Status
    note: str = ""
    timing: Timing | None = None
    baseline: Timing | None = None
    """That of the kernel's own schedule, taken in turns with this one."""


class Judge:
    def __init__(self, problem: Problem, rig: Rig) -> None:
        self._problem, self._rig = problem, rig
        self._expected = self._accepted = rig.run(problem.baseline)

    def contest(self, builts: Sequence[Built], repeats: int) -> list[Outcome]:
        faults = [self._fault(built) for built in builts]
        right = [built for built, fault in zip(builts, faults, strict=True) if not fault]
        entered = list(dict.fromkeys([self._problem.baseline, *right]))
        timings = dict(zip(entered, self._rig.time(entered, repeats), strict=True)) if right else {}
        return [
            Outcome("wrong", fault)
            if fault
            else Outcome("ok", "", timings[built], timings[self._problem.baseline])
            for built, fault in zip(builts, faults, strict=True)
        ]

    def _fault(self, built: Built) -> str | None:
        results = self._rig.run(built)
        # Most candidates add in the same order as one before them, and give the very same bytes.
        for known in (self._expected, self._accepted):
            if all(np.array_equal(results[number], known[number]) for number in results):
                return None
        for tensor in self._problem.tensors:
            if tensor.written:
                got, wanted = (tensor.within(x[tensor.buffer]) for x in (results, self._expected))
                slack = _slack(tensor.view.dtype, self._problem.roundings)
                if count := differences(got, wanted, slack):
                    return f"{count:,} of the {got.size:,} elements of {tensor.name} differ"
        self._accepted = results
        return None


def _slack(dtype: DType, roundings: Iterable[DType]) -> float:
    """Two right results may differ by twice what either may from the exact one.

    A float is only as exact as the narrowest type that it may have passed through.
    """
    return 2 * max(TOLERANCES[each.name] for each in (dtype, *roundings)) if dtype.is_float else 0.0


def differences(got: Array, wanted: Array, slack: float) -> int:
    """The elements that differ by more than `slack` times their size plus a typical one's."""
    if not slack or not got.size:
        return int(np.count_nonzero(got != wanted))
    got, wanted = (x.reshape(-1, x.shape[-1] if x.ndim else 1) for x in (got, wanted))
    rows = max(_PIECE // got.shape[1], 1)
    pieces = [slice(first, first + rows) for first in range(0, len(got), rows)]
    count = 0
    with np.errstate(all="ignore"):
        squares = np.concatenate([_mean_squares(wanted[piece]) for piece in pieces])
        typical = np.sqrt(np.maximum(squares, squares.mean()))
        for piece in pieces:
            a, b = got[piece].astype(np.float64), wanted[piece].astype(np.float64)
            close = (np.abs(a - b) <= slack * (np.abs(b) + typical[piece])) & np.isfinite(b)
            if not close.all():
                count += int(np.count_nonzero(~(close | (a == b) | (np.isnan(a) & np.isnan(b)))))
    return count


def _mean_squares(rows: Array) -> Array:
    values = rows.astype(np.float64)
    return np.asarray(np.square(np.where(np.isfinite(values), values, 0)).mean(1, keepdims=True))


_seated: dict[Literal["judge"], Judge] = {}


def seat(problem: Problem, rig: type[Rig]) -> None:
    """Make this process the judge of a problem."""
    name, _ = rig.identify(problem.device_index)
    if name != problem.device_name:
        message = f"the search is for the {problem.device_name}, but a worker has the {name}"
        raise DeviceError(message, hint="give all workers the same kind of GPU")
    _seated["judge"] = Judge(problem, rig(problem))


def contest(builts: Sequence[Built], repeats: int) -> list[Outcome]:
    return _seated["judge"].contest(builts, repeats)
