"""Kernels without dots: windows, all pairs, permutations and short axes, with no schedule."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import warploom as wl
from benchmarks.harness import Call
from benchmarks.workloads.cases import Work, case
from benchmarks.workloads.training import compiled, f32, into, randn


def beside_torch(
    kernel: wl.Kernel,
    formula: Callable[..., Any],
    inputs: Sequence[Tensor],
    out: Tensor,
    tolerance: float = 1e-2,
    **peers: Call,
) -> Work:
    """A kernel that reads its inputs and writes its output once, against a formula for it."""
    return Work(
        into(kernel, inputs, [out]),
        lambda: formula(*(x.float() if x.is_floating_point() else x for x in inputs)),
        {"torch": lambda: formula(*inputs), "compile": compiled(formula, *inputs), **peers},
        tolerance=tolerance,
        bytes=sum(x.nbytes for x in (*inputs, out)),
    )


# Windows


@wl.kernel
def heat_kernel(u: wl.Tensor, out: wl.Tensor) -> None:
    for z, y, x in wl.parallel(*u.shape):
        around = u[z - 1, y, x] + u[z + 1, y, x] + u[z, y - 1, x] + u[z, y + 1, x]
        out[z, y, x] = 0.4 * u[z, y, x] + 0.1 * (around + u[z, y, x - 1] + u[z, y, x + 1])


@case(small=dict(shape=(5, 9, 12)), cube=dict(shape=(384, 384, 384)))
def heat_3d(device: str, shape: tuple[int, ...]) -> Work:
    def formula(u: Tensor) -> Tensor:
        p, c = F.pad(u, (1,) * 6), slice(1, -1)
        around = p[:-2, c, c] + p[2:, c, c] + p[c, :-2, c] + p[c, 2:, c]
        return 0.4 * u + 0.1 * (around + p[c, c, :-2] + p[c, c, 2:])

    u = randn(device, *shape, dtype=f32)
    return beside_torch(heat_kernel, formula, [u], torch.empty_like(u), 1e-5)


@wl.kernel
def blur_kernel(image: wl.Tensor, taps: wl.Tensor, out: wl.Tensor) -> None:
    for y, x in wl.parallel(*image.shape):
        acc = wl.zeros((y, x))
        for i in range(5):
            for j in range(5):
                acc += image[y + i - 2, x + j - 2] * taps[i, j]
        out[y, x] = acc


@case(small=dict(h=11, w=20), photo=dict(h=8192, w=8192))
def blur_5x5(device: str, h: int, w: int) -> Work:
    def formula(image: Tensor, taps: Tensor) -> Tensor:
        p, pairs = F.pad(image, (2,) * 4), itertools.product(range(5), repeat=2)
        return sum((p[i : i + h, j : j + w] * taps[i, j] for i, j in pairs), image.new_zeros(()))

    image, taps = randn(device, h, w, dtype=f32), randn(device, 5, 5, dtype=f32)
    return beside_torch(blur_kernel, formula, [image, taps], torch.empty_like(image), 1e-5)


@wl.kernel
def depthwise_kernel(x: wl.Tensor, taps: wl.Tensor, y: wl.Tensor) -> None:
    for n, h, w, c in wl.parallel(*x.shape):
        acc = wl.zeros((n, h, w, c))
        for i in tuple(range(3)):
            for j in tuple(range(3)):
                acc += x[n, h + i - 1, w + j - 1, c].astype(wl.float32) * taps[i, j, c]
        y[n, h, w, c] = acc


@case(small=dict(n=2, side=7, c=16), mobile=dict(n=128, side=56, c=192))
def depthwise_3x3(device: str, n: int, side: int, c: int) -> Work:
    def formula(x: Tensor, taps: Tensor) -> Tensor:
        weights = taps.permute(2, 0, 1)[:, None]
        return F.conv2d(x.permute(0, 3, 1, 2), weights, padding=1, groups=c).permute(0, 2, 3, 1)

    x, taps = randn(device, n, side, side, c), randn(device, 3, 3, c)
    return beside_torch(depthwise_kernel, formula, [x, taps], torch.empty_like(x))


@wl.kernel
def pool_kernel(x: wl.Tensor, y: wl.Tensor) -> None:
    for n, h, w, c in wl.parallel(*y.shape):
        best = wl.full((n, h, w, c), -wl.inf, x.dtype)
        for i in tuple(range(3)):
            for j in tuple(range(3)):
                seen = wl.load(x, (n, 2 * h + i - 1, 2 * w + j - 1, c), fill=-wl.inf)
                best = wl.maximum(best, seen)
        y[n, h, w, c] = best


@case(small=dict(n=2, side=10, c=16), resnet=dict(n=128, side=112, c=64))
def max_pool(device: str, n: int, side: int, c: int) -> Work:
    def formula(x: Tensor) -> Tensor:
        return F.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1)

    x = randn(device, n, side, side, c)
    return beside_torch(pool_kernel, formula, [x], x.new_empty(n, side // 2, side // 2, c), 0)


# All pairs


@wl.kernel
def nearest_kernel(points: wl.Tensor, others: wl.Tensor, distances: wl.Tensor) -> None:
    """Half of a chamfer distance."""
    c = wl.whole(points.shape[1])
    for i in wl.parallel(points.shape[0]):
        least = wl.full((i,), wl.inf)
        for j in wl.serial(others.shape[0]):
            gap = points[i, c] - others[j, c]
            least = wl.minimum(least, wl.min(wl.sum(gap * gap, c), j))
        distances[i] = least


@case(small=dict(m=37, n=70), clouds=dict(m=32768, n=16384))
def nearest_point(device: str, m: int, n: int) -> Work:
    def formula(points: Tensor, others: Tensor) -> Tensor:
        gaps = [points[:, None, c] - others[None, :, c] for c in range(3)]
        return (gaps[0] * gaps[0] + gaps[1] * gaps[1] + gaps[2] * gaps[2]).amin(1)

    points, others = randn(device, m, 3, dtype=f32), randn(device, n, 3, dtype=f32)
    return Work(
        into(nearest_kernel, (points, others), [points.new_empty(m)]),
        lambda: torch.cat([formula(part, others) for part in points.split(1024)]),
        {"compile": compiled(formula, points, others)},
        tolerance=1e-5,
        bytes=16 * m + 12 * n,
        flops=9 * m * n,
    )


# Permutations


@wl.kernel
def channels_last_kernel(x: wl.Tensor, y: wl.Tensor) -> None:
    for n, c, h, w in wl.parallel(*x.shape):
        y[n, h, w, c] = x[n, c, h, w]


@case(
    small=dict(n=2, c=3, side=10),
    features=dict(n=64, c=256, side=56),
    rgb=dict(n=512, c=3, side=224),
)
def channels_last(device: str, n: int, c: int, side: int) -> Work:
    def formula(x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).contiguous()

    x = randn(device, n, c, side, side)
    return beside_torch(channels_last_kernel, formula, [x], x.new_empty(n, side, side, c), 0)


@wl.kernel
def normalise_kernel(pixels: wl.Tensor, mean: wl.Tensor, scale: wl.Tensor, y: wl.Tensor) -> None:
    """Decoded pictures become a network's input."""
    c = wl.whole(3)
    for n, h, w in wl.parallel(*pixels.shape[:3]):
        y[n, c, h, w] = (pixels[n, h, w, c].astype(wl.float32) - mean[c]) * scale[c]


