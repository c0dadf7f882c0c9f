"""Finds races in global memory.

An access is checked against the history of each of its elements, and then joins that history.

| This access | must come after |
|---|---|
| A load | one of the stores of the present value, and every atomic that has changed it since |
| A store that changes the element | every access since the last store that did |
| A store of the value that a store put there | all that the first such store had to come after |
| An atomic that changes the element | every store and plain load since that store |
| Any other atomic | one of the stores of the present value |

Any other store leaves the bytes as they were, and counts as a load. With these rules, whichever of
two accesses runs second finds the other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, NoReturn

import numpy as np

from warploom.emulator.causality import NOTHING, Causality, joined
from warploom.emulator.clocks import GLOBAL, Clocks
from warploom.emulator.interpreter import Fault, Frame
from warploom.emulator.shadows import (
    ACCESS,
    ANY_LANE,
    BEFORE,
    LOAD,
    PARENT,
    STORE,
    UPDATE,
    WARP,
    Access,
    History,
    Shadow,
)
from warploom.emulator.tensors import Memory
from warploom.emulator.waiting import at
from warploom.ir import Op, ops
from warploom.ir.arithmetic import Array
from warploom.ir.ops.memory import ACQUIRING, RELEASING

_WARP_BITS = 12
_WARP_MASK = (1 << _WARP_BITS) - 1
_FEW_RUNS = 16


def watching(frame: Frame, memory: Memory) -> Detector | None:
    """The frame's detector, if its launch may write any of a tensor's bytes."""
    detector = frame.detector
    return detector if detector and memory in detector.history.shadows else None


def store(
    frame: Frame, memory: Memory, offsets: Array, values: Array, threads: Array, shift: int = 0
) -> None:
    """Run a plain store, and check it."""
    changed = memory.write(offsets, values)
    memory.check_holds(offsets, values)
    if detector := watching(frame, memory):
        detector.store(frame.op, memory, offsets, threads, changed, shift)


class _Cells(NamedTuple):
    """The cells that an access touches, with what it does to each."""

    numbers: Array
    offsets: Array
    warps: Array
    lanes: Array
    changed: Array

    def where(self, chosen: Array) -> _Cells:
        return _Cells(*(column[chosen] for column in self))


class _Groups(NamedTuple):
    """An access's cells, grouped by their row, by the warp, and by whether they change."""

    access: Access
    cells: _Cells
    of_cell: Array
    rows: Array
    warps: Array
    changed: Array


