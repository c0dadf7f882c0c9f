"""The one trace format: where and when each block ran, stored as a scheduling examiner's log."""

from warploom.trace.breakdown import Breakdown, break_down, describe
from warploom.trace.logs import read_trace, write_trace
from warploom.trace.records import Detail, Iteration, KernelRun, Site, Trace
from warploom.trace.summary import Summary, summarise

__all__ = [
    "Breakdown",
    "Detail",
    "Iteration",
    "KernelRun",
    "Site",
    "Summary",
    "Trace",
    "break_down",
    "describe",
    "read_trace",
    "summarise",
    "write_trace",
]
