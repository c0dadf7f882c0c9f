"""Draws kernels of several parallel loops that read and overwrite one another's results.

Each loop has a twin in NumPy. The data are integers, so results must match bit for bit.
"""

from __future__ import annotations

import linecache
import random
from itertools import count

import numpy as np

import warploom as wl

TENSORS = "abc"
WRITES = (*["{x}"] * 4, "{x} + 3", "{x} - 2", "{n} - 1 - {x}", "2 * {x}", "{x} + t", "p[{x}]")
"""No two positions share an element."""
READS = (*WRITES, "{x} - 1", "{x} + 1", "{x} + 9", "{x} + k", "3 * {x} - k", "{x} // 2", "w", "s")
"""`k` counts a short `range`, `w` is a whole axis, and `s` a serial one."""
SUMMED = {"k": 3, "w": 4, "s": 11}
MODULUS = 1009


class DependentLoops:
    def __init__(self, seed: int) -> None:
        self.seed, self.chance, self.numbers = seed, random.Random(seed), count(1)
        self.sizes = {"rows": self.pick(5, 8, 13), "columns": self.pick(1, 8, 12, 21)}
        self.sizes["rounds"] = self.pick(0, 1, 2, 3, 3, 3)
        self.plain = self.pick(0.4, 0.7, 0.9)
        """How many of the indices are regular. One that is not makes a whole loop wait."""
        self.lines, self.twin = ["t = 0"], ["t = 0"]
        self.block(0)

    def pick(self, *options):
        return self.chance.choice(options)

    def block(self, depth: int) -> None:
        for _ in range(self.pick(1, 2, 2, 3) if depth else self.pick(2, 3)):
            if depth < 2 and self.chance.random() < (0.5, 0.2)[depth]:
                heads = ["for t in range(rounds):"] * 4 + ["if rounds > 1:"]
                if depth:
                    heads = ["for _ in range(2):"] * 2 + ["if rounds > 2:", "if t != 1:"]
                head = "    " * depth + self.pick(*heads)
                self.lines.append(head)
                self.twin.append(head)
                self.block(depth + 1)
                for lines in () if depth else (self.lines, self.twin):
                    lines.append("t = 0")
            else:
                self.loop("    " * depth)

    def index(self, forms: tuple[str, ...], transposed: bool) -> str:
        if self.chance.random() < self.plain:
            forms = tuple(x for x in forms if "{x}" in x and "p[" not in x and "t" not in x)
        axes = [("i", "rows"), ("j", "columns")][:: -1 if transposed else 1]
        return ", ".join(self.pick(*forms).format(x=x, n=n) for x, n in axes)

    def loop(self, indent: str) -> None:
        target, *others = self.chance.sample(TENSORS, 3)
        place = self.index(WRITES, self.chance.random() < 0.15)
        reads = [
            (self.pick(*others), self.index(READS, self.chance.random() < 0.15))
            for _ in range(self.pick(0, 1, 1, 2, 3))
        ]
        reads += [(target, place)] * self.pick(0, 0, 1)
        extents = self.pick(*["rows, columns"] * 6, "rows - t, columns", "(2, rows), columns")
        first = f"total = i + 3 * j + t + {next(self.numbers) * 17}"
        own, twin = [first], [f"i, j = grid({extents})", first]
        for tensor, index in reads:
            summed = [x for x in SUMMED if x in index.replace(",", " ").split()]
            term = f"{tensor}[{index}]"
            for axis in (x for x in summed if x != "k"):
                term = f"wl.sum({term}, {axis})"
            heads = {"k": "for k in range(3):", "s": "for s in wl.serial(11):"}
            own += nested([heads[x] for x in summed if x in heads], f"total = total + {term}")
            heads = [f"for {x} in range({SUMMED[x]}):" for x in summed]
            twin += nested(heads, f"total = total + load({tensor}, {index})")
        own.append(f"{target}[{place}] = (total % {MODULUS}).astype(wl.int32)")
        twin.append(f"store({target}, total % {MODULUS}, {place})")
        self.lines += [indent + f"for i, j in wl.parallel({extents}):"]
        self.lines += [indent + "    " + line for line in own]
        self.twin += [indent + line for line in twin]

    def source(self) -> str:
        head = "def drawn(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor, p: wl.Tensor, rows: int, "
        lines = [head + "columns: int, rounds: int):", "w = wl.whole(4)", *self.lines]
        return "\n    ".join(lines) + "\n"

    def kernel(self) -> wl.Kernel:
        file, source, namespace = f"<loops-{self.seed}>", self.source(), {"wl": wl}
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        exec(compile(source, file, "exec"), namespace)
        pick = random.Random(self.seed).choice
        tiles = {"i": pick([1, 2, 3, 4]), "j": pick([4, 5, 8, 32])}
        tiles |= {"s": pick([4, 16])} if "serial" in source else {}
        schedule = wl.Schedule().persistent(dynamic=pick([False] * 7 + [True]))
        schedule = schedule.tile(**tiles).warps(pick([1, 2]))
        return wl.kernel(namespace["drawn"]).with_schedule(schedule)

    def arguments(self) -> list:
        data, side = np.random.default_rng(self.seed), max(self.sizes.values()) + 1
        tensors = [data.integers(0, MODULUS, (side, side), np.int32) for _ in TENSORS]
        return [*tensors, data.permutation(side), *self.sizes.values()]

    def expected(self) -> list[np.ndarray]:
        names = dict(zip([*TENSORS, "p", *self.sizes], self.arguments(), strict=True))
        exec("\n".join(self.twin), {"grid": grid, "load": load, "store": store}, names)
        return [names[tensor] for tensor in TENSORS]


def nested(heads: list[str], statement: str) -> list[str]:
    return ["    " * depth + line for depth, line in enumerate([*heads, statement])]


def grid(*extents) -> list[np.ndarray]:
    ranges = (np.arange(*np.atleast_1d(extent)) for extent in extents)
    return np.meshgrid(*ranges, indexing="ij")


def inside(tensor: np.ndarray, *indices) -> np.ndarray:
    return np.logical_and(*((x >= 0) & (x < len(tensor)) for x in indices))


def load(tensor: np.ndarray, row, column) -> np.ndarray:
    return inside(tensor, row, column) * tensor[row % len(tensor), column % len(tensor)]


def store(tensor: np.ndarray, values: np.ndarray, row, column) -> None:
    live = inside(tensor, row, column)
    tensor[row[live], column[live]] = values[live]
