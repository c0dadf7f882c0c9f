"""The host's side of a simulated scenario: a thread for each benchmark."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import count
from random import Random

from warploom.errors import ArgumentError, LimitError
from warploom.scheduling import actions
from warploom.scheduling.actions import MOST_BLOCKS, RECORD_BYTES, Action, Launch, Routine
from warploom.scheduling.config import Benchmark, Scenario
from warploom.scheduling.custom import Loader
from warploom.scheduling.simulation.chip import Grid
from warploom.scheduling.simulation.events import Signal, Thread, Timeline, all_of
from warploom.scheduling.simulation.footprints import footprint
from warploom.scheduling.simulation.queues import Context, Gpu, Stream
from warploom.scheduling.simulation.typical import Outcome, most_typical
from warploom.scheduling.simulation.workloads import known_routine
from warploom.targets import Target
from warploom.trace import Iteration, KernelRun, Trace

MOST_CALLS = 1_000_000
PRIORITIES = range(-5, 1)
CALL_SECONDS = 3e-6
"""What a call into the driver takes of the host's time."""
LINK_BYTES_PER_SECOND, MEMORY_BYTES_PER_SECOND = 55e9, 2e12


def simulate(
    scenario: Scenario,
    target: Target,
    *,
    block_duration: float | None = None,
    loader: Loader | None = None,
) -> dict[str, Trace]:
    """The logs that a scenario would give on a target, by each benchmark's place.

    `block_duration` is the seconds that a block takes wherever the scenario does not say.
    """
    if target.vendor != "nvidia":
        raise ArgumentError(f"the simulator knows only NVIDIA's rules, so not {target.name}'s")
    plans = []
    for owner, benchmark in scenario.walk():
        _check_it_ends(owner, benchmark)
        routine = Routine("Benchmark host", ())
        if not benchmark.nested:
            routine = known_routine(benchmark, target, loader, block_duration)
        plans.append((owner, benchmark, routine))

    def run(seed: int) -> Outcome:
        simulation = _Simulation(Timeline(), target, Random(seed))
        for owner, benchmark, routine in plans:
            simulation.hosts[benchmark.node.path] = _Host(simulation, owner, benchmark, routine)
        simulation.conduct(scenario, Context(simulation.gpu))
        simulation.timeline.run()
        traces = {place: host.trace() for place, host in simulation.hosts.items()}
        return Outcome(traces, simulation.calls + simulation.blocks)

    return most_typical(run)


def _check_it_ends(scenario: Scenario, benchmark: Benchmark) -> None:
    enders = (benchmark, *(other for other in scenario.benchmarks if other.terminator))
    if not any(each.max_iterations or each.max_time for each in enders):
        benchmark.node.refuse("would never end", "set max_iterations or max_time")


class _Team:
    """What one run of a scenario's benchmarks shares: the barrier, and the order to stop."""

    def __init__(self, size: int) -> None:
        self.stopped, self._running, self._waiting, self._barrier = False, size, 0, Signal()

    def meet(self) -> Signal:
        barrier = self._barrier
        self._waiting += 1
        self._settle()
        return barrier

    def leave(self, terminator: bool) -> None:
        self.stopped |= terminator
        self._running -= 1
        self._settle()

    def _settle(self) -> None:
        if self._waiting == self._running:
            barrier, self._barrier, self._waiting = self._barrier, Signal(), 0
            barrier.fire()


class _Simulation:
    def __init__(self, timeline: Timeline, target: Target, chance: Random) -> None:
        self.timeline, self.target, self.gpu = timeline, target, Gpu(timeline, target, chance)
        self.hosts: dict[str, _Host] = {}
        self.calls = self.blocks = 0

    def conduct(self, scenario: Scenario, context: Context) -> Signal:
        """Start a scenario's threads. Gives the signal that all have ended."""
        team, ends = _Team(len(scenario.benchmarks)), []
        for benchmark in scenario.benchmarks:
            own = Context(self.gpu) if scenario.use_processes else context
            ends.append(self.timeline.start(self.hosts[benchmark.node.path].run(team, own)))
        return all_of(ends)

    def count(self, blocks: int = 0) -> None:
        self.calls, self.blocks = self.calls + 1, self.blocks + blocks
        if self.calls > MOST_CALLS or self.blocks > MOST_BLOCKS:
            limits = f"{MOST_CALLS:,} calls or {MOST_BLOCKS:,} blocks"
            hint = "lower max_iterations or max_time"
            raise LimitError(f"the scenario is past the simulator's limit of {limits}", hint=hint)


