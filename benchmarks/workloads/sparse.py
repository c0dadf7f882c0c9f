"""Sparse and ragged kernels, in which each iteration of a `wl.grid` has little to do."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

import warploom as wl
from benchmarks.workloads.cases import Work, case
from benchmarks.workloads.training import compiled, f32, into, randn, spmv_work


def even_lengths(device: str, n: int, mean: int) -> Tensor:
    return torch.randint(0, 2 * mean + 1, (n,), device=device)


def offsets_of(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0))


def random_matrix(lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A square CSR matrix's starts, columns and values, and the row of each entry."""
    starts, rows = offsets_of(lengths), torch.repeat_interleave(lengths)
    place, gap = torch.arange(len(rows), device=rows.device) - starts[rows], len(lengths)
    gaps = gap // lengths[rows]
    columns = place * gaps + torch.randint_like(rows, gap) % gaps
    return starts.int(), columns.int(), randn(rows.device.type, len(rows), dtype=f32), rows


@case(small=dict(n=300), web=dict(n=1 << 20))
def power_law_spmv(device: str, n: int) -> Work:
    """Rows have 12 entries on average, and the longest have tens of thousands."""
    lengths = (4 * (1 - torch.rand(n, device=device)) ** (-1 / 1.5)).clamp(max=n // 2).long()
    return spmv_work(*random_matrix(lengths))


@wl.kernel
def spmm_kernel(
    starts: wl.Tensor, columns: wl.Tensor, values: wl.Tensor, x: wl.Tensor, y: wl.Tensor
) -> None:
    d = wl.whole(x.shape[1])
    for row in wl.grid(y.shape[0]):
        acc = wl.zeros((d,))
        for j in wl.serial((starts[row], starts[row + 1])):
            acc += wl.dot(values[j], x[columns[j], d], j)
        y[row, d] = acc


@case(small=dict(n=300, width=4), features=dict(n=1 << 18, width=16))
def csr_spmm(device: str, n: int, width: int) -> Work:
    starts, columns, values, rows = random_matrix(even_lengths(device, n, 16))
    x = randn(device, n, width, dtype=f32)
    matrix = functools.cache(lambda: torch.sparse_csr_tensor(starts, columns, values, (n, n)))
    return Work(
        into(spmm_kernel, (starts, columns, values, x), [torch.empty_like(x)]),
        lambda: torch.zeros_like(x).index_add_(0, rows, values[:, None] * x[columns.long()]),
        {"cuSPARSE": lambda: matrix() @ x},
        tolerance=1e-4,
        bytes=8 * len(rows) + 4 * n + 2 * x.nbytes,
    )


@wl.kernel
def bag_kernel(table: wl.Tensor, ids: wl.Tensor, offsets: wl.Tensor, out: wl.Tensor) -> None:
    d = wl.whole(table.shape[1])
    for bag in wl.grid(out.shape[0]):
        first, last = offsets[bag], offsets[bag + 1]
        total = wl.zeros((d,))
        for i in range(first, last):
            total += table[ids[i], d]
        out[bag, d] = total / max(last - first, 1)


@case(small=dict(bags=300, rows=50, width=8), clicks=dict(bags=1 << 16, rows=1 << 20, width=64))
def embedding_bag(device: str, bags: int, rows: int, width: int) -> Work:
    offsets = offsets_of(even_lengths(device, bags, 12))
    table = randn(device, rows, width, dtype=f32)
    ids = torch.randint(rows, (int(offsets[-1]),), device=device)

    def mean() -> Tensor:
        return F.embedding_bag(ids, table, offsets, mode="mean", include_last_offset=True)

    return Work(
        into(bag_kernel, (table, ids, offsets), [table.new_empty(bags, width)]),
        mean,
        {"torch": mean},
        tolerance=1e-5,
        bytes=len(ids) * (8 + 4 * width) + bags * (8 + 4 * width),
    )


@wl.kernel
def segment_softmax_kernel(scores: wl.Tensor, offsets: wl.Tensor, out: wl.Tensor) -> None:
    for node in wl.grid(offsets.shape[0] - 1):
        edges = offsets[node], offsets[node + 1]
        top, total = -wl.inf, 0.0
        for e in wl.serial(edges):
            top = wl.maximum(top, wl.max(scores[e], e))  # type: ignore[assignment]
        for e in wl.serial(edges):
            total += wl.sum(wl.exp(scores[e] - top), e)  # type: ignore[assignment]
        for e in wl.serial(edges):
            out[e] = wl.exp(scores[e] - top) / total


@case(small=dict(nodes=300), graph=dict(nodes=1 << 20))
def segment_softmax(device: str, nodes: int) -> Work:
    """Over each node's edges, as in graph attention."""
    lengths = even_lengths(device, nodes, 14)
    offsets, owners = offsets_of(lengths), torch.repeat_interleave(lengths)
    scores = randn(device, len(owners), dtype=f32)

    def formula(scores: Tensor, owners: Tensor) -> Tensor:
        tops = scores.new_full((nodes,), -torch.inf).scatter_reduce(0, owners, scores, "amax")
        weights = (scores - tops[owners]).exp()
        return weights / scores.new_zeros(nodes).index_add(0, owners, weights)[owners]

    return Work(
        into(segment_softmax_kernel, (scores, offsets), [torch.empty_like(scores)]),
        lambda: formula(scores, owners),
        {"torch": lambda: formula(scores, owners), "compile": compiled(formula, scores, owners)},
        tolerance=1e-5,
        bytes=2 * scores.nbytes + offsets.nbytes,
    )


@wl.kernel
def search_kernel(edges: wl.Tensor, x: wl.Tensor, places: wl.Tensor) -> None:
    for i in wl.grid(x.shape[0]):
        low, high = 0, edges.shape[0]
        while low < high:
            middle = (low + high) // 2
            if edges[middle] < x[i]:
                low = middle + 1
            else:
                high = middle
        places[i] = low


@case(small=dict(n=300, buckets=37), quantiles=dict(n=1 << 22, buckets=1000))
def binary_search(device: str, n: int, buckets: int) -> Work:
    edges, x = randn(device, buckets, dtype=f32).sort().values, randn(device, n, dtype=f32)
    return Work(
        into(search_kernel, (edges, x), [torch.empty_like(x, dtype=torch.int32)]),
        lambda: torch.searchsorted(edges, x),
        {"torch": lambda: torch.searchsorted(edges, x, out_int32=True)},
        tolerance=0,
        bytes=8 * n + edges.nbytes,
    )
