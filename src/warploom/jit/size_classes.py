"""Size classes: the passes choose a schedule for a call's sizes rounded up, and not for each size.

So a range of sizes needs few choices, and all of them can be made ahead of time.

    up to 128       each size is its own class
    up to 1,024     multiples of 8, which keeps the count of 8-row groups
    up to 16,384    multiples of 64, which keeps the count of 64-row tiles
    beyond          128 classes for each doubling
"""

from __future__ import annotations

from math import gcd

from warploom.ir.dtypes import int64

LINE = 128
"""So many elements of any dtype fill whole cache lines."""


def class_end(size: int) -> int:
    """The greatest size of a class."""
    length = abs(size)
    if length <= 128:
        return size
    step = 8 if length <= 1024 else max(64, 1 << (length - 1).bit_length() - 8)
    return size + -size % step


def rounded(size: int, contiguous: bool = False) -> int:
    """The size that passes see. Along a stride of 1 it keeps its largest divisor of `LINE`."""
    end, divisor = class_end(size), gcd(size, LINE)
    if contiguous and size != end and divisor < LINE:
        return end - divisor
    return min(end, int(int64.bounds[1]))
