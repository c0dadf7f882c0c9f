"""`warploom sched`: run, predict, plot and compare block-scheduling experiments."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from warploom import scheduling
from warploom.cli import output
from warploom.cli.destination import Destination
from warploom.cli.options import DEFAULT_TARGET, ForceOption, JsonOption, split_list
from warploom.cli.workloads import load_workload
from warploom.errors import ArgumentError
from warploom.files import read_stream
from warploom.scheduling import config, plots
from warploom.scheduling.plots.figures import FIGURES, TIME_KEYS
from warploom.scheduling.plots.scene import scenes
from warploom.targets import Target, get_target
from warploom.trace import Trace, write_trace
from warploom.trace.logs import read_traces, refuse_to_replace
from warploom.trace.picture import chosen_blocks

KINDS = (*FIGURES, "detail", "html", "perfetto")

_USAGE = {
    "run": ("CONFIG", "out", "force"),
    "simulate": ("CONFIG", "out", "force", "target", "block_duration"),
    "plot": ("LOG...", "out", "force", "kind", "file_format", "start", "end", "key", "blocks"),
    "compare": ("PREDICTED RECORDED", "at_least"),
}
"""Each action's files and options."""


def _option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False)


def command(
    context: typer.Context,
    action: Annotated[str, typer.Argument(metavar="ACTION", help=f"{', '.join(_USAGE)}.")],
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="As shown above.")],
    out: Annotated[str | None, _option("--out", "DIR", "Where the logs or plots go.")] = None,
    target: Annotated[str, _option("--target", "T", "simulate: the chip.")] = DEFAULT_TARGET,
    block_duration: Annotated[
        float | None, _option("--block-duration", "NS", "simulate: a block's time, where unknown.")
    ] = None,
    kind: Annotated[
        list[str] | None, _option("--kind", "KINDS", f"plot: only some of {', '.join(KINDS)}.")
    ] = None,
    file_format: Annotated[str, _option("--format", "png|svg", "plot: for figures.")] = "png",
    start: Annotated[float | None, _option("--start", "S", "plot: from this second.")] = None,
    end: Annotated[float | None, _option("--end", "S", "plot: up to this second.")] = None,
    key: Annotated[
        str | None, _option("--key", "NAME", f"plot: one of {', '.join(TIME_KEYS)}.")
    ] = None,
    blocks: Annotated[
        str | None, _option("--blocks", "0-7,64", "plot: the detail of only these blocks.")
    ] = None,
    at_least: Annotated[
        float, _option("--at-least", "PERCENT", "compare: fail if fewer starts are on time.")
    ] = 0,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """See and predict where and when every block runs.

    \b
    run CONFIG                  Run a scenario on the GPU, and write a log for each benchmark.
    simulate CONFIG             Predict the same logs, with no GPU.
    plot LOG...                 Draw figures, a zoomable page and a Perfetto trace.
    compare PREDICTED RECORDED  Score a prediction against a recording.

    CONFIG may be - for standard input. A directory stands for the logs in it.
    """
    _check_usage(context, action, files)
    if action in ("run", "simulate"):
        scenario = _read(files[0])
        if not force:
            refuse_to_replace(scenario.log_paths(out).values(), "--force")
        if action == "run":
            logs = scheduling.run(scenario, out, force=True, loader=load_workload, note=output.note)
        else:
            logs = _simulate(scenario, get_target(target), block_duration, out)
        _report(logs, as_json)
    elif action == "plot":
        kinds = split_list(",".join(kind)) if kind else None
        drawn = _plots(files, kinds, file_format, start, end, key, _numbers(blocks))
        paths = {Path(out or "plots", name): contents for name, contents in drawn}
        Destination("sched", force, tuple(files)).write(paths)
        _list(list(paths), as_json)
    else:
        _compare(scheduling.compare(*_pairs(*files)), at_least, as_json)


def _check_usage(context: typer.Context, action: str, files: list[str]) -> None:
    if action not in _USAGE:
        raise typer.BadParameter(f"there is no action {action!r}: use {', '.join(_USAGE)}")
    wanted, *options = _USAGE[action]
    if not wanted.endswith("...") and len(files) != len(wanted.split()):
        raise typer.BadParameter(f"write it as: warploom sched {action} {wanted}")
    for parameter in context.command.params:
        name = parameter.name or ""
        source = context.get_parameter_source(name)
        given = source is not None and source.name == "COMMANDLINE"
        if given and name not in (*options, "action", "files", "as_json"):
            raise typer.BadParameter(f"{action} takes no {parameter.opts[0]}")


def _simulate(
    scenario: scheduling.Scenario, chip: Target, nanoseconds: float | None, out: str | None
) -> dict[Path, Trace]:
    if nanoseconds is not None and not 0 <= nanoseconds <= config.MOST_NANOSECONDS:
        raise ArgumentError(f"--block-duration must be from 0 to {config.MOST_NANOSECONDS:,}")
    paths, seconds = scenario.log_paths(out), nanoseconds and nanoseconds / 1e9
    predicted = scheduling.simulate(scenario, chip, block_duration=seconds, loader=load_workload)
    if any(benchmark.mps_percentage < 100 for _, benchmark in scenario.walk()):
        output.note("the prediction is for a GPU without MPS, so mps_thread_percentage is ignored")
    logs = {paths[place]: trace for place, trace in predicted.items()}
    for path, trace in logs.items():
        write_trace(trace, path)
    return logs


