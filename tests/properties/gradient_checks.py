"""The ways to check a drawn kernel's gradient. Each raises if it is not autograd's."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

import warploom as wl
from warploom.errors import ArgumentError, KernelError, RunError
from warploom.ir import ops
from warploom.ir.dtypes import DTYPES
from warploom.targets import get_target

from ..gradients.autograd import TOLERANCES, Expected
from ..gradients.differences import on_tiles
from . import integer_families
from .cases import FAMILIES, draw_case
from .checks import REFUSALS
from .smooth_kernels import SmoothKernel

Outcome = Literal["right", "no gradient", "gradient refused"]
_REFUSED = "a while loop", "old contents", "shares memory", "ragged", "a loaded length"


def _emulate(schedule, target, seed, kernel, *args, **kwargs) -> None:
    """Under as much of a schedule as suits the kernel, whose axes may not be the forward one's."""
    own = _tiled_axes(kernel, args, kwargs)
    fitted = replace(schedule, tiles=tuple(x for x in schedule.tiles if x[0] in own))
    for attempt in fitted, replace(fitted, clusters=(), tiles=()), wl.Schedule():
        try:
            built = kernel.with_schedule(attempt).compile(*args, **kwargs, target=target)
            break
        except REFUSALS:
            if attempt == wl.Schedule():
                raise
    shuffled = attempt.is_dynamic or attempt.is_stream_k
    built.emulate(*args, **kwargs, block_order=seed if shuffled else None)


def _tiled_axes(kernel, args, kwargs) -> list[str]:
    body = kernel.trace(*args, **kwargs)[0].traced.program.body
    return [op.axis.rstrip("'") for op in body.find(ops.TileSize)]


def _check(expected: Expected, case, run, **options) -> Outcome:
    """Seeds take `grad` and the training pair in turn, each deterministic or not."""
    saves, deterministic = (bool(case.seed & bit) for bit in (1, 2))
    try:
        expected.check(run, saves=saves, deterministic=deterministic, **options)
    except Exception as error:
        if isinstance(error, ArgumentError | KernelError | RunError) and any(
            x in error.message for x in _REFUSED
        ):
            return "gradient refused"
        error.add_note(f"\nwith {saves=} and {deterministic=}, for {case}")
        raise
    return "right"


def check_drawn_gradient(seed: int) -> Outcome:
    """Of a kernel of the usual families, under its drawn schedule. Its data have many ties."""
    if FAMILIES[seed % len(FAMILIES)].__module__ == integer_families.__name__:
        return "no gradient"
    case = draw_case(seed)
    kernel, arguments, drawing = case.kernel(), case.arguments(), case.drawing
    arrays = {x: y for x, y in zip(drawing.arguments, arguments, strict=True) if np.ndim(y)}
    floats = [x for x, y in arrays.items() if DTYPES[y.dtype.name].is_float]
    inputs = [x for x in floats if x not in drawing.expected]
    if not inputs or inputs == floats:
        return "no gradient"
    if "wl.scan" in drawing.source() or "wl.reduce" in drawing.source():
        # How a combiner's maximum shares a tie depends on the order of combining.
        for name in inputs:
            arrays[name][...] = np.random.default_rng(seed).normal(size=arrays[name].shape)
    expected = Expected(kernel, arguments, inputs)
    run = partial(_emulate, case.schedule, case.target, seed)
    tolerance = max(expected.tolerance, 2e-3 if "tf32" in drawing.source() else 0)
    tolerance = max(
        tolerance, *(TOLERANCES[x] for x in TOLERANCES if f"wl.{x}" in drawing.source()), 0
    )
    return _check(expected, case, run, tolerance=tolerance, given=expected.given)


def check_smooth_gradient(seed: int, compiles: bool = True, kind=SmoothKernel) -> Outcome:
    case = kind(seed)
    expected = Expected(case.kernel(), case.arguments(), case.names)
    if not all(np.isfinite(x).all() for x in expected.gradients.values()):
        return "no gradient"
    run = partial(_emulate, case.schedule, get_target("sm_90a"), seed) if compiles else on_tiles
    return _check(expected, case, run, tolerance=1e-6)
