"""A trace in detail whose times are known: each block is as the first, and starts 1 us later."""

import numpy as np

from warploom.trace import Detail, Iteration, KernelRun, Site, Trace
from warploom.trace.records import SPAN

SITES = (
    Site("role", "compute", "k.py", 3),
    Site("loop", "tiles", "k.py", 4),
    Site("sum", "a load of w", "norm.py", 9),
    Site("wait", "x, from line 4", "k.py", 6),
    Site("loop", "tiles", "k.py", 6),
    Site("role", "load", "k.py", 3),
)
SPANS = (0, 0, 0, 10), (1, 1, 0, 4), (2, 2, 0, 1), (3, 1, 4, 6), (4, 1, 7, 10), (5, 0, 0, 5)
"""A site, a depth, a start and an end."""


def detailed(blocks=2, sms=2):
    spans = [
        (block, site, depth, (start + block) / 1e6, (end + block) / 1e6)
        for block in range(blocks)
        for site, depth, start, end in SPANS
    ]
    numbers, detail = np.arange(blocks), Detail(SITES, np.array(spans, SPAN))
    times = numbers / 1e6, (numbers + 10) / 1e6
    run = KernelRun("k", 128, 0, (0, 0, 0), *times, numbers % sms, detail=detail)
    iteration = Iteration((0, 0), (0, 1e-5), (1e-5, 1e-5), (run,))
    return Trace("k", "k", sms, (iteration,), start_time=0.0, overhead=0.012)
