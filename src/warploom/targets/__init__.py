"""The one device table."""

from warploom.targets.table import TARGETS, Target, get_target

__all__ = ["TARGETS", "Target", "get_target"]
