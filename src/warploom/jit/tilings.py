"""Settles a doubt about an axis by trying several tile sizes on a little sample data.

It refuses only with a witness: a result that moves with the tile size by far more than rounding
would move it. A run that faults, fails an assert or takes too long shows nothing.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np

from warploom import emulator
from warploom.errors import KernelError, WarploomError
from warploom.ir import Builder, Fact, Op, Program, Tensor, Tile, Value, ops
from warploom.ir.arithmetic import Array
from warploom.ir.dtypes import FP8_LARGEST, bfloat16, float16, float32
from warploom.ir.rewrite import clone_program, rewrite, users, values_in, written_tensors
from warploom.jit.samples import Sample, Sampler
from warploom.language import Traced
from warploom.language.meaning import Doubt

_ROUNDED = {float16, bfloat16, *FP8_LARGEST}
_SCALES = 1, 3, 20
"""One sample has floats up to each, so as to cross the thresholds that a kernel may have."""
_MOST_TRIPS = 2000
_TOLERANCE, _FLOOR = 2**-5, 2**-10
"""Of an output's greatest magnitude, and absolutely."""
_NUDGE, _MARGIN = 2**-8, 4
"""A witness must also move several times as far as it does when the inputs are rounded coarsely."""


def try_tilings(traced: Traced) -> None:
    if not _is_repeatable(traced.program):
        return
    program = _simplified(traced.program)
    for doubt in traced.doubts:
        sampler = Sampler(program, doubt, traced.pins)
        tiles = sorted({max(sampler.length * share // 13, 1) for share in (2, 5, 13)})
        for scale in _SCALES if sampler.is_small else ():
            try:
                with np.errstate(all="ignore"):
                    error = _trial(program, doubt, sampler.draw(scale), tiles)
            except WarploomError:
                continue
            if error:
                raise error


def _is_repeatable(program: Program) -> bool:
    """Whether a run is sure to end, and has a result that no order of blocks changes."""
    uses = users(program.body)
    return not program.body.find(ops.While) and not any(
        uses[op.result] or op.function in ("exchange", "cas")
        for op in program.body.find(ops.Atomic)
    )


def _simplified(program: Program) -> Program:
    """A copy that prints nothing, takes any strides, and has no short floats to round."""
    program = clone_program(program)
    rewrite(program.body, lambda _, op: [] if getattr(op, "kind", "") == "print" else None)
    bitcasts = (op for op in program.body.find(ops.Apply) if op.function == "bitcast")
    kept = {value.dtype for op in bitcasts for value in (op.result, *op.arguments)}
    for value in values_in(program.body):
        kind = value.type
        if isinstance(kind, Tile | Tensor) and kind.dtype in _ROUNDED - kept:
            value.type = replace(kind, dtype=float32)
    for value in program.body.arguments:
        if isinstance(value.type, Tensor):
            value.type = Tensor(value.dtype, value.type.shape, (Fact(),) * value.type.rank)
    return program


def _run(program: Program, axis: str, tile: int, sample: Sample) -> dict[Value, Array]:
    def rule(builder: Builder, op: Op) -> Value | None:
        return builder.constant(tile) if isinstance(op, ops.TileSize) and op.axis == axis else None

    twin = clone_program(program)
    rewrite(twin.body, rule)
    given = {value: np.array(x) if isinstance(x, np.ndarray) else x for value, x in sample.items()}
    emulator.run(twin, list(given.values()), most_trips=_MOST_TRIPS)
    written = written_tensors(program.body)
    return {value: np.asarray(x, np.float64) for value, x in given.items() if value in written}


def _nudged(sample: Sample) -> Sample:
    random = np.random.default_rng(0)
    return {
        value: np.array(x * (1 + _NUDGE * random.standard_normal(x.shape)), x.dtype)
        if isinstance(x, np.ndarray) and value.dtype.is_float
        else x
        for value, x in sample.items()
    }


def _gaps(a: Array, b: Array) -> Array:
    return np.asarray(np.nan_to_num(np.abs(a - b), nan=0, posinf=0))


def _trial(program: Program, doubt: Doubt, sample: Sample, tiles: list[int]) -> KernelError | None:
    results = {tile: _run(program, doubt.axis, tile, sample) for tile in tiles}
    least = results.pop(tiles[0])
    control = cache(lambda: _run(program, doubt.axis, tiles[0], _nudged(sample)))
    for tile, tensor in product(results, least):
        a, b = least[tensor], results[tile][tensor]
        gaps, size = _gaps(a, b), max(_gaps(x, 0 * x).max(initial=0) for x in (a, b))
        if (gap := gaps.max(initial=0)) <= max(_TOLERANCE * size, _FLOOR):
            continue
        # Rounding alone can move a result that is chaotic, or that lies at a threshold.
        if gap <= _MARGIN * _gaps(a, control()[tensor]).max():
            continue
        place = np.unravel_index(gaps.argmax(), gaps.shape)
        writes = [x for x in program.body.find(ops.Access) if not isinstance(x, ops.Load)]
        return KernelError(
            f"what this writes depends on the tile size of {doubt.label}: on sample data, "
            f"{tensor.hint}[{', '.join(map(str, place))}] is {a[place]:.3g} with tiles of "
            f"{tiles[0]} and {b[place]:.3g} with tiles of {tile}",
            [op for op in writes if op.tensor is tensor][-1].location,
            f"check how the tiles of {doubt.label} are combined: two in turn must give what one "
            f"would. Move other steps after the loop, or make {doubt.label} a wl.whole axis",
        )
    return None
