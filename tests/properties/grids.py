"""Draws a `grid` whose iterations part ways, twice over: as a kernel, and as plain Python.

All values are integers, so the results must match exactly.
"""

from __future__ import annotations

import linecache
import random

import numpy as np

import warploom as wl

WIDTH, ENTRIES, MOST_STORES = 3, 90, 12
_PARAMETERS = "starts", "data", "table", "out", "spread", "counts"


class _Memory:
    """An array that reads 0 outside, as a tensor does."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __getitem__(self, index):
        return self.array[index] if 0 <= index < len(self.array) else 0 * self.array[0]


class DrawnGrid:
    def __init__(self, seed: int) -> None:
        self.seed, self.random = seed, random.Random(seed)
        self.rows, self.heads = self.pick(1, 5, 8, 11), self.pick(1, 1, 3)
        self.lines: list[tuple[str, str]] = []
        self.names, self.stores, self.count = ["row", "head", "a", "b"], 0, 0
        self.line(2, "a, b, seen = row, head, 0")
        self.line(2, "v = wl.zeros((d,), wl.int64)", f"v = np.zeros({WIDTH}, np.int64)")
        self.block(2, 3)
        self.walk(2, 0)
        last = "= v + 3 * a + b + 100 * seen"
        self.line(2, f"out[row, head, 0, d] {last}", f"out[row, head, 0] {last}")

    def pick(self, *choices):
        return self.random.choice(choices)

    def line(self, depth: int, kernel: str, python: str | None = None) -> None:
        self.lines.append(("    " * depth + kernel, "    " * depth + (python or kernel)))

    def scalar(self) -> str:
        x, y = self.pick(*self.names), self.pick(*self.names)
        return self.pick(x, f"data[{x}]", f"({x} + {y}) % 7", f"data[data[{x}] + {y}]", "2")

    def bounds(self) -> str:
        x = self.scalar()
        own = "starts[row], starts[row + 1]"
        return self.pick(own, own, own, f"0, {x} % 9", f"{x}, {x} + 3", "1, 4", f"{x} % 5 - 2, 6")

    def block(self, depth: int, nesting: int) -> None:
        kinds = [self.assign, self.assign, self.write]
        kinds += [self.branch, self.counted, self.halving, self.walk, self.walk] * bool(nesting)
        for _ in range(self.pick(1, 2, 2, 3) if nesting > 1 else 1):
            self.pick(*kinds)(depth, nesting - 1)

    def assign(self, depth: int, nesting: int) -> None:
        x, name = self.scalar(), self.pick("a", "b")
        choices = [
            [f"{name} = ({name} * 3 + {x}) % 23"],
            [f"v = (2 * v + table[{x}, d]) % 19", f"v = (2 * v + table[{x}]) % 19"],
            [f"{name} = wl.max(v, d) - {x}", f"{name} = v.max() - {x}"],
        ]
        self.line(depth, *self.pick(*choices))

    def write(self, depth: int, nesting: int) -> None:
        x, self.stores = self.scalar(), self.stores % (MOST_STORES - 1) + 1
        place = f"row, head, {self.stores}"
        choices = [
            [f"counts[{self.pick('0', 'head', f'{x} % 4')}] += {self.scalar()}"],
            [f"out[{place}, d] = v + {x}", f"out[{place}] = v + {x}"],
            [f"a = out[{place.replace(str(self.stores), '1')}, 2] % 11"],
        ]
        self.line(depth, *self.pick(*choices))

    def branch(self, depth: int, nesting: int) -> None:
        self.line(depth, f"if {self.scalar()} < {self.pick(self.scalar(), 'data[3]', '4')}:")
        self.block(depth + 1, nesting)
        if self.pick(True, False):
            both_store = self.pick(True, False)
            self.lines += [("    " * (depth + 1) + "out[row, head, 2, 1] = a",) * 2] * both_store
            self.line(depth, "else:")
            self.block(depth + 1, nesting)
            self.lines += [("    " * (depth + 1) + "out[row, head, 2, 1] = b",) * 2] * both_store

    def inner(self, name: str, depth: int, nesting: int) -> None:
        self.names.append(name)
        self.block(depth + 1, nesting)
        self.names.pop()

    def fresh(self, prefix: str) -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def counted(self, depth: int, nesting: int) -> None:
        name, x, only_sums = self.fresh("i"), self.scalar(), self.pick(False, False, True)
        bounds = self.pick(f"{x} % 6", f"{x}, {x} + 7, 1 + row % 3", f"{x} % 5, 0, -2", "2")
        self.line(depth, f"for {name} in range({self.bounds() if only_sums else bounds}):")
        if not only_sums:
            self.inner(name, depth, nesting)
        else:
            self.line(depth + 1, f"seen += data[data[{name}]] + row")

    def halving(self, depth: int, nesting: int) -> None:
        name = self.fresh("n")
        self.line(depth, f"{name} = {self.scalar()} % 8")
        self.line(depth, f"while {name} > 0{self.pick('', f' and data[{name} + row] != 3')}:")
        self.inner(name, depth, nesting)
        self.line(depth + 1, f"{name} //= 2")

    def walk(self, depth: int, nesting: int) -> None:
        """A serial loop. Python takes its positions one by one."""
        j, bounds, x = (
            self.pick("j", "k") if nesting else "j",
            self.bounds(),
            self.pick("row", "head", "1"),
        )
        loop = self.pick("wl.serial(({}))", "wl.serial(({}))", "reversed(wl.serial(({})))")
        self.line(depth, f"for {j} in {loop.format(bounds)}:", f"for {j} in range({bounds}):")
        term = self.pick(f"data[{j}]", f"(data[data[{j}]] + {x})", f"({j} + data[{j} + 1])")
        choices = [
            [f"a += wl.sum({term}, {j})", f"a += {term}"],
            [f"b = wl.maximum(b, wl.max({term}, {j}))", f"b = max(b, {term})"],
            [f"v += wl.sum(table[{term}, d], {j})", f"v = v + table[{term}]"],
            [f"counts[{term} % 4] += 1"],
            [
                f"wl.store(spread, (row, head, {j}), {term})",
                f"keep(spread[row, head], {j}, {term})",
            ],
        ]
        self.line(depth + 1, f"seen += wl.sum(data[{j}], {j})", f"seen += data[{j}]")
        for choice in self.random.sample(choices, self.pick(1, 2)):
            is_guarded = self.pick(False, False, True)
            if is_guarded:
                self.line(depth + 1, f"if {x} % 3 != 1:")
            self.line(depth + 1 + is_guarded, *choice)

    def source(self) -> str:
        parameters = ", ".join(f"{name}: wl.Tensor" for name in _PARAMETERS)
        head = f"def drawn({parameters}):\n    d = wl.whole({WIDTH})\n"
        head += "    for row, head in wl.grid(out.shape[0], out.shape[1]):\n"
        return head + "".join(line + "\n" for line, _ in self.lines)

    def kernel(self) -> wl.Kernel:
        file, source, namespace = f"<grid-{self.seed}>", self.source(), {"wl": wl}
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        exec(compile(source, file, "exec"), namespace)
        tiles = self.pick({}, *({"j": size} for size in (1, 2, 4, 5, 16)))
        schedule = wl.Schedule().tile(row=self.pick(2, 3, 8, 32), **tiles).warps(self.pick(1, 2, 4))
        schedule = schedule.tile(head=self.pick(1, 2, 4)).persistent(self.pick(False, False, True))
        return wl.kernel(namespace["drawn"]).with_schedule(schedule)

    def arguments(self) -> list[np.ndarray]:
        data = np.random.default_rng(self.seed)
        lengths = data.choice([0, 1, 2, 3, 6, 7, 40], self.rows)
        return [
            (np.cumsum([0, *lengths]) - data.choice([0, 0, 2])).astype(np.int32),
            data.integers(-1, 9, ENTRIES),
            data.integers(0, 9, (7, WIDTH)),
            np.zeros((self.rows, self.heads, MOST_STORES, WIDTH), np.int64),
            np.zeros((self.rows, self.heads, ENTRIES), np.int64),
            np.zeros(4, np.int64),
        ]

    def expected(self) -> list[np.ndarray]:
        def keep(row: np.ndarray, place: int, value: int) -> None:
            row[place : place + 1 if place >= 0 else 0] = value

        arguments = self.arguments()
        names = dict(zip(_PARAMETERS, [*map(_Memory, arguments[:3]), *arguments[3:]], strict=True))
        head = f"for row in range({self.rows}):\n    for head in range({self.heads}):\n"
        exec(head + "\n".join(line for _, line in self.lines), names | {"np": np, "keep": keep})
        return arguments
