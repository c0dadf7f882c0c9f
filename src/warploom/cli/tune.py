"""`warploom tune`: search for a kernel's fastest schedule, and store it."""

from __future__ import annotations

import json
import time
from collections import Counter
from contextlib import ExitStack
from itertools import count
from typing import Annotated

import typer

from warploom import runtime
from warploom.cli import output
from warploom.cli.options import (
    DEFAULT_DTYPE,
    DTypeOption,
    GradOption,
    JsonOption,
    KernelArgument,
    ScheduleOption,
    ShapeOption,
)
from warploom.cli.progress import progress_bar
from warploom.cli.subject import load_subject
from warploom.cli.verification import verify_on_gpu
from warploom.jit.kernels import MAX_CANDIDATES, TUNING_SECONDS
from warploom.jit.tuning import cluster
from warploom.jit.tuning.search import Budget, Tuning

CandidatesOption = Annotated[
    int, typer.Option("--max-candidates", metavar="N", help="Stop after this many schedules.")
]
SecondsOption = Annotated[
    float, typer.Option("--seconds", metavar="S", help="Start the final round after this long.")
]
WorkersOption = Annotated[
    int | None, typer.Option("--workers", metavar="N", help="Candidates under way at once.")
]
SchedulerOption = Annotated[
    str | None, typer.Option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
]
FreshOption = Annotated[bool, typer.Option("--fresh", help="Do not resume an earlier search.")]

SHOWN = 5


def command(
    kernel: KernelArgument,
    shape: ShapeOption = "",
    dtype: DTypeOption = DEFAULT_DTYPE,
    schedule: ScheduleOption = None,
    grad: GradOption = "",
    max_candidates: CandidatesOption = MAX_CANDIDATES,
    seconds: SecondsOption = TUNING_SECONDS,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    fresh: FreshOption = False,
    as_json: JsonOption = False,
) -> None:
    """Search for the fastest schedule at one shape and dtype. Later calls use the winner.

    The choices of --schedule are kept. A search that was interrupted resumes.
    """
    start = time.monotonic()
    Budget(max_candidates, seconds, workers)
    subject = load_subject(kernel, shape, dtype, schedule, grad)
    with ExitStack() as stack:
        executor = stack.enter_context(cluster.connect(scheduler)) if scheduler else None
        if executor or runtime.devices():
            subject = subject.ready()
        if subject.has_reference and runtime.devices():
            verify_on_gpu(subject)
        show, done = stack.enter_context(progress_bar(max_candidates)), count(1)
        tuning = subject.kernel.tune(
            *subject.arguments,
            max_candidates=max_candidates,
            seconds=seconds,
            workers=workers or (executor.threads if executor else None),
            executor=executor,
            fresh=fresh,
            progress=lambda trial: show(str(trial.schedule), next(done)),
        )
    elapsed = time.monotonic() - start
    if as_json:
        report = tuning._asdict() | {
            "schedule": json.loads(tuning.schedule.to_json()),
            "trials": [trial.to_json() for trial in tuning.trials],
            "path": str(tuning.path),
            "elapsed": elapsed,
        }
        output.print_json(subject.summary() | report)
    else:
        output.say(f"tuned {subject} on the {tuning.device} in {elapsed:.1f} s")
        _describe(tuning)


def _describe(tuning: Tuning) -> None:
    statuses = Counter(trial.status for trial in tuning.trials)
    tally = "".join(f", {number} {status}" for status, number in statuses.most_common())
    earlier = f" ({tuning.resumed} from an earlier search)" if tuning.resumed else ""
    output.say(f"{len(tuning.trials)} candidates{earlier}{tally}")
    timed = [(x.speedup, x.seconds, x.schedule) for x in tuning.trials if x.speedup and x.seconds]
    for speedup, seconds, schedule in sorted(timed, key=lambda item: -item[0])[:SHOWN]:
        output.say(f"  {seconds * 1e6:10.2f} us {speedup:6.3f}x  {schedule}")
    for trial in [x for x in tuning.trials if x.status not in ("ok", "refused")][:SHOWN]:
        output.say(f"  {trial.status}: {trial.schedule}: {trial.note}")
    output.say(f"winner of the final round: {tuning.schedule}")
    output.say(f"  {tuning.seconds * 1e6:.2f} us, {tuning.speedup:.3f}x the untuned speed")
    output.say(f"  stored in {tuning.path}")
