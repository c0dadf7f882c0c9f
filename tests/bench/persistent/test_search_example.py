"""The example of breadth-first search against SciPy, on graphs that are hard for a queue."""

import runpy

import numpy as np
import pytest

import warploom as wl
from warploom.bench.persistent.search import grid_graph


@pytest.fixture(scope="module")
def kernel(pytestconfig):
    path = pytestconfig.rootpath / "examples/breadth_first_search.py"
    return runpy.run_path(str(path))["breadth_first_search"]


def check(kernel, run, offsets, targets, source):
    arguments = offsets, targets, source, np.full(len(offsets) - 1, -1, np.int32)
    run(*arguments)
    assert np.array_equal(arguments[-1], kernel.compute_reference(*arguments))


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_blocks_finds_the_shortest_paths(kernel, seed):
    def run(*arguments):
        built = kernel.with_schedule(wl.Schedule().tile(i=2, j=2)).compile(*arguments)
        built.emulate(*arguments, stage="distribute", block_order=seed)

    graph = kernel.make_inputs(vertices=12, edges=24)[:2] if seed else grid_graph(3)
    check(kernel, run, *graph, source=seed)


@pytest.mark.gpu
def test_a_grid_of_four_million_vertices(kernel):
    check(kernel, kernel, *grid_graph(2048), source=2048 * 700 + 5)
