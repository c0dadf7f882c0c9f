"""The tensor memory accelerator.

The rules are those of `cuTensorMapEncodeTiled` in the CUDA driver's reference, and of
`cp.async.bulk.tensor` in the PTX ISA. A box lies packed in shared memory, innermost side first,
and the swizzle then acts on its addresses.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from warploom.emulator import races, tensors
from warploom.emulator.clocks import Agent
from warploom.emulator.interpreter import Fault, Frame, handles
from warploom.emulator.machine import Warpgroup
from warploom.emulator.shared import CHUNK, Access, swizzled
from warploom.emulator.tensors import Memory
from warploom.ir import ops
from warploom.ir.arithmetic import Array
from warploom.ir.dtypes import float32

_BOX_ALIGNMENT = 128
_UNDEFINED = np.uint8(0xFF)
"""These bytes make NaNs, which show in any result that they reach."""


class _Map:
    """A tensor map. Its dimensions go innermost first."""

    def __init__(
        self, op: ops.TensorMap, memory: Memory, im2col: list[int], box: Sequence[int]
    ) -> None:
        self.windows = [im2col[start : start + 3] for start in range(0, len(im2col), 3)]
        """The lower corner, upper corner and stride of each spatial dimension, in im2col mode."""
        self.memory, self.box, self.swizzle, self.typed = memory, tuple(box), op.swizzle, op.typed
        if sorted(op.dimensions) != list(range(len(memory.shape))):
            raise Fault(f"a tensor map must list each dimension of {memory.name} once")
        self.sizes = [memory.shape[dimension] for dimension in op.dimensions]
        self.strides = [memory.strides[dimension] for dimension in op.dimensions]
        if op.cut:
            pieces, rest = divmod(self.sizes[0], box[0])
            if rest:
                raise Fault(f"the rows of {memory.name} are no whole pieces of {box[0]} elements")
            self.sizes[:1] = box[0], pieces
            self.strides.insert(1, box[0] * self.strides[0])
        self.bytes, self.room = (prod(sides) * memory.dtype.bytes for sides in (box, op.box))
        """Those that it moves, and those of the box before it was shortened."""
        if problem := next(self._problems(), None):
            raise Fault(f"{memory.name} cannot have this tensor map: {problem}")

    def _problems(self) -> Iterator[str]:
        element = self.memory.dtype.bytes
        if self.windows:
            yield from self._im2col_problems()
        elif not 1 <= len(self.sizes) <= 5 or len(self.box) != len(self.sizes):
            yield "the rank must be from 1 to 5, with one side of the box for each dimension"
        if self.typed and self.memory.dtype != float32:
            yield "a typed map is of float32"
        if not all(1 <= size <= 2**32 for size in self.sizes):
            yield f"the sizes {self.sizes} must be from 1 to 2**32"
        if self.memory.address % CHUNK:
            yield "the address must be a multiple of 16"
        if self.sizes[0] > 1 and self.strides[0] != 1:
            yield f"the innermost stride must be 1, not {self.strides[0]}"
        for size, stride in zip(self.sizes[1:], self.strides[1:], strict=True):
            if size > 1 and stride * element not in range(0, 2**40, CHUNK):
                yield f"a stride of {stride * element} bytes is no multiple of 16 from 0 to 2**40"
        if not all(1 <= side <= 256 for side in self.box):
            yield f"the sides {self.box} must be from 1 to 256"
        if self.bytes > self.room:
            yield f"the sides {self.box} are more than the box that they shorten"
        if self.swizzle not in (0, 32, 64, 128):
            yield f"there is no swizzle of {self.swizzle} bytes"
        if (row := self.box[0] * element) % CHUNK:
            yield f"the inner side of {row} bytes must be a multiple of 16"
        if self.swizzle and row > self.swizzle:
            yield f"the inner side of {row} bytes is wider than the swizzle of {self.swizzle}"
        if row < self.swizzle:
            yield f"an inner side narrower than the swizzle ({row} bytes) is not modelled"

    def _im2col_problems(self) -> Iterator[str]:
        rank = len(self.sizes)
        if rank not in ops.IM2COL_BITS or (len(self.windows), len(self.box)) != (rank - 2, 2):
            yield "im2col needs a rank from 3 to 5, a box of two sides, and all the corners"
        half = 2 ** ops.IM2COL_BITS[rank] // 2
        for size, (lower, upper, stride) in zip(self.sizes[1:], self.windows, strict=False):
            if not -half <= min(lower, upper) <= max(lower, upper) < half or size + upper <= lower:
                yield f"the corners {lower} and {upper} must be within {half} and enclose a pixel"
            if not 1 <= stride <= ops.IM2COL_STRIDE:
                yield f"the stride {stride} must be from 1 to {ops.IM2COL_STRIDE}"

    def _pixels(self, first: list[int], shifts: list[int]) -> tuple[Array, Array]:
        """The offset of each pixel of an im2col walk, and whether it is inside the tensor."""
        pixel, places = list(first), []
        sides = [
            (lower, size + upper, stride)
            for size, (lower, upper, stride) in zip(self.sizes[1:], self.windows, strict=False)
        ]
        if not all(low <= x < end for x, (low, end, _) in zip(first, sides, strict=False)):
            raise Fault(f"out of bounds: the first pixel {first} is outside the map's corners")
        if max(shifts) >> ops.IM2COL_BITS[len(self.sizes)]:
            raise Fault(f"out of bounds: the im2col offsets {shifts} have too many bits")
        for _ in range(self.box[1]):
            places.append(np.add(pixel, [*shifts, 0]))
            for dimension, (low, end, stride) in enumerate(sides):
                pixel[dimension] += stride
                if pixel[dimension] < end:
                    break
                pixel[dimension] = low
            else:
                pixel[-1] += 1
        walk = np.array(places)
        inside = (walk >= 0) & (walk < self.sizes[1:])
        return walk @ self.strides[1:], np.asarray(inside.all(axis=1))

    def locate(self, corner: list[int], shifts: Sequence[int] = ()) -> tuple[Array, Array]:
        """The offset of each element of a box and whether it is inside, with a row a chunk."""
        if len(corner) != len(self.sizes):
            raise Fault(f"the tensor map takes {len(self.sizes)} coordinates, not {len(corner)}")
        if len(shifts) != len(self.windows):
            raise Fault(f"the tensor map takes {len(self.windows)} offsets, not {len(shifts)}")
        element = self.memory.dtype.bytes
        if corner[0] * element % CHUNK:
            raise Fault(f"misaligned: the innermost coordinate {corner[0]} splits 16 bytes")
        offsets, inside = np.zeros(1, np.int64), np.ones(1, bool)
        sides = self.box[:1] if self.windows else self.box
        for start, side, size, stride in zip(corner, sides, self.sizes, self.strides, strict=False):
            positions = np.arange(start, start + side)[:, None]
            offsets = (positions * stride + offsets).ravel()
            inside = ((positions >= 0) & (positions < size) & inside).ravel()
        if self.windows:
            starts, exists = self._pixels(corner[1:], list(shifts))
            offsets, inside = starts[:, None] + offsets, exists[:, None] & inside
        return offsets.reshape(-1, CHUNK // element), inside.reshape(-1, CHUNK // element)

    def chunks(self, address: int) -> Array:
        """Where in shared memory each 16 bytes of a box are."""
        if address % _BOX_ALIGNMENT:
            raise Fault(f"misaligned: shared address {address} is no multiple of {_BOX_ALIGNMENT}")
        return swizzled(np.arange(address, address + self.room, CHUNK), self.swizzle)


@handles(ops.TensorMap)
def _tensor_map(frame: Frame, op: ops.TensorMap) -> None:
    im2col = [frame.uniform(value, "a tensor map's corner") for value in op.im2col]
    box = list(op.box)
    if op.rows:
        box[1] = frame.uniform(op.rows, "a tensor map's rows")
    frame.give(_Map(op, frame.values[op.tensor], im2col, box))


@handles(ops.PrefetchMap, ops.GridDependency, ops.Pause)
def _pace(frame: Warpgroup, op: ops.PrefetchMap | ops.GridDependency | ops.Pause) -> None:
    """These change only how soon work starts."""


@handles(ops.TmaLoad)
def _tma_load(frame: Warpgroup, op: ops.TmaLoad) -> None:
    map_: _Map = frame.values[op.map]
    clocks = frame.clocks
    ranks = [rank for rank in range(op.multicast.bit_length()) if op.multicast >> rank & 1]
    requests = frame.requests(op.address, op.mbarrier, *op.coordinates, *op.offsets)
    for warp, thread, threads, operands in requests:
        if threads > 1:
            raise Fault(f"race: {threads} threads start the same copy", "elect one of them")
        (address, signal, *numbers), rank = operands, len(op.coordinates)
        offsets, inside = map_.locate(numbers[:rank], numbers[rank:])
        box = tensors.load(frame, map_.memory, offsets, inside, None)
        if undefined := (map_.room - map_.bytes) // CHUNK:
            box = np.vstack([box, np.full((undefined, CHUNK), _UNDEFINED).view(box.dtype)])
        if detector := races.watching(frame, map_.memory):
            rank = frame.block.rank if frame.block.rank in ranks or not ranks else ranks[0]
            actor = frame.peer(rank, warp).mbarrier(signal, thread).actor
            detector.load(op, map_.memory, offsets[inside], np.array([thread]), actor - warp)
        chunks, stamp = map_.chunks(address), clocks.stamp(op)
        for rank in ranks or [frame.block.rank]:
            block = frame.peer(rank, warp)
            mbarrier = block.mbarrier(signal, thread)
            access = Access(chunks, CHUNK, np.array([thread]), mbarrier.actor, stamp)
            block.shared.write(access._replace(swizzle=map_.swizzle), box)
            frame.visit(block, mbarrier.actor, stamp)
            mbarrier.deliver(clocks.publish(warp), map_.bytes)


@handles(ops.TmaStore)
def _tma_store(frame: Warpgroup, op: ops.TmaStore) -> None:
    map_: _Map = frame.values[op.map]
    for warp, thread, threads, (address, *corner) in frame.requests(op.address, *op.coordinates):
        if op.add and not map_.typed:
            raise Fault("it would add the elements' bits as integers", "use a typed tensor map")
        if op.add and threads > 1:
            raise Fault(f"{threads} threads add the same box", "elect one of them")
        if min(corner, default=0) < 0:
            raise Fault(f"out of bounds: a TMA store takes no negative coordinate, as in {corner}")
        offsets, inside = map_.locate(corner)
        wanted, queue = inside.any(axis=1), frame.clocks.actor(Agent.BULK, warp)
        chunks, stamp = map_.chunks(address)[wanted], frame.clocks.stamp(op)
        access = Access(chunks, CHUNK, np.array([thread]), queue, stamp, proxy=True)
        box = frame.block.shared.read(access).view(map_.memory.dtype.numpy)
        memory, offsets, values = map_.memory, offsets[inside], box[inside[wanted]]
        if not op.add:
            races.store(frame, memory, offsets, values, access.threads, queue - warp)
            continue
        _, changed = memory.update("add", offsets, values)
        if detector := races.watching(frame, memory):
            detector.atomic(op, "add", "relaxed", memory, offsets, access.threads, changed)
