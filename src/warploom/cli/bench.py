"""`warploom bench`: time the library's kernels beside their peers."""

from __future__ import annotations

from typing import Annotated

import typer

from warploom import bench
from warploom.bench.cases import check_peers
from warploom.bench.gpu import open_gpu
from warploom.bench.results import FORMAT_VERSION
from warploom.cli import output
from warploom.cli.options import JsonOption, split_list

SuiteOption = Annotated[
    str, typer.Option("--suite", metavar="|".join(bench.SUITES), help="Which cases to run.")
]
KernelOption = Annotated[
    list[str] | None,
    typer.Option("--kernel", metavar="NAMES", help="Only these kernels, as in gemm,softmax."),
]
PeersOption = Annotated[
    str,
    typer.Option("--peers", metavar="NAMES", help=f"all, none, or of {', '.join(bench.PEERS)}."),
]
OutOption = Annotated[
    str | None, typer.Option("--out", metavar="FILE.csv", help="Also write the results here.")
]


def command(
    suite: SuiteOption = "kernels",
    kernel: KernelOption = None,
    peers: PeersOption = "all",
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time the library's kernels beside their peers, on the same data and after checking each.

    It needs a GPU and PyTorch. The exit status is 1 if one of Warploom's kernels fails or is wrong.
    """
    cases = bench.select(suite, split_list(",".join(kernel or ())))
    chosen = {"all": list(bench.PEERS), "none": []}.get(peers, split_list(peers))
    check_peers(chosen)
    gpu = open_gpu()
    if not as_json:
        output.say(f"{gpu.name}: time a call, spread, rate, speed over the fastest peer's, error")
    rows: list[bench.Row] = []
    for case in cases:
        experiment = bench.Experiment(case, gpu)
        experiment.add_library()
        experiment.add_peers(chosen)
        measured = experiment.measure()
        del experiment  # Its data makes room for the next case's.
        rows += measured
        if not as_json:
            print(bench.table(measured), flush=True)
        if out is not None:
            # After every case, so that a run that is cut short keeps what it measured.
            bench.write_csv(rows, out)
    if as_json:
        output.print_json({"version": FORMAT_VERSION, "rows": [row._asdict() for row in rows]})
    if any(row.status != "ok" and not row.peer for row in rows):
        raise typer.Exit(output.FAILED)
