"""Draws a float64 kernel whose statements nest freely, for its gradient to be checked.

A row `m` has three variables: `s` is a number, `p` lies along `n`, and `v` lies along `k`.
"""

from __future__ import annotations

import linecache
import random
from contextlib import contextmanager

import numpy as np

import warploom as wl

_SHAPES = {"x": "mn", "w": "n", "u": "m", "a": "nk", "b": "mk", "y": "mn", "r": "m", "c": "n"}
_UNARY = "wl.sin({})", "wl.tanh({})", "wl.sigmoid({})", "(-{})", "wl.exp(wl.cos({}))", "({} / 3)"
_BINARY = "({} + {})", "({} - {})", "({} * {})", "({} * {})", "({} / (2 + wl.sin({})))"
_THEN = "lambda f, g: (f[0] * g[0], g[0] * f[1] + g[1])"


class DrawnSource:
    """A kernel that takes some `tensors` and a `count`. `names` are to get gradients."""

    def __init__(self, seed: int) -> None:
        self.seed, self.random, self.lines, self.depth = seed, random.Random(seed), [], 1

    def pick(self, *choices):
        return self.random.choice(choices)

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def block(self, header: str):
        self.line(header + ":")
        self.depth += 1
        yield
        self.depth -= 1

    def source(self) -> str:
        parameters = "".join(f"{name}: wl.Tensor, " for name in self.tensors)
        return "\n".join([f"def drawn({parameters}count: int):", *self.lines, ""])

    def __str__(self) -> str:
        count = self.arguments()[-1]
        return f"seed {self.seed}: {self.sizes}, count {count}, {self.schedule}\n{self.source()}"

    def kernel(self) -> wl.Kernel:
        file, source, namespace = f"<smooth-{self.seed}>", self.source(), {"wl": wl}
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        exec(compile(source, file, "exec"), namespace)
        return wl.kernel(namespace["drawn"])


