"""Runs Philox once for every four consecutive indices that a thread holds.

    %bits = philox(%seed, %index) : u32[n:1024] lanes(n:32*8) …
        →
    words = block(first index) + block(first index + 4)
    if first index % 4:
        words = (words + block(first index + 8))[first index % 4:]

The branch is left out where the first index is known to be a multiple of 4.
"""

from __future__ import annotations

from math import gcd

from warploom.ir import Value, ops
from warploom.ir.dtypes import int32
from warploom.ir.philox import WORDS
from warploom.passes.lower import registers
from warploom.passes.lower.math.random import block, from_index
from warploom.passes.lower.math.terms import Term, choose
from warploom.passes.lower.threads import Threads


def shared_blocks(b: Threads, op: ops.Apply) -> Value | None:
    """A thread's random bits, or None if each needs a block of its own."""
    tile, index = op.result.tile, b.ranges.affine(op.arguments[1])
    irregular = {axis for value in (op.arguments[0], *index.terms) for axis in value.axes}
    runs = {
        axis: gcd(tile.layout.run(*axis), 1 << axis.size.bit_length())
        for axis, step in index.steps.items()
        if tile.layout and step == 1 and axis not in irregular
    }
    if max(runs.values(), default=1) == 1:
        return None
    axis = max(runs, key=runs.__getitem__)
    run, usual_divisor = runs[axis], gcd(runs[axis], WORDS)
    seed = Term(b, b.get(op.arguments[0]))
    first = Term(b, registers.heads(b, b.get(op.arguments[1]), (axis.name, run)))
    words = [word for start in range(0, run, WORDS) for word in block(seed, first + start)]
    own = from_index(words, first, usual_divisor)

    others = (step for other, step in index.steps.items() if other != axis)
    if gcd(b.ranges.divisor(index), *others) % usual_divisor:
        is_off = (first.cast(int32) & usual_divisor - 1) > 0

        def shifted() -> list[Term]:
            return from_index(words + block(seed, first + len(words)), first)[:run]

        own = choose(is_off.any(), shifted, own)
    return registers.interleaved(b, [word.value for word in own], axis.name)
