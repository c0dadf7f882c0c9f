"""What a kernel's reference function says of its outputs, and of its gradients."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from warploom.cli.subject import Subject
from warploom.errors import KernelError
from warploom.gradients.statistics import GRADIENT
from warploom.ir.arithmetic import Array
from warploom.jit import Kernel
from warploom.measure.differences import MOST_DOUBT, Differences
from warploom.user_code import scripts

Arrays = Mapping[str, Array]


def answers(kernel: Kernel, arguments: Sequence[Any], outputs: Arrays) -> dict[str, Array]:
    """The right contents of each output."""
    compute = kernel.compute_reference
    assert compute
    copies = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
    with scripts.running(f"the reference function of {kernel.__name__}"):
        answer = compute(*copies)
        found = [np.asarray(x) for x in (answer if isinstance(answer, tuple) else [answer])]
    if problem := _misfit(found, outputs):
        hint = f"return an array for each tensor that is written: {', '.join(outputs)}"
        raise KernelError(problem, scripts.place_of(compute), hint)
    return dict(zip(outputs, found, strict=True))


def _misfit(found: list[Array], outputs: Arrays) -> str | None:
    if len(found) != len(outputs):
        return f"the reference gives {len(found)} arrays for {len(outputs)} outputs"
    for answer, (name, array) in zip(found, outputs.items(), strict=True):
        if not np.can_cast(answer.dtype, np.float64, "same_kind"):
            return f"the reference for {name} is not an array of real numbers"
        if answer.shape != array.shape:
            return f"the reference for {name} has shape {answer.shape}, not {array.shape}"
    return None


def differences(
    subject: Subject, names: Sequence[str], tensors: Arrays
) -> dict[str, Differences] | str:
    """Those of the forward reference, by the name of each gradient, or else why there are none."""
    if not (forward := subject.forward):
        return f"{subject.name} has an inputs function of its own, and no reference function"
    if not forward.compute_reference:
        return f"{forward.__name__} has no reference function"
    values = {x.name: y for x, y in zip(forward.parameters, subject.before, strict=True)}
    variant, call = forward.trace(*subject.arguments[: len(values)])
    outputs = {name: tensors[name] for name in variant.outputs}
    weights = {name: tensors[GRADIENT + name] for name in outputs if GRADIENT + name in tensors}
    for name, view in call.views.items():
        if name in names or (view.dtype.is_float and not view.dtype.is_narrow):
            values[name] = values[name].astype(np.float64)
    count, found = _most_taken(forward.compute_reference, len(values)), {}

    def weighted_outputs(name: str, value: Array) -> list[Array]:
        right = answers(forward, [*(values | {name: value}).values()][:count], outputs)
        return [right[output].astype(np.float64) for output in weights]

    for name in names:
        made = Differences(partial(weighted_outputs, name), values[name], [*weights.values()])
        if made.doubt > MOST_DOUBT:
            return f"the reference function is flat or uneven in {name} here, or not in float64"
        found[GRADIENT + name] = made
    return found


def _most_taken(function: Callable[..., Any], count: int) -> int:
    """A reference may lack the last parameters, where `inputs` leaves them to their defaults."""
    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return count
    return sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
