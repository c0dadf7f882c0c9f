"""Finds the Python class or the kernel that a benchmark's `filename` names."""

from __future__ import annotations

import json
import threading
from functools import cache

from warploom.cli.options import DEFAULT_DTYPE
from warploom.cli.subject import load_subject
from warploom.errors import ScheduleError
from warploom.schedule import Schedule
from warploom.scheduling.config import Benchmark
from warploom.scheduling.custom import KernelCall, WorkloadClass
from warploom.trace.documents import Node
from warploom.user_code import scripts

_loading = threading.Lock()
_load_module = cache(scripts.load_module)


def load_workload(benchmark: Benchmark) -> KernelCall | WorkloadClass:
    """`file.py:Class`, or whatever `KERNEL` may be on the command line."""
    file, _, name = benchmark.filename.rpartition(":")
    with _loading:
        if file and isinstance(found := getattr(_load_module(file), name, None), type):
            return WorkloadClass(found, scripts.running)
        info = benchmark.node.get("additional_info", {})
        info.allow(("shape", "dtype", "schedule"))
        sizes = info.get("shape", {})
        shape = ",".join(f"{key}={sizes.get(key).integer()}" for key in sizes.members())
        schedule = _schedule(info.get("schedule")) if "schedule" in info else None
        dtype = info.get("dtype", DEFAULT_DTYPE).text()
        subject = load_subject(benchmark.filename, shape, dtype, schedule)
    return KernelCall(subject.kernel, subject.arguments)


def _schedule(node: Node) -> str:
    try:
        return Schedule.from_json(json.dumps(node.members())).to_json()
    except ScheduleError as error:
        node.refuse(f"is wrong: {error.message}", error.hint)
