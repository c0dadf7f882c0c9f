"""Changes a layout within each warp, so that a lane holds twice as many neighbours.

With four lanes that each have two runs:

    run      0 1 2 3 4 5 6 7
    before   a b c d a b c d
    after    a a b b c c d d

Each lane sends one run in each of two shuffles. Odd lanes send their second run first.
"""

from __future__ import annotations

import numpy as np

from warploom.ir import Value, ops
from warploom.passes.layout.anchors import doubled_run
from warploom.passes.lower import registers
from warploom.passes.lower.threads import Threads, held


def double_runs(b: Threads, op: ops.Convert) -> Value:
    digit, tile = doubled_run(op.tile.tile, op.result.tile), held(op.tile.tile)
    assert digit and digit.axis
    along = np.moveaxis(registers.numbered(tile), list(tile.sizes).index(digit.axis), -1)
    places = [along.reshape(-1, 2, digit.stride)[:, side].ravel() for side in (0, 1)]
    first, second = (registers.fragment(b, b.get(op.tile), numbers) for numbers in places)

    own = b.remainder(b.lane, digit.size)
    is_odd, is_upper = b.less(0, b.remainder(own, 2)), b.less(digit.size // 2 - 1, own)
    even = b.add(b.sub(b.lane, own), b.remainder(b.mul(own, 2), digit.size))
    source = b.add(even, b.cast(is_upper, even.dtype))
    early = b.shuffle("index", b.select(is_odd, second, first), source)
    late = b.shuffle("index", b.select(is_odd, first, second), b.apply("xor", source, 1))
    runs = b.select(is_upper, late, early), b.select(is_upper, early, late)
    return registers.assembled(b, list(zip(runs, places, strict=True)), op.result.tile)
