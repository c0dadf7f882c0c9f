"""Draws a variant of attention, whose derivation has the most shortcuts to get wrong."""

from __future__ import annotations

import numpy as np

import warploom as wl

from .smooth_kernels import DrawnSource

_MASKS = "n <= m", "n < m", "n > m", "abs(m - n) < 3", "n <= m + count", "(n <= m) | (n < count)"
_MASKS += "(n <= m) & (n > m - count)", "m // 4 == n // 4", "n != m", "bias[m, n] > 0", "n < h + 1"
_SCORES = "{}", "{} * 0.3", "{} / (count + 1)", "2 * wl.tanh({} / 2)", "{} + bias[m, n]", "-{}"
_SCORES += "{} * gain[h]", "{} - abs(m - n) * gain[h]"
_WEIGHTS = "p", "p", "p", "wl.where(wl.random(3, 99 * m + n) > 0.3, p * 1.5, 0)", "p * bias[m, n]"
_RESULTS = "{}", "{}", "{} * gain[h]", "{} + q[h, m, 0]", "wl.tanh({})", "{} * 0.5", "{} * (m % 3)"


class AttentionKernel(DrawnSource):
    tensors, names = ("q", "k", "v", "bias", "gain", "out", "lse"), ["q", "k", "v", "bias", "gain"]

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.names = self.pick(self.names, self.names[:3], [self.pick(*self.names[:3])])
        self.sizes = {"h": self.pick(1, 2), "m": self.pick(1, 7, 10), "n": self.pick(3, 7, 13)}
        self.line("d, e = wl.whole(q.shape[2]), wl.whole(v.shape[2])")
        self.exp = self.pick("wl.exp({})", "wl.exp({})", "wl.exp2({})", "wl.exp2(({}) * 0.7)")
        self.weights, self.head = self.pick(*_WEIGHTS), self.pick("h", "h // 2")
        self.pick(self.textbook, self.online)()
        self.schedule = wl.Schedule()

    def scores(self) -> None:
        product = f"wl.dot(q[h, m, d], k[{self.head}, n, d], d)"
        self.line(f"s = {self.pick(*_SCORES).format(product)}")
        for _ in range(self.pick(0, 1, 1, 2)):
            forms = "s = wl.where({}, s, -wl.inf)", "s = wl.where(~({}), -wl.inf, s)"
            forms += "s += wl.where({}, 0, -wl.inf)", "s = wl.where({}, s, -1e9)"
            self.line(self.pick(*forms).format(self.pick(*_MASKS)))

    def finish(self, mean: str) -> None:
        self.line(f"out[h, m, e] = {self.pick(*_RESULTS).format(f'({mean})')}")
        if self.pick(False, False, True):
            self.line(f"lse[h, m] = {self.pick('shift + wl.log(safe)', 'shift', 'wl.log(safe)')}")

    def guard(self) -> None:
        if self.pick(False, False, True):
            self.line(f"total += {self.pick('1e-3', self.exp.format('gain[h] - shift'))}")
        self.line("safe = wl.where(total == 0, 1.0, total)")

    def textbook(self) -> None:
        self.line("n = wl.whole(k.shape[1])")
        with self.block("for h, m in wl.parallel(q.shape[0], q.shape[1])"):
            self.scores()
            self.line("top = wl.max(s, n)")
            shifts = "wl.where(top == -wl.inf, 0.0, top)", "wl.maximum(top, gain[h])"
            self.line(f"shift = {self.pick(*shifts, shifts[0])}")
            self.line(f"p = {self.exp.format('s - shift')}")
            self.line("total = wl.sum(p, n)")
            self.guard()
            is_early = self.pick(False, True)
            if is_early:
                self.line("p = p / safe")
            mixed = f"wl.dot({self.weights}, v[{self.head}, n, e], n)"
            self.finish(mixed if is_early else f"{mixed} / safe")

    def online(self) -> None:
        with self.block("for h, m in wl.parallel(q.shape[0], q.shape[1])"):
            self.line("acc, total = wl.zeros((h, m, e), wl.float64), wl.zeros((h, m), wl.float64)")
            self.line(f"shift = wl.full((h, m), {self.pick('-1e10', '0.0')}, wl.float64)")
            with self.block("for n in wl.serial(k.shape[1])"):
                self.scores()
                self.line("old, shift = shift, wl.maximum(shift, wl.max(s, n))")
                self.line(
                    f"p, shrink = {', '.join(map(self.exp.format, ('s - shift', 'old - shift')))}"
                )
                self.line("total = total * shrink + wl.sum(p, n)")
                self.line(f"acc = acc * shrink + wl.dot({self.weights}, v[{self.head}, n, e], n)")
            self.line("safe = wl.where(total == 0, 1.0, total)")
            self.finish(self.pick("acc / safe", "acc * (1 / safe)"))

    def arguments(self) -> list:
        data, (h, m, n) = np.random.default_rng(self.seed), self.sizes.values()
        shapes = (h, m, 4), (h, n, 4), (h, n, 3), (m, n), (h,), (h, m, 3), (h, m)
        return [*(data.normal(size=shape) for shape in shapes), int(data.choice([0, 2, 5]))]