@case(small=dict(n=2, side=16), imagenet=dict(n=512, side=224))
def normalise_images(device: str, n: int, side: int) -> Work:
    def formula(pixels: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        return ((pixels - mean) * scale).permute(0, 3, 1, 2).bfloat16().contiguous()

    pixels = torch.randint(256, (n, side, side, 3), device=device, dtype=torch.uint8)
    inputs = [pixels, *(randn(device, 3, dtype=f32) for _ in range(2))]
    return beside_torch(normalise_kernel, formula, inputs, randn(device, n, 3, side, side))


@wl.kernel
def split_heads_kernel(x: wl.Tensor, y: wl.Tensor) -> None:
    for b, t, h, d in wl.parallel(*x.shape):
        y[b, h, t, d] = x[b, t, h, d]


@case(small=dict(b=2, t=9, h=3, d=16), llama=dict(b=8, t=4096, h=32, d=64))
def split_heads(device: str, b: int, t: int, h: int, d: int) -> Work:
    def formula(x: Tensor) -> Tensor:
        return x.transpose(1, 2).contiguous()

    x = randn(device, b, t, h, d)
    return beside_torch(split_heads_kernel, formula, [x], x.new_empty(b, h, t, d), 0)


# Reductions of short and middle axes


@wl.kernel
def class_softmax_kernel(x: wl.Tensor, y: wl.Tensor) -> None:
    c = wl.whole(x.shape[1])
    for n, p in wl.parallel(x.shape[0], x.shape[2]):
        scores = x[n, c, p].astype(wl.float32)
        weights = wl.exp(scores - wl.max(scores, c))
        y[n, c, p] = weights / wl.sum(weights, c)


@case(
    small=dict(n=2, c=21, pixels=40),
    classes=dict(n=16, c=21, pixels=512 * 512),
    channels=dict(n=64, c=512, pixels=4096),
)
def middle_softmax(device: str, n: int, c: int, pixels: int) -> Work:
    x = randn(device, n, c, pixels)
    return beside_torch(class_softmax_kernel, lambda x: x.softmax(1), [x], torch.empty_like(x))


@wl.kernel
def combine_kernel(x: wl.Tensor, weights: wl.Tensor, y: wl.Tensor) -> None:
    """The weighted sum of what each token's experts give."""
    e = wl.whole(x.shape[1])
    for t, d in wl.parallel(*y.shape):
        y[t, d] = wl.sum(x[t, e, d] * weights[t, e], e)


@case(small=dict(t=5, e=6, d=24), top6=dict(t=8192, e=6, d=4096))
def combine_experts(device: str, t: int, e: int, d: int) -> Work:
    def formula(x: Tensor, weights: Tensor) -> Tensor:
        return (x * weights[..., None]).sum(1).to(x.dtype)

    x, weights = randn(device, t, e, d), randn(device, t, e, dtype=f32)
    return beside_torch(combine_kernel, formula, [x, weights], x.new_empty(t, d))


# Narrow outputs and gathered rows


@wl.kernel
def quantise_kernel(x: wl.Tensor, scales: wl.Tensor, y: wl.Tensor) -> None:
    for m, n in wl.parallel(*x.shape):
        y[m, n] = wl.clamp(wl.round(x[m, n] * scales[n]), -127, 127)


@case(small=dict(m=5, n=48), channels=dict(m=16384, n=8192))
def quantise_int8(device: str, m: int, n: int) -> Work:
    def formula(x: Tensor, scales: Tensor) -> Tensor:
        return (x * scales).round().clamp(-127, 127).to(torch.int8)

    x, scales = randn(device, m, n), 40 * randn(device, n, dtype=f32)
    return beside_torch(quantise_kernel, formula, [x, scales], x.to(torch.int8), 0)


@wl.kernel
def move_rows_kernel(x: wl.Tensor, sources: wl.Tensor, places: wl.Tensor, y: wl.Tensor) -> None:
    for i, d in wl.parallel(*x.shape):
        y[places[i], d] = x[sources[i], d]


@case(small=dict(rows=19, d=24), short=dict(rows=2**20, d=64))
def move_rows(device: str, rows: int, d: int) -> Work:
    def formula(x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        return torch.empty_like(x).index_copy_(0, places, x[sources])

    x, orders = randn(device, rows, d), [torch.randperm(rows, device=device) for _ in range(2)]
    return beside_torch(move_rows_kernel, formula, [x, *orders], torch.empty_like(x), 0)
