"""Runs compiled code on sample arguments, and checks each tensor that it writes.

An output that the kernel never reads is filled with poison first, so that an element which the
compiled code skips cannot pass for holding the right value already. Where the unoptimised IR
skips it too, the kernel means to leave it, and it is compared with the value that it had before.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from warploom import runtime
from warploom.cli.references import answers, differences
from warploom.cli.subject import Subject
from warploom.errors import ArgumentError, KernelError
from warploom.ir import ops
from warploom.ir.arithmetic import Array
from warploom.jit import Compiled
from warploom.jit.checking import tensors_read
from warploom.jit.stages import TRACED
from warploom.kernels.accuracy import compare
from warploom.language.parameters import as_given
from warploom.measure.checker import TOLERANCES
from warploom.measure.differences import Differences
from warploom.user_code import scripts


class Verdict(NamedTuple):
    name: str
    error: float
    tolerance: float
    passed: bool
    unwritten: int
    """How many elements still held poison after the run."""


class Verification(NamedTuple):
    verdicts: list[Verdict]
    reference: str
    """What the results were compared with."""
    caveat: str = ""


def verify_run(subject: Subject, built: Compiled, run: Callable[..., None]) -> Verification:
    """Call `run` with the subject's arguments, and compare each output with its reference."""
    trial, kernel, caveat = _Trial(subject, built), subject.kernel, ""
    if kernel._origin and not kernel.compute_reference:
        slopes = differences(subject, kernel._origin.names, _tensors(subject))
        if not isinstance(slopes, str):
            results = trial.outputs_after(run)
            verdicts = [trial.check_gradient(x, results[x], y) for x, y in slopes.items()]
            return Verification(verdicts, "central differences of the reference function")
        caveat = f"nothing checks that the gradients are derived rightly, as {slopes}"
    references = trial.references()
    results = trial.outputs_after(run)
    verdicts = [trial.check(name, results[name], references[name]) for name in built.outputs]
    reference = "reference function" if kernel.compute_reference else "unoptimised IR"
    return Verification(verdicts, reference, caveat)


def verify_on_gpu(subject: Subject) -> list[Verdict]:
    """Refuse a kernel that is wrong as it stands. Its arguments keep their contents."""
    built = subject.kernel.compile(*subject.arguments, target=runtime.get_device().target)
    before = [(x, x.copy()) for x in subject.arguments if hasattr(x, "flags") and x.flags.writeable]
    verdicts = verify_run(subject, built, built).verdicts
    for array, contents in before:
        array[...] = contents
    for verdict in verdicts:
        if not verdict.passed:
            raise KernelError(
                f"{subject} is wrong: {verdict.name} has error {verdict.error:.3g}, and the "
                f"tolerance is {verdict.tolerance:.3g}",
                hint="`warploom run` tells more",
            )
    return verdicts


class _Trial:
    def __init__(self, subject: Subject, built: Compiled) -> None:
        self.subject, self.built = subject, built
        tensors = _tensors(subject)
        self.arrays = {name: tensors[name] for name in built.outputs}
        self.initial = {name: array.copy() for name, array in self.arrays.items()}
        self.poisoned = _pure_outputs(built)

    def outputs_after(self, run: Callable[..., None]) -> dict[str, Array]:
        """Every run starts from the same contents, in the very arrays that the code is for."""
        for name, array in self.arrays.items():
            if array.size:
                array[...] = _poison(array) if name in self.poisoned else self.initial[name]
        run(*self.subject.arguments)
        return {name: array.copy() for name, array in self.arrays.items()}

    @cached_property
    def unoptimised(self) -> dict[str, Array]:
        return self.outputs_after(lambda *arguments: self.built.emulate(*arguments, stage=TRACED))

    def references(self) -> dict[str, Array]:
        if self.subject.kernel.compute_reference is None:
            return {name: self.restored(name, array) for name, array in self.unoptimised.items()}
        return answers(self.subject.kernel, self.subject.arguments, self.arrays)

    def untouched(self, name: str, result: Array) -> Array:
        """Where a result still holds its poison."""
        if name not in self.poisoned:
            return np.zeros(result.shape, bool)
        bits = np.dtype(f"u{result.itemsize}")
        return np.asarray(result.view(bits) == _poison(result).view(bits))

    def restored(self, name: str, result: Array, where: Any = True) -> Array:
        """A result as it would be without poison."""
        return np.where(self.untouched(name, result) & where, self.initial[name], result)

    def check(self, name: str, result: Array, reference: Array) -> Verdict:
        # An integer can be the poison by chance, so one that is right counts as written.
        unwritten = self.untouched(name, result) & (result != reference)
        if unwritten.any():
            meant = self.untouched(name, self.unoptimised[name])
            result = self.restored(name, result, where=unwritten & meant)
        dots = self.built.stages.program(TRACED).body.find(ops.Dot)
        comparison = compare(result, reference, from_fp8=any(x.a.dtype.is_narrow for x in dots))
        return Verdict(name, *comparison, int(unwritten.sum()))

    def check_gradient(self, name: str, result: Array, slopes: Differences) -> Verdict:
        """The coarsest float on the way sets the tolerance, and kernels often work in float32."""
        dtypes = [x.dtype.name for x in _tensors(self.subject).values() if x.itemsize > 1]
        tolerance = max(TOLERANCES.get(x, 0.0) for x in ("float32", result.dtype.name, *dtypes))
        unwritten = int(self.untouched(name, result).sum())
        return Verdict(name, *slopes.compare(result, tolerance), unwritten)


def _tensors(subject: Subject) -> dict[str, Array]:
    pairs = zip(subject.kernel.parameters, subject.kernel._bind(subject.arguments, {}), strict=True)
    tensors = {
        parameter.name: given
        for parameter, given in pairs
        if as_given(parameter, given).kind == "tensor"
    }
    for name, given in tensors.items():
        if not isinstance(given, np.ndarray):
            problem = f"{name} must be a NumPy array, not {type(given).__name__}"
            raise ArgumentError(problem, scripts.place_of(subject.kernel.make_inputs))
    return tensors


def _pure_outputs(built: Compiled) -> set[str]:
    """Those that nothing reads or overlaps, and that are wide enough to have an unlikely value."""
    traced = built.stages.program(TRACED)
    pure = set(built.outputs) - tensors_read(traced)
    unread = [x for x in traced.body.arguments if x.hint in pure and not x.tensor.overlap]
    return {value.hint for value in unread if value.dtype.bytes > 1}


def _poison(like: Array) -> Array:
    """For floats, a NaN that no arithmetic gives."""
    byte = 0xA5 if like.dtype.kind in "iu" else 0xFF
    return np.full(like.itemsize, byte, np.uint8).view(like.dtype).reshape(())
