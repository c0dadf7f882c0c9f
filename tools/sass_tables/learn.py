"""Writes the tables: `python -m tools.sass_tables.learn [TARGET ...]`."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from tools.sass_tables import corpus
from tools.sass_tables.explorer import Explorer
from tools.sass_tables.habits import learn_habits, with_bans
from tools.sass_tables.oracle import Oracle, kernels_in
from tools.sass_tables.roles import with_roles
from warploom.files import write_whole
from warploom.sass.architectures import ARCHITECTURES, Architecture
from warploom.sass.encoding import table
from warploom.sass.encoding.codec import Codec
from warploom.toolchain import find_tool


def complete(
    architecture: Architecture, entries: dict[str, table.Entry], kernels: list[list[int]]
) -> table.Table:
    """Adds to the encodings what each form does to registers, and how ptxas schedules it."""
    oracle = Oracle(architecture)
    entries = with_bans(oracle, with_roles(oracle, entries))
    tools = ", ".join(f"{name} {find_tool(name).version}" for name in ("ptxas", "nvdisasm"))
    learnt = table.Table(entries, {}, tools)
    return replace(learnt, habits=learn_habits(Codec(architecture, learnt), kernels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=corpus.TABLES)
    parser.add_argument("--corpus", type=Path, default=corpus.DIRECTORY)
    options = parser.parse_args()
    for name in options.targets:
        architecture = ARCHITECTURES[name]
        kernels = list(kernels_in(corpus.training(options.corpus, name)))
        entries = Explorer(Oracle(architecture)).learn(word for words in kernels for word in words)
        learnt = complete(architecture, entries, kernels)
        write_whole(table.path_of(name), data := learnt.to_bytes())
        print(f"{name}: {len(learnt.entries):,} forms in {len(data):,} bytes", flush=True)


if __name__ == "__main__":
    main()
