"""The one trace format: where and when each block ran, stored as a scheduling examiner's log."""

from warploom.trace.logs import read_trace, read_traces, to_json, write_trace
from warploom.trace.records import Iteration, KernelRun, Span, Trace
from warploom.trace.summary import Summary, summarise

__all__ = [
    "Iteration",
    "KernelRun",
    "Span",
    "Summary",
    "Trace",
    "read_trace",
    "read_traces",
    "summarise",
    "to_json",
    "write_trace",
]
