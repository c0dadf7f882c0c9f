"""Ops that compute values, at either level."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Literal

import numpy as np

from warploom.ir.arithmetic import FUNCTIONS, Array
from warploom.ir.core import MatrixValue, Op, TensorValue, TileValue, Value
from warploom.ir.dtypes import FP8_LARGEST, bool_
from warploom.ir.layout import Layout, Pattern
from warploom.ir.types import Tile

Combiner = Literal["add", "max", "min"]


def misfit(operand: Value, whole: Tile) -> str | None:
    """Why an operand does not broadcast to `whole`, if it does not."""
    if not set(operand.axes) <= set(whole.axes):
        return f"{operand.type} has an axis that {whole} lacks"
    if operand.tile != Tile.of(operand.dtype, operand.axes, whole.layout):
        return f"the layout of {operand.type} does not agree with {whole}"
    return None


class Constant(Op, name="constant", returns="scalar"):
    """A number. It is exact in the result's dtype."""

    value: bool | int | float

    def check(self) -> str | None:
        dtype = self.result.dtype
        expected = float if dtype.is_float else int if dtype.is_integer else bool
        if type(self.value) is not expected or not (
            dtype.is_float or dtype.bounds[0] <= self.value <= dtype.bounds[1]
        ):
            return f"{self.value!r} is no {dtype}"
        return None


class Measure(Op):
    """One of a tensor's int64 measures."""

    tensor: TensorValue
    dimension: int

    def check(self) -> str | None:
        known = 0 <= self.dimension < self.tensor.tensor.rank
        return None if known else f"{self.tensor.type} has no dimension {self.dimension}"


class Size(Measure, name="size", returns="scalar"):
    """The size of a dimension."""


class Stride(Measure, name="stride", returns="scalar"):
    """The stride of a dimension, in elements."""


class Iota(Op, name="iota", returns="tile"):
    """0, 1, 2, ... along the result's one axis, or the integers of `pattern` if it is given."""

    pattern: Pattern = ()

    def check(self) -> str | None:
        right = len(self.result.axes) == 1 and self.result.dtype.is_integer
        return None if right else "the result must be integers along one axis"


class Apply(Op, name="apply", returns="tile"):
    """One of `FUNCTIONS`, element by element. The operands broadcast by axis name.

    It is printed under the function's name, as in `add(%x, %y)`.
    """

    function: str
    arguments: tuple[TileValue, ...]

    def check(self) -> str | None:
        function = FUNCTIONS.get(self.function)
        if function is None or function.arity != len(self.arguments):
            return f"no function {self.function} takes {len(self.arguments)} operands"
        result, dtypes = self.result.tile, [value.dtype for value in self.arguments]
        if self.function == "select" and dtypes.pop(0) != bool_:
            return "the condition must be bool"
        if len(set(dtypes)) > 1 or dtypes[0].kind not in function.kinds:
            return f"it does not take {', '.join(map(str, dtypes))}"
        if self.function == "bitcast" and dtypes[0].bytes != result.dtype.bytes:
            return f"{dtypes[0]} and {result.dtype} differ in width"
        if dtypes[0].is_narrow and self.function not in ("cast", "bitcast", "select"):
            return f"it does not take {dtypes[0]}, which must be widened first"
        if self.function == "cast" and result.dtype.is_narrow and result.dtype not in FP8_LARGEST:
            return f"nothing is rounded to {result.dtype}"
        if function.result_dtype(dtypes[0]) not in (None, result.dtype):
            return f"it does not give {result.dtype}"
        if {axis for value in self.arguments for axis in value.axes} != set(result.axes):
            return "the result must have the axes of all operands together"
        return next(filter(None, (misfit(value, result) for value in self.arguments)), None)


class InlinePtx(Op, name="inline_ptx", returns="tile"):
    """PTX for each element, with `$0` for the result and `$1` on for the arguments.

    Wherever PTX cannot run, the result is `meaning`.
    """

    text: str
    arguments: tuple[TileValue, ...]
    meaning: TileValue

    def check(self) -> str | None:
        if self.meaning.type != self.result.type:
            return "the meaning must have the result's type"
        if any(int(x) > len(self.arguments) for x in re.findall(r"\$(\d{1,9})", self.text)):
            return "the text names an argument that it lacks"
        return next(filter(None, (misfit(x, self.result.tile) for x in self.arguments)), None)