class SmoothKernel(DrawnSource):
    tensors, names = (*_SHAPES, "ids"), [*"xwuab"]

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.sizes = {"m": self.pick(1, 3, 6), "n": self.pick(2, 5, 8, 19), "k": self.pick(1, 3, 4)}
        self.counters = []
        self.line("n, k = wl.whole(x.shape[1]), wl.whole(a.shape[1])")
        self.line("t = wl.temporary(x.shape, wl.float64, fill=0.5)")
        self.written = {"t"}
        for _ in range(self.pick(1, 1, 2)):
            self.rows()
        tiles = {"m": self.pick(1, 2, 4, 16)} if self.pick(0, 1) else {}
        self.schedule = wl.Schedule().tile(**tiles).warps(self.pick(1, 2, 4, 4))
        self.schedule = self.schedule.persistent(self.pick(False, False, True))

    # Expressions. They have `m`, and one more axis or none.

    def index(self) -> str:
        return self.pick("0", "1", "count", "ids[m]", *self.counters * 3)

    def leaf(self, axis: str, carried: bool) -> str:
        if axis == "k":
            loads = ["b[m, k]", f"(a[{self.index()}, k] * u[m])", "b[m - 1, k]"]
            return self.pick(*loads, *["v"] * 3 * carried)
        if not axis:
            own = [f"{x}[m, {self.index()}]" for x in sorted(self.written) if carried]
            return self.pick("u[m]", f"x[m, {self.index()}]", "u[ids[m]]", *own, *"sss" * carried)
        place = self.pick(axis, axis, axis, f"{axis} - 1", f"{axis} // 2")
        loads = [f"x[m, {place}]", f"(w[{place}] * u[m])", f"wl.dot(b[m, k], a[{place}, k], k)"]
        loads += [f"wl.load(x, (ids[m], {axis}), fill=0.25)", f"x[m, {axis}]"]
        if axis == "n":
            loads += ["p", "p", "p", "wl.dot(v, a[n, k], k)"]
        return self.pick(*loads, *(f"{x}[m, {axis}]" for x in sorted(self.written)))

    def term(self, axis: str = "", carried: bool = True, depth: int = 2) -> str:
        kind = self.pick("leaf", "unary", "binary", "binary", "where") if depth else "leaf"
        if kind == "leaf":
            return self.leaf(axis, carried)
        first = self.term(axis, carried, depth - 1)
        if kind == "unary":
            return self.pick(*_UNARY).format(first)
        second = self.term(self.pick(axis, ""), carried, depth - 1)
        if kind == "where":
            return f"wl.where({self.condition(axis)}, {first}, {self.pick(second, '0.5')})"
        return self.pick(*_BINARY).format(*self.random.sample([first, second], 2))

    def condition(self, axis: str) -> str:
        if axis:
            return self.pick(f"{axis} <= m", f"{axis} != {self.index()}", f"w[{axis} + 0] > 0")
        return self.pick("u[m] > 0", f"x[m, {self.index()}] < 0.3", f"{self.index()} % 2 == 0")

    # Statements

    def rows(self) -> None:
        self.is_grid = self.pick(False, True)
        with self.block(f"for m in wl.{'grid' if self.is_grid else 'parallel'}(x.shape[0])"):
            self.line("s, p, v = u[m], x[m, n], b[m, k]")
            self.statements(2)
            self.line("r[m] = s * wl.sum(wl.sin(v), k)")
            self.line(f"y[m, n] {self.pick('=', '+=') if 'y' in self.written else '='} p")
            self.written.add("y")

    def statements(self, nesting: int) -> None:
        kinds = [self.assign, self.assign, self.along, self.along, self.write, self.walk]
        kinds += [self.steps, self.steps, self.branch] * bool(nesting)
        for _ in range(self.pick(1, 2, 3)):
            self.pick(*kinds)(nesting - 1)

    def assign(self, nesting: int) -> None:
        name, axis = self.pick(("s", ""), ("p", "n"), ("v", "k"))
        forms = "{0} = wl.sin({1})", "{0} += wl.sin({1})", "{0} = {0} * wl.cos({1})"
        self.line(self.pick(*forms).format(name, self.term(axis)))

    def along(self, nesting: int) -> None:
        self.line(f"e = wl.sin({self.term('n')}) + w[n]")
        weights = "e = wl.exp(e - wl.max(e, n))"
        pairs = f"{_THEN}, (wl.cos(p), e), n, (1.0, 0.0)"
        choices = [
            [f"s += wl.{self.pick('sum', 'max', 'min')}(e, n) / 4"],
            ["v += wl.dot(e, a[n, k], n) / 4"],
            [weights, "p += e / wl.sum(e, n)"],
            [weights, "v = wl.dot(e / wl.sum(e, n), a[n, k], n) - v"],
            ["s = wl.max(e, n)", weights, "s += wl.log(wl.sum(e, n))"],
            [f"p = wl.cumsum(e, n, {self.pick(False, True)}) / 4"],
            [f"p = wl.scan({pairs}, {self.pick(False, True)})[1]"],
            [f"s += wl.reduce({pairs})[1]"],
            ["p += wl.sort(e, n)[0]"],
            [f"s += wl.take(e, n, {self.pick(self.index(), 'wl.argmax(x[m, n], n)')})"],
            [f"p += wl.take(e, n, {self.pick('n ^ 1', 'n - 1', 'n // 2', 'n + ids[m]')})"],
        ]
        for line in self.pick(*choices):
            self.line(line)

    def write(self, nesting: int) -> None:
        name, term = self.pick(*sorted(self.written)), f"wl.sin({self.term('n')})"
        choices = [
            f"{name}[m, n] = {term}",
            f"{name}[m, n] += {term}",
            f"wl.store({name}, (m, n), {term}, where={self.condition('n')})",
            f"{name}[m, {self.index()}] {self.pick('=', '+=')} wl.sin({self.term()})",
            f"c[n] += {term}" if self.is_grid else f"c[n] += wl.sum({term}, m)",
            f"c[ids[m]] += {self.term()}",
        ]
        self.line(self.pick(*choices))

    def walk(self, nesting: int) -> None:
        extents = ["x.shape[1]", "x.shape[1]", "(1, count)", *self.counters]
        extent = self.pick(*extents, *["(ids[m], ids[m] + 3)", "ids[m]"] * self.is_grid)
        backwards = self.pick(False, False, True)
        with self.block(f"for j in {'reversed' * backwards}(wl.serial({extent}))"):
            self.line(f"part = wl.sin({self.term('j', carried=False)}) + w[j + 0]")
            scan = f"t[m, j + 0] = wl.sin(s + wl.cumsum(part, j, {backwards}))"
            choices = [
                ["s += wl.sum(part, j) / 4"],
                ["s = wl.maximum(s, wl.max(part, j))"],
                ["v += wl.dot(part, a[j + 0, k], j) / 4"],
                ["t[m, j + 0] = part * s"],
                [scan, "s += wl.sum(part, j)"],
            ]
            for line in self.pick(*choices):
                self.line(line)

    def steps(self, nesting: int) -> None:
        bounds = ["2", "count", "1, 6, 2", "count, 0, -1", *self.counters]
        bounds, name = self.pick(*bounds, *["ids[m]"] * self.is_grid), f"i{len(self.counters)}"
        with self.block(f"for {name} in range({bounds})"):
            self.counters.append(name)
            self.statements(nesting)
            self.counters.pop()

    def branch(self, nesting: int) -> None:
        uniform = f"{self.pick('count', *self.counters)} % 2 == 1"
        with self.block(f"if {self.condition('') if self.is_grid else uniform}"):
            self.statements(nesting)
        if self.pick(False, True):
            with self.block("else"):
                self.statements(nesting)

    def arguments(self) -> list:
        data = np.random.default_rng(self.seed)
        floats = [data.normal(size=[self.sizes[x] for x in axes]) for axes in _SHAPES.values()]
        return [*floats, data.integers(-1, 5, self.sizes["m"]), int(data.choice([0, 1, 2, 3, 3]))]
