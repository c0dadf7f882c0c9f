"""Kernels whose neighbours in memory are not neighbours along an axis: pairs and scattered rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

import warploom as wl
from benchmarks.workloads.cases import Work, case
from benchmarks.workloads.training import compiled, f32, into, randn


@wl.kernel
def complex_product(x: wl.Tensor, y: wl.Tensor, z: wl.Tensor) -> None:
    for n in wl.parallel(z.shape[0]):
        a, b, c, d = x[n, 0], x[n, 1], y[n, 0], y[n, 1]
        z[n, 0] = a * c - b * d
        z[n, 1] = a * d + b * c


@case(small=dict(n=300), spectra=dict(n=2**24))
def complex_multiply(device: str, n: int) -> Work:
    x, y = (randn(device, n, 2, dtype=f32) for _ in range(2))

    def plain() -> Tensor:
        return torch.view_as_real(torch.view_as_complex(x) * torch.view_as_complex(y))

    ours = into(complex_product, (x, y), [torch.empty_like(x)])
    return Work(ours, plain, {"torch": plain}, tolerance=1e-6, bytes=3 * x.nbytes)


@wl.kernel
def swiglu_of_pairs(x: wl.Tensor, y: wl.Tensor) -> None:
    for t, d in wl.parallel(*y.shape):
        gate, up = x[t, 2 * d].astype(wl.float32), x[t, 2 * d + 1].astype(wl.float32)
        y[t, d] = gate / (1 + wl.exp(-gate)) * up


@case(small=dict(tokens=5, width=72), experts=dict(tokens=16384, width=2880))
def interleaved_swiglu(device: str, tokens: int, width: int) -> Work:
    x = randn(device, tokens, 2 * width)

    def plain(x: Tensor) -> Tensor:
        return F.silu(x[:, ::2]) * x[:, 1::2]

    return Work(
        into(swiglu_of_pairs, (x,), [x.new_empty(tokens, width)]),
        lambda: plain(x.float()),
        {"torch": lambda: plain(x), "compile": compiled(plain, x)},
        bytes=3 * x.nbytes // 2,
    )


@wl.kernel
def sum_rows_by_id(g: wl.Tensor, ids: wl.Tensor, table: wl.Tensor) -> None:
    for v, d in wl.parallel(*table.shape):
        table[v, d] = 0
    for i, d in wl.parallel(*g.shape):
        table[ids[i], d] += g[i, d]


@case(small=dict(tokens=40, rows=9, width=24), tokens=dict(tokens=65536, rows=8192, width=1024))
def scatter_rows(device: str, tokens: int, rows: int, width: int) -> Work:
    g, ids = randn(device, tokens, width), torch.randint(rows, (tokens,), device=device)

    def plain(g: Tensor, ids: Tensor) -> Tensor:
        return torch.zeros(rows, width, device=device).index_add_(0, ids, g.float())

    table = torch.empty(rows, width, device=device)
    return Work(
        into(sum_rows_by_id, (g, ids), [table]),
        lambda: plain(g, ids),
        {"torch": lambda: plain(g, ids), "compile": compiled(plain, g, ids)},
        tolerance=1e-5,
        bytes=g.nbytes + 2 * table.nbytes,
    )
