"""How a workload is declared, and how its results are checked."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

import warploom as wl
from benchmarks import harness
from benchmarks.harness import Call, Case
from warploom.measure.checker import Comparison
from warploom.measure.contenders import tensors_of

CASES: dict[str, Case] = {}
"""By `workload/size`."""
SMALL_CASES: dict[str, Case] = {}
"""Each workload at a size for the emulator."""


class Refused(Exception):
    """The compiler does not accept the kernel."""


@dataclass
class KernelCall:
    """A contender that calls a kernel, and returns what that writes."""

    kernel: wl.Kernel
    arguments: tuple[Any, ...]
    result: Any

    def __call__(self) -> Any:
        self.kernel(*self.arguments)
        return self.result

    def under(self, schedule: wl.Schedule) -> Call:
        return replace(self, kernel=self.kernel.with_schedule(schedule))


@dataclass
class Work(harness.Work):
    """Each function must give the same results at every call. A peer imports its own package."""

    tolerance: float = 2e-2
    """On the norm of the error over the norm of the reference, which may be only float32."""
    call: KernelCall | None = None
    """`ours`, where that is one call of a kernel."""

    # Some results are caches that are only partly written, or copies of a first call's.
    poisoned = False

    def __post_init__(self) -> None:
        if isinstance(self.ours, KernelCall):
            self.call, self.scheduled = self.ours, self.ours.under
        self.ours = partial(_unless_refused, self.ours)

    def checker(self) -> Callable[[Any], Comparison]:
        references = tensors_of(self.reference())

        def check(results: Any) -> Comparison:
            pairs = zip(tensors_of(results), references, strict=True)
            error = max(_norm_error(result, reference) for result, reference in pairs)
            return Comparison(error, self.tolerance, error <= self.tolerance)

        return check

    def can_capture(self, name: str) -> bool:
        """Not if PyTorch sees a peer wait for the device in a call after its first."""
        if name not in self.peers or not torch.cuda.is_available():
            return True
        try:
            self.peers[name]()
            torch.cuda.set_sync_debug_mode("error")
            self.peers[name]()
        except Exception:  # Any other failure comes again, and is reported then.
            return False
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return True


Workload = Callable[..., Work]
"""Takes a device and sizes, and makes one set of data."""


def case(small: Mapping[str, Any], **full: Mapping[str, Any]) -> Callable[[Workload], Workload]:
    """Declares a workload. `small` is its size for the emulator, and the others are for a GPU."""

    def register(make: Workload) -> Workload:
        name = make.__name__
        SMALL_CASES[name] = Case(name, "mixed", small, make)
        for label, sizes in full.items():
            CASES[f"{name}/{label}"] = Case(f"{name}/{label}", "mixed", sizes, make)
        return make

    return register


def _unless_refused(call: Call) -> Any:
    try:
        return call()
    except (wl.ArgumentError, wl.KernelError, wl.LimitError) as error:
        raise Refused(error.message) from error


def _norm_error(result: torch.Tensor, reference: torch.Tensor) -> float:
    got, wanted = result.float().reshape(reference.shape), reference.float()
    error = float((got - wanted).norm() / wanted.norm().clamp_min(1e-30))
    return math.inf if math.isnan(error) else error
