"""The suite's experiments."""

from __future__ import annotations

from collections.abc import Collection

from warploom.bench.persistent.barriers import Barrier, Phases
from warploom.bench.persistent.census import Census
from warploom.bench.persistent.experiment import Experiment
from warploom.bench.persistent.forests import Complete, Tilted
from warploom.bench.persistent.handoff import Handoff
from warploom.bench.persistent.locality import Stages, Sum
from warploom.bench.persistent.search import Search
from warploom.bench.persistent.stream_k import StreamK
from warploom.errors import ArgumentError

USE_CASES = Handoff, Complete, Tilted, Sum, Stages, Phases
EXPERIMENTS: dict[str, type[Experiment]] = {
    each.name: each for each in (Barrier, StreamK, Census, Search, *USE_CASES)
}


def select(names: Collection[str] = ()) -> list[type[Experiment]]:
    """Those that are named, or else all."""
    for name in names:
        if name not in EXPERIMENTS:
            hint = f"use some of {', '.join(EXPERIMENTS)}"
            raise ArgumentError(f"the persistent suite has no experiment {name!r}", hint=hint)
    return [each for name, each in EXPERIMENTS.items() if name in names or not names]
