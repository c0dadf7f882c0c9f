"""AMD's matrix instructions.

This follows the WMMA chapter of the RDNA 3 manual and the MFMA chapter of CDNA 3's, and on purpose
shares nothing with the compiler's layouts. Each table gives, for a lane and one of its elements,
the element's place in a row-major 16 x 16 matrix.
"""

from __future__ import annotations

import numpy as np

from warploom.emulator.interpreter import Fault, handles
from warploom.emulator.machine import Warpgroup
from warploom.ir import Value, ops
from warploom.ir.arithmetic import Array

SIDE = 16


def _coordinates(lanes: int, elements: int) -> tuple[Array, Array, Array]:
    """Each lane's place in its group of 16, that group's number, and each element's number."""
    group, member = np.divmod(np.arange(lanes)[:, None], SIDE)
    return member, group, np.arange(elements)


def _wmma_places() -> tuple[Array, Array, Array]:
    """A lane has a whole row of A and column of B. Even rows of the sums are in the lower half."""
    member, _, k = _coordinates(32, 16)
    _, half, element = _coordinates(32, 8)
    return member * SIDE + k, k * SIDE + member, (2 * element + half) * SIDE + member


def _mfma_places() -> tuple[Array, Array, Array]:
    """Each group of lanes has four neighbours along k of A and B, and four rows of the sums."""
    member, group, element = _coordinates(64, 4)
    along = 4 * group + element
    return member * SIDE + along, along * SIDE + member, along * SIDE + member


_PLACES = {"wmma": _wmma_places(), "mfma": _mfma_places()}


def _matrices(frame: Warpgroup, value: Value, places: Array) -> Array:
    """Each wave's matrix. Lanes that hold the same element must agree on it."""
    fragments = frame.each(value).reshape(-1, places.size)
    bits = fragments.view(np.uint16)
    matrices = np.empty((len(bits), SIDE * SIDE), np.uint16)
    matrices[:, places.ravel()] = bits
    differs = (matrices[:, places.ravel()] != bits).any(axis=1)
    if (differs if frame.active is None else differs & frame.active[:: len(places)]).any():
        raise Fault(f"the two halves of a wave give {frame.op.name} different operands")
    return matrices.view(fragments.dtype).astype(np.float32).reshape(-1, SIDE, SIDE)


@handles(ops.Wmma, ops.Mfma)
def _multiply(frame: Warpgroup, op: ops.Wmma | ops.Mfma) -> None:
    of_a, of_b, of_sums = _PLACES[op.name]
    if frame.run.lanes != len(of_sums):
        raise Fault(f"{op.name} needs waves of {len(of_sums)} lanes, not {frame.run.lanes}")
    frame.whole_warps()
    product = _matrices(frame, op.a, of_a) @ _matrices(frame, op.b, of_b)
    fragments = product.reshape(-1, SIDE * SIDE)[:, of_sums].reshape(-1, of_sums.shape[1])
    frame.give(fragments + frame[op.accumulator])
