"""Runs a kernel through only the first passes."""

from dataclasses import replace

from warploom import passes
from warploom.ir import Program
from warploom.ir.verifier import verify

from .harness import traced


def after(name, kernel, *arguments, on_remark=None, **options) -> Program:
    """The verified program once one of the passes has run."""
    program, context = traced(kernel, *arguments, **options)
    count = [step.name for step in passes.PASSES].index(name) + 1
    passes.run(program, replace(context, on_remark=on_remark), passes.PASSES[:count])
    verify(program, context.target)
    return program
