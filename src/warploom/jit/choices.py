"""Runs the passes that choose a schedule, and remembers the result by the sizes that they read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from warploom import passes
from warploom.ir import Program, to_text
from warploom.ir.rewrite import clone_program
from warploom.jit.recent import remember
from warploom.schedule import Schedule
from warploom.targets import Target

Size = tuple[int, ...] | int
Sizes = Mapping[str, Size]
"""Each tensor's shape and each int's value."""


class Chosen(NamedTuple):
    """A program with its schedule chosen. It is the choice for all sizes that agree with `read`."""

    read: tuple[tuple[str, Size], ...]
    text: str


class _Watched(Mapping[str, Size]):
    """Sizes that note which of them are looked at."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes, self.read = sizes, dict[str, Size]()

    def __getitem__(self, name: str) -> Size:
        self.read[name] = self.sizes[name]
        return self.read[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.sizes)

    def __len__(self) -> int:
        return len(self.sizes)


def choose(
    prepared: Program, schedule: Schedule, target: Target, sizes: Sizes
) -> tuple[Chosen, Program]:
    program, watched = clone_program(prepared), _Watched(sizes)
    passes.run(program, passes.Context(target, schedule, watched), passes.CHOOSE)
    return Chosen(tuple(sorted(watched.read.items())), to_text(program)), program


class Choices:
    """The newest `most` choices for one program, schedule and target."""

    def __init__(self, most: float = float("inf")) -> None:
        self._most = most
        self._names: dict[tuple[str, ...], None] = {}
        self._texts: dict[tuple[tuple[str, Size], ...], str] = {}

    def find(self, sizes: Sizes) -> Chosen | None:
        for names in self._names:
            read = tuple((name, sizes[name]) for name in names)
            if text := self._texts.get(read):
                return Chosen(read, text)
        return None

    def add(self, chosen: Chosen) -> None:
        self._names[tuple(name for name, _ in chosen.read)] = None
        remember(self._texts, chosen.read, chosen.text, self._most)

    def to_json(self) -> dict[str, list[dict[str, Size]]]:
        """For each program, the sizes that lead to it."""
        document: dict[str, list[dict[str, Size]]] = {}
        for read, text in self._texts.items():
            document.setdefault(text, []).append(dict(read))
        return document

    @staticmethod
    def from_json(document: Mapping[str, list[dict[str, Any]]]) -> Choices:
        choices = Choices()
        for text, cases in document.items():
            for sizes in cases:
                choices.add(Chosen(tuple(sizes_from_json(sizes).items()), text))
        return choices


def sizes_from_json(sizes: Mapping[str, Any]) -> dict[str, Size]:
    return {name: tuple(size) if isinstance(size, list) else size for name, size in sizes.items()}
