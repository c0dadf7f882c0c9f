"""`warploom bench`: measure the card's ceilings, and time kernels beside their peers."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from warploom import bench, runtime
from warploom.bench.ahead import compile_ahead
from warploom.bench.cases import LIBRARY, PEERS, SUITES, check_peers, fitted
from warploom.bench.own import measure_kernel
from warploom.bench.results import FORMAT_VERSION, software, to_csv, today
from warploom.cli import output
from warploom.cli.destination import Destination, Mark
from warploom.cli.options import (
    DEFAULT_DTYPE,
    DTypeOption,
    ForceOption,
    GradOption,
    JsonOption,
    ScheduleOption,
    ShapeOption,
    read_schedule,
    split_list,
)
from warploom.cli.progress import progress_bar
from warploom.cli.subject import Subject, load_subject
from warploom.cli.verification import verify_on_gpu
from warploom.errors import ArgumentError, WarploomError
from warploom.files import can_write
from warploom.measure.pytorch import open_runner
from warploom.schedule import Schedule
from warploom.trace import Trace
from warploom.trace.logs import to_json
from warploom.user_code.inputs import read_shape

PERSISTENT = "persistent"
ALL_SUITES = (*SUITES, PERSISTENT)

OneKernel = Annotated[
    str | None,
    typer.Argument(metavar="[KERNEL]", help="Not a suite, but a library kernel or file.py:name."),
]
SuiteOption = Annotated[
    str | None,
    typer.Option("--suite", metavar="|".join(ALL_SUITES), help="The cases; kernels if none."),
]
KernelOption = Annotated[
    list[str] | None,
    typer.Option("--kernel", metavar="NAMES", help="Only these of the suite, as in gemm,softmax."),
]
PeersOption = Annotated[
    str,
    typer.Option("--peers", metavar="NAMES", help=f"all, none, or of {', '.join(PEERS)}."),
]
OutOption = Annotated[
    str | None,
    typer.Option(
        "--out",
        metavar="FILE.csv",
        help="Also write the results here. The persistent suite takes a directory.",
    ),
]


def command(
    one: OneKernel = None,
    suite: SuiteOption = None,
    kernel: KernelOption = None,
    shape: ShapeOption = "",
    dtype: DTypeOption = DEFAULT_DTYPE,
    schedule: ScheduleOption = None,
    grad: GradOption = "",
    peers: PeersOption = "all",
    out: OutOption = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Time kernels beside their peers, on the same data and after checking each.

    It needs a GPU, and PyTorch for the library's kernels. The exit status is 1 if one of
    Warploom's kernels fails or is wrong.
    """
    if one and (suite or kernel):
        raise typer.BadParameter("give either a KERNEL, or --suite and --kernel")
    if not one and (shape or schedule or grad or dtype != DEFAULT_DTYPE):
        raise typer.BadParameter("--shape, --dtype, --schedule and --grad need a KERNEL")
    names = split_list(",".join(kernel or ()))
    destination = Destination("bench", force)
    if suite == PERSISTENT:
        if peers != "all":
            raise typer.BadParameter("the persistent suite has no --peers to choose")
        _persistent(names, None if out is None else Path(out), destination, as_json)
        return
    if suite and suite not in ALL_SUITES:
        raise ArgumentError(f"unknown suite {suite!r}", hint=f"use one of {', '.join(ALL_SUITES)}")
    chosen = {"all": list(PEERS), "none": []}.get(peers, split_list(peers))
    check_peers(chosen)
    if out is not None:
        destination.check({Path(out): None}, _mark(Path(out), bench.Row._fields))
    if one is None:
        batches = _library(bench.select(suite or "kernels", names), chosen)
    elif one in LIBRARY and shape and not grad:
        case = bench.Case.of(one, dtype, **read_shape(shape))
        batches = _library([case], chosen, read_schedule(schedule))
    elif one in LIBRARY and not (schedule or grad) and dtype == DEFAULT_DTYPE:
        batches = _library(bench.select("kernels", [one]), chosen)
    else:
        batches = _own(load_subject(one, shape, dtype, schedule, grad))

    rows: list[bench.Row] = []
    for batch in batches:
        if not rows and not as_json:
            columns = "time a call, spread, rate, speed over the fastest peer's, error"
            output.say(f"{batch[0].device}: {columns}")
        rows += batch
        if not as_json:
            print(bench.table(batch), flush=True)
        if out is not None:
            # After every case, so that a run that is cut short keeps what it measured.
            destination.save({Path(out): to_csv(bench.Row._fields, rows)})
    if as_json:
        output.print_json({"version": FORMAT_VERSION, "rows": [row._asdict() for row in rows]})
    if any(row.status != "ok" and not row.peer for row in rows):
        raise typer.Exit(output.FAILED)


