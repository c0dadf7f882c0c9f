"""What a pass may know beyond the program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from warploom.schedule import Schedule
from warploom.targets import Target


@dataclass(frozen=True)
class Context:
    target: Target
    schedule: Schedule = field(default_factory=Schedule)
    sizes: Mapping[str, tuple[int, ...] | int] = field(default_factory=dict)
    """The shape or value of each parameter in one call. They guide choices, and prove nothing."""
