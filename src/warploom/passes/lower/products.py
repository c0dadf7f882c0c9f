"""Dots, as wgmma, as one warp's matrix instructions, or as multiply-adds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import product
from math import gcd, lcm
from typing import Literal, cast

import numpy as np

from warploom.ir import Axis, Block, Digit, Layout, Op, Tile, Value, constant_of, ops
from warploom.ir.dtypes import float32, int32, uint32, uint64
from warploom.passes.analysis.accesses import SWIZZLE_ROWS
from warploom.passes.analysis.dots import free_axes
from warploom.passes.analysis.partial_sums import SHORT_TERMS, loses_bits, piece_width
from warploom.passes.layout.anchors import named, operand_layout
from warploom.passes.lower import shared_memory
from warploom.passes.lower.registers import Numbers, assembled, corners, fragment, locate, numbered
from warploom.passes.lower.shared_memory import Buffer
from warploom.passes.lower.threads import Threads, held
from warploom.targets.matrix import MatrixInstruction

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
"""As a descriptor numbers them. A tensor map counts the other way."""
_ADDRESS_BITS = 0x3FFFF
_MANY_SUMS = 32


def dot(b: Threads, op: ops.Dot) -> Value:
    if not op.instruction:
        return _multiply_adds(b, op)
    instruction = b.target.instruction(op.instruction)
    if instruction.family != "wgmma":
        return _mma(b, op, instruction)
    return _Wgmma(b, op, instruction).start()


def scaled_dot(b: Threads, op: ops.ScaledDot) -> Callable[[], Value]:
    """Start it, and give the function that awaits its result."""
    return _Wgmma(b, op, b.target.instruction(op.instruction)).in_pieces(op.scales)


def after_loop(b: Threads, loop: ops.For, results: Sequence[Value]) -> list[Value]:
    """A loop's results, with large sums of multiply-adds moved to new registers by adding 0.

    A vector store would tie each sum to the register bank of the factors in its column, and an
    instruction that reads a bank twice takes two cycles.
    """

    def is_tied(source: Op | None, result: Value) -> bool:
        is_scalar = isinstance(source, ops.Dot) and not source.instruction
        return is_scalar and result.dtype == float32 and result.tile.elements >= _MANY_SUMS

    return [
        b.value(ops.Apply("add", (x, b.constant(0, float32))), x.type) if is_tied(y.op, x) else x
        for x, y in zip(results, loop.body.yields, strict=True)
    ]


def _initial(b: Threads, op: ops.Dot) -> Value:
    if op.accumulator:
        return b.get(op.accumulator)
    return b.broadcast(b.constant(0, op.result.dtype), held(op.result.tile))


def _thinned(operand: Value, axis: str, depth: int, layout: Layout | None) -> Tile:
    """The type of a slice of an operand, `depth` deep along the contracted axis."""
    axes = (Axis(name, depth if name == axis else size) for name, size in operand.tile.axes)
    return Tile.of(operand.dtype, axes, layout)


def _multiply_adds(b: Threads, op: ops.Dot) -> Value:
    """A loop over whole swizzle periods, since only there does a step just add to the address."""
    k, depth = op.axis, op.a.tile.sizes[op.axis]
    buffers = [shared_memory.buffer(b, operand) for operand in (op.a, op.b)]
    panels = [x.kind.swizzle // x.kind.dtype.bytes for x in buffers if x.kind.axes[-1].name == k]
    period = gcd(depth, lcm(SWIZZLE_ROWS, *filter(None, panels)))
    step, initial = gcd(period, 4), _initial(b, op)
    counter, total = arguments = Value(Tile(int32), k), Value(initial.type)
    with b.inside(Block(arguments)) as body:
        starts = [b.add(x.address, shared_memory.linear(b, x.kind, {k: counter})) for x in buffers]
        for corner in range(0, period, step):
            slices = []
            for operand, buffer, start in zip((op.a, op.b), buffers, starts, strict=True):
                tile = _thinned(operand, k, step, op.result.tile.layout)
                values = shared_memory.read(b, Buffer(buffer.kind, start, {k: corner}), tile)
                slices.append(b.cast(values, total.dtype))
            total = b.value(ops.Dot(slices[0], slices[1], k, total), total.type)
        body.yields = (total,)
    loop = ops.For(b.number(0), b.number(depth), b.number(period), (initial,), body)
    return b.value(loop, initial.type)


def _mma(b: Threads, op: ops.Dot, instruction: MatrixInstruction) -> Value:
    """Registers are found as if the dot had no runs or gap, which only rename its positions."""
    (rows,), (columns,) = free_axes(op)
    k, initial = op.axis, _initial(b, op)
    usual = replace(op, depth_run=0, column_run=0, depth_gap=False)
    assert op.result.tile.layout
    layout = Layout.of(named(instruction.c.lanes, op), op.result.tile.layout.warps)
    (result,) = (x.tile for x in usual.define(replace(op.result.tile, layout=layout)))
    tops, lefts = corners(result, rows, instruction.m), corners(result, columns, instruction.n)
    order = _spaced(held(result), columns, op.column_run or 1)
    digits = named(instruction.c.registers, op)
    places = {
        x: order[locate(result, digits, {rows: x[0], columns: x[1]})] for x in product(tops, lefts)
    }
    totals = {corner: fragment(b, initial, numbers) for corner, numbers in places.items()}
    slice_depth = instruction.a.lanes[0].size * op.depth_run or instruction.k

    @cache
    def read(first: bool, depth: int) -> Value:
        operand = op.a if first else op.b
        tile = _thinned(operand, k, slice_depth, operand_layout(op, instruction, first))
        window = Buffer(operand.shared, b.get(operand), {k: depth})
        return shared_memory.read(b, window, tile, rows if first else k)

    def fragments(first: bool, depth: int) -> dict[int, Value]:
        operand, axis, starts = (op.a, rows, tops) if first else (op.b, columns, lefts)
        digits = named((instruction.a if first else instruction.b).registers, op)
        reach = operand.tile.sizes[k] if operand.axes else slice_depth
        tile = _thinned(operand, k, reach, operand_layout(usual, instruction, first))
        values = b.get(operand) if operand.axes else read(first, depth - depth % reach)
        return {
            s: fragment(b, values, locate(tile, digits, {axis: s, k: depth % reach}))
            for s in starts
        }

    def summed(sums: dict[tuple[int, int], Value], depths: range) -> dict[tuple[int, int], Value]:
        for depth in depths:
            first, second = fragments(True, depth), fragments(False, depth)
            for (top, left), total in sums.items():
                multiply = _multiply(instruction, first[top], second[left], total)
                sums[top, left] = b.value(multiply, total.type)
        return sums

    depths, step = range(0, op.a.tile.sizes[k], instruction.k), SHORT_TERMS // instruction.k
    if loses_bits(op, instruction):
        zero = b.broadcast(b.constant(0, result.dtype), totals[0, 0].tile)
        for start in range(0, len(depths), step):
            parts = summed(dict.fromkeys(totals, zero), depths[start : start + step])
            totals = {corner: b.add(totals[corner], part) for corner, part in parts.items()}
    else:
        totals = summed(totals, depths)
    return assembled(b, [(totals[corner], places[corner]) for corner in places], op.result.tile)


def _spaced(tile: Tile, axis: str, spacing: int) -> Numbers:
    """Where each of a result's registers goes, if the pairs along an axis are spaced apart."""
    positions = np.arange(tile.sizes[axis])
    if spacing > 1:
        positions = positions.reshape(-1, 2, spacing).transpose(0, 2, 1).ravel()
    return numbered(tile).take(positions, list(tile.sizes).index(axis)).ravel()


