"""The one device table."""

from warploom.targets.matrix import Fragment, MatrixInstruction
from warploom.targets.table import TARGETS, Target, get_target

__all__ = ["TARGETS", "Fragment", "MatrixInstruction", "Target", "get_target"]
