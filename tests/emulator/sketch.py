"""Small programs, written op by op. Each op gets the location of the test's line that made it."""

import inspect
from contextlib import contextmanager

import numpy as np
import pytest

from warploom import emulator
from warploom.errors import EmulationError, Location
from warploom.ir import Axis, Block, Builder, Fact, Index, Program, Tensor, Tile, Value, ops
from warploom.ir.dtypes import DTYPES, int32, int64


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
