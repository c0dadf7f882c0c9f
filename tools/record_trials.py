"""Times the candidate schedules of many calls on this machine's GPU, for `score_cost_model`.

    python -m tools.record_trials trials.csv --seconds 540

Run it from the top of the repository. Calls that the file already has for this card are skipped,
so another run goes on where this one stopped.
"""

from __future__ import annotations

import argparse
import fcntl
import random
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from itertools import chain, zip_longest
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import cast

from tools.trials import Case, Row, read_rows, write_rows
from warploom import Schedule, passes
from warploom.errors import LimitError, ScheduleError, WarploomError
from warploom.ir import Program
from warploom.ir.arithmetic import Array
from warploom.ir.types import labels
from warploom.jit.tuning.problem import Built, Problem, build
from warploom.jit.tuning.search import problem_for
from warploom.jit.tuning.space import FEW_WAVES, Space
from warploom.jit.tuning.trials import Evaluator, ProblemRunner
from warploom.processes import WorkerPool, usable_cores
from warploom.runtime import Timing
from warploom.targets import Target

REPEATS = 10
CONTENDER = 2.0
"""Schedules that the model finds this many times slower than the default are not timed."""
SEEDS, SEEDS_BOTH_WAYS = 11, 4
PARTS, SEEDS_OF_A_SPLIT = (2, 4, 8), 2
MOST_ELEMENTS = 2**25
SIDES = (128, 256, 512, 768, 1000, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 11008, 16384)
LENGTHS = (197, 512, 1024, 1536, 2048, 3000, 4096, 8192, 16384)
RESIDUALS = (4096, 4096, 4096), (8192, 4096, 1024), (2048, 4096, 11008), (16384, 1024, 512)
BENCHMARKS = (
    *(
        Case("attention", f"heads={heads},length={length},size=64,causal={causal}")
        for heads, length in ((256, 1024), (64, 4096), (32, 4096), (16, 16384), (16, 1024))
        for causal in (1, 0)
    ),
    *(Case("gemm", f"m={n},n={n},k={n}") for n in (512, 1024, 2048, 4096)),
    *(Case("gemm", shape) for shape in ("m=128,n=4096,k=14336", "m=16,n=8192,k=8192")),
)
EXAMPLES = (
    *(Case("tools/trial_kernels.py:backward", f"size={size}") for size in (64, 128, 96, 32)),
    *(Case("tools/trial_kernels.py:residual", f"m={m},n={n},k={k}") for m, n, k in RESIDUALS),
    Case("examples/gemm_bias_gelu.py", "m=16384,n=3072,k=768"),
    Case("examples/grouped_gemm.py", "groups=16,m=16384,n=2048,k=2048"),
    Case("examples/int4_gemm.py", "m=16,n=8192,k=8192"),
    Case("examples/rmsnorm_residual.py", "m=8192,n=4096"),
    Case("examples/grouped_query_attention.py", "batch=2,heads=32,kv_heads=8,length=4096,size=128"),
    Case("examples/transpose.py", "m=8192,n=8192"),
    Case("examples/gemm_bias_gelu.py", "m=4096,n=8192,k=4096"),
    Case("examples/int4_gemm.py", "m=4096,n=8192,k=8192"),
    Case("examples/stencil.py", "m=8192,n=8192", "float32"),
    Case("examples/cross_entropy.py", "m=512,n=131072"),
)


def cases(seed: int, count: int = 100) -> list[Case]:
    """So many products and attentions each, and the fixed calls, mixed for a short run's sake."""
    draw = random.Random(seed).choice
    products, attentions = [], []
    while len(products) < count:
        m, n, k = draw((16, 64, *SIDES)), draw(SIDES), draw(SIDES)
        if max(m * n, n * k, k * m) <= MOST_ELEMENTS:
            products.append(Case("gemm", f"m={m},n={n},k={k}"))
    while len(attentions) < count:
        heads, length = draw((8, 16, 32, 64, 128, 256)), draw(LENGTHS)
        size, causal = draw((32, 64, 64, 80, 96, 128, 128, 192, 256)), draw((0, 1))
        if heads * length * size <= MOST_ELEMENTS:
            shape = f"heads={heads},length={length},size={size},causal={causal}"
            attentions.append(Case("attention", shape))
    mixed = chain.from_iterable(zip_longest(products, attentions, EXAMPLES, BENCHMARKS))
    return list(dict.fromkeys(filter(None, mixed)))


