"""Writes the tables: `python -m tools.sass_tables.learn [TARGET ...]`.

A table that the same versions of ptxas and nvdisasm made is extended, and any other replaced. After
a change to how forms are studied, delete the table to start anew.
"""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from tools.sass_tables import corpus
from tools.sass_tables.explorer import Explorer
from tools.sass_tables.habits import learn_habits, with_bans, with_earlier
from tools.sass_tables.oracle import Oracle, kernels_in
from tools.sass_tables.roles import with_roles
from tools.sass_tables.unprinted import with_unprinted
from warploom.files import write_whole
from warploom.sass.architectures import ARCHITECTURES, Architecture
from warploom.sass.encoding import table
from warploom.sass.encoding.codec import Codec
from warploom.toolchain import find_tool


def learn(architecture: Architecture, kernels: list[list[int]]) -> table.Table:
    """The encodings, what each form does to registers, and how ptxas schedules it."""
    tools = ", ".join(f"{name} {find_tool(name).version}" for name in ("ptxas", "nvdisasm"))
    earlier = _earlier(architecture.table, tools)
    oracle = Oracle(architecture)
    explorer = Explorer(oracle)
    explorer.learn((word for words in kernels for word in words), earlier.entries)
    entries = with_unprinted(oracle, explorer.entries, explorer.used)
    entries = with_bans(oracle, with_roles(oracle, entries))
    learnt = table.Table(entries, {}, tools)
    habits = learn_habits(Codec(architecture, learnt), kernels)
    return replace(learnt, habits=with_earlier(habits, earlier.habits))


def _earlier(name: str, tools: str) -> table.Table:
    if table.path_of(name).exists() and table.load(name).tools == tools:
        return table.load(name)
    return table.Table({}, {}, tools)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=corpus.TABLES)
    parser.add_argument("--corpus", type=Path, default=corpus.DIRECTORY)
    options = parser.parse_args()
    for name in options.targets:
        kernels = list(kernels_in(corpus.training(options.corpus, name)))
        learnt = learn(ARCHITECTURES[name], kernels)
        write_whole(table.path_of(name), data := learnt.to_bytes())
        proved = sum(entry.proved for entry in learnt.entries.values())
        forms = f"{len(learnt.entries):,} forms, {proved:,} of them proved"
        print(f"{name}: {forms}, in {len(data):,} bytes", flush=True)


if __name__ == "__main__":
    main()
