"""Thread-level ops that every GPU has. Each says what one thread does with its own registers.

A memory op moves a whole tile of registers, with one instruction for each element of its address
tile. With a `vector` of (axis, width), each instruction moves `width` neighbouring registers along
that axis from or to contiguous memory that is aligned to their size, and the address and the mask
have `width` times fewer positions along the axis. Masks and addresses broadcast by axis name.
Global offsets are int64 elements from the tensor's first, and shared addresses are int32 bytes.
A bool takes one byte of memory.
"""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from warploom.ir.core import (
    Effect,
    MaskValue,
    Op,
    ScalarValue,
    TensorValue,
    TileValue,
    VariableValue,
)
from warploom.ir.dtypes import uint32
from warploom.ir.layout import Pattern, expand
from warploom.ir.ops.memory import AtomicFunction, Order, Vector, adds_narrow_floats
from warploom.ir.ops.values import Combiner

STATE = Effect.STATE
ShuffleMode = Literal["index", "xor", "up"]


class ThreadId(Op, name="thread_id", returns="scalar", level="threads"):
    """The thread's int32 number within its block."""


class SharedBase(Op, name="shared_base", returns="scalar", level="threads"):
    """The address of the block's shared memory: a multiple of 1024, and not 0."""


class BaseAddress(Op, name="base_address", returns="scalar", level="threads"):
    """The int64 address of a tensor's first element. Only the device knows it."""

    tensor: TensorValue


class Pause(Op, name="pause", effects=STATE, level="threads"):
    """Idles for about so long, as between two polls."""

    nanoseconds: int = 50


class Pick(Op, name="pick", returns="tile", level="threads"):
    """Registers under new names, which costs no instruction.

    With the registers of all `sources` numbered in one row, the result's are those at `start`
    plus the integers of `pattern`.
    """

    sources: tuple[TileValue, ...]
    pattern: Pattern
    start: int = 0

    @property
    def numbers(self) -> NDArray[np.int64]:
        return self.start + expand(self.pattern)

    def check(self) -> str | None:
        count, reach = 1, [self.start, self.start]
        for size, stride in self.pattern:
            count *= size
            reach[stride > 0] += (size - 1) * stride
        available = sum(source.tile.elements for source in self.sources)
        if count != self.result.tile.elements or reach[0] < 0 or reach[1] >= available:
            return f"the pattern does not pick {self.result.type} from {available} registers"
        same = all(source.dtype == self.result.dtype for source in self.sources)
        return None if same else "it cannot change the dtype"


class Repack(Op, name="repack", returns="tile", level="threads"):
    """The bytes that some registers would be in memory, as u32 words, or the reverse."""

    tile: TileValue

    def check(self) -> str | None:
        kinds = self.tile.tile, self.result.tile
        dtypes = {kind.dtype for kind in kinds}
        if uint32 not in dtypes or any(x.kind == "bool" or x.bytes > uint32.bytes for x in dtypes):
            return "one side must be u32, and the other numbers that are no wider"
        same = len({kind.elements * kind.dtype.bytes for kind in kinds}) == 1
        return None if same else "it cannot change the number of bytes"


class Shuffle(Op, name="shuffle", returns="tile", effects=STATE, level="threads"):
    """Another lane's tile, of any dtype. All lanes of the warp take part.

    The other is lane number `lane` (int32), this lane's number XOR `lane`, or the lane that many
    below this one, where there is one, and else this lane.
    """

    mode: ShuffleMode
    tile: TileValue
    lane: ScalarValue


class Variable(Op, name="variable", returns="variable", effects=STATE, level="threads"):
    """A scalar register that `set` can change."""

    initial: ScalarValue


class Get(Op, name="get", returns="scalar", effects=STATE, level="threads"):
    """A variable's value."""

    variable: VariableValue


class Set(Op, name="set", effects=STATE, level="threads"):
    """Changes a variable's value."""

    variable: VariableValue
    value: ScalarValue


class LoadGlobal(Op, name="load_global", returns="tile", effects=Effect.READ, level="threads"):
    """Masked registers get `fill`, which broadcasts to the result, or else 0."""

    tensor: TensorValue
    offset: TileValue
    mask: MaskValue | None = None
    fill: TileValue | None = None
    vector: Vector | None = None
    constant: bool = False
    """Nothing writes this memory during the launch, so the read-only path may serve it."""


class StoreGlobal(Op, name="store_global", effects=Effect.WRITE, level="threads"):
    """Registers to global memory."""

    tensor: TensorValue
    offset: TileValue
    value: TileValue
    mask: MaskValue | None = None
    vector: Vector | None = None


class AtomicGlobal(
    Op, name="atomic_global", returns="tile", effects=Effect.READ | Effect.WRITE, level="threads"
):
    """`atomic` for each register of the result, with the whole device as its scope."""

    tensor: TensorValue
    offset: TileValue
    function: AtomicFunction
    value: TileValue | None = None
    expected: TileValue | None = None
    mask: MaskValue | None = None
    order: Order = "relaxed"
    vector: Vector | None = None
    """Only for adding floats of up to 32 bits. Each element is still an atomic of its own."""

    def check(self) -> str | None:
        if self.vector and not adds_narrow_floats(self.function, self.result.dtype):
            return "only the sum of floats of up to 32 bits takes vectors"
        return None


class LoadShared(Op, name="load_shared", returns="tile", effects=STATE, level="threads"):
    """Registers from shared memory."""

    address: TileValue
    vector: Vector | None = None


class StoreShared(Op, name="store_shared", effects=STATE, level="threads"):
    """Registers to the shared memory of this block, or of the block of rank `block` (int32).

    With an `mbarrier` too it is `st.async`: whole words, which count towards that block's bytes.
    """

    address: TileValue
    value: TileValue
    mask: MaskValue | None = None
    vector: Vector | None = None
    block: ScalarValue | None = None
    mbarrier: ScalarValue | None = None

    def check(self) -> str | None:
        unfit = self.mbarrier and (not self.block or self.value.dtype.bytes < 4)
        return "with an mbarrier it needs a block and whole words" if unfit else None


class AtomicShared(Op, name="atomic_shared", effects=STATE, level="threads"):
    """Atomically combines each register into the block's shared memory."""

    address: TileValue
    combiner: Combiner
    value: TileValue
