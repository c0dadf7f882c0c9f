"""Thread-level ops for NVIDIA's matrix and copy units. Each is the PTX instruction it names.

A fragment is a tile with one axis, whose registers are in the order that the PTX manual numbers
its elements. Addresses are int32 bytes of shared memory.
"""

from __future__ import annotations

from typing import Literal

from warploom.ir.core import (
    Effect,
    MaskValue,
    Op,
    ScalarValue,
    TensorMapValue,
    TensorValue,
    TileValue,
)
from warploom.ir.dtypes import BY_SHORT_NAME, DType, float32, int32

STATE = Effect.STATE
WgmmaType = Literal["f16", "bf16", "f32", "i8", "u8", "e4m3", "e5m2"]
Queue = Literal["copy", "bulk", "matrix"]
"""What a group is made of: `cp.async` copies, TMA stores, or wgmma."""
IM2COL_BITS = {3: 16, 4: 8, 5: 5}
"""By a tensor's rank, those of a signed corner or an unsigned offset (PTX ISA, "im2col mode")."""
IM2COL_STRIDE = 8
"""The longest stride of a tensor map's walk."""


class Elect(Op, name="elect", returns="scalar", effects=STATE, level="threads"):
    """`elect.sync`: true in one lane of a warp, and always the same one."""


class Ballot(Op, name="ballot", returns="scalar", effects=STATE, level="threads"):
    """`vote.sync.ballot`: a uint32 with each lane's `mask` as a bit. All lanes take part."""

    mask: ScalarValue


class SetRegisters(Op, name="set_registers", effects=STATE, level="threads"):
    """`setmaxnreg`, for a whole warpgroup."""

    change: Literal["inc", "dec"]
    count: int


class GridDependency(Op, name="grid_dependency", effects=STATE, level="threads"):
    """`griddepcontrol`: wait for the stream's last kernel to end, or let its next one start."""

    action: Literal["wait", "launch_dependents"]


class LoadMatrix(Op, name="ldmatrix", returns="tile", effects=STATE, level="threads"):
    """`ldmatrix.m8n8.b16`. A fragment of 4, 8 or 16 bytes makes it `.x1`, `.x2` or `.x4`."""

    address: ScalarValue
    transpose: bool = False


class StoreMatrix(Op, name="stmatrix", effects=STATE, level="threads"):
    """`stmatrix.m8n8.b16`, the reverse of `ldmatrix`."""

    address: ScalarValue
    fragment: TileValue
    transpose: bool = False


class Mma(Op, name="mma", returns="tile", effects=STATE, level="threads"):
    """`mma.sync.aligned.m{M}n8k{k}.row.col`, where the result has M / 4 registers.

    Operands of float32 are read as tf32.
    """

    k: int
    a: TileValue
    b: TileValue
    accumulator: TileValue

    @property
    def shape(self) -> str:
        return f"m{4 * self.accumulator.tile.elements}n8k{self.k}"


class WgmmaFence(Op, name="wgmma_fence", returns="many", effects=STATE, level="threads"):
    """`wgmma.fence`. It gives back `tiles`, so that they are computed before it."""

    tiles: tuple[TileValue, ...]


class Wgmma(Op, name="wgmma", returns="tile", effects=STATE, level="threads"):
    """`wgmma.mma_async.m64n{N}`, 32 bytes deep, where the result has N / 2 registers.

    `b` is a uint64 descriptor, and `a` is one too or a fragment. Without an accumulator it
    overwrites. The result is in flight until an `await` covers its group. Until then it may only
    be accumulated into, renamed by `pick`, fenced, or carried round a loop.
    """

    dtype: WgmmaType
    """The operands'. float32 is read as tf32, and only 16-bit ones can be transposed."""
    a: TileValue
    b: ScalarValue
    accumulator: TileValue | None = None
    transpose_a: bool = False
    """M, not K, is contiguous in shared memory."""
    transpose_b: bool = False
    """N, not K, is contiguous in shared memory."""
    dtype_b: Literal["e4m3", "e5m2"] | None = None
    """`b`'s, where the two kinds of fp8 are mixed."""
    overwrites: bool = False
    """The accumulator gives only its registers, and not what they hold."""

    @property
    def element(self) -> DType:
        return BY_SHORT_NAME[self.dtype]

    @property
    def element_b(self) -> DType:
        return BY_SHORT_NAME[self.dtype_b or self.dtype]

    def check(self) -> str | None:
        if self.result.dtype != (float32 if self.element.is_float else int32):
            return f"products of {self.dtype} do not sum to {self.result.dtype.short}"
        if self.dtype_b and not self.element.is_narrow:
            return "only fp8 operands can differ in dtype"
        if self.element.bits != 16 and (self.transpose_a or self.transpose_b):
            return "only 16-bit operands can be transposed"
        return None


