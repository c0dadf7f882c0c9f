"""wgmma, after the PTX ISA's "Matrix Descriptor Format" and "Canonical Layouts".

A multiply is computed at once, but its reads stay open and its result unreadable until an
`await` covers its group.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from warploom.emulator.clocks import ORDERED, Agent
from warploom.emulator.fragments import LANES, a_places, accumulator_places, assemble, distribute
from warploom.emulator.interpreter import Fault, handles
from warploom.emulator.machine import WARPGROUP, Warpgroup
from warploom.emulator.registers import FENCED, PLAIN, Claimed, claimed
from warploom.emulator.shared import CHUNK, Access, swizzled
from warploom.emulator.short_sums import short_sums
from warploom.emulator.values import to_tf32
from warploom.ir import DType, Value, ops
from warploom.ir.arithmetic import Array

_ROWS, _DEPTH_BYTES = 64, 32
_DEPTH = 16
"""In elements of 16 bits, which alone can be transposed."""
_SWIZZLES = (0, 128, 64, 32)


@cache
def _offsets(rows: int, leading: int, stride: int, swizzle: int, transposed: bool) -> Array:
    """The bytes from an operand's start to each chunk of 16 bytes, before the swizzle.

    K-major, a chunk is half a row, and the shape is (rows, 2). Transposed, it is 8 rows at one k,
    and the shape is (rows / 8, 16).
    """
    pitch = swizzle or CHUNK
    if not transposed:
        row, half = np.arange(rows)[:, None], np.arange(2)
        offsets = row % 8 * pitch + row // 8 * stride + half * (CHUNK if swizzle else leading)
    else:
        panel, chunk = np.divmod(np.arange(rows // 8)[:, None], pitch // CHUNK)
        across, down = (leading, stride) if swizzle else (stride, leading)
        k = np.arange(_DEPTH)
        offsets = panel * across + chunk * CHUNK + k % 8 * pitch + k // 8 * down
    return np.asarray(offsets)


class _Chunks(NamedTuple):
    addresses: Array
    swizzle: int


def _chunks(descriptor: int, rows: int, transposed: bool) -> _Chunks:
    """The address of each chunk of the operand that a descriptor describes."""
    start, leading, stride = ((descriptor >> bit & 0x3FFF) * CHUNK for bit in (0, 16, 32))
    if descriptor >> 49 & 7:
        raise Fault("a descriptor's base offset is not modelled", "align the buffer to its swizzle")
    swizzle = _SWIZZLES[descriptor >> 62 & 3]
    offsets = _offsets(rows, leading, stride, swizzle, transposed).ravel()
    return _Chunks(swizzled(start + offsets, swizzle), swizzle)


def _queue(frame: Warpgroup) -> int:
    """A wgmma is one operation of all four warps, so it is in the first one's queue."""
    return frame.clocks.actor(Agent.MATRIX, frame.warps[0])


def _operand(
    frame: Warpgroup, dtype: DType, chunks: _Chunks, readers: Array, transposed: bool
) -> Array:
    """An operand in shared memory, with a row for each m or n."""
    addresses, swizzle = chunks
    access = Access(addresses, CHUNK, readers, _queue(frame), frame.clocks.now, True, swizzle)
    elements = frame.block.shared.read(access).view(dtype.numpy)
    if transposed:
        elements = elements.reshape(-1, _DEPTH, 8).transpose(0, 2, 1)
    return elements.reshape(-1, _DEPTH_BYTES // dtype.bytes)


def _multiply_add(op: ops.Wgmma, a: Array, b: Array, c: Array) -> Array:
    """`a @ b.T + c`."""
    if op.element.is_narrow:
        return short_sums(a, b, c)
    a, b = (to_tf32(x) if op.dtype == "f32" else x.astype(c.dtype) for x in (a, b))
    return np.asarray(a @ b.T + c)


def _fenced(frame: Warpgroup, value: Value, what: str) -> Claimed:
    registers = claimed(frame, value)
    if (registers.states == PLAIN).any():
        raise Fault(f"the registers of its {what} were not fenced", "pass them through wgmma_fence")
    return registers


def _a(frame: Warpgroup, op: ops.Wgmma) -> Array:
    """Each warp supplies or reads its own 16 rows."""
    if op.a.axes:
        if op.transpose_a or op.a.dtype != op.element:
            raise Fault(f"an A operand in registers must be {op.dtype}, and cannot be transposed")
        _fenced(frame, op.a, "A operand")
        places = a_places(_DEPTH_BYTES // op.element.bytes, 4 // op.element.bytes)
        rows = assemble(frame.each(op.a), places, _ROWS // WARPGROUP)
        return rows.reshape(_ROWS, -1)
    chunks = _chunks(frame.uniform(op.a, "a descriptor"), _ROWS, op.transpose_a)
    readers = frame.threads[::LANES].repeat(len(chunks.addresses) // WARPGROUP)
    return _operand(frame, op.element, chunks, readers, op.transpose_a)


@handles(ops.Wgmma)
def _wgmma(frame: Warpgroup, op: ops.Wgmma) -> None:
    frame.check_whole()
    registers, stamp = op.result.tile.elements, frame.clocks.stamp(op)
    if (width := 2 * registers) not in range(8, 257, 8):
        raise Fault(f"wgmma's N is a multiple of 8 up to 256, not {width}")
    if not op.element.is_float and width > 32 and width % 16:
        raise Fault(f"an integer wgmma's N beyond 32 is a multiple of 16, not {width}")
    if not frame.fenced:
        raise Fault("its registers were not fenced: no wgmma_fence comes before the first wgmma")
    chunks = _chunks(frame.uniform(op.b, "a descriptor"), width, op.transpose_b)
    a, places = _a(frame, op), accumulator_places(width)
    b = _operand(frame, op.element_b, chunks, frame.threads[::LANES, None], op.transpose_b)
    c = np.zeros((len(frame.threads), registers), op.result.dtype.numpy)
    if op.accumulator:
        held = _fenced(frame, op.accumulator, "accumulator").array
        c[:] = 0 if op.overwrites else held
    c = assemble(c, places, _ROWS // WARPGROUP).reshape(_ROWS, width)
    result = distribute(_multiply_add(op, a, b, c), places)
    frame.give(Claimed(result, np.full(registers, stamp), frame.clocks.ops))


@handles(ops.WgmmaFence)
def _wgmma_fence(frame: Warpgroup, op: ops.WgmmaFence) -> None:
    frame.check_whole()
    frame.fenced = True
    for value, result in zip(op.tiles, op.results, strict=True):
        tile = claimed(frame, value)
        frame.values[result] = Claimed(tile.array, np.maximum(tile.states, FENCED), tile.ops)


@handles(ops.Await, level="threads")
def _await(frame: Warpgroup, op: ops.Await) -> None:
    frame.check_whole()
    finished = frame.clocks.retire(_queue(frame), op.pending)
    frame.clocks.known[frame.warps, ORDERED, _queue(frame)] = finished
    for value, result in zip(op.tiles, op.results, strict=True):
        tile = claimed(frame, value)
        states = np.where((tile.states > FENCED) & (tile.states <= finished), PLAIN, tile.states)
        frame.values[result] = Claimed(tile.array, states, tile.ops) if states.any() else tile.array
