"""Small programs, written op by op. Each op gets the location of the test's line that made it."""

import inspect
from contextlib import contextmanager

import numpy as np
import pytest

from warploom import emulator
from warploom.errors import EmulationError, Location
from warploom.ir import Axis, Block, Builder, Fact, Handle, Index, Program, Tensor, Tile, Value, ops
from warploom.ir.dtypes import DTYPES, int32, int64, uint64


def here(offset=0):
    """The calling test's line."""
    frame = inspect.currentframe()
    while "test_" not in frame.f_code.co_filename.rpartition("/")[2]:
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno + offset)


class Sketch(Builder):
    """A tile-level program, together with the arguments to run it on."""

    def __init__(self, masked=False, level="tiles"):
        self.program = Program("sketch", Block(), masked=masked, level=level)
        self.arguments = []
        super().__init__(self.program.body)

    def emit(self, op, *types):
        self.location = here()
        return super().emit(op, *types)

    def parameter(self, argument, type_, name):
        self.program.body.arguments += (Value(type_, name),)
        self.arguments.append(argument)
        return self.program.body.arguments[-1]

    def tensor(self, array, name="x"):
        facts = (Fact(),) * array.ndim
        return self.parameter(array, Tensor(DTYPES[array.dtype.name], facts, facts), name)

    def at(self, origin=0, **steps):
        origin = origin if isinstance(origin, Value) else self.constant(origin)
        return Index(origin, tuple(steps.items()))

    def load(self, tensor, indices, axes, **options):
        return self.value(ops.Load(tensor, tuple(indices), **options), Tile.of(tensor.dtype, axes))

    def store(self, tensor, indices, value, **options):
        self.emit(ops.Store(tensor, tuple(indices), value, **options))

    @contextmanager
    def loop(self, stop, step=1, axis=None, dtype=int64):
        bounds = [x if isinstance(x, Value) else self.constant(x, dtype) for x in (0, stop, step)]
        with self.inside(Block((Value(Tile(dtype)),))) as body:
            yield body.arguments[0]
        self.emit(ops.For(*bounds, (), body, axis))

    @contextmanager
    def launch(self, grid=1, **options):
        grid = self.constant(grid)
        with self.inside(Block((Value(Tile(int32)), Value(Tile(int32))))) as body:
            yield body.arguments
        self.emit(ops.Launch(grid, body, **options))

    def run(self, **options):
        emulator.run(self.program, self.arguments, **options)

    def fault(self, match):
        with pytest.raises(EmulationError, match=match) as caught:
            self.run()
        return caught.value


class Threads(Sketch):
    """A thread-level program. Its registers lie along one axis, `r`."""

    def __init__(self):
        super().__init__(masked=True, level="threads")

    def i32(self, number):
        return self.constant(number, int32)

    @contextmanager
    def kernel(self, warps=1, grid=1, shared_bytes=4096, **options):
        with self.launch(grid, warps=warps, shared_bytes=shared_bytes, **options) as (number, _):
            self.number = number
            self.thread = self.value(ops.ThreadId(), Tile(int32))
            self.base = self.value(ops.SharedBase(), Tile(int32))
            self.global_thread = self.add(self.mul(number, 32 * warps), self.thread)
            yield

    def shared(self, offset):
        return self.add(self.base, offset)

    def _rows(self, table):
        offset = self.cast(self.global_thread, int64)
        if table.ndim == 1:
            return offset
        return self.add(self.mul(offset, table.shape[1]), self.iota(Axis("r", table.shape[1])))

    def given(self, table):
        """Each thread's row of a table."""
        tensor, offset = self.tensor(np.ascontiguousarray(table), "table"), self._rows(table)
        return self.value(ops.LoadGlobal(tensor, offset), offset.tile.astype(tensor.dtype))

    def keep(self, value, threads=32):
        """The table in which each thread's registers will be, once the program has run."""
        table = np.zeros((threads, *value.tile.shape), value.dtype.numpy)
        self.emit(ops.StoreGlobal(self.tensor(table, "kept"), self._rows(table), value))
        return table

    def put(self, offset, value, **options):
        self.emit(ops.StoreShared(self.shared(offset), value, **options))

    def get(self, offset, dtype=int32):
        address = self.shared(offset)
        return self.value(ops.LoadShared(address), address.tile.astype(dtype))

    def only(self, thread):
        return self.when(self.equal(self.thread, thread))

    def warp(self, number):
        return self.when(self.equal(self.floordiv(self.thread, 32), number))

    def upload(self, image, threads=32, offset=0):
        """Make shared memory a copy of an array, with ordinary stores."""
        flat = image.reshape(threads, -1)
        places = offset + image.itemsize * np.arange(image.size, dtype=np.int32)
        self.put(self.given(places.reshape(flat.shape)), self.given(flat))

    def download(self, count, dtype, threads=32, offset=0):
        """The array that will hold `count` elements of shared memory."""
        places = offset + dtype.bytes * np.arange(count, dtype=np.int32).reshape(threads, -1)
        return self.keep(self.get(self.given(places), dtype), threads).reshape(-1)

    def tensor_map(self, array, box, swizzle=0):
        dimensions = tuple(reversed(range(array.ndim)))
        op = ops.TensorMap(self.tensor(array), dimensions, box, swizzle)
        return self.value(op, Handle("tensor_map"))

    def mbarriers(self, counts, offset, scope="block"):
        """Initialise mbarriers one after the other, for all threads to use."""
        with self.only(0):
            for number, count in enumerate(counts):
                self.emit(ops.MbarrierInit(self.shared(offset + 8 * number), count))
        self.emit(ops.Barrier(scope))
        return [self.shared(offset + 8 * number) for number in range(len(counts))]

    def descriptor(self, offset, leading, stride, swizzle):
        mode = {0: 0, 128: 1, 64: 2, 32: 3}[swizzle]
        start = self.cast(self.floordiv(self.shared(offset), 16), uint64)
        return self.add(start, leading // 16 << 16 | stride // 16 << 32 | mode << 62)

    def fence(self, *tiles):
        return self.emit(ops.WgmmaFence(tiles), *(tile.type for tile in tiles))


def registers(dtype, count):
    return Tile(dtype, (Axis("r", count),))


def permuted(image, swizzle):
    """Packed rows as a swizzle stores them: in line i of 128 bytes, chunk c moves to c ^ i."""
    lines = image.reshape(-1, 8, 16 // image.itemsize)
    period = max(swizzle // 16, 1)
    return np.stack([line[np.arange(8) ^ (i % period)] for i, line in enumerate(lines)]).ravel()


def aligned(shape, dtype):
    """An array of small random integers that starts on a 256-byte boundary."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    space = np.zeros(size + 256, np.uint8)
    array = space[-space.ctypes.data % 256 :][:size].view(dtype).reshape(shape)
    array[...] = np.random.default_rng(size).integers(1, 9, shape)
    return array