def _multiply(instruction: MatrixInstruction, a: Value, b: Value, total: Value) -> Op:
    if instruction.family == "mma":
        return ops.Mma(instruction.k, a, b, total)
    return (ops.Wmma if instruction.family == "wmma" else ops.Mfma)(a, b, total)


class _Wgmma:
    """One dot's instructions. A *band* is the 64 rows that each of them has."""

    def __init__(self, b: Threads, op: ops.Dot, instruction: MatrixInstruction) -> None:
        self.b, self.op, self.instruction, self.result = b, op, instruction, op.result.tile
        (self.rows,), (self.columns,) = free_axes(op)
        self.tops = corners(self.result, self.rows, instruction.m)
        self.width = len(corners(self.result, self.columns, instruction.n)) * instruction.n
        self.depths = range(0, op.a.tile.sizes[op.axis], instruction.k)

    def start(self) -> Value:
        """All bands at once, into the accumulator. The result is in flight."""
        b, op = self.b, self.op
        places = {top: self._registers(top, 0, self.width) for top in self.tops}
        adds = op.accumulator and constant_of(op.accumulator) != 0
        olds = {top: fragment(b, _initial(b, op), x) for top, x in places.items() if adds}
        totals = self._issue(self.tops, 0, self.width, self.depths, olds)
        return assembled(b, list(zip(totals, places.values(), strict=True)), self.result)

    def in_pieces(self, scales: Sequence[Value]) -> Callable[[], Value]:
        """One piece after another, each awaited, scaled and added before the next starts.

        It leaves the last in flight, and gives the function that finishes. Each piece takes the
        registers of the one before. Otherwise ptxas would overlap them, and spill.
        """
        b, op, count = self.b, self.op, len(self.depths)
        width = piece_width(len(self.tops), self.width)
        step = SHORT_TERMS // self.instruction.k if loses_bits(op, self.instruction) else count
        factors = [b.broadcast(b.get(scale), held(self.result)) for scale in scales]
        places = {
            x: self._registers(*x, width) for x in product(self.tops, range(0, self.width, width))
        }
        totals = {
            corner: fragment(b, _initial(b, op), numbers) for corner, numbers in places.items()
        }

        def add(corner: tuple[int, int], in_flight: Value) -> Value:
            sums = b.value(ops.Await((in_flight,)), in_flight.type)
            scaled = (fragment(b, factor, places[corner]) for factor in factors)
            totals[corner] = b.add(
                totals[corner], reduce(b.mul, scaled, b.cast(sums, op.result.dtype))
            )
            return sums

        last: tuple[tuple[int, int], Value] | None = None
        for (top, left), first in product(places, range(0, count, step)):
            olds, after = ({top: add(*last)}, totals[last[0]]) if last else ({}, None)
            depths = self.depths[first : first + step]
            (sums,) = self._issue([top], left, width, depths, olds, after)
            last = (top, left), sums

        def finish() -> Value:
            assert last
            add(*last)
            return assembled(
                b, [(totals[corner], places[corner]) for corner in places], self.result
            )

        return finish

    def _registers(self, top: int, left: int, width: int) -> Numbers:
        across = Digit(self.columns, width // self.instruction.n, self.instruction.n)
        digits = [*named(self.instruction.c.registers, self.op), across]
        return locate(self.result, digits, {self.rows: top, self.columns: left})

    def _issue(
        self,
        tops: Sequence[int],
        left: int,
        width: int,
        depths: Sequence[int],
        olds: Mapping[int, Value],
        after: Value | None = None,
    ) -> list[Value]:
        """One group of instructions, for some columns of some bands.

        With `after`, a tile that must be computed first, they overwrite the `olds`.
        """
        b, op, instruction, rows, k = self.b, self.op, self.instruction, self.rows, self.op.axis
        inputs: dict[tuple[int, int | None], Value] = {(top, None): x for top, x in olds.items()}
        for top, depth in product(tops, depths) if op.a.axes else ():
            numbers = locate(op.a.tile, named(instruction.a.registers, op), {rows: top, k: depth})
            inputs[top, depth] = fragment(b, b.get(op.a), numbers)
        tiles = (*inputs.values(), *filter(None, [after]))
        inputs = dict(
            zip(inputs, b.emit(ops.WgmmaFence(tiles), *(x.type for x in tiles)), strict=False)
        )

        assert self.result.layout
        warps = Layout((), self.result.layout.warps)
        first_row = b.apply("and", b.origin(warps, rows), -instruction.m * instruction.warps)
        second = _Matrix(b, op.b, k, {self.columns: b.origin(warps, self.columns)})
        first = None if op.a.axes else _Matrix(b, op.a, k, {rows: first_row})
        kind = Tile(float32 if op.a.dtype.is_float else int32, (Axis("r", width // 2),))
        for depth, top in product(depths, tops):
            multiply = ops.Wgmma(
                cast(ops.WgmmaType, instruction.dtype.short),
                first.descriptor({rows: top, k: depth}) if first else inputs[top, depth],
                second.descriptor({k: depth, self.columns: left}),
                inputs.get((top, None)),
                transpose_a=bool(first and first.transposed),
                transpose_b=second.transposed,
                overwrites=bool(after) and depth == depths[0],
            )
            if op.b.dtype != op.a.dtype:
                multiply.dtype_b = cast(Literal["e4m3", "e5m2"], op.b.dtype.short)
            inputs[top, None] = b.value(multiply, kind)
        b.emit(ops.CommitGroup("matrix"))
        return [inputs[top, None] for top in tops]


class _Matrix:
    """A warpgroup's part of an operand in shared memory."""

    def __init__(self, b: Threads, operand: Value, k: str, origin: dict[str, Value]) -> None:
        self.builder, self.kind = b, operand.shared
        outer, inner = self.kind.axes
        self.transposed = inner.name != k
        address = b.add(b.get(operand), shared_memory.linear(b, self.kind, origin))
        self.start = b.cast(b.quotient(b.apply("and", address, _ADDRESS_BITS), 16), uint32)
        # The leading offset leads from panel to panel, which only a transposed operand crosses.
        leading = outer.size * self.kind.swizzle if self.transposed else 16
        stride = SWIZZLE_ROWS * self.kind.swizzle
        self.low, self.high = (
            leading // 16 << 16,
            stride // 16 | _SWIZZLE_MODES[self.kind.swizzle] << 30,
        )

    def descriptor(self, corner: dict[str, int]) -> Value:
        b = self.builder
        offset = shared_memory.linear(b, self.kind, {a: b.number(p) for a, p in corner.items()})
        low = b.add(self.start, self.low + int(constant_of(offset) or 0) // 16)
        return b.apply("or", b.cast(low, uint64), self.high << 32)
