"""A gated linear recurrence, `h = exp(g) * h + x`, as in HGRN and Griffin.

Each step is the map `h → a*h + x`, and two such maps in a row make one. So the recurrence is a
scan of the pairs `(a, x)`, and need not take its steps one at a time. With a large batch, each
block walks a few channels through time. With a small one, the compiler gives each tile of time to
a block of its own.
"""

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal, widened

Pair = tuple[wl.Tile, wl.Tile]


def then(first: Pair, second: Pair) -> Pair:
    (a, x), (b, y) = first, second
    return a * b, b * x + y


@wl.kernel
def gated_recurrence(x: wl.Tensor, g: wl.Tensor, h: wl.Tensor) -> None:
    t = wl.whole(x.shape[1])
    for b, c in wl.parallel(x.shape[0], x.shape[2]):
        decay = wl.exp(g[b, t, c].astype(wl.float32))
        _, h[b, t, c] = wl.scan(then, (decay, x[b, t, c]), t, (1.0, 0.0))


@gated_recurrence.inputs
def inputs(
    dtype: DTypeLike, batch: int = 2, time: int = 300, channels: int = 40
) -> tuple[Host, ...]:
    x, gate = normal(dtype, *[(batch, time, channels)] * 2)
    return x, (-np.abs(gate) / 8).astype(dtype), np.zeros_like(x)


@gated_recurrence.reference
def reference(x: Host, g: Host, h: Host) -> Host:
    h, g = widened(x, g)
    for t in range(1, x.shape[1]):
        h[:, t] += np.exp(g[:, t]) * h[:, t - 1]
    return h
