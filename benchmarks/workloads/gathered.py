"""Products whose operands are gathered, written the natural way and with no schedule."""

import torch
import torch.nn.functional as F
from torch import Tensor

import warploom as wl
from benchmarks.workloads.cases import Work, case
from benchmarks.workloads.training import into, randn


@wl.kernel
def conv2d_relu_kernel(
    x: wl.Tensor,
    w: wl.Tensor,
    bias: wl.Tensor,
    y: wl.Tensor,
    stride: int,
    dilation: int,
    padding: int,
) -> None:
    """Channels come last in `x`, `w` and `y`."""
    batch, height, width, filters = y.shape
    for p, f in wl.parallel(batch * height * width, filters):
        b, row, column = p // (height * width), p // width % height, p % width
        acc = wl.zeros((p, f))
        for r in range(w.shape[1]):
            for s in range(w.shape[2]):
                i, j = (
                    row * stride + r * dilation - padding,
                    column * stride + s * dilation - padding,
                )
                for c in wl.serial(x.shape[3]):
                    acc += wl.dot(x[b, i, j, c], w[f, r, s, c], c)
        y[b, row, column, f] = wl.maximum(acc + bias[f], 0)


@case(
    small=dict(b=2, side=7, c=16, f=32, stride=2, dilation=1),
    strided=dict(b=128, side=28, c=256, f=512, stride=2, dilation=1),
    dilated=dict(b=8, side=65, c=512, f=256, stride=1, dilation=2),
    narrow=dict(b=128, side=56, c=64, f=64, stride=1, dilation=1),
)
def conv2d_relu(device: str, b: int, side: int, c: int, f: int, stride: int, dilation: int) -> Work:
    x, w, bias = randn(device, b, side, side, c), randn(device, f, 3, 3, c), randn(device, f)
    y = x.new_empty(b, *[(side - 1) // stride + 1] * 2, f)

    def convolve(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        x, w = x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2)
        return F.conv2d(x, w, bias, stride, dilation, dilation).relu_().permute(0, 2, 3, 1)

    return Work(
        into(conv2d_relu_kernel, (x, w, bias), [y], stride, dilation, dilation),
        lambda: convolve(x.float(), w.float(), bias.float()),
        {"cuDNN": lambda: convolve(x, w, bias)},
        bytes=x.nbytes + w.nbytes + y.nbytes,
        flops=18 * y.numel() * c,
    )


@wl.kernel
def conv3d_kernel(x: wl.Tensor, w: wl.Tensor, y: wl.Tensor) -> None:
    batch, depth, height, width, channels = x.shape
    for p, f in wl.parallel(batch * depth * height * width, w.shape[0]):
        b, frame = p // (depth * height * width), p // (height * width) % depth
        row, column = p // width % height, p % width
        acc = wl.zeros((p, f))
        for tap in range(27):
            t, r, s = tap // 9, tap // 3 % 3, tap % 3
            for c in wl.serial(channels):
                pixels = x[b, frame + t - 1, row + r - 1, column + s - 1, c]
                acc += wl.dot(pixels, w[f, t, r, s, c], c)
        y[b, frame, row, column, f] = acc


@case(small=dict(b=1, frames=3, side=4, c=16), video=dict(b=4, frames=16, side=28, c=256))
def conv3d(device: str, b: int, frames: int, side: int, c: int) -> Work:
    x, w = randn(device, b, frames, side, side, c), randn(device, c, 3, 3, 3, c)

    def convolve(x: Tensor, w: Tensor) -> Tensor:
        return F.conv3d(x.movedim(4, 1), w.movedim(4, 1), padding=1).movedim(1, 4)

    return Work(
        into(conv3d_kernel, (x, w), [torch.empty_like(x)]),
        lambda: convolve(x.float(), w.float()),
        {"cuDNN": lambda: convolve(x, w)},
        bytes=2 * x.nbytes + w.nbytes,
        flops=54 * x.numel() * c,
    )


@wl.kernel
def strided_conv1d_kernel(x: wl.Tensor, w: wl.Tensor, y: wl.Tensor) -> None:
    for b in wl.grid(x.shape[0]):
        for t, f in wl.parallel(y.shape[1], y.shape[2]):
            acc = wl.zeros((t, f))
            for r in range(3):
                for c in wl.serial(x.shape[2]):
                    acc += wl.dot(x[b, 2 * t + r - 1, c], w[f, r, c], c)
            y[b, t, f] = acc


@case(small=dict(b=2, length=20, c=16), whisper=dict(b=16, length=3000, c=1280))
def strided_conv1d(device: str, b: int, length: int, c: int) -> Work:
    x, w = randn(device, b, length, c), randn(device, c, 3, c)
    y = x.new_empty(b, length // 2, c)

    def convolve(x: Tensor, w: Tensor) -> Tensor:
        x, w = x[:, None].permute(0, 3, 1, 2), w[:, None].permute(0, 3, 1, 2)
        return F.conv2d(x, w, stride=(1, 2), padding=(0, 1))[:, :, 0].transpose(1, 2)

    return Work(
        into(strided_conv1d_kernel, (x, w), [y]),
        lambda: convolve(x.float(), w.float()),
        {"cuDNN": lambda: convolve(x, w)},
        bytes=x.nbytes + w.nbytes + y.nbytes,
        flops=6 * y.numel() * c,
    )


@wl.kernel
def sampled_logits_kernel(x: wl.Tensor, w: wl.Tensor, words: wl.Tensor, out: wl.Tensor) -> None:
    for m, n in wl.parallel(x.shape[0], words.shape[0]):
        acc = wl.zeros((m, n))
        for k in wl.serial(x.shape[1]):
            acc += wl.dot(x[m, k], w[words[n], k], k)
        out[m, n] = acc


@case(
    small=dict(tokens=24, vocabulary=100, sampled=32, k=64),
    train=dict(tokens=2048, vocabulary=128256, sampled=8192, k=2048),
)
def sampled_logits(device: str, tokens: int, vocabulary: int, sampled: int, k: int) -> Work:
    x, w = randn(device, tokens, k), randn(device, vocabulary, k)
    words, out = torch.randperm(vocabulary, device=device)[:sampled], x.new_empty(tokens, sampled)
    return Work(
        into(sampled_logits_kernel, (x, w, words), [out]),
        lambda: x.float() @ w[words].float().T,
        {"PyTorch": lambda: x @ w.index_select(0, words).T},
        bytes=x.nbytes + sampled * w[0].nbytes + out.nbytes,
        flops=2 * out.numel() * k,
    )
