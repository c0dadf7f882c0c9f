"""Orders the loops of a cooperative launch by counters, so that a block waits only for its needs.

    for %t {                      for %t {
      parallel a { … }     →        if %block < %busy { wait_for(b's counter ≥ %t * %blocks)
      parallel b { … }                                  parallel a { … }
    }                                                   signal(a's counter) }
                                    … }

A block with no tile in a phase neither waits nor signals. The first block always takes part, and
signals for the absent ones too, so each run of a phase adds `%blocks` to its counter.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce

from warploom.ir import Block, Builder, Op, ops
from warploom.ir.dtypes import int64, uint32
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.grid.grid_sync import clash, contested, separate
from warploom.passes.grid.phases import Phase, find_phases
from warploom.passes.grid.tile_scheduler import TileScheduler

Needs = dict[Phase, set[Phase]]
"""For each phase, those whose last run must be over when it starts."""

_COUNTER_WORDS = 16
"""A counter has a cache line to itself, so that its pollers delay no other's signals."""


def tile_dependencies(
    top: Builder, body: Block, schedulers: Mapping[Op, TileScheduler], ranges: ValueRanges
) -> None:
    phases = find_phases(body)
    arrivals = top.workspace("arrivals", uint32, 1, zeroed=True)
    for step in (x for phase in phases for x in phase.steps if x not in schedulers):
        separate(Block(body.arguments, [step]), arrivals)
    known = _known(_needs(phases))
    waits = {x: [y for y in phases if y in known[x] and not _implied(y, x, known)] for x in phases}
    awaited = [x for x in phases if any(x in others for others in waits.values())]
    counters = top.workspace("counters", int64, 1 + len(awaited), _COUNTER_WORDS, zeroed=True)
    assert isinstance(counters.op, ops.Temporary)
    counters.op.restored = True
    for phase in (x for x in phases if waits[x] or x in awaited):
        b = Builder(Block(), phase.steps[0].location)
        block, blocks = (b.cast(x, int64) for x in body.arguments)
        busy = blocks
        everyone = not all(x in schedulers and schedulers[x].is_sparse for x in phase.steps)
        if not everyone:
            units = (schedulers[x].units(b) for x in phase.steps)
            busy = b.clamp(reduce(lambda x, y: b.apply("max", x, y), units), 1, blocks)
        ops_ = phase.block.ops
        first, last = (ops_.index(phase.steps[n]) for n in (0, -1))
        span = ops_[first : last + 1]
        if not everyone:
            b.block.ops[:0] = [op for op in span if op not in phase.steps]
            span = phase.steps
        with b.inside(b.block) if everyone else b.when(b.less(block, busy)):
            if others := waits[phase]:
                places = [1 + awaited.index(x) for x in others]
                pairs = [(x, y) for other in others for x in other.steps for y in phase.steps]
                b.emit(
                    ops.WaitFor(
                        counters,
                        tuple(b.constant(n) for n in places),
                        tuple(b.constant(n + 1) for n in places),
                        tuple(b.mul(phase.runs_of(x, b, ranges), blocks) for x in others),
                        tuple(dict.fromkeys(t for pair in pairs for t in contested(*pair))),
                        tuple(x.location.line for other in others for x in other.steps),
                    )
                )
            b.block.ops += span
            if phase in awaited:
                amount = b.select(b.equal(block, 0), b.add(b.sub(blocks, busy), 1), 1)
                b.emit(ops.Signal(counters, b.constant(1 + awaited.index(phase)), amount))
        ops_[first : last + 1] = b.block.ops


def _needs(phases: list[Phase]) -> Needs:
    needs = {
        later: {
            earlier
            for earlier in phases
            if later.can_follow(earlier)
            and any(clash(x, y) for x in earlier.steps for y in later.steps)
        }
        for later in phases
    }
    # A fast block's signal from a later run must not stand in for a slow one's.
    for phase in set().union(*needs.values()):
        if phase.repeats:
            needs[phase].add(phase)
    return needs


def _implied(earlier: Phase, later: Phase, known: Needs) -> bool:
    """Whether, on every way from one phase to the other, a third has waited and is waited for."""
    witnesses = {x for x in known[later] if x is not earlier and earlier in known[x]}
    return not later.can_follow(earlier, avoiding=witnesses)


def _known(needs: Needs) -> Needs:
    """The needs, with all that they imply."""
    known = {phase: set(own) for phase, own in needs.items()}
    while more := [(x, y) for x in known for y in known.keys() - known[x] if _implied(y, x, known)]:
        for later, earlier in more:
            known[later].add(earlier)
    return known
