"""Runs a kernel through the passes, and checks it on the way."""

from __future__ import annotations

import copy
import os
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

import warploom as wl
from warploom import emulator, passes
from warploom.ir import Program, to_text
from warploom.ir.parser import parse
from warploom.ir.rewrite import clone_program
from warploom.ir.verifier import verify
from warploom.jit.arguments import Call
from warploom.jit.compiler import Source
from warploom.targets import get_target

BF16 = np.dtype(ml_dtypes.bfloat16)
DEFAULT = wl.Schedule()


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(list(shape)).standard_normal(shape).astype(dtype)


def integers(below, *shape, dtype=np.int32):
    return np.random.default_rng([below, *shape]).integers(0, below, shape).astype(dtype)


def wide(array):
    return array.astype(np.float64)


def traced(kernel, *arguments, schedule=DEFAULT, target="sm_90a"):
    """The program before any pass, and the passes' context. The arguments may be `wl.spec`s."""
    source = Source(kernel.function)
    call = Call(source.parameters, arguments, specs=True)
    program = clone_program(source.variant(call).traced.program)
    return program, passes.Context(get_target(target), schedule, call.sizes)


def chosen(kernel, *arguments, **options) -> Program:
    """The verified program with its schedule applied."""
    program, context = traced(kernel, *arguments, **options)
    passes.run(program, context, passes.PREPARE + passes.CHOOSE)
    verify(program, context.target)
    return program


def stages(kernel, *arguments, schedule=DEFAULT, target="sm_90a") -> dict[str, Program]:
    """The verified program after each pass."""
    program, context = traced(kernel, *arguments, schedule=schedule, target=target)
    found = {"trace": clone_program(program)}

    def keep(name, program):
        verify(program, get_target(target))
        found[name] = clone_program(program)

    passes.run(program, context, after=keep)
    return found


@dataclass
class Case:
    """A kernel, its arguments, and what some of them must hold afterwards, by position."""

    kernel: wl.Kernel
    arguments: tuple
    expected: dict
    schedules: tuple = (DEFAULT,)
    tolerance: float = 1e-5
    has: dict = field(default_factory=dict)
    """Text that the IR after a pass contains, for sm_90a and the first schedule."""

    def check(self, run, where=""):
        arguments = copy.deepcopy(self.arguments)
        run(arguments)
        for place, right in self.expected.items():
            got, scale = wide(arguments[place]), np.abs(right).max(initial=0)
            np.testing.assert_allclose(got, right, 0, self.tolerance * scale, err_msg=where)

    def check_every_stage(self, schedule, target):
        """Code for threads is slow to emulate, so its earlier stages only help to blame a pass."""
        constants = [p.kind == "const" for p in Source(self.kernel.function).parameters]
        found = stages(self.kernel, *self.arguments, schedule=schedule, target=target)
        texts = {name: to_text(program) for name, program in found.items()}
        changed = [*{text: name for name, text in reversed(texts.items())}.values()]
        changed.sort(key=[*texts].index)

        def emulate(name):
            def run(arguments):
                given = [x for x, c in zip(arguments, constants, strict=True) if not c]
                emulator.run(found[name], given)

            self.check(run, f"after {name}")

        for name in changed:
            assert to_text(parse(texts[name])) == texts[name]
        for name in changed:
            if found[name].level == "tiles":
                emulate(name)
        check_last(emulate, [name for name in changed if found[name].level == "threads"])
        return texts


def check_last(check, stages):
    """Check the last of some stages, and the others only if that fails or `--all` is given."""
    if os.environ.get("WARPLOOM_ALL_STAGES"):
        for stage in stages:
            check(stage)
        return
    try:
        check(stages[-1])
    except Exception:
        for stage in stages[:-1]:
            check(stage)
        raise
