"""Block-scheduling experiments: run a scenario on a GPU, or predict it, and compare the two."""

from warploom.scheduling.comparison import Comparison, Score, compare
from warploom.scheduling.config import Scenario, parse_scenario, read_scenario
from warploom.scheduling.custom import KernelTimes, Parameters
from warploom.scheduling.running.recorder import run
from warploom.scheduling.simulation.hosts import simulate

__all__ = [
    "Comparison",
    "KernelTimes",
    "Parameters",
    "Scenario",
    "Score",
    "compare",
    "parse_scenario",
    "read_scenario",
    "run",
    "simulate",
]
