"""How to compile. An option is a number, one of a few words, or text for the compiler."""

from __future__ import annotations

import re
from dataclasses import dataclass

from warploom.errors import ArgumentError
from warploom.targets import get_target

COMPILERS = ("auto", "nvrtc", "nvcc")
LEAST_REGISTERS = 16
MAX_ITEMS = 64
MAX_ITEM_LENGTH = 4096

_DEFINE = re.compile(r"[A-Za-z_]\w*(?:\([\w, .]*\))?(?:=.*(?<!\\))?", re.ASCII)


@dataclass(frozen=True)
class Options:
    target: str = "sm_90a"
    optimisation: int = 3
    """ptxas's level. At 0, CUDA C++ is compiled for debugging too."""
    fast_math: bool = False
    max_registers: int = 0
    """For each thread. 0 sets no cap."""
    defines: tuple[str, ...] = ()
    """Each `NAME` or `NAME=VALUE`."""
    includes: tuple[str, ...] = ()
    instances: tuple[str, ...] = ()
    """Templates to instantiate, such as `sum<float, 256>`."""
    compiler: str = "auto"

    def __post_init__(self) -> None:
        most = get_target(self.target).registers_per_thread
        if self.optimisation not in range(4):
            raise ArgumentError(f"the optimisation level is {self.optimisation}, not 0, 1, 2 or 3")
        if self.max_registers and self.max_registers not in range(LEAST_REGISTERS, most + 1):
            problem = f"cannot cap registers at {self.max_registers}"
            raise ArgumentError(problem, hint=f"use {LEAST_REGISTERS} to {most}")
        if self.compiler not in COMPILERS:
            hint = f"use one of {', '.join(COMPILERS)}"
            raise ArgumentError(f"unknown compiler {self.compiler[:60]!r}", hint=hint)
        for name in ("defines", "includes", "instances"):
            _check_items(name, getattr(self, name))
        for define in self.defines:
            if not _DEFINE.fullmatch(define):
                hint = "write NAME or NAME=VALUE"
                raise ArgumentError(f"cannot read {define[:60]!r} as a define", hint=hint)


def _check_items(name: str, items: tuple[str, ...]) -> None:
    if len(items) > MAX_ITEMS:
        raise ArgumentError(f"there are {len(items)} {name}, and the limit is {MAX_ITEMS}")
    for item in items:
        if len(item) > MAX_ITEM_LENGTH or re.search(r"[\0\r\n]", item):
            limit = f"one line of up to {MAX_ITEM_LENGTH:,} characters"
            raise ArgumentError(f"each of the {name} must be {limit}, unlike {item[:60]!r}")
