"""Safe control codes for the instructions that have none.

Every result gets a generous delay, and every access a barrier. Nothing is left in flight across a
branch, a fence or a block barrier, so the code can be walked once, top to bottom. Written codes
are never changed: where a gap is too short and no code of ours precedes it, a NOP goes in.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warploom.sass.encoding.codec import Codec
from warploom.sass.encoding.control import BARRIERS, MAX_STALL, NO_BARRIER, REUSE_MASK, Control
from warploom.sass.encoding.fields import FILE_MASKS
from warploom.sass.instruction import Instruction, nop
from warploom.sass.timing import classes

SIMPLE_DELAY = 6
"""Cycles from one of `classes.SIMPLE` to another that uses its result."""
USUAL_DELAY = 15
LONG_DELAY = 24
"""For double precision, and from a register to a uniform one."""
MATRIX_DELAY = 48
BRANCH_STALL = 6
UNIFORM_STALL = 2
BARRIER_STALL = 2
"""A barrier cannot be waited on sooner after it is set."""

_VECTORS = FILE_MASKS["R"]
_VALUES = FILE_MASKS["R"] | FILE_MASKS["UR"]


class _Plan(NamedTuple):
    """How the filler treats a form."""

    simple: bool
    delay: int
    stall: int
    may_wait: bool
    signals: bool
    holds: bool
    fence: bool
    """Everything before it must be done first, and it before what follows."""


class _Flight(NamedTuple):
    """An instruction that may still be at work on its registers."""

    issued: int
    plan: _Plan
    writes: int
    reads: int


@dataclass
class _Barrier:
    writes: int = 0
    reads: int = 0
    busy: bool = False
    set_at: int = 0


def fill(
    codec: Codec, code: Sequence[Instruction], targets: Collection[Instruction]
) -> list[Instruction]:
    """Gives every instruction a control code. `targets` are those that branches may reach."""
    filler = _Filler(codec, code)
    for instruction in code:
        if instruction.control:
            filler.keep(instruction, instruction.control)
        else:
            filler.schedule(instruction, instruction in targets)
    return filler.code


class _Filler:
    def __init__(self, codec: Codec, code: Sequence[Instruction]) -> None:
        self.codec = codec
        self.code: list[Instruction] = []
        self.now = 0
        self.last_is_ours = False
        self.ours_done = 0
        """When the results of all that we scheduled are ready."""
        self.flights: list[_Flight] = []
        self.barriers = [_Barrier() for _ in range(BARRIERS)]
        self.owed = 0
        """Barriers that the next instruction must wait on, whatever it is."""
        self.plans: dict[str, _Plan] = {}
        self.first_barrier = int(any(each.mnemonic in classes.COMMITS for each in code))
        self.written_barriers = 0
        for each in code:
            if each.control and each.mnemonic not in classes.COMMITS:
                self.written_barriers |= 1 << each.control.write | 1 << each.control.read
        self.written_barriers &= (1 << BARRIERS) - 1
        self.unsure = False
        """Whether written codes may have left barriers set."""

    def keep(self, instruction: Instruction, control: Control) -> None:
        """A written code cannot know of our results, so they are complete before it."""
        if busy := self._conflicts(-1, -1):
            self._release(busy)
            self._pad(instruction, 1, busy)
        if self.last_is_ours:
            self._delay(instruction, self.ours_done)
        self._issue(instruction, control, self._plan(instruction))
        self.last_is_ours, self.unsure = False, True

    def schedule(self, instruction: Instruction, is_target: bool) -> None:
        plan = self._plan(instruction)
        reads, writes = instruction.reads | instruction.guard, instruction.writes
        if plan.fence:
            reads = writes = -1
        wait = self._conflicts(reads, writes) | self.owed
        self.unsure |= is_target
        if self.unsure and reads | writes:
            wait, self.unsure = wait | self.written_barriers, False
        self._release(wait)
        if wait and not plan.may_wait:
            self._pad(instruction, 1, wait)
            wait = 0
        self._delay(instruction, self._earliest(plan, reads, writes))
        # The reuse cache is not told of our writes.
        instruction.word &= ~REUSE_MASK
        if self.code and writes:
            self.code[-1].word &= ~REUSE_MASK

        write = read = NO_BARRIER
        if instruction.mnemonic in classes.COMMITS:
            write, read = (0, read) if plan.signals else (write, 0)
        else:
            if plan.signals:
                write = self._take(instruction.writes, 0)
            if instruction.mnemonic == "MEMBAR":
                read = self._take(0, 0)
                self.owed = 1 << read
            elif plan.holds and instruction.reads & _VALUES:
                read = self._take(0, instruction.reads & _VALUES)
            if plan.fence and plan.signals:
                self.owed = 1 << write
        stall = max(plan.stall, BARRIER_STALL if min(write, read) < NO_BARRIER else 1)
        if instruction.writes:
            self.ours_done = max(self.ours_done, self.now + plan.delay)
        self._issue(instruction, _control(stall, write, read, wait), plan)
        self.last_is_ours = True

    def _issue(self, instruction: Instruction, control: Control, plan: _Plan) -> None:
        instruction.control = control
        self.code.append(instruction)
        # Only simple arithmetic is sure to read its sources, uniform ones aside, before the next
        # instruction writes them. On Hopper, UIMAD.WIDE was seen to read one too late.
        slow_reads = instruction.reads & (~_VECTORS if plan.simple else -1)
        self.flights = [each for each in self.flights if each.issued + each.plan.delay > self.now]
        self.flights.append(_Flight(self.now, plan, instruction.writes, slow_reads))
        self.now += control.stall

    def _earliest(self, plan: _Plan, reads: int, writes: int) -> int:
        earliest = 0
        for issued, other, written, being_read in self.flights:
            if clash := written & (reads | writes) | being_read & writes:
                is_quick = plan.simple and other.simple and not clash & ~_VECTORS
                earliest = max(earliest, issued + (SIMPLE_DELAY if is_quick else other.delay))
        return earliest

    def _delay(self, instruction: Instruction, until: int) -> None:
        while self.now < until:
            last = self.code[-1].control
            if self.last_is_ours and last and last.stall < MAX_STALL:
                stall = min(last.stall + until - self.now, MAX_STALL)
                self.code[-1].control = _control(stall, last.write, last.read, last.wait)
                self.now += stall - last.stall
            else:
                self._pad(instruction, min(until - self.now, MAX_STALL))

    def _pad(self, before: Instruction, stall: int, wait: int = 0) -> None:
        self.code.append(nop(self.codec, before, _control(stall, wait=wait)))
        self.now += stall
        self.last_is_ours = True

    def _conflicts(self, reads: int, writes: int) -> int:
        mask = 0
        for number, each in enumerate(self.barriers):
            if each.busy and (writes < 0 or each.writes & (reads | writes) or each.reads & writes):
                mask |= 1 << number
        return mask

    def _release(self, mask: int) -> None:
        self.owed = 0
        for number in range(BARRIERS if mask else 0):
            if mask >> number & 1:
                self.barriers[number] = _Barrier()

    def _take(self, writes: int, reads: int) -> int:
        """A free barrier, or else the newest: they count, so sharing one only waits longer."""
        choices = range(self.first_barrier, BARRIERS)
        free = (number for number in choices if not self.barriers[number].busy)
        number = next(free, max(choices, key=lambda each: self.barriers[each].set_at))
        old = self.barriers[number]
        self.barriers[number] = _Barrier(old.writes | writes, old.reads | reads, True, self.now)
        return number

    def _plan(self, instruction: Instruction) -> _Plan:
        key = instruction.form.key if instruction.form else ""
        if key not in self.plans:
            self.plans[key] = _plan(self.codec, instruction)
        return self.plans[key]


def _control(stall: int, write: int = NO_BARRIER, read: int = NO_BARRIER, wait: int = 0) -> Control:
    return Control(stall, stall > 2, write, read, wait)


def _plan(codec: Codec, instruction: Instruction) -> _Plan:
    """A mnemonic that ptxas never used gets every precaution."""
    form, mnemonic = instruction.form, instruction.mnemonic
    has_result = form is not None and (
        any(place.writes for place in form.registers) or mnemonic in ("R2P", "UR2UP")
    )
    habits, bans = codec.table.habits.get(mnemonic), form.bans if form else []
    if mnemonic in classes.FLOW:
        stall = max(BRANCH_STALL, habits.least_stall if habits else 0)
        return _Plan(False, USUAL_DELAY, stall, "wait" not in bans, False, False, True)
    signals = habits.signals if habits else has_result
    holds = (habits.holds or signals) if habits else True
    fence = mnemonic not in classes.INDEPENDENT and (signals or not has_result)
    fence &= mnemonic != "NOP"
    delay = LONG_DELAY if mnemonic in classes.DOUBLES or mnemonic == "R2UR" else USUAL_DELAY
    if mnemonic.endswith("MMA") and not mnemonic.endswith("GMMA"):
        delay = MATRIX_DELAY
    stall = MAX_STALL if fence or not habits else habits.least_stall
    stall = max(stall, UNIFORM_STALL if mnemonic.startswith("U") else 1)
    is_simple = mnemonic in classes.SIMPLE and not instruction.is_wide_product
    signals, holds = signals and "write" not in bans, holds and "read" not in bans
    return _Plan(is_simple, delay, stall, "wait" not in bans, signals, holds, fence)
