"""Measure the library's kernels, and variants of them, beside their peers on one GPU.

    experiment = bench.Experiment(bench.Case.of("gemm", "bfloat16", m=4096, n=4096, k=4096))
    experiment.add_library()
    experiment.add_peers(["cublas"])
    experiment.add("three stages", wl.Schedule().stages(3))
    print(bench.table(experiment.measure()))

PyTorch is imported when the first `Experiment` is made.
"""

from warploom.bench.cases import Case, select
from warploom.bench.experiment import Experiment
from warploom.bench.reading import read_csv
from warploom.bench.results import Row, table, write_csv

__all__ = ["Case", "Experiment", "Row", "read_csv", "select", "table", "write_csv"]
