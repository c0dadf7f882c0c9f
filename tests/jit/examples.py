"""Small functions in the kernel language. Each test makes a kernel of its own from them."""

import warploom as wl

FIXED = wl.Schedule().tile(i=256).warps(4)
"""A schedule that leaves nothing to be chosen from the sizes."""


def add(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor) -> None:
    for i in wl.parallel(a.shape[0]):
        c[i] = a[i] + b[i]


def affine(x: wl.Tensor, y: wl.Tensor, scale: float, shift: int = 0, bias: wl.Const = 0) -> None:
    for i in wl.parallel(x.shape[0]):
        y[i] = x[i] * scale + shift + bias


def row_sums(x: wl.Tensor, y: wl.Tensor) -> None:
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        y[m] = wl.sum(x[m, n], n)


def reverse(x: wl.Tensor, y: wl.Tensor) -> None:
    """Its second loop reads what other blocks wrote in the first, so the temporary stays."""
    doubled = wl.temporary((x.shape[0],), x.dtype)
    for i in wl.parallel(x.shape[0]):
        doubled[i] = 2 * x[i]
    for j in wl.parallel(y.shape[0]):
        y[j] = doubled[x.shape[0] - 1 - j]


def gemm(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor) -> None:
    for m, n in wl.parallel(a.shape[0], b.shape[1]):
        acc = wl.zeros((m, n), wl.float32)
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k)
        c[m, n] = acc
