"""Mamba's selective scan (Gu and Dao, 2023), with time as the last axis.

Each channel `d` has a small state along `n`, with `h = exp(delta * A) * h + delta * B * u`. The
output is `C · h + D * u`. The states are never stored: they exist only as tiles on the chip.

Time is a `serial` axis, so one binary serves every length. The scan then covers one tile, and
`state` carries what the tiles before it came to. Its last value is what decoding goes on from.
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
def selective_scan(
    u: wl.Tensor,
    delta: wl.Tensor,
    A: wl.Tensor,
    B: wl.Tensor,
    C: wl.Tensor,
    D: wl.Tensor,
    last: wl.Tensor,
    y: wl.Tensor,
) -> None:
    n = wl.whole(A.shape[1])
    for b, d in wl.parallel(u.shape[0], u.shape[1]):
        state = 0.0
        for t in wl.serial(u.shape[2]):
            x, step = u[b, d, t].astype(wl.float32), delta[b, d, t].astype(wl.float32)
            maps = wl.exp(step * A[d, n]), step * x * B[b, n, t]
            decay, gain = wl.scan(then, maps, t, (1.0, 0.0))
            y[b, d, t] = wl.sum(C[b, n, t] * (decay * state + gain), n) + D[d] * x
            decay, gain = wl.reduce(then, maps, t, (1.0, 0.0))
            state = decay * state + gain
        last[b, d, n] = state


@selective_scan.inputs
def inputs(
    dtype: DTypeLike, batch: int = 2, channels: int = 12, time: int = 100, states: int = 16
) -> tuple[Host, ...]:
    u, delta, B, C = normal(dtype, *[(batch, channels, time)] * 2, *[(batch, states, time)] * 2)
    A, D = normal(np.float32, (channels, states), (channels,))
    last = np.zeros((batch, channels, states), np.float32)
    return u, (np.abs(delta) / 8).astype(dtype), -np.exp(A), B, C, D, last, np.zeros_like(u)


@selective_scan.reference
def reference(
    u: Host, delta: Host, A: Host, B: Host, C: Host, D: Host, last: Host, y: Host
) -> tuple[Host, Host]:
    u, delta, A, B, C, D = widened(u, delta, A, B, C, D)
    h, y = np.zeros(last.shape), D[:, None] * u
    for t in range(u.shape[2]):
        step = delta[:, :, t, None]
        h = np.exp(step * A) * h + step * u[:, :, t, None] * B[:, None, :, t]
        y[:, :, t] += (C[:, None, :, t] * h).sum(-1)
    return h, y
