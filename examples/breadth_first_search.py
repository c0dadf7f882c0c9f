"""Breadth-first search from a queue: blocks take vertices and push their neighbours.

The graph is in CSR form: vertex `v` has edges to `targets[offsets[v]:offsets[v + 1]]`. Nothing
waits for a level to end, so a vertex may first be reached by a longer path. `atomic_min` then
corrects its depth, and it is pushed again.

A long, thin graph is bound by the latency of one hop. So a tile of vertices looks at a tile of
edges at once, and pushes all that it found together.
"""

import numpy as np

import warploom as wl
from warploom.kernels.samples import Host

UNREACHED = 2**31 - 1


@wl.kernel
def breadth_first_search(
    offsets: wl.Tensor, targets: wl.Tensor, source: int, depths: wl.Tensor
) -> None:
    todo = wl.queue(targets.shape[0] + 1, wl.int32)
    for v in wl.parallel(depths.shape[0]):
        depths[v] = wl.where(v == source, 0, UNREACHED)
        todo.push(wl.index(v), where=v == source)
    for i, vertex in wl.drain(todo):
        first = offsets[vertex]
        degree, depth = offsets[vertex + 1] - first, wl.atomic_load(depths, vertex) + 1
        for j in wl.serial(wl.max(degree, i)):
            real = j < degree
            neighbour = wl.load(targets, first + j, where=real)
            known = wl.atomic_min(depths, neighbour, depth, where=real)
            todo.push(neighbour, where=real & (depth < known))


@breadth_first_search.inputs
def inputs(vertices: int = 300, edges: int = 900, source: int = 0) -> tuple[Host, Host, int, Host]:
    starts, targets = np.random.default_rng(0).integers(0, vertices, (2, edges), np.int32)
    offsets = np.searchsorted(np.sort(starts), np.arange(vertices + 1)).astype(np.int32)
    return offsets, targets, source, np.zeros(vertices, np.int32)


@breadth_first_search.reference
def reference(offsets: Host, targets: Host, source: int, depths: Host) -> Host:
    from scipy import sparse  # type: ignore[import-untyped]

    graph = sparse.csr_array((np.ones(len(targets)), targets, offsets), (len(depths),) * 2)
    hops = sparse.csgraph.dijkstra(graph, indices=source, unweighted=True)
    return np.where(np.isinf(hops), UNREACHED, hops).astype(np.int32)