class _Host:
    context: Context
    stream: Stream

    def __init__(
        self, simulation: _Simulation, scenario: Scenario, benchmark: Benchmark, routine: Routine
    ) -> None:
        self.simulation, self.timeline = simulation, simulation.timeline
        self.scenario, self.benchmark, self.routine = scenario, benchmark, routine
        self.footprints = {each: footprint(each, simulation.target) for each in routine.launches}
        self.iterations: list[Iteration] = []
        self.launched: list[KernelRun] = []
        self.start_time: float | None = None

    def run(self, team: _Team, context: Context) -> Thread:
        benchmark, timeline = self.benchmark, self.timeline
        self.context, self.stream = context, self._create_stream(context)
        self.start_time = timeline.now if self.start_time is None else self.start_time
        yield benchmark.release_time
        deadline = timeline.now + (benchmark.max_time or float("inf"))
        for _ in range(benchmark.max_iterations) if benchmark.max_iterations else count():
            if self.scenario.sync_every_iteration and timeline.now < deadline:
                yield team.meet()
            if team.stopped or timeline.now >= deadline:
                break
            yield from self._iterate()
        team.leave(benchmark.terminator)

    def _create_stream(self, context: Context) -> Stream:
        priority = self.benchmark.priority
        if priority is None or priority not in PRIORITIES or self.routine.null_stream:
            masked = any(launch.mask for launch in self.routine.launches)
            return context.create_stream(0, blocking=not masked)
        return context.create_stream(priority, blocking=False)

    def _iterate(self) -> Thread:
        routine, timeline, own = self.routine, self.timeline, self.stream
        self.simulation.count()
        began, self.launched = timeline.now, []
        yield from self._perform(routine.copy_in, own)
        copied_in = timeline.now
        if self.benchmark.nested:
            yield self.simulation.conduct(self.benchmark.nested, self.context)
        yield from self._perform(
            routine.execute, self.context.null_stream if routine.null_stream else own
        )
        executed = timeline.now
        size = RECORD_BYTES * sum(kernel.blocks for kernel in self.launched)
        fetch = actions.Copy(actions.Buffer(size, on_host=True), actions.Buffer(size), size)
        yield from self._perform([*routine.copy_out, *[fetch] * bool(size), actions.Wait()], own)
        waited = executed if routine.logs_wait else 0.0
        kernels = (replace(x, launch_times=(*x.launch_times[:2], waited)) for x in self.launched)
        spans = (began, copied_in), (copied_in, executed), (executed, timeline.now)
        self.iterations.append(Iteration(*spans, tuple(kernels)))

    def _perform(self, some: Iterable[Action], stream: Stream) -> Thread:
        context = self.context
        for action in some:
            self.simulation.count(action.blocks if isinstance(action, Launch) else 0)
            if not isinstance(action, actions.Sleep):
                yield context.unlocked
            match action:
                case Launch():
                    self._launch(action, stream)
                case actions.Copy(destination, source, size, in_stream):
                    ends = destination.on_host, source.on_host
                    rate = LINK_BYTES_PER_SECOND if any(ends) else MEMORY_BYTES_PER_SECOND
                    context.transfer(
                        stream if in_stream else context.null_stream, ends, size / rate
                    )
                    if not in_stream and any(ends):
                        yield context.null_stream.last
                case actions.Fill(buffer, in_stream):
                    seconds = buffer.size / MEMORY_BYTES_PER_SECOND
                    context.transfer(stream if in_stream else context.null_stream, "fill", seconds)
                case actions.Sleep(seconds):
                    yield seconds
                case actions.Free():
                    context.unlocked = context.all_work()
                    yield context.unlocked
                case actions.Wait(device=True):
                    yield context.all_work()
                case actions.Wait():
                    yield stream.last
            yield CALL_SECONDS

    def _launch(self, launch: Launch, stream: Stream) -> None:
        assert launch.duration is not None
        block, now, timed = self.footprints[launch], self.timeline.now, launch.entry == "spin"
        grid = Grid(block, launch.blocks, launch.duration, timed, stream.priority)
        self.context.launch(stream, grid)
        shape, times = (launch.threads, launch.shared_bytes), (now, now + CALL_SECONDS, 0.0)
        resident = block.most * len(block.allowed)
        self.launched.append(
            KernelRun(launch.name, *shape, times, grid.starts, grid.ends, grid.sms, -1, resident)
        )

    def trace(self) -> Trace:
        benchmark, target = self.benchmark, self.simulation.target
        return Trace(
            self.scenario.name,
            self.routine.name,
            target.multiprocessors,
            tuple(self.iterations),
            benchmark.label,
            benchmark.data_size,
            benchmark.release_time,
            device=target.name,
            threads_per_multiprocessor=target.threads_per_multiprocessor,
            simulated=True,
            start_time=self.start_time,
        )
