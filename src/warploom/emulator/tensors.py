"""Global memory: tensors, addressed by element offsets from their first element."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import as_strided

from warploom.emulator.interpreter import Fault, Frame, Run, handles
from warploom.emulator.values import scalar
from warploom.errors import ArgumentError
from warploom.ir import Value, arithmetic, ops
from warploom.ir.arithmetic import Array

_TEMPORARY_ALIGNMENT = 256


class Memory:
    """A tensor, as the flat run of elements from its lowest address to its highest."""

    def __init__(self, run: Run, value: Value, array: Array, written: bool = True) -> None:
        self.run, self.name, self.dtype = run, value.hint or "a tensor", value.dtype
        self.shape: tuple[int, ...] = array.shape
        self.strides = tuple(
            stride // array.itemsize if fact.value is None else fact.value
            for stride, fact in zip(array.strides, value.tensor.strides, strict=True)
        )
        self.address: int = array.ctypes.data
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        self.first = -sum(reach for reach in reaches if reach < 0)
        """Where in the flat run the element at offset 0 is."""
        span = 1 + sum(map(abs, reaches)) if array.size else 0
        falling = tuple(dimension for dimension, reach in enumerate(reaches) if reach < 0)
        rising = np.flip(array, falling) if falling else array
        self.bits = as_strided(rising.view(f"u{array.itemsize}"), (span,), (array.itemsize,))
        self.written = None if written else np.zeros(span, bool)

    @cached_property
    def _members(self) -> Array | None:
        """Which elements of the flat run belong to the tensor, unless all do."""
        reached, steps = 1, tuple(map(abs, self.strides))
        for step, size in sorted(zip(steps, self.shape, strict=True)):
            if size > 1 and step > reached:
                members = np.zeros(len(self.bits), bool)
                as_strided(members, self.shape, steps)[...] = True
                return members
            reached += (size - 1) * step
        return None

    def check_inside(self, offsets: Array, verb: str) -> None:
        """Fault unless every offset is that of an element."""
        places = offsets + self.first
        outside = (places < 0) | (places >= len(self.bits))
        if self._members is not None and not outside.any():
            outside = ~self._members[places]
        if outside.any():
            raise Fault(
                f"out of bounds: it {verb} {self.name} at offset {offsets[outside][0]}, which is "
                f"no element of a tensor with shape {self.shape} and strides {self.strides}"
            )

    def check_aligned(self, offsets: Array, width: int) -> None:
        """Fault unless accesses of `width` bytes may start at these offsets."""
        excess = (self.address + offsets * self.dtype.bytes) % width
        if excess.any():
            raise Fault(
                f"misaligned: {self.name} at offset {offsets[excess != 0][0]} is "
                f"{excess[excess != 0][0]} bytes past a multiple of {width}, the access's width"
            )

    def element(self, offset: int) -> str:
        """The element at an offset, such as "x[3, 5]"."""
        index, rest = [0] * len(self.shape), offset + self.first
        for dimension in sorted(range(len(index)), key=lambda d: -abs(self.strides[d])):
            last, stride = self.shape[dimension] - 1, self.strides[dimension]
            steps = min(rest // abs(stride), last) if stride else 0
            index[dimension] = last - steps if stride < 0 else steps
            rest -= steps * abs(stride)
        if rest:
            return f"{self.name} at offset {offset}"
        return f"{self.name}{index or '[()]'}"

    def read(self, offsets: Array) -> Array:
        places = offsets + self.first
        if self.written is not None and not (written := self.written[places]).all():
            index = np.unravel_index(places[~written][0], self.shape)
            raise Fault(
                f"uninitialised: it reads {self.name} at {[int(i) for i in index]}, "
                "which nothing has written",
                "give the temporary a fill, or store to it first",
            )
        return np.asarray(self.bits[places]).view(self.dtype.numpy)

    def write(self, offsets: Array, values: Array) -> Array:
        """Store values, and say which of them changed their element."""
        if not offsets.size:
            return np.zeros(offsets.shape, bool)
        if not self.bits.flags.writeable:
            raise Fault(f"it writes {self.name}, which is read-only")
        places, bits = offsets + self.first, values.view(self.bits.dtype)
        changed: Array = self.bits[places] != bits
        self.run.changes += bool(changed.any())
        self.bits[places] = bits
        if self.written is not None:
            changed |= ~self.written[places]
            self.written[places] = True
        return changed

    def check_holds(self, offsets: Array, values: Array) -> None:
        """Fault if a store has just put different values in one element."""
        if (lost := self.bits[offsets + self.first] != values.view(self.bits.dtype)).any():
            offset = offsets[lost][:1]
            raise Fault(
                f"race: it writes both {values[lost][0]} and {self.read(offset)[0]} to "
                f"{self.element(int(offset[0]))}",
                "where indices repeat, combine the values with += or an atomic",
            )

    def update(self, function: str, offsets: Array, *operands: Array) -> tuple[Array, Array]:
        """Apply an atomic function at each offset in turn: the old values, and which changed."""
        old, changed = np.zeros(len(offsets), self.dtype.numpy), np.zeros(len(offsets), bool)
        if function == "load":
            return self.read(offsets), changed
        if function == "store":
            return old, self.write(offsets, *operands)
        for turn in _turns(offsets):
            old[turn] = self.read(offsets[turn])
            new = operands[0][turn]
            if function == "cas":
                same = old[turn].view(self.bits.dtype) == operands[1][turn].view(self.bits.dtype)
                new = np.where(same, new, old[turn])
            elif function != "exchange":
                new = arithmetic.apply(function, [old[turn], new], self.dtype)
            changed[turn] = self.write(offsets[turn], new)
        return old, changed


def _turns(offsets: Array) -> list[Array]:
    """The positions of each offset's first occurrence, then those of its second, and so on."""
    order = np.argsort(offsets, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(offsets[order], offsets[order])
    return np.split(order[np.argsort(ranks, kind="stable")], np.cumsum(np.bincount(ranks))[:-1])


def load(frame: Frame, memory: Memory, offsets: Array, live: Array, fill: Value | None) -> Array:
    """The elements at the offsets that are `live`, and elsewhere the fill or 0."""
    patched = _patched(frame, live)
    if live.all() and patched is None:
        return memory.read(offsets)
    tile = np.zeros(live.shape, memory.dtype.numpy)
    if fill:
        tile[...] = frame.aligned(fill, frame.op.result.axes)
    tile[live] = memory.read(offsets[live])
    return tile if patched is None else np.where(*patched, tile)


def _patched(frame: Frame, live: Array) -> tuple[Array, Array] | None:
    """The positions of a load that take its patch, and the patch."""
    op = frame.op
    if not (isinstance(op, ops.Load) and op.patch and op.patch_row):
        return None
    axes, along = op.tile.axes, op.patched_axis
    rows = np.indices(live.shape)[1 + axes.index(along)] if along else 0
    return live & (rows == frame.aligned(op.patch_row, axes)), frame.aligned(op.patch, axes)


@handles(ops.Size)
def _size(frame: Frame, op: ops.Size) -> None:
    frame.give(scalar(frame.values[op.tensor].shape[op.dimension], op.result))


@handles(ops.Stride)
def _stride(frame: Frame, op: ops.Stride) -> None:
    frame.give(scalar(frame.values[op.tensor].strides[op.dimension], op.result))


@handles(ops.SameSize)
def same_size(frame: Frame, op: ops.SameSize) -> None:
    source, tensor = frame.held([op.source, op.tensor])
    extent, size = source.shape[op.source_dimension], tensor.shape[op.dimension]
    if extent != size:
        raise ArgumentError(
            f"the axis {op.axis} comes from {source.name}.shape[{op.source_dimension}], which is "
            f"{extent}, but also indexes {tensor.name}.shape[{op.dimension}], which is {size}",
            op.location,
        )


@handles(ops.Temporary)
def _temporary(frame: Frame, op: ops.Temporary) -> None:
    shape = tuple(frame.uniform(size, "a temporary's size") for size in op.shape)
    if min(shape, default=0) < 0:
        raise Fault(f"a temporary cannot have the shape {shape}")
    dtype, (strides, elements) = op.result.dtype, op.memory(shape)
    size = elements * dtype.bytes
    space = np.zeros(size + _TEMPORARY_ALIGNMENT, np.uint8)
    start = -space.ctypes.data % _TEMPORARY_ALIGNMENT
    steps = [stride * dtype.bytes for stride in strides]
    array = np.ndarray(shape, dtype.numpy, space[start : start + size], strides=steps)
    frame.give(Memory(frame.run, op.result, array, written=op.zeroed))