def schedules(program: Program, context: passes.Context) -> Iterator[tuple[Schedule, str]]:
    """The default and its rivals, with their IR. The rivals leave nothing to a later compiler."""
    default = Space(program, context)
    if text := default.text(default.base):
        yield default.base, text
    model = default.forecast(default.base).models[-1]
    info, chained = model.info, model.products and model.products.chained
    sums = [label for axis in info.serial[:1] if (label := labels(axis)[0]).isidentifier()]
    for parts in (1, *PARTS) if sums and not chained else (1,):
        base = Schedule().split(**dict.fromkeys(sums, parts))
        with suppress(ScheduleError):  # Not every serial loop can be split.
            space = Space(program, passes.Context(context.target, base, context.sizes))
            own = space.forecast(base)
            seeds = [x for x in space.seeds() if space.cost(x) < CONTENDER]
            seeds = seeds[: SEEDS if parts == 1 else SEEDS_OF_A_SPLIT]
            pinned = list(map(space.pinned, [base, *seeds]))
            for x in (
                pinned[:SEEDS_BOTH_WAYS] if parts == 1 and own.models[-1].info.diagonals else ()
            ):
                pinned.append(x.persistent(not x.is_persistent))
            for schedule in pinned:
                if text := space.text(schedule):
                    yield schedule, text
            if (
                own.models[-1].info.tiles(own.choice.tiles)
                > FEW_WAVES * context.target.multiprocessors
            ):
                return


@contextmanager
def _turn(lock: Path) -> Iterator[None]:
    with lock.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


class _InTurns:
    """A runner that waits while another process has the GPU."""

    def __init__(self, runner: type[ProblemRunner], problem: Problem, lock: Path) -> None:
        with _turn(lock):
            self._runner, self._lock = runner(problem), lock

    def run(self, built: Built) -> dict[int, Array]:
        with _turn(self._lock):
            return self._runner.run(built)

    def time_candidates(self, builts: Sequence[Built], repeats: int) -> list[Timing]:
        with _turn(self._lock):
            return self._runner.time_candidates(builts, repeats)


def time_case(
    case: Case, card: str, target: Target, runner: type[ProblemRunner], lock: Path
) -> list[Row]:
    """The trials that give the right result, timed in turns with one another."""
    variant, call, _arguments = case.trace()
    problem = problem_for(variant, call, Schedule(), card, target)
    builts = {}
    for schedule, text in schedules(
        variant.traced.program, passes.Context(target, sizes=call.sizes)
    ):
        with suppress(LimitError):
            builts[schedule] = build(text, target)
    evaluator = Evaluator(problem, cast(ProblemRunner, _InTurns(runner, problem, lock)))
    rows = []
    for schedule, outcome in zip(
        builts, evaluator.evaluate([*builts.values()], REPEATS), strict=True
    ):
        if outcome.timing:
            rows.append(Row(card, target, case, schedule, outcome.timing.median))
        else:
            print(f"{case}: {schedule}: {outcome.status}: {outcome.note}", file=sys.stderr)
    return rows


def record(
    path: Path, wanted: Iterable[Case], seconds: float, runner: type[ProblemRunner] = ProblemRunner
) -> None:
    """Each call has a process of its own, since a runner never frees its memory."""
    deadline = time.monotonic() + seconds
    card, target = runner.identify(0)
    rows = read_rows(path) if path.exists() else []
    write_rows(path, rows)  # A file that cannot be written should say so before the work.
    known = {row.case for row in rows if row.card == card}

    def trials(case: Case, lock: Path) -> list[Row]:
        if (left := deadline - time.monotonic()) <= 0:
            return []
        with closing(WorkerPool()) as worker:
            try:
                return worker.call(time_case, case, card, target, runner, lock, timeout=left)
            except WarploomError as error:  # A call that is cut short is left to the next run.
                print(f"{case}: {error}", file=sys.stderr)
                return []

    with NamedTemporaryFile() as lock, ThreadPoolExecutor(usable_cores()) as threads:
        jobs = [threads.submit(trials, x, Path(lock.name)) for x in wanted if x not in known]
        for found in filter(None, (job.result() for job in as_completed(jobs))):
            write_rows(path, rows := rows + found)
            print(f"{found[0].case}: {len(found)} trials", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", type=Path)
    parser.add_argument("--seconds", type=float, required=True, help="stop after this long")
    parser.add_argument("--seed", type=int, default=0, help="for the shapes")
    options = parser.parse_args()
    try:
        record(options.csv, cases(options.seed), options.seconds)
    except WarploomError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    import_module("tools.record_trials").main()  # By a name under which workers can find it.
