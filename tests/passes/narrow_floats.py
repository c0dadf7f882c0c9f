"""Kernels on fp8, fp4 and packed integers, each with its data and its answer."""

import ml_dtypes
import numpy as np

import warploom as wl

from .harness import BF16, Case, integers, normal, wide

E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
SHORT = 2.0**-10
"""The error of 128 terms in a short accumulator, over the greatest result."""


@wl.kernel
def copy(x: wl.Tensor, y: wl.Tensor):
    for i in wl.parallel(x.shape[0]):
        y[i] = x[i]


@wl.kernel
def product(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor, precision: wl.Const):
    for m, n in wl.parallel(a.shape[0], b.shape[1]):
        acc = wl.zeros((m, n))
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k, precision)
        c[m, n] = acc


def product_case(m, n, k, orders="CF", dtypes=(E4M3, E4M3), precision="full"):
    a, b = normal(m, k, dtype=dtypes[0]), normal(k, n, 1, dtype=dtypes[1])[..., 0]
    a, b = (np.array(x, order=order) for x, order in zip((a, b), orders, strict=True))
    arguments = a, b, np.zeros((m, n), np.float32), precision
    tolerance = SHORT if precision == "full" else 8 * SHORT
    return Case(product, arguments, {2: wide(a) @ wide(b)}, tolerance=tolerance)