class CommitGroup(Op, name="commit_group", effects=STATE, level="threads"):
    """Closes a group of asynchronous operations."""

    queue: Queue


class WaitGroup(Op, name="wait_group", effects=STATE, level="threads"):
    """Waits until at most `pending` groups are unfinished. For wgmma, `await` does this.

    A group of TMA stores counts as finished once it has read its shared memory, or with
    `written`, once its writes are done.
    """

    queue: Literal["copy", "bulk"]
    pending: int
    written: bool = False

    @property
    def waits_for(self) -> str:
        return "a load" if self.queue == "copy" else "a store"


class CopyAsync(Op, name="cp_async", effects=Effect.READ | STATE, level="threads"):
    """`cp.async` of 4, 8 or 16 `bytes` for each element of `address`. A masked one writes zeros."""

    address: TileValue
    tensor: TensorValue
    offset: TileValue
    bytes: int
    mask: MaskValue | None = None


class CopyAsyncArrive(Op, name="cp_async_arrive", effects=STATE, level="threads"):
    """`cp.async.mbarrier.arrive.noinc`: an arrival once the thread's `cp.async` have landed."""

    address: ScalarValue


class MbarrierInit(Op, name="mbarrier_init", effects=STATE, level="threads"):
    """`mbarrier.init`."""

    address: ScalarValue
    count: int


class MbarrierArrive(Op, name="mbarrier_arrive", effects=STATE, level="threads"):
    """`mbarrier.arrive` where `mask` is true, with `.expect_tx` if there are `bytes`.

    With `block` (int32), it goes to the same address in the cluster's block of that rank.
    """

    address: ScalarValue
    bytes: int = 0
    mask: ScalarValue | None = None
    block: ScalarValue | None = None


class MbarrierComplete(Op, name="mbarrier_complete", effects=STATE, level="threads"):
    """`mbarrier.complete_tx`: so many (int32) of the bytes that it expects will not come."""

    address: ScalarValue
    bytes: ScalarValue


class MbarrierWait(Op, name="mbarrier_wait", effects=STATE, level="threads"):
    """`mbarrier.try_wait.parity` until it succeeds. The parity is int32."""

    address: ScalarValue
    parity: ScalarValue

    waits_for = "an mbarrier"


class TensorMap(Op, name="tensor_map", returns="tensor_map", level="threads"):
    """`cuTensorMapEncodeTiled`, on the host. It fills with zeros and does not interleave.

    `dimensions` lists all of the tensor's, innermost first, and `box` the sides in that order.
    """

    tensor: TensorValue
    dimensions: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    """In bytes: 0, 32, 64 or 128."""
    typed: bool = False
    """Its elements are float32, which TMA can add. Otherwise they are unsigned integers."""
    im2col: tuple[ScalarValue, ...] = ()
    """With these int64s it is `cuTensorMapEncodeIm2col`, and `box` is the channels and the pixels.

    They are the lower corner, the upper corner and the stride of each spatial dimension in turn.
    """
    rows: ScalarValue | None = None
    """An int64 that shortens the box's second side. A load leaves the rest of the box undefined."""
    cut: bool = False
    """The innermost dimension is cut into pieces of the box's first side, and so counts as two."""


class PrefetchMap(Op, name="prefetch_map", effects=STATE, level="threads"):
    """`prefetch.tensormap`."""

    map: TensorMapValue


class PrefetchGlobal(Op, name="prefetch_global", effects=STATE, level="threads"):
    """`prefetch.global.L2` at each register of `offset`, where `mask` is true."""

    tensor: TensorValue
    offset: TileValue
    mask: MaskValue | None = None


class TmaLoad(Op, name="tma_load", effects=Effect.READ | STATE, level="threads"):
    """`cp.async.bulk.tensor` into shared memory. Coordinates are int32, innermost first.

    Each set bit of `multicast` names a block of the cluster that gets the box and the signal.
    """

    map: TensorMapValue
    coordinates: tuple[ScalarValue, ...]
    address: ScalarValue
    mbarrier: ScalarValue
    multicast: int = 0
    offsets: tuple[ScalarValue, ...] = ()
    """For an im2col map: what is added to each spatial coordinate of every pixel, as uint16."""


class TmaStore(Op, name="tma_store", effects=Effect.WRITE | STATE, level="threads"):
    """`cp.async.bulk.tensor` out of shared memory, as part of a `bulk` group."""

    map: TensorMapValue
    coordinates: tuple[ScalarValue, ...]
    address: ScalarValue
    add: bool = False
    """`cp.reduce.async.bulk.tensor.add`: each element is added to the tensor's atomically."""