def _numbers(text: str | None) -> set[int] | None:
    if text is None:
        return None
    numbers = set[int]()
    for part in text.split(","):
        if not (found := re.fullmatch(r" *([0-9]{1,7})(?:-([0-9]{1,7}))? *", part)):
            raise typer.BadParameter(
                f"--blocks takes numbers and ranges as in 0-7,64, not {part!r}"
            )
        numbers.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return numbers


def _plots(
    logs: list[str],
    kinds: list[str] | None,
    file_format: str,
    start: float | None,
    end: float | None,
    key: str | None,
    blocks: set[int] | None,
) -> Iterator[tuple[str, bytes | str]]:
    """The name and the contents of each file."""
    if unknown := [name for name in kinds or () if name not in KINDS]:
        raise ArgumentError(f"there is no plot {unknown[0]!r}", hint=f"use {', '.join(KINDS)}")
    uses, found = Counter[str](), scenes(read_traces(logs).values())
    if blocks is not None or "detail" in (kinds or ()):
        chosen_blocks([run for scene in found for _, run in scene.kernels], blocks)
    for scene in found:
        stem = re.sub(r"\W+", "-", scene.name).strip("-")[:50].lower() or "scenario"
        uses[stem] += 1
        stem = stem if uses[stem] == 1 else f"{stem}.{uses[stem]}"
        shown: dict[str, Any] = {"start": start, "end": end, "blocks": blocks}
        for kind in kinds or KINDS:
            if kind == "html":
                yield f"{stem}.html", plots.to_page(scene, **shown)
                if scene.has_detail:
                    yield f"{stem}.detail.html", plots.to_page(scene, detail=True, **shown)
            elif kind == "perfetto":
                yield f"{stem}.perfetto.json", plots.to_perfetto(scene, **shown)
            elif kind != "detail" or scene.has_detail:
                figure = plots.draw(scene, kind, file_format, key=key, **shown)
                yield f"{stem}.{kind}.{file_format}", figure


def _list(files: list[Path], as_json: bool) -> None:
    if as_json:
        output.print_json({"files": list(map(str, files))})
    else:
        output.say("\n".join(f"wrote {path}" for path in files))


def _compare(comparison: scheduling.Comparison, at_least: float, as_json: bool) -> None:
    scores, total = [*comparison.benchmarks, comparison.total], comparison.total
    if as_json:
        *each, overall = (score._asdict() for score in scores)
        output.print_json({"length": comparison.length, "benchmarks": each, "total": overall})
    else:
        rows = [
            (x.name, f"{x.blocks:,}", *(f"{count / (x.blocks or 1):.1%}" for count in x[2:]))
            for x in scores
        ]
        output.table([("benchmark", "blocks", "on time", "on the right SM", "by number"), *rows])
        output.say(f"on time is within 2% of the scenario's {comparison.length * 1e3:,.3f} ms")
    if 100 * total.on_time < at_least * total.blocks:
        raise typer.Exit(output.FAILED)


def _read(configuration: str) -> scheduling.Scenario:
    if configuration != "-":
        return scheduling.read_scenario(configuration)
    name = "standard input"
    return scheduling.parse_scenario(read_stream(sys.stdin.buffer, name, config.MOST_BYTES), name)


def _pairs(predicted: str, recorded: str) -> tuple[list[Trace], list[Trace]]:
    ours, theirs = (
        {path.name: trace for path, trace in read_traces([side]).items()}
        for side in (predicted, recorded)
    )
    if len(ours) == len(theirs) == 1:
        return list(ours.values()), list(theirs.values())
    if missing := [name for name in ours if name not in theirs]:
        raise ArgumentError(f"{recorded} has no log {missing[0]} to compare with")
    names = {trace.scenario for trace in ours.values()}
    if extra := [name for name, x in theirs.items() if x.scenario in names and name not in ours]:
        raise ArgumentError(f"{predicted} has no prediction for {extra[0]}")
    return list(ours.values()), [theirs[name] for name in ours]


def _report(logs: Mapping[Path, Trace], as_json: bool) -> None:
    first = next(iter(logs.values()))
    rows = [
        {
            "path": str(path),
            "label": trace.title,
            "iterations": len(trace.iterations),
            "blocks": sum(kernel.blocks for kernel in trace.kernels),
        }
        for path, trace in logs.items()
    ]
    if as_json:
        fields = "scenario", "device", "simulated", "clock_error", "clock_step"
        output.print_json({field: getattr(first, field) for field in fields} | {"logs": rows})
        return
    verb = "simulated {} for {}" if first.simulated else "ran {} on {}"
    output.say(verb.format(first.scenario, first.device))
    output.table([list(rows[0]), *([str(cell) for cell in row.values()] for row in rows)])
    if first.clock_error is not None and first.clock_step is not None:
        error, step = first.clock_error * 1e6, first.clock_step * 1e9
        output.say(
            f"the clocks agree within {error:.1f} us; the GPU's timer steps by {step:.0f} ns"
        )
