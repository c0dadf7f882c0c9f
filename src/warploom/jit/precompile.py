"""Builds all the code that ranges of sizes need, in worker processes and into the disk cache.

    cover     find each trace and each class of sizes that the ranges lead to
    choose    run the choosing passes for every class, and store what they chose
    lower     lower each different choice
    build     compile each different thread-level program

Each step leaves out what the disk has. Programs travel as text, so no worker runs the user's code.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from warploom import codegen, files, passes, runtime
from warploom.errors import ArgumentError, LimitError, ScheduleError
from warploom.ir import to_text
from warploom.ir.parser import parse
from warploom.jit import disk, emulation
from warploom.jit.arguments import Call
from warploom.jit.choices import Choices, Chosen, Size, Sizes, choose
from warploom.jit.compiler import MOST_VARIANTS, Code, Variant
from warploom.jit.size_ranges import SizeRanges
from warploom.jit.tuning import store
from warploom.processes import WorkerPool, usable_cores
from warploom.schedule import Schedule
from warploom.targets import Target

if TYPE_CHECKING:
    from warploom.jit.kernels import Kernel

PATIENCE_SECONDS = 900.0
"""How long a worker may take over one task."""
MOST_WORKERS = 32
_CHOICES_A_TASK = 16

Decide = Callable[[dict[str, Any]], tuple["Kernel", Sequence[Any]]]
"""Gives the kernel to call and its arguments, for arguments with one number for each range."""
Result = TypeVar("Result")


class _Class(NamedTuple):
    """The calls that get one choice of schedule."""

    kernel: Kernel
    variant: Variant
    sizes: tuple[tuple[str, Size], ...]
    """Rounded."""


Needs = dict[tuple[Variant, Schedule], list[Sizes]]


def precompile(decide: Decide, ranges: SizeRanges, target: Target | str | None) -> int:
    """Build what the calls need, and give the number of binaries."""
    classes, call = _cover(decide, ranges)
    chip = emulation.target_for(call, target)
    needs = _needs(classes, call.device, chip)
    with closing(_Workers()) as workers:
        _choose_all(needs, chip, workers)
        codes = {
            variant.code_for(sizes, schedule, chip): None
            for (variant, schedule), all_sizes in needs.items()
            for sizes in all_sizes
        }
        _build_all({code.text for code in codes if not _is_stored(code)}, chip, workers)
    if not all(map(_is_stored, codes)):
        raise _not_kept()
    has_gpu = target is None and not (call.device is None and emulation.reason())
    for code in codes:
        for launch, kernel in code.kernels(chip).items():
            if has_gpu:  # Then no call of this process waits for the driver to load it.
                device = runtime.get_device(call.device or 0)
                with device.current():
                    device.load(code.build().image, kernel.name, launch.shared_bytes)
    return len({disk.follow(code.key) for code in codes})


def _cover(decide: Decide, ranges: SizeRanges) -> tuple[list[_Class], Call]:
    """The classes, and one of the calls."""
    traces: dict[Variant, Call] = {}

    def select(arguments: dict[str, Any]) -> _Class:
        kernel, values = decide(arguments)
        call = Call(kernel._source.parameters, kernel._bind(values, {}), specs=True)
        variant = kernel._source.variant(call)
        traces[variant] = call
        if len(traces) > MOST_VARIANTS:
            raise ArgumentError(
                f"these sizes need more than {MOST_VARIANTS} traces of {kernel.__name__}",
                variant.traced.program.location,
                "each extent of a wl.whole axis is code of its own: walk it with wl.serial, "
                "or narrow its range",
            )
        return _Class(kernel, variant, tuple(variant.rounded(call.sizes).items()))

    classes = ranges.outcomes(select)
    return classes, traces[classes[0].variant]


def _needs(classes: Iterable[_Class], device: int | None, target: Target) -> Needs:
    """The rounded sizes for each trace and schedule: the kernel's own, and those of `tune`."""
    groups: defaultdict[tuple[Kernel, Variant], list[Sizes]] = defaultdict(list)
    for kernel, variant, rounded in classes:
        groups[kernel, variant].append(dict(rounded))
    needs: Needs = defaultdict(list)
    for (kernel, variant), all_sizes in groups.items():
        variant.check_tilings()
        needs[variant, kernel.schedule] += all_sizes
        for exact in store.tuned_sizes(variant):
            sizes = variant.rounded(exact)
            if sizes in all_sizes and (winner := kernel._winner(variant, exact, device, target)):
                with suppress(ScheduleError, LimitError):  # A call then does without it too.
                    variant.code_for(sizes, winner, target).kernels(target)
                    needs[variant, winner].append(sizes)
    return needs


