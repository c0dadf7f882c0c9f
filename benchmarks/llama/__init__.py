"""A training step of the Llama of `examples/train_llama.py`, beside eager and compiled PyTorch."""

from __future__ import annotations

import traceback
from importlib import import_module
from typing import Any, NamedTuple

import warploom as wl


class Job(NamedTuple):
    """What every way does."""

    config: str
    steps: int
    batch: int
    length: int
    rate: float
    device: str
    profile: bool


class Outcome(NamedTuple):
    machine: str
    losses: list[float]
    seconds: list[float]
    """For each step but the first few."""
    peak_bytes: int
    kernels: list[tuple[float, int, str]]
    """The seconds, the launches and the name of each kernel in a step, the longest first."""


def in_worker(function: str, *arguments: Any) -> Any:
    """Calls a function of `steps`. Only workers import it, as that takes several seconds."""
    try:
        return getattr(import_module("benchmarks.llama.steps"), function)(*arguments)
    except wl.WarploomError:
        raise
    except Exception as error:  # PyTorch's errors are of every class.
        raise wl.RunError("".join(traceback.format_exception(error, limit=-6))) from None
