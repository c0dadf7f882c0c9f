"""Kernels whose calls have all that a manifest can hold."""

import numpy as np

import warploom as wl


@wl.kernel
def größe(
    x: wl.Tensor, y: wl.Tensor, empty: wl.Tensor, a: float, low: float, n: int, f: wl.Const
) -> None:
    """Launches in a loop of the host's, through a temporary."""
    copy = wl.temporary(x.shape, wl.float32)
    for step in range(n):
        for i in wl.parallel(x.shape[0]):
            copy[i] = wl.maximum(f(x[i]) * (a * a), low) + wl.load(empty, i + 0)
        for i in wl.parallel(x.shape[0]):
            y[i] = copy[x.shape[0] - 1 - i] + step


@größe.inputs
def overlapping(dtype):
    """`x` is reversed and off its alignment, and `y` lies between its elements."""
    memory = np.linspace(-1, 1, 2001).astype(dtype)
    return memory[:0:-2], memory[1::2], memory[:0], 0.7, -np.inf, 2, wl.abs


@wl.kernel
def double(x: wl.Tensor, y: wl.Tensor) -> None:
    for i in wl.parallel(x.shape[0]):
        y[i] = 2 * x[i]


@double.inputs
def specs(dtype):
    return wl.spec(1 << 34, dtype), wl.spec(1 << 34, dtype)


@wl.kernel
def chatty(x: wl.Tensor, y: wl.Tensor) -> None:
    for i in wl.parallel(x.shape[0]):
        print(f"{{größe}} {x[i]}", x[i] > 1, (-x[i]).astype(wl.int8))
        assert x[i] < 2, f"{x[i]} is too large"
        y[i] = x[i]


@chatty.inputs
def some_numbers(dtype, n=3):
    return np.arange(n).astype(dtype) + 0.5, np.zeros(n, dtype)


@wl.kernel
def added_products(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor) -> None:
    """TMA adds the tiles, so its map of `c` must be of float32."""
    k = wl.whole(a.shape[1])
    for m, n in wl.parallel(*c.shape):
        wl.atomic_add(c, (m, n), wl.dot(a[m, k], b[k, n], k))


@added_products.inputs
def squares(dtype):
    a, b, c = np.random.default_rng(0).standard_normal((3, 128, 128))
    return a.astype(dtype), b.astype(dtype), c.astype(np.float32)


@wl.kernel
def shifted_product(x: wl.Tensor, w: wl.Tensor, y: wl.Tensor) -> None:
    """The rows of `x` are pixels, which TMA fetches in im2col mode."""
    _, height, width, _ = x.shape
    for p, f in wl.parallel(*y.shape):
        acc = wl.zeros((p, f))
        for c in wl.serial(x.shape[3]):
            pixels = x[p // (height * width), p // width % height - 1, 2 * (p % width), c]
            acc += wl.dot(pixels, w[f, c], c)
        y[p, f] = acc


@shifted_product.inputs
def images(dtype):
    return np.ones((2, 4, 8, 64), dtype), np.ones((64, 64), dtype), np.ones((64, 64), dtype)