class Broadcast(Op, name="broadcast", returns="tile"):
    """A tile repeated along the axes that the result adds."""

    tile: TileValue

    def check(self) -> str | None:
        if self.tile.dtype != self.result.dtype:
            return "it cannot change the dtype"
        return misfit(self.tile, self.result.tile)


class Repeat(Op, name="repeat", returns="tile", level="tiles"):
    """A tile whose axis `coarse` becomes the longer axis `fine`, each position several times."""

    tile: TileValue
    coarse: str
    fine: str

    @property
    def factor(self) -> int:
        return self.result.tile.sizes[self.fine] // self.tile.tile.sizes[self.coarse]

    def check(self) -> str | None:
        tile, result = self.tile.tile, self.result.tile
        few, many = tile.sizes.get(self.coarse), result.sizes.get(self.fine)
        same = tile.without(self.coarse) == result.without(self.fine)
        return None if same and few and many and many % few == 0 else f"{tile} gives no {result}"


class Window(Op, name="window", returns="tile", level="tiles"):
    """A shifted view of a tile that has a halo around each run of neighbours.

    Each pair in `coarse` is an axis of the result, and the axis of `tile` that numbers its runs.
    Any other axis is one run. Each of `slides` is an axis of `tile`, a start and some steps: the
    position along it is the start, plus each step times the position within its axis's run.
    """

    tile: TileValue
    coarse: tuple[tuple[str, str], ...]
    slides: tuple[tuple[str, int, tuple[tuple[str, int], ...]], ...]

    @property
    def runs(self) -> dict[str, int]:
        """For each axis that slides, how many neighbours share a halo."""
        counts = {fine: self.tile.tile.sizes[coarse] for fine, coarse in self.coarse}
        axes = (axis for _, _, steps in self.slides for axis, _ in steps)
        return {axis: self.result.tile.sizes[axis] // counts.get(axis, 1) for axis in axes}

    def places(self, positions: Mapping[str, Array]) -> dict[str, Array]:
        """Where some positions of the result lie along each axis of `tile`."""
        runs, found = self.runs, dict(positions)
        found |= {coarse: positions[fine] // runs[fine] for fine, coarse in self.coarse}
        for axis, start, steps in self.slides:
            found[axis] = np.asarray(start + sum(positions[x] % runs[x] * n for x, n in steps))
        return {axis: found[axis] for axis in self.tile.tile.sizes}

    def source_layout(self, layout: Layout) -> Layout | None:
        """The layout of `tile` that gives the result this one, if threads hold whole runs."""
        sizes, runs = self.result.tile.sizes, self.runs
        if any(layout.run(axis, sizes[axis]) % run for axis, run in runs.items()):
            return None
        for fine, coarse in self.coarse:
            layout = layout.coarsened(fine, coarse, runs[fine])
        return layout

    def check(self) -> str | None:
        tile, result = self.tile.tile, self.result.tile
        made = {x for _, x in self.coarse} | {axis for axis, _, _ in self.slides}
        moving = {axis for _, _, steps in self.slides for axis, _ in steps}
        kept = [{x for x in tile.axes if x.name not in made}, {*result.axes}]
        is_named = made <= {*tile.sizes} and {*dict(self.coarse)} <= moving <= {*result.sizes}
        if not is_named or kept[0] != {x for x in kept[1] if x.name not in moving}:
            return f"{tile} gives no {result}"
        if any(result.sizes[fine] % max(tile.sizes[x], 1) for fine, x in self.coarse):
            return "its runs must divide their axes"
        for axis, start, steps in self.slides:
            ends = [step * (self.runs[name] - 1) for name, step in steps]
            low, high = (start + sum(pick(end, 0) for end in ends) for pick in (min, max))
            if low < 0 or high >= tile.sizes[axis]:
                return f"it slides off {axis}"
        layout = result.layout and self.source_layout(result.layout)
        fits = tile.dtype == result.dtype and tile.layout == layout
        return None if fits else f"the dtype or the layout of {tile} does not agree with {result}"


class Extract(Op, name="extract", returns="tile", level="tiles"):
    """A tile's elements at one position of an axis. Each thread must hold all of that axis."""

    tile: TileValue
    axis: str
    position: int

    def check(self) -> str | None:
        if not 0 <= self.position < self.tile.tile.sizes.get(self.axis, 0):
            return f"{self.tile.type} has no position {self.position} along {self.axis}"
        return _unstacked(self.tile.tile, self.axis, self.result)


class Stack(Op, name="stack", returns="tile", level="tiles"):
    """Tiles side by side along a new axis. Each thread holds all of that axis."""

    tiles: tuple[TileValue, ...]
    axis: str

    def check(self) -> str | None:
        if self.result.tile.sizes.get(self.axis) != len(self.tiles):
            return f"the result needs a position along {self.axis} for each tile"
        misfits = (_unstacked(self.result.tile, self.axis, part) for part in self.tiles)
        return next(filter(None, misfits), None)


def _unstacked(whole: Tile, axis: str, part: Value) -> str | None:
    """Why a part is not some of each thread's registers, at one position along an axis."""
    if whole.layout and any(digit.axis == axis for digit in whole.layout.digits):
        return f"no thread holds all of {axis} in {whole}"
    return None if part.tile == whole.without(axis) else f"{part.type} is no part of {whole}"


class Dot(Op, name="dot", returns="tile"):
    """`accumulator + sum(a * b, axis)`, with the products formed in the result's dtype.

    At the thread level it is fused multiply-adds on a thread's own registers, and all dtypes are
    the result's. The result of an `asynchronous` dot may only go to an `await`, to the next dot
    as its accumulator, or round a loop.
    """

    a: MatrixValue
    b: MatrixValue
    axis: str
    accumulator: TileValue | None = None
    precision: Literal["full", "tf32", "fast"] = "full"
    """`tf32` may round float32 operands. `fast` may keep fp8 sums in a short accumulator."""
    instruction: str = ""
    """The name of the target's matrix instruction, or nothing for fused multiply-adds."""
    asynchronous: bool = False
    depth_run: int = 0
    """A lane has so many neighbours along `axis` in both operands, if not the instruction's own
    number. Which product is formed where makes no difference to their sum."""
    column_run: int = 0
    """Likewise along `b`'s other axis. The result's columns are then spaced by as much."""
    depth_gap: bool = False
    """The four lanes that share a row start at 0, 1, 4 and 5 along `axis`, in both operands."""

    def check(self) -> str | None:
        a, b = self.a.tile, self.b.tile
        alike = a.dtype == b.dtype or {a.dtype, b.dtype} == set(FP8_LARGEST)
        if self.axis not in a.sizes or self.axis not in b.sizes or not alike:
            return f"both operands need the axis {self.axis}, and one dtype unless both are fp8"
        if {axis for axis in a.axes + b.axes if axis.name != self.axis} != set(self.result.axes):
            return f"the result must have the operands' axes but for {self.axis}"
        if self.accumulator and self.accumulator.type != self.result.type:
            return "the accumulator must have the result's type"
        return None


class ScaledDot(Dot, name="scaled_dot", returns="tile", level="tiles"):
    """`accumulator + sum(a * b, axis) * scales[0] * scales[1] …`.

    The sums start from zero, and become the result's dtype before they are scaled. They are formed
    a piece at a time, so only one piece needs registers beside the accumulator. If it is
    asynchronous, its last piece is in flight until an `await` of its result alone.
    """

    scales: tuple[TileValue, ...] = ()

    def check(self) -> str | None:
        if any(x.dtype != self.result.dtype for x in self.scales):
            return "its scales must have the result's dtype"
        misfits = (misfit(scale, self.result.tile) for scale in self.scales)
        return next(filter(None, misfits), None) or super().check()


class Convert(Op, name="convert", returns="tile", level="tiles"):
    """The same tile in another layout."""

    tile: TileValue

    def check(self) -> str | None:
        same = (self.tile.dtype, self.tile.axes) == (self.result.dtype, self.result.axes)
        return None if same else "it can change only the layout"
