"""What the process of one way does."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import islice, pairwise
from typing import Any

import torch
import transformers
from torch import Tensor
from torch._inductor import config as inductor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

import warploom as wl
from benchmarks.llama import Job, Outcome
from benchmarks.llama.ways import CHANGES, example

UNTIMED_STEPS = 3
COMPILE_PROCESSES = 8


@cache
def set_up(way: str, job: Job) -> tuple[Any, Tensor]:
    if unknown := [name for name in way.split("+") if name not in CHANGES]:
        raise wl.ArgumentError(f"unknown change {unknown[0]!r}", hint=f"use {', '.join(CHANGES)}")
    inductor.compile_threads = COMPILE_PROCESSES if way == "compile" else 1
    model = example.random_model(job.config, job.device, torch.bfloat16)
    for name in way.split("+"):
        CHANGES[name](model)
    tokens = example.made_up_tokens(model.config.vocab_size, job.steps + 1, job.batch, job.length)
    return model.train(), tokens.to(job.device)


def compile_way(way: str, job: Job) -> None:
    """Goes forward and backward once, and leaves the weights as they were."""
    model, tokens = set_up(way, job)
    layers = model.config.num_hidden_layers
    if "compile" not in way.split("+"):  # The ways share the card's memory for now.
        model.config.num_hidden_layers = min(layers, 2)
    first = tokens[0]  # One object for both, as in training, or that would compile again.
    with torch.autograd.set_multithreading_enabled(False):
        model(input_ids=first, labels=first, use_cache=False).loss.backward()
    model.config.num_hidden_layers = layers
    model.zero_grad()
    torch.cuda.empty_cache()


def train_way(way: str, job: Job) -> Outcome:
    """The host never waits for a step, so each is timed from the end of the one before."""
    model, tokens = set_up(way, job)
    steps, gpu = example.train(model, tokens, job.rate), job.device == "cuda"
    if gpu:
        torch.cuda.reset_peak_memory_stats()
    losses, ends = zip(*((loss, _now(gpu)) for loss in islice(steps, job.steps)), strict=True)
    seconds = [_between(*pair) for pair in pairwise(ends)]
    card = torch.cuda.get_device_name() if gpu else "CPU"
    return Outcome(
        f"{card}; PyTorch {torch.__version__}; Transformers {transformers.__version__}",
        [float(loss) for loss in losses],
        seconds[UNTIMED_STEPS:] or seconds,
        torch.cuda.max_memory_allocated() if gpu else 0,
        _kernels(steps, gpu) if job.profile else [],
    )


def _now(gpu: bool) -> Any:
    if not gpu:
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _between(start: Any, end: Any) -> float:
    if isinstance(end, float):
        return float(end - start)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def _kernels(steps: Iterator[Tensor], gpu: bool) -> list[tuple[float, int, str]]:
    """Those of one more step. On the CPU, they are PyTorch's operators.

    A launch that starts early is counted from the end of the one before.
    """
    activity = ProfilerActivity.CUDA if gpu else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        float(next(steps))
    place = DeviceType.CUDA if gpu else DeviceType.CPU
    events = (x for x in profile.events() if x.device_type == place and not x.is_user_annotation)
    spans = sorted((x.time_range.start, x.time_range.end, x.name) for x in events)
    spent, counts, now = defaultdict[str, float](float), Counter[str](), spans[0][0]
    for start, end, name in spans:
        spent["idle"] += max(start - now, 0)
        for row in name, "all kernels":
            spent[row] += max(end - max(start, now), 0)
            counts[row] += 1
        now = max(now, end)
    return sorted(((time / 1e6, counts[name], name) for name, time in spent.items()), reverse=True)
