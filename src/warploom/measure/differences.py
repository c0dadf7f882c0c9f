"""Checks a gradient against central differences of a function, along a few random directions.

Along a direction `v`, the outputs' slopes, weighted by their gradients, add up to `gradient · v`.
The mismatch estimates the root mean square of the gradient's error, so it is blind to a small error
in a few elements among very many.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from warploom.ir.arithmetic import Array
from warploom.measure.checker import Comparison

DIRECTIONS = 3
STEP = 2.0**-20
"""Of the input's typical size. It spans the kinks that float32 may put on either side."""
MOST_DOUBT = 2.0**-5
"""Differences that are less certain than this say too little."""


class Differences:
    """The slopes of a weighted sum of a function's outputs, at one float64 input."""

    def __init__(
        self, function: Callable[[Array], Sequence[Array]], at: Array, weights: Sequence[Array]
    ) -> None:
        random, finite = np.random.default_rng(2), at[np.isfinite(at)]
        step = STEP * (math.sqrt(np.mean(finite**2)) if finite.any() else 1.0)
        self._directions = [random.standard_normal(at.shape, np.float32) for _ in range(DIRECTIONS)]
        self._slopes = np.zeros(DIRECTIONS)
        self._size, bend, middle = 0.0, 0.0, function(at)
        for number, direction in enumerate(self._directions):
            change = step * direction.astype(np.float64)
            sides = function(at - change), middle, function(at + change)
            for low, here, high, weight in zip(*sides, weights, strict=True):
                with np.errstate(all="ignore"):
                    scale = weight.astype(np.float64) / (2 * step)
                    slopes, bends = (high - low) * scale, (high - 2 * here + low) * scale
                counted = np.isfinite(bends)
                self._slopes[number] += np.sum(slopes, where=counted)
                self._size += float(np.sum(slopes**2, where=counted))
                bend += float(np.sum(bends**2, where=counted))
        self.doubt = 3 * math.sqrt(bend / self._size) if self._size else math.inf
        """The error that kinks and the function's own rounding may explain.

        Either makes the slopes to the two sides differ.
        """

    def compare(self, gradient: Array, tolerance: float) -> Comparison:
        wide = gradient.astype(np.float64)
        with np.errstate(all="ignore"):
            found = np.array([np.sum(wide * direction) for direction in self._directions])
            error = float(np.sqrt(np.sum((found - self._slopes) ** 2) / self._size))
        error, tolerance = math.inf if math.isnan(error) else error, tolerance + self.doubt
        return Comparison(error, tolerance, error <= tolerance)
