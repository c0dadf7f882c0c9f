"""Which matrix element each register of a fragment holds, and the warp-wide ops on fragments.

This follows the PTX ISA's "Matrix Fragments for mma.m16n8k*", "mma.m8n8k4 with .f64" and
`ldmatrix`, and on purpose shares nothing with the compiler's layouts, so that each checks the
other. Each table gives, for a lane and one of its elements, the element's place in a row-major
matrix.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from warploom.emulator.interpreter import Fault, handles
from warploom.emulator.machine import Warpgroup
from warploom.emulator.shared import CHUNK, Access
from warploom.emulator.values import to_tf32
from warploom.ir import Value, ops
from warploom.ir.arithmetic import Array
from warploom.ir.dtypes import float64

LANES = 32
_GROUP, _MEMBER = np.divmod(np.arange(LANES)[:, None], 4)
"""The manual's groupID and threadID_in_group."""
_DEPTHS = {"f16": [8, 16], "bf16": [8, 16], "f32": [4, 8], "i8": [16, 32], "u8": [16, 32]}
_DEPTHS |= {"e4m3": [32], "e5m2": [32], "f64": [4, 8, 16]}


@cache
def a_places(depth: int, packed: int) -> Array:
    """A is 16 x `depth`. Registers of `packed` elements go down by 8 rows, then across."""
    register, part = np.divmod(np.arange(16 * depth // LANES), packed)
    row = _GROUP + 8 * (register % 2)
    column = (_MEMBER + 4 * (register // 2)) * packed + part
    return np.asarray(row * depth + column)


@cache
def b_places(depth: int, packed: int) -> Array:
    """B is `depth` x 8, and a group of lanes holds one column."""
    register, part = np.divmod(np.arange(8 * depth // LANES), packed)
    row = (_MEMBER + 4 * register) * packed + part
    return np.asarray(row * 8 + _GROUP)


@cache
def accumulator_places(width: int) -> Array:
    """A warp's 16 x `width` results: two neighbours, the two 8 rows down, then 8 columns on."""
    element = np.arange(16 * width // LANES)
    row = _GROUP + 8 * (element // 2 % 2)
    column = 8 * (element // 4) + 2 * _MEMBER + element % 2
    return np.asarray(row * width + column)


def assemble(fragments: Array, places: Array, rows: int) -> Array:
    """Each warp's matrix, from its lanes' fragments."""
    if fragments[0].size != places.shape[1]:
        raise Fault(f"a fragment has {fragments[0].size} elements, and needs {places.shape[1]}")
    matrices = np.empty((len(fragments) // LANES, places.size), fragments.dtype)
    matrices[:, places.ravel()] = fragments.reshape(matrices.shape)
    return matrices.reshape(len(matrices), rows, -1)


def distribute(matrices: Array, places: Array) -> Array:
    """The lanes' fragments of each warp's matrix."""
    return matrices.reshape(-1, places.size).take(places, axis=1).reshape(-1, places.shape[1])


@handles(ops.Mma)
def _mma(frame: Warpgroup, op: ops.Mma) -> None:
    frame.whole_warps()
    operand, result = op.a.dtype, op.result.dtype
    shapes = [f"m16n8k{depth}" for depth in _DEPTHS.get(operand.short, ())]
    shapes += ["m8n8k4"] * (operand == float64)
    if op.shape not in shapes or (operand == float64) != (result == float64):
        raise Fault(f"there is no mma.{op.shape} of {operand} into {op.accumulator.type}")
    # The fragments of m8n8k4 are the first halves of m16n8k4's, which hold its upper 8 rows.
    packed, sums = max(4 // operand.bytes, 1), op.accumulator.tile.elements
    places = a_places(op.k, packed)
    a = assemble(frame.each(op.a), places[:, : places.shape[1] * sums // 4], 4 * sums)
    b = assemble(frame.each(op.b), b_places(op.k, packed), op.k)
    if a.dtype == np.float32:
        a, b = to_tf32(a), to_tf32(b)
    product = a.astype(result.numpy) @ b.astype(result.numpy)
    frame.give(distribute(product, accumulator_places(8)[:, :sums]) + frame[op.accumulator])


@cache
def _matrix_places(matrices: int, transpose: bool) -> Array:
    """A lane holds two neighbours in its group's row of each 8 x 8 matrix, or in its column."""
    matrix, part = np.divmod(np.arange(2 * matrices), 2)
    along = 2 * _MEMBER + part
    return np.asarray(64 * matrix + (8 * along + _GROUP if transpose else 8 * _GROUP + along))


def _rows(frame: Warpgroup, address: Value, fragment: Value) -> tuple[int, Access]:
    """How many matrices move, and their rows: lanes 8j to 8j + 7 address those of matrix j."""
    frame.whole_warps()
    matrices, rest = divmod(fragment.tile.elements * fragment.dtype.bytes, 4)
    if rest or matrices not in (1, 2, 4) or len(fragment.axes) != 1:
        raise Fault(f"{frame.op.name} moves a row of 4, 8 or 16 bytes, not {fragment.type}")
    chosen = frame.threads % LANES < 8 * matrices
    if frame.active is not None:
        chosen &= frame.active
    return matrices, frame.access(frame.each(address)[chosen], CHUNK, frame.threads[chosen])


@handles(ops.LoadMatrix)
def _load_matrix(frame: Warpgroup, op: ops.LoadMatrix) -> None:
    matrices, access = _rows(frame, op.address, op.result)
    rows = frame.block.shared.read(access).view(np.uint16)
    fragments = np.zeros((len(frame.threads), 2 * matrices), rows.dtype)
    running = slice(None) if frame.active is None else frame.active
    fragments[running] = distribute(rows, _matrix_places(matrices, op.transpose))
    frame.give(fragments.view(op.result.dtype.numpy))


@handles(ops.StoreMatrix)
def _store_matrix(frame: Warpgroup, op: ops.StoreMatrix) -> None:
    matrices, access = _rows(frame, op.address, op.fragment)
    fragments = frame.each(op.fragment)[slice(None) if frame.active is None else frame.active]
    halves = np.ascontiguousarray(fragments).view(np.uint16)
    rows = assemble(halves, _matrix_places(matrices, op.transpose), 8 * matrices)
    frame.block.shared.write(access, rows)
