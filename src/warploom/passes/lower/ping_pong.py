"""Turns at the tensor cores, which warpgroups take within a tile, or teams from tile to tile."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from warploom.ir import Block, Value, ops
from warploom.passes.analysis.register_budget import GROUP_WARPS
from warploom.passes.lower.pipelines import Cursor, TmaPipeline
from warploom.passes.lower.threads import COMPUTE_BARRIER, Threads


class PingPong:
    """Each party waits at a named barrier of its own, at which the one before it arrives."""

    def __init__(self, b: Threads, pipelines: Iterable[TmaPipeline]) -> None:
        self.builder, launch = b, b.launch
        if launch.teams > 1:
            self.parties, self.own, warps = launch.teams, b.team, launch.warps
            self.pipelines, self.due = list(pipelines), Cursor(b, launch.teams, "due")
        else:
            self.parties, warps = launch.warps // GROUP_WARPS, GROUP_WARPS
            self.own, self.pipelines, self.due = b.quotient(b.warp, warps), [], Cursor(b, 1, "due")
        self.threads = 2 * warps * b.target.lanes

    def step(self, op: ops.PingPong) -> None:
        b = self.builder
        match op.action:
            case "take":
                self._wait()
                for pipeline in self.pipelines:
                    pipeline.take_over(self.own)
            case "pass":
                self._hand_on()
            case "open":
                with b.when(b.equal(self.own, self.parties - 1)):
                    self._hand_on()
            case "close":
                with b.when(b.equal(self.own, self.due.peek())):
                    self._wait()

    def next_team(self, op: ops.NextTeam, lower: Callable[[Block], object]) -> None:
        b = self.builder
        with b.when(b.equal(self.own, self.due.advance()[0])):
            lower(op.body)

    def _wait(self) -> None:
        self.builder.emit(ops.Barrier("block", self._barrier(self.own), self.threads))

    def _hand_on(self) -> None:
        b = self.builder
        following = b.remainder(b.add(self.own, 1), self.parties)
        for pipeline in self.pipelines:
            pipeline.hand_over(following)
        b.emit(ops.Barrier("block", self._barrier(following), self.threads, "arrive"))

    def _barrier(self, party: Value) -> Value:
        return self.builder.add(party, COMPUTE_BARRIER + self.builder.launch.teams)