def _mark(results: Path, columns: Sequence[str]) -> Mark:
    return Mark(results, rb"\A" + to_csv(columns, []).rstrip().encode())


def _library(
    cases: Sequence[bench.Case], peers: Sequence[str], schedule: Schedule | None = None
) -> Iterator[list[bench.Row]]:
    runner = open_runner()
    cases = [fitted(case, runner.device.target.multiprocessors) for case in cases]
    with progress_bar(len(cases)) as show:
        compile_ahead(cases, peers, runner.device, lambda part: show(f"compiling, {part:.0%}", 0))
        for done, case in enumerate(cases):
            show(str(case), done)
            experiment = bench.Experiment(case, runner)
            experiment.add_library()
            if schedule is not None:
                experiment.add("warploom scheduled", schedule)
            experiment.add_peers(peers)
            rows = experiment.measure()
            del experiment  # Its data makes room for the next case's.
            yield rows


def _own(subject: Subject) -> Iterator[list[bench.Row]]:
    card = runtime.get_device()
    subject = subject.ready()
    if not subject.has_reference:
        output.note("verifying on the emulator, which is slow: a reference function is quicker")
    worst = max(verify_on_gpu(subject), key=lambda verdict: verdict.error, default=None)
    shape = ",".join(f"{name}={size}" for name, size in subject.sizes.items())
    row = bench.Row(
        card.name, subject.name, shape, subject.dtype.name, "device", "warploom", False, "ok"
    )
    row = row._replace(software=software(card), date=today())
    if worst:
        row = row._replace(error=worst.error, tolerance=worst.tolerance)
    yield [measure_kernel(subject.kernel, subject.arguments, row)]


def _persistent(
    names: Sequence[str], out: Path | None, destination: Destination, as_json: bool
) -> None:
    start = time.monotonic()
    from warploom.bench.persistent import catalog, report, results, study

    experiments = catalog.select(names)
    if out and (out.suffix == ".csv" or not can_write(out / "results.csv")):
        raise ArgumentError(f"--out must be a directory that can be written, and not {out}")
    if out:
        chosen = [experiment.name for experiment in experiments]
        paths = [out / name for name in ("results.csv", *report.file_names(chosen))]
        paths += [log for name in chosen for log in (out / "traces" / name).glob("[0-9]*.json")]
        destination.check(dict.fromkeys(paths), _mark(out / "results.csv", results.Row._fields))
    rows: list[results.Row] = []
    timelines: dict[str, Sequence[Trace]] = {}
    with closing(study.Study()) as running:
        if not as_json:
            output.say(f"{running.device}: microseconds a call")
        for experiment in experiments:
            for batch in running.run(experiment):
                rows += batch
                if not as_json:
                    print(results.line(batch), flush=True)
                if out:
                    destination.save({out / "results.csv": to_csv(results.Row._fields, rows)})
            if out:
                try:
                    timelines[experiment.name] = traces = running.timeline(experiment, rows)
                except WarploomError as error:
                    output.note(f"no timeline of {experiment.name}: {error.message}")
                    continue
                folder = out / "traces" / experiment.name
                destination.save({folder / f"{n}.json": to_json(x) for n, x in enumerate(traces)})

    seconds = None if names else time.monotonic() - start
    tables = report.tables(rows, seconds)
    if as_json:
        findings = {
            heading: [dict(zip(table.header, cells, strict=True)) for cells in table.rows]
            for heading, table in tables.items()
        }
        listed = [row._asdict() for row in rows]
        output.print_json({"version": FORMAT_VERSION, "rows": listed, "tables": findings})
    else:
        for heading, table in tables.items():
            output.say(f"\n{heading}")
            output.table([table.header, *([str(x) for x in cells] for cells in table.rows)])
    if out:
        made = report.make_report(rows, timelines, seconds)
        destination.save({out / name: contents for name, contents in made.items()})
    if any(row.status != "ok" for row in rows):
        raise typer.Exit(output.FAILED)
