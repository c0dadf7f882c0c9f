"""Launches leave nothing behind. `WARPLOOM_LAUNCHES=1000000 pytest -s` makes it a long run."""

import gc
import os
import sys
from pathlib import Path

import numpy as np

from warploom import kernels
from warploom.jit import compiler, plans

from ..runtime.stand_in import Place, TorchTensor

LAUNCHES = int(os.environ.get("WARPLOOM_LAUNCHES", "20000"))
PER_SHAPE = 50


class Unbacked(TorchTensor):
    """The stand-in driver never reads a tensor, so any address will do."""

    dtype, device = "torch.float16", Place("cuda", 0)

    def __init__(self, address, *shape):
        self.address, self.shape = address, shape

    def data_ptr(self):
        return self.address

    def stride(self):
        return (*self.shape[1:], 1)


def test_memory_is_flat_over_ever_new_addresses_floats_and_shapes(driver, streams, monkeypatch):
    if LAUNCHES < 2 * PER_SHAPE * plans.MOST_KEYS:  # Too few to fill the real caches.
        monkeypatch.setattr(plans, "MOST_KEYS", 8)
        monkeypatch.setattr(compiler, "MOST_CHOICES", 8)
    driver.close()  # Its log would grow.
    row = Unbacked(1 << 60, 64)

    def launch(number):
        rows, start = 100_000 + number // PER_SHAPE, (number + 1) << 34
        x, y = Unbacked(start, rows, 64), Unbacked(start + (1 << 33), rows, 64)
        if number % 2:
            kernels.layernorm(x, row, row, 1 / number, out=y)
        else:
            kernels.gemm(x, Unbacked(1 << 61, 64, 64), out=y)

    plans.forget_all()
    marks = []
    for quarter in np.array_split(range(LAUNCHES), 4):
        for number in quarter.tolist():
            launch(number)
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        marks.append((sys.getallocatedblocks(), pages * os.sysconf("SC_PAGE_SIZE")))
    plans.forget_all()
    print(f"\n{LAUNCHES:,} launches; blocks and resident bytes after each quarter: {marks}")
    (blocks, resident), (last_blocks, last_resident) = marks[1], marks[3]
    assert last_blocks - blocks < 1000
    assert last_resident - resident < 4 << 20
    assert driver["allocations"] == driver["events"] == 0
