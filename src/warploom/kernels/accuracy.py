"""Whether a result is right, by the measure of `warploom.measure.checker`."""

from __future__ import annotations

import numpy as np

from warploom.kernels.samples import Host
from warploom.measure.checker import SHORT_SUMS, TOLERANCES, Comparison, Reference


def compare(result: Host, reference: Host, *, from_fp8: bool = False) -> Comparison:
    """Check a result against a reference computed in float64, or exactly for integers.

    `from_fp8` says that it is made of fp8 products, whose partial sums are short.
    """
    result = np.asarray(result)
    own = TOLERANCES.get(result.dtype.name)
    tolerance = max(own, SHORT_SUMS) if own and from_fp8 else None
    return Reference(np.asarray(reference)).compare(result, tolerance)