def _choose_all(needs: Needs, target: Target, workers: _Workers) -> None:
    known = {each: disk.load_choices(each[0].key_of_choices(each[1], target)) for each in needs}
    owners, tasks = [], []
    for (variant, schedule), all_sizes in needs.items():
        if missing := [sizes for sizes in all_sizes if not known[variant, schedule].find(sizes)]:
            prepared = to_text(variant.prepared(target))
            for start in range(0, len(missing), _CHOICES_A_TASK):
                owners.append((variant, schedule))
                tasks.append((prepared, schedule, target, missing[start : start + _CHOICES_A_TASK]))
    for owner, found in zip(owners, workers.map(_choose, tasks), strict=True):
        for chosen in found:
            known[owner].add(chosen)
    for (variant, schedule), choices in known.items():
        key = variant.key_of_choices(schedule, target)
        if (variant, schedule) in owners and not disk.store_choices(key, choices):
            raise _not_kept()
        variant.forget_choices(schedule, target)


def _build_all(texts: set[str], target: Target, workers: _Workers) -> None:
    chosen = sorted(texts)
    lowered = workers.map(_lower, [(text, target) for text in chosen])
    keys = {text: disk.key_for(text, target) for text in lowered}
    longest_first = sorted(keys, key=len, reverse=True)
    workers.map(_build, [(text, target) for text in longest_first if not disk.holds(keys[text])])
    for text, final in zip(chosen, lowered, strict=True):
        disk.link(disk.key_for(text, target), keys[final])


def _is_stored(code: Code) -> bool:
    return bool((key := disk.follow(code.key)) and disk.holds(key))


def _not_kept() -> ArgumentError:
    return ArgumentError(
        f"the disk cache at {files.cache_directory() or '~/.cache'} cannot keep the compiled code",
        hint="make room, or set WARPLOOM_CACHE_DIR to a directory that you can write",
    )


class _Workers:
    """A worker process for each core. Work that cannot be shared is done in this process."""

    def __init__(self) -> None:
        self._pool, self._cores = WorkerPool(), min(usable_cores(), MOST_WORKERS)
        self._threads = ThreadPoolExecutor(self._cores)

    def map(self, function: Callable[..., Result], tasks: Sequence[Iterable[Any]]) -> list[Result]:
        def run(task: Iterable[Any]) -> Result:
            return self._pool.call(function, *task, timeout=PATIENCE_SECONDS)

        if min(self._cores, len(tasks)) < 2:
            return [function(*task) for task in tasks]
        return list(self._threads.map(run, tasks))

    def close(self) -> None:
        self._pool.close()
        self._threads.shutdown(cancel_futures=True)


def _choose(prepared: str, schedule: Schedule, target: Target, cases: list[Sizes]) -> list[Chosen]:
    program, known, found = parse(prepared, "the prepared program"), Choices(), []
    for sizes in cases:
        if not known.find(sizes):
            found.append(choose(program, schedule, target, sizes)[0])
            known.add(found[-1])
    return found


def _lower(chosen: str, target: Target) -> str:
    codegen.warm_up()
    return to_text(Code(chosen, passes.Context(target)).program)


def _build(lowered: str, target: Target) -> None:
    binary = codegen.build(parse(lowered, "the lowered program"), target)
    disk.store(disk.key_for(lowered, target), lowered, binary)
