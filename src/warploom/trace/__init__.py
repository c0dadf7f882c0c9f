"""The one trace format: where and when each block ran, stored as a scheduling examiner's log."""

from warploom.trace.logs import read_trace, write_trace
from warploom.trace.records import Iteration, KernelRun, Trace
from warploom.trace.summary import Summary, summarise

__all__ = ["Iteration", "KernelRun", "Summary", "Trace", "read_trace", "summarise", "write_trace"]