@wl.kernel
def block_scaled(a: wl.Tensor, b: wl.Tensor, sa: wl.Tensor, sb: wl.Tensor, c: wl.Tensor):
    k = wl.whole(a.shape[1] // sa.shape[1])
    for m, n in wl.parallel(a.shape[0], b.shape[0]):
        acc = wl.zeros((m, n))
        for g in range(sa.shape[1]):
            at = k.stop * g + k
            acc += wl.dot(a[m, at], b[n, at], k) * (sa[m, g] * sb[n // 128, g])
        c[m, n] = acc


def block_scaled_case(m, n, blocks, dtype=E4M3, block=128):
    a, b = ((4 * normal(rows, block * blocks)).astype(dtype) for rows in (m, n))
    sa, sb = normal(m, blocks), normal(-(-n // 128), blocks)
    right = (wide(a) * sa.repeat(block, 1)) @ (wide(b) * sb.repeat(128, 0)[:n].repeat(block, 1)).T
    arguments = a, b, sa, sb, np.zeros((m, n), np.float32)
    return Case(block_scaled, arguments, {4: right}, tolerance=SHORT)


@wl.kernel
def chained(q: wl.Tensor, k: wl.Tensor, v: wl.Tensor, out: wl.Tensor):
    d, e = wl.whole(q.shape[1]), wl.whole(v.shape[1])
    for m in wl.parallel(q.shape[0]):
        acc = wl.zeros((m, e))
        for n in wl.serial(k.shape[0]):
            acc += wl.dot(wl.dot(q[m, d], k[n, d], d).astype(q.dtype), v[n, e], n)
        out[m, e] = acc


def chained_case(m, n, dtype=E4M3, order="F"):
    """The first product is exact, so that it rounds one way."""
    q, k = (integers(5, m, 64) - 2).astype(dtype), (integers(5, n, 64) - 2).astype(E4M3)
    v = np.array(normal(n, 64, dtype=E4M3), order=order)
    right = wide((wide(q) @ wide(k).T).astype(dtype)) @ wide(v)
    return Case(chained, (q, k, v, np.zeros((m, 64), np.float32)), {3: right}, tolerance=SHORT)


@wl.kernel
def packed_product(x: wl.Tensor, w: wl.Tensor, zeros: wl.Tensor, c: wl.Tensor, unpack: wl.Const):
    for m, n in wl.parallel(x.shape[0], w.shape[0]):
        acc = wl.zeros((m, n))
        for k in wl.serial(x.shape[1]):
            acc += wl.dot(x[m, k], unpack(w, n, k, zeros[k // 128, n], x.dtype), k)
        c[m, n] = acc


def nibble(w, n, k, first=0):
    return wl.where(k % 2 == first, w[n, k // 2] & 15, w[n, k // 2] >> 4)


FP4 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
PACKINGS = {
    "low first": (lambda w, n, k, z, t: nibble(w, n, k).astype(t) - 8, lambda q, z: q - 8),
    "high first": (
        lambda w, n, k, z, t: nibble(w, n, k, 1).astype(t) - 8,
        lambda q, z: q[:, np.arange(q.shape[1]) ^ 1] - 8,
    ),
    "by shifts": (
        lambda w, n, k, z, t: ((w[n, k // 2] >> 4 * (k & 1) & 15) - 8).astype(t),
        lambda q, z: q - 8,
    ),
    "signed": (
        lambda w, n, k, z, t: (
            w[n, k // 2].bitcast(wl.int8) << wl.where(k % 2 == 0, 4, 0).astype(wl.int8) >> 4
        ).astype(t),
        lambda q, z: (q ^ 8) - 8,
    ),
    "zero points": (
        lambda w, n, k, z, t: (nibble(w, n, k).astype(wl.int32) - (z & 15)).astype(t),
        lambda q, z: q - z,
    ),
    "float zero points": (
        lambda w, n, k, z, t: nibble(w, n, k).astype(t) - z.astype(t),
        lambda q, z: q - z,
    ),
    "in words": (
        lambda w, n, k, z, t: ((w[n, k // 8] >> (4 * (k % 8)).astype(wl.int32) & 15) - 8).astype(t),
        lambda q, z: q - 8,
    ),
    "by way of float32": (
        lambda w, n, k, z, t: (nibble(w, n, k).astype(wl.float32) - 8).astype(t),
        lambda q, z: q - 8,
    ),
    "zero points in float32": (
        lambda w, n, k, z, t: (nibble(w, n, k).astype(wl.int32) - z).astype(wl.float32).astype(t),
        lambda q, z: q - z,
    ),
    "fp4": (
        lambda w, n, k, z, t: nibble(w, n, k).bitcast(wl.float4_e2m1fn).astype(t),
        lambda q, z: FP4[q],
    ),
}


@wl.kernel
def grouped_product(x: wl.Tensor, w: wl.Tensor, scales: wl.Tensor, c: wl.Tensor, group: wl.Const):
    for m, n in wl.parallel(x.shape[0], w.shape[0]):
        acc = wl.zeros((m, n))
        for k in wl.serial(x.shape[1]):
            scale = scales[n, k // group].astype(x.dtype)
            acc += wl.dot(x[m, k], (nibble(w, n, k).astype(x.dtype) - 8) * scale, k)
        c[m, n] = acc


def grouped_case(m, n, k, group, dtype, order):
    x, w = normal(m, k, dtype=BF16), integers(256, n, k // 2, dtype=np.uint8)
    scales = integers(9, n, -(-k // group)).astype(dtype, order=order)
    q = np.stack([w & 15, w >> 4], -1).reshape(n, k).astype(int)
    right = wide(x) @ ((q - 8) * wide(scales).repeat(group, 1)[:, :k]).T
    return Case(grouped_product, (x, w, scales, np.zeros((m, n), np.float32), group), {3: right})


GROUPS = [(32, BF16, "F"), (64, BF16, "C"), (32, np.float32, "F"), (16, E4M3, "C")]


def packed_case(packing, m, n, k, dtype=BF16):
    x, w = normal(m, k, dtype=dtype), integers(256, n, k // 2, dtype=np.uint8)
    zeros, (unpack, meaning) = integers(16, k // 128, n, dtype=np.uint8), PACKINGS[packing]
    q = np.stack([w & 15, w >> 4], -1).reshape(n, k).astype(int)
    right = wide(x) @ meaning(q, zeros.T.repeat(128, 1).astype(int)).T
    w = w.view(np.int32) if packing == "in words" else w
    return Case(packed_product, (x, w, zeros, np.zeros((m, n), np.float32), unpack), {3: right})
