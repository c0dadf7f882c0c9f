"""The two stock plugins whose `additional_info` is a script: multikernel and stream_action."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from warploom.scheduling.actions import (
    Action,
    Allocate,
    Buffer,
    Copy,
    Fill,
    Free,
    Launch,
    Routine,
    Sleep,
    Wait,
)
from warploom.scheduling.config import MOST_NANOSECONDS, MOST_SECONDS, Benchmark, dimensions
from warploom.scheduling.masks import read_mask
from warploom.trace.documents import Node

MOST_ACTIONS = 10_000
_WORD_BYTES = 4
_MOST_BYTES = 2**40
_SPIN_KEYS = "duration", "block_count", "thread_count", "shared_memory_size"
_MULTIKERNEL_KEYS = "kernel_label", "copy_in_count", "copy_out_count", "delay", "sm_mask"
_PARAMETERS = {
    "kernel": ("type", *_SPIN_KEYS),
    "malloc": ("size", "host"),
    "free": ("host",),
    "memset": ("size", "async"),
    "memcpy": ("size", "direction", "async"),
    "synchronize": ("device",),
}
_ENDS_ON_HOST = {
    "hostToDevice": (False, True),
    "deviceToHost": (True, False),
    "deviceToDevice": (False, False),
}
"""Whether a copy's destination and its source are host memory."""


def spin(benchmark: Benchmark, settings: Node, name: str) -> Launch:
    """A timer kernel. Counts that the settings lack are the benchmark's."""
    nanoseconds = settings.get("duration").integer(0, MOST_NANOSECONDS)
    return Launch(
        settings,
        name,
        "spin",
        grid=dimensions(settings.get("block_count", list(benchmark.grid))),
        block=dimensions(settings.get("thread_count", list(benchmark.block))),
        arguments=(nanoseconds,),
        shared_bytes=_WORD_BYTES * settings.get("shared_memory_size", 0).integer(),
        duration=nanoseconds / 1e9,
        mask=read_mask(settings) or benchmark.mask,
    )


def multikernel(benchmark: Benchmark) -> Routine:
    entries = list(benchmark.node.get("additional_info").items(1, MOST_ACTIONS))

    def copied(entry: Node, key: str) -> int:
        return _WORD_BYTES * entry.get(key, 0).integer(0, _MOST_BYTES)

    most = max(copied(entry, f"copy_{way}_count") for entry in entries for way in ("in", "out"))
    device, host = Buffer(most), Buffer(most, on_host=True)
    actions: list[Action] = []
    for entry in entries:
        entry.allow((*_SPIN_KEYS, *_MULTIKERNEL_KEYS))
        if delay := _delay(entry):
            actions += [Wait(), Sleep(delay)]
        if size := copied(entry, "copy_in_count"):
            actions.append(Copy(device, host, size))
        actions.append(spin(benchmark, entry, entry.get("kernel_label").text()))
        if size := copied(entry, "copy_out_count"):
            actions.append(Copy(host, device, size))
    return Routine("Multi-kernel submission", (*actions, Wait()))


def stream_action(benchmark: Benchmark) -> Routine:
    info = benchmark.node.get("additional_info")
    info.allow(("actions", "use_null_stream"))
    entries = info.get("actions").items(1, MOST_ACTIONS)
    actions = [action for entry in entries for action in _actions(benchmark, entry)]
    null_stream = info.get("use_null_stream", False).flag()
    return Routine("Sequential action execution", (*actions, Wait()), null_stream=null_stream)


def _delay(entry: Node) -> float:
    return max(entry.get("delay", 0).number(most=MOST_SECONDS), 0)


def _actions(benchmark: Benchmark, entry: Node) -> Iterator[Action]:
    entry.allow(("type", "label", "delay", "parameters"))
    kind, label = entry.get("type").choice(_PARAMETERS), entry.get("label").text()
    parameters = entry.get("parameters", {})
    parameters.allow(_PARAMETERS[kind])
    if delay := _delay(entry):
        yield Sleep(delay)
    yield _kernel(benchmark, parameters, label) if kind == "kernel" else _call(kind, parameters)


def _kernel(benchmark: Benchmark, parameters: Node, label: str) -> Launch:
    launch = spin(benchmark, parameters, label)
    if parameters.get("type", "timer_spin").choice(("timer_spin", "counter_spin")) == "timer_spin":
        return launch
    return replace(launch, entry="count", arguments=(*launch.arguments, Buffer(8)), duration=None)


def _call(kind: str, parameters: Node) -> Action:
    if kind == "synchronize":
        return Wait(parameters.get("device", False).flag())
    on_host, in_stream = parameters.get("host", False).flag(), parameters.get("async", True).flag()
    if kind == "free":
        return Free(on_host)
    size = parameters.get("size").integer(1, _MOST_BYTES)
    if kind == "malloc":
        return Allocate(size, on_host)
    if kind == "memset":
        return Fill(Buffer(size), in_stream)
    to_host, from_host = _ENDS_ON_HOST[parameters.get("direction").choice(_ENDS_ON_HOST)]
    return Copy(Buffer(size, to_host), Buffer(size, from_host), size, in_stream)
