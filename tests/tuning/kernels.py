"""Small kernels to tune."""

import math

import warploom as wl


def double(x: wl.Tensor, y: wl.Tensor) -> None:
    for i in wl.parallel(x.shape[0]):
        y[i] = 2 * x[i]


def increment(x: wl.Tensor, amount: float) -> None:
    for i in wl.parallel(x.shape[0]):
        x[i] = x[i] + amount


def tile_starts(y: wl.Tensor) -> None:
    """It gives each tile a place of its own, and so shows its tiling."""
    for i in wl.parallel(y.shape[0]):
        y[i.start] = 1


def searching(x: wl.Tensor, y: wl.Tensor, parts: float):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        best, found = wl.full(m, -wl.inf), wl.argmax(x[m, n] > 0, n)
        for k in wl.serial(math.ceil(x.shape[1] / parts)):
            top, here = wl.max(x[m, k], k), wl.argmax(x[m, k], k)
            best, found = wl.maximum(best, top), wl.where(top > best, here, found)
        y[m] = found


def with_numbers(x: wl.Tensor, y: wl.Tensor, power: float):
    for m in wl.parallel(x.shape[0]):
        place = wl.minimum(y[m], x.shape[1] - 1)
        y[m] = (x[m, place] ** power > x.shape[1]) + (place.astype(wl.uint64) < x.shape[0])