class Detector:
    """Checks the accesses of one cluster.

    Its methods take offsets with a row for each instruction, and either the thread of each
    instruction or one thread for all. `shift` is that of `Access`.
    """

    def __init__(self, history: History, clocks: Clocks) -> None:
        self.history, self.clocks = history, clocks
        self._passed: defaultdict[tuple[int, bool], set[int]] = defaultdict(set)
        """For each kind of check, the rows and warps that have passed it, and so always will."""
        self._released: dict[tuple[Shadow, int, int], Array] = {}
        """The clock of each warp's last release of a cell."""

    @cached_property
    def causality(self) -> Causality:
        return Causality(self.clocks, self.history.columns)

    def load(self, op: Op, memory: Memory, offsets: Array, threads: Array, shift: int = 0) -> None:
        if not offsets.size:
            return
        access = self._begin(op, "reads", memory, shift)
        cells = self._cells(memory, offsets, threads, np.zeros(1, bool))
        for groups, rows, numbers in self._record(access, cells):
            if groups.rows.any():
                self._check(groups, rows[:, STORE], STORE, any_one=True)
                self._check(groups, rows[:, UPDATE], UPDATE)
                self._check_lanes(groups, rows[:, STORE])
                if isinstance(op, ops.TmaLoad):
                    self._check_proxy(groups, np.maximum(rows[:, STORE], rows[:, UPDATE]))
            rows[:, LOAD] = numbers

    def store(
        self, op: Op, memory: Memory, offsets: Array, threads: Array, changed: Array, shift: int
    ) -> None:
        if not offsets.size:
            return
        access, shadow = self._begin(op, "writes", memory, shift), self.history.shadows[memory]
        cells = self._cells(memory, offsets, threads, changed)
        for groups, rows, numbers in self._record(access, cells, is_store=True):
            changes = groups.changed
            if groups.rows.any():
                repeats = ~changes & (rows[:, STORE] > 0) & (rows[:, UPDATE] == 0)
                self._check(groups, groups.rows * changes, PARENT)
                self._check(groups, rows[:, BEFORE] * repeats, PARENT)
                self._check(groups, rows[:, UPDATE] * ~changes, UPDATE)
                self._check_lanes(groups, rows[:, STORE] * changes)
                rows[changes, PARENT:] = 0
                rows[changes, BEFORE] = groups.rows[changes]
                changes = changes | repeats
            rows[np.arange(len(rows)), np.where(changes, STORE, LOAD)] = numbers
        lanes = np.where(cells.changed, cells.lanes, np.uint8(ANY_LANE))
        shadow.lanes[cells.numbers] = lanes
        if (shared := shadow.lanes[cells.numbers] != lanes).any():
            shadow.lanes[cells.numbers[shared]] = ANY_LANE
        if shadow.released:
            for cell in shadow.released.keys() & cells.numbers[cells.changed].tolist():
                del shadow.released[cell]

    def atomic(
        self,
        op: Op,
        function: str,
        order: ops.Order,
        memory: Memory,
        offsets: Array,
        threads: Array,
        changed: Array,
    ) -> None:
        if not offsets.size:
            return
        access = self._begin(op, "reads" if function == "load" else "updates", memory, 0)
        cells, shadow = self._cells(memory, offsets, threads, changed), self.history.shadows[memory]
        if order in ACQUIRING and function != "store":
            self._acquire(shadow, cells)
        for groups, rows, numbers in self._record(access, cells):
            if rows[:, STORE].any():
                self._check(groups, rows[:, STORE] * groups.changed, STORE)
                self._check(groups, rows[:, STORE], STORE, any_one=True)
                self._check_lanes(groups, rows[:, STORE])
            self._check(groups, rows[:, LOAD] * groups.changed, LOAD)
            np.copyto(rows[:, UPDATE], numbers, where=groups.changed)
        if function != "load" and (order in RELEASING or (function == "store" and shadow.released)):
            self._release(shadow, cells, order in RELEASING, replaces=function == "store")

    # Synchronisation

    def _acquire(self, shadow: Shadow, cells: _Cells) -> None:
        found = {
            (warp, id(clock)): clock
            for cell, warp in zip(cells.numbers.tolist(), cells.warps.tolist(), strict=True)
            if (clock := shadow.released.get(cell)) is not None
        }
        for (warp, _), clock in found.items():
            self.causality.acquire(warp, clock)

    def _release(self, shadow: Shadow, cells: _Cells, releases: bool, replaces: bool) -> None:
        """An update adds to what earlier releases left, and a store replaces it.

        A relaxed store still carries an earlier release of the same cell by the same warp.
        """
        warps = cells.warps.tolist()
        clocks = {warp: self.causality.release(warp) for warp in set(warps) if releases}
        if replaces:
            shadow.released |= dict.fromkeys(cells.numbers.tolist(), NOTHING)
        for cell, warp in set(zip(cells.numbers.tolist(), warps, strict=True)):
            if releases:
                self._released[shadow, cell, warp] = clocks[warp]
            own = self._released.get((shadow, cell, warp), NOTHING)
            shadow.released[cell] = joined(shadow.released.get(cell, NOTHING), own)

    # The history

    def _begin(self, op: Op, verb: str, memory: Memory, shift: int) -> Access:
        access = Access(op, verb, memory, self.clocks.blocks, self.clocks.stamp(op), shift)
        self.history.accesses.append(access)
        return access

    def _cells(self, memory: Memory, offsets: Array, threads: Array, changed: Array) -> _Cells:
        numbers = self.history.shadows[memory].cells(memory, offsets)
        warps, lanes = np.divmod(threads, self.clocks.lanes)
        columns = offsets.ravel(), warps, lanes.astype(np.uint8), changed.ravel()
        count = len(numbers)
        return _Cells(
            numbers, *(x if len(x) == count else x.repeat(count // len(x)) for x in columns)
        )

    def _record(
        self, access: Access, cells: _Cells, is_store: bool = False
    ) -> Iterator[tuple[_Groups, Array, Array]]:
        """Give each group of cells a new row.

        It yields the groups, copies of their old rows for the caller to check and bring up to date,
        and the new rows' numbers. Warps that touch the same cell take one round each.
        """
        history, shadow = self.history, self.history.shadows[access.memory]
        while True:
            keys = shadow.rows[cells.numbers].astype(np.int64) << _WARP_BITS | cells.warps
            keys, of_cell = _distinct(keys << 1 | cells.changed)
            old, warps = keys >> _WARP_BITS + 1, keys >> 1 & _WARP_MASK
            rows, numbers = history.rows[old], history.numbers(len(keys))
            rows[:, ACCESS], rows[:, WARP], rows[:, PARENT] = len(history.accesses) - 1, warps, old
            self.causality.actors.update((warps + access.shift).tolist())
            yield _Groups(access, cells, of_cell, old, warps, (keys & 1) > 0), rows, numbers
            history.add(rows)
            shadow.rows[cells.numbers] = new = numbers[of_cell]
            if len(keys) == 1 or not (lost := shadow.rows[cells.numbers] != new).any():
                return
            cells = cells.where(lost)
            if is_store:
                cells.changed[:] = False

    def _chain(self, row: int, field: int) -> Iterator[int]:
        """A row and the earlier ones of its kind, or with `PARENT`, all earlier ones."""
        rows = self.history.rows
        while row:
            yield row
            row = rows.item(row, PARENT)
            if field != PARENT:
                row = rows.item(row, field)

    def _is_over(self, row: int, warp: int) -> bool:
        rows = self.history.rows
        access = self.history.accesses[rows.item(row, ACCESS)]
        actor = rows.item(row, WARP) + access.shift
        return self.causality.is_over(warp, access.blocks[0], actor, access.stamp)

    # Checks

    def _check(self, groups: _Groups, heads: Array, field: int, any_one: bool = False) -> None:
        """Fault unless each group's warp comes after all of a chain of rows, or `any_one` of it."""
        if not heads.any():
            return
        keys, passed = (
            heads.astype(np.int64) << _WARP_BITS | groups.warps,
            self._passed[field, any_one],
        )
        for key in sorted(set(keys[heads > 0].tolist()) - passed):
            warp, culprit = key & _WARP_MASK, 0
            for row in self._chain(key >> _WARP_BITS, field):
                known = row << _WARP_BITS | warp in passed
                if known or (any_one and self._is_over(row, warp)):
                    culprit = 0
                    break
                if any_one or not self._is_over(row, warp):
                    culprit = row
                    if not any_one:
                        break
            if culprit:
                self._report(groups, (keys == key)[groups.of_cell], culprit)
            passed.add(key)

    def _check_lanes(self, groups: _Groups, stores: Array) -> None:
        """Fault if another lane of the same warp made a store, and no barrier has followed."""
        rows, clocks = self.history.rows, self.clocks
        recent = []
        for row in set(stores[(stores > 0) & (rows[stores, WARP] == groups.warps)].tolist()):
            access, warp = self.history.accesses[rows.item(row, ACCESS)], rows.item(row, WARP)
            alone = not rows.item(rows.item(row, PARENT), STORE)
            unfenced = access.stamp > clocks.known[warp, GLOBAL, warp]
            if alone and access.blocks == clocks.blocks and unfenced:
                recent.append(row)
        if not recent:
            return
        lanes = self.history.shadows[groups.access.memory].lanes[groups.cells.numbers]
        wrong = (lanes != groups.cells.lanes) & (lanes != ANY_LANE)
        if wrong.any():
            wrong &= (np.isin(stores, recent) & (rows[stores, WARP] == groups.warps))[
                groups.of_cell
            ]
        if wrong.any():
            self._report(groups, wrong, int(stores[groups.of_cell][wrong][0]))

    def _check_proxy(self, groups: _Groups, writes: Array) -> None:
        """TMA reads what threads wrote only after a proxy fence in the warp that starts it."""
        for row, warp in set(zip(writes.tolist(), groups.warps.tolist(), strict=True)):
            write = self.history.accesses[self.history.rows.item(row, ACCESS)] if row else None
            if not write or isinstance(write.op, ops.TmaStore):
                continue
            actor = self.history.rows.item(row, WARP)
            if self.causality.is_fenced(warp, write.blocks[0], actor, write.stamp):
                continue
            element = groups.cells.offsets[(writes == row)[groups.of_cell]][0]
            raise Fault(
                f"missing proxy fence: it reads {groups.access.memory.element(int(element))}, "
                f"which {self._describe(row, groups.access.memory)} in the same launch"
            )

    def _report(self, groups: _Groups, wrong: Array, row: int) -> NoReturn:
        """Raise the race of the first cell that is `wrong` with an earlier access."""
        access, cell = groups.access, groups.cells.where(wrong)
        other = self.history.accesses[self.history.rows.item(row, ACCESS)]
        warp, other_warp = int(cell.warps[0]), self.history.rows.item(row, WARP)
        who, hint = self._name(access, warp), ""
        if other.shift:
            gap = "and that copy may not have ended"
        elif other.blocks != access.blocks:
            gap = "with no release and acquire in between"
            hint = (
                "parallel iterations share an element only through atomics, or after an acquire "
                "that reads the other's release"
            )
        else:
            gap = "with no barrier in between"
            if warp == other_warp:
                who = f"lane {cell.lanes[0]} of {who}"
        raise Fault(
            f"race: {who} {access.verb} {access.memory.element(int(cell.offsets[0]))}, "
            f"which {self._describe(row, access.memory)}, {gap}",
            hint,
        )

    def _describe(self, row: int, memory: Memory) -> str:
        """An earlier access, such as "warp 0 of block 3 writes at scale.py:7:13"."""
        access = self.history.accesses[self.history.rows.item(row, ACCESS)]
        who = self._name(access, self.history.rows.item(row, WARP))
        view = "" if access.memory is memory else f" through {access.memory.name}"
        return f"{who} {access.verb}{view}{at(access.op.location)}"

    def _name(self, access: Access, warp: int) -> str:
        rank, number = divmod(warp, self.clocks.warps // len(access.blocks))
        block = f"block {access.blocks[rank]}"
        return block if self.clocks.lanes == 1 else f"warp {number} of {block}"


def _distinct(keys: Array) -> tuple[Array, Array]:
    """The different keys, and where each key is among them. Equal neighbours need no sorting."""
    edges = np.ones(len(keys) + 1, bool)
    np.not_equal(keys[1:], keys[:-1], out=edges[1:-1])
    (starts,) = edges.nonzero()
    runs = keys[starts[:-1]]
    places = np.arange(len(runs))
    if len(runs) > _FEW_RUNS or len(set(runs.tolist())) < len(runs):
        runs, places = np.unique(runs, return_inverse=True)
    return runs, places.repeat(starts[1:] - starts[:-1])
