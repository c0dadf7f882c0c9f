"""Finds registers that are used before they are ready: a missing wait, or too short a stall.

It reports only what ptxas never does, so silence is no proof that code is safe.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from warploom.sass.encoding.codec import ALWAYS, NEGATED_GUARD
from warploom.sass.encoding.control import BARRIERS, MAX_STALL, NO_BARRIER, barriers_in
from warploom.sass.encoding.fields import FILE_MASKS, FILE_STARTS, register_names
from warploom.sass.encoding.table import Habits
from warploom.sass.errors import Notice
from warploom.sass.instruction import Instruction
from warploom.sass.timing import classes

MAX_NOTICES = 100
"""For one kernel."""
KNOWN_DELAYS = {"R": 4, "P": 4, "UR": 2, "UP": 2, "guard": 9}
"""No more than this is asked of a gap, as a longer one in ptxas's code may be chance."""

_PREDICATES = FILE_STARTS["P"]
_ALL_BARRIERS = (1 << BARRIERS) - 1


class Dependency(NamedTuple):
    producer: Instruction
    consumer: Instruction
    use: str
    """A register file, or `guard`."""
    registers: int
    cycles: int


class _Pending(NamedTuple):
    """A kind of unfinished work on registers."""

    is_write: bool
    mnemonic: str
    condition: int
    barriers: int
    """Waiting on any of these shows it finished."""


_State = dict[_Pending, int]


def check(
    code: Sequence[Instruction], jumps: Mapping[int, int], habits: Mapping[str, Habits]
) -> list[Notice]:
    """`jumps` gives the position of the target for the position of each direct branch."""
    found = {**_short_stalls(code, habits), **_missing_waits(code, jumps)}
    notices = [Notice(text, each.statement.location) for each, text in found.items()]
    return sorted(notices, key=lambda notice: notice.location[:3])[:MAX_NOTICES]


def dependencies(code: Sequence[Instruction], horizons: Mapping[str, int]) -> Iterator[Dependency]:
    """Each use of a result sooner than its kind's horizon, where only stalls protect it."""
    now = 0
    recent: list[tuple[int, Instruction, int]] = []
    for consumer in code:
        control, used = consumer.control, consumer.reads | consumer.guard
        assert control
        for issued, producer, written in recent:
            if written & used and _is_timed(producer, consumer):
                uses = {file: written & consumer.reads & mask for file, mask in FILE_MASKS.items()}
                for use, registers in (*uses.items(), ("guard", written & consumer.guard)):
                    if registers and now - issued < horizons[use]:
                        yield Dependency(producer, consumer, use, registers, now - issued)
        writes, issued, now = consumer.writes, now, now + (control.stall or MAX_STALL)
        recent = [
            (at, by, what & ~writes)
            for at, by, what in recent
            if now - at < (horizons["guard"] if what >> _PREDICATES else horizons["R"])
        ]
        mnemonic = consumer.mnemonic
        if mnemonic in classes.ENDS_PATH or mnemonic in ("CALL", ""):
            recent = []
        elif writes and control.write == NO_BARRIER and mnemonic not in classes.UNTIMED:
            recent.append((issued, consumer, writes))


def _is_timed(producer: Instruction, consumer: Instruction) -> bool:
    """A wide product takes and gives its halves at different times, so has no one delay."""
    is_wide = producer.is_wide_product or consumer.is_wide_product
    return not is_wide and not _exclusive(producer.condition, consumer.condition)


def _exclusive(one: int, other: int) -> bool:
    """Whether two guards never both hold."""
    return one ^ other == NEGATED_GUARD or ALWAYS | NEGATED_GUARD in (one, other)


def _short_stalls(
    code: Sequence[Instruction], habits: Mapping[str, Habits]
) -> dict[Instruction, str]:
    found = {}
    for producer, consumer, use, registers, cycles in dependencies(code, KNOWN_DELAYS):
        known = habits.get(producer.mnemonic)
        needed = min(known.least_delay.get(use, 0), KNOWN_DELAYS[use]) if known else 0
        if cycles < needed and not producer.mnemonic.endswith("GMMA"):
            found[consumer] = (
                f"too short a stall: {register_names(registers)[0]} is used {cycles} "
                f"cycle{'s' * (cycles != 1)} after {_name(producer)}, which needs at least {needed}"
            )
    return found


def _missing_waits(code: Sequence[Instruction], jumps: Mapping[int, int]) -> dict[Instruction, str]:
    """Carries the pending work along every path until no branch target learns of more."""
    starts = set(jumps.values())
    # Code that only calls and indirect branches reach starts with nothing known to be pending.
    queue = [0, *(position + 1 for position, each in enumerate(code) if _ends_path(each))]
    entries: dict[int, _State] = {position: {} for position in queue}
    found: dict[Instruction, str] = {}

    def reach(position: int, state: _State) -> None:
        is_new, known = position not in entries, entries.setdefault(position, {})
        more = {key: known.get(key, 0) | registers for key, registers in state.items()}
        if is_new or any(known.get(key) != registers for key, registers in more.items()):
            known.update(more)
            if position not in queue:
                heapq.heappush(queue, position)

    while queue:
        first = heapq.heappop(queue)
        state = dict(entries[first])
        for position in range(first, len(code)):
            if position != first and position in starts:
                reach(position, state)
                break
            instruction = code[position]
            state = state and _after_waits(instruction, state)
            for pending, registers in _clashes(instruction, state) if state else ():
                state[pending] &= ~registers
                if len(found) < MAX_NOTICES:
                    found[instruction] = _describe(code, position, pending, registers)
            state = _after_issue(instruction, state)
            if position in jumps:
                reach(jumps[position], state)
            if _ends_path(instruction):
                break
    return found


def _ends_path(instruction: Instruction) -> bool:
    form = instruction.form
    if not form or form.mnemonic not in classes.ENDS_PATH or instruction.condition != ALWAYS:
        return False
    return not any(place.kind in ("P", "UP", "UR") for place in form.slots)


def _after_waits(instruction: Instruction, state: _State) -> _State:
    form, control = instruction.form, instruction.control
    assert control
    if not form:
        return {}
    waits = control.wait
    if form.mnemonic == "DEPBAR":
        waits = _ALL_BARRIERS
    if not waits:
        return state
    return {key: registers for key, registers in state.items() if not key.barriers & waits}


def _clashes(instruction: Instruction, state: _State) -> list[tuple[_Pending, int]]:
    clashes = []
    reads, writes = instruction.reads | instruction.guard, instruction.writes
    for pending, registers in state.items():
        if not registers & (reads | writes) or _exclusive(pending.condition, instruction.condition):
            continue
        clash = registers & reads if pending.is_write else 0
        # Work in one queue is done in order, so one access may overwrite another's registers.
        is_queued = instruction.mnemonic in classes.UNTIMED or _has_barrier(instruction)
        if not is_queued and classes.queue(instruction.mnemonic) != classes.queue(pending.mnemonic):
            clash |= registers & writes
        if clash:
            clashes.append((pending, clash))
    return clashes


def _has_barrier(instruction: Instruction) -> bool:
    control = instruction.control
    return control is not None and min(control.write, control.read) < NO_BARRIER


def _after_issue(instruction: Instruction, state: _State) -> _State:
    control, mnemonic = instruction.control, instruction.mnemonic
    assert control
    if mnemonic == "CALL":
        return {}
    if mnemonic == "BAR":  # It queues behind earlier accesses, so they have read their sources.
        state = {key: registers for key, registers in state.items() if key.is_write}
    if mnemonic not in classes.UNTIMED and not _has_barrier(instruction):
        return state
    written = 1 << control.write & _ALL_BARRIERS
    read = written | 1 << control.read & _ALL_BARRIERS
    after: _State = {}
    for key, registers in state.items():
        # A barrier also vouches for earlier work in the same queue.
        if key.is_write:
            registers &= ~instruction.writes
            more = written if classes.queue(key.mnemonic) == classes.queue(mnemonic) else 0
        else:
            more = read
        if registers:
            key = key._replace(barriers=key.barriers | more) if more & ~key.barriers else key
            after[key] = after.get(key, 0) | registers
    own = [(False, read, instruction.reads & FILE_MASKS["R"])]
    if written or mnemonic in classes.UNTIMED:
        # An atomic's predicate is known as soon as its sources are read.
        is_early = mnemonic == "ATOM" and not instruction.writes & FILE_MASKS["R"]
        own.append((True, read if is_early else written, instruction.writes))
    for is_write, barriers, registers in own:
        if registers:
            key = _Pending(is_write, mnemonic, instruction.condition, barriers)
            after[key] = after.get(key, 0) | registers
    return after


def _describe(code: Sequence[Instruction], position: int, pending: _Pending, clash: int) -> str:
    earlier = (code[(position - back) % len(code)] for back in range(1, len(code) + 1))
    culprit = next(
        each
        for each in earlier
        if each.mnemonic == pending.mnemonic
        and clash & (each.writes if pending.is_write else each.reads)
    )
    role = "write" if pending.is_write else "read"
    cure = f"give that instruction a {role} barrier, and wait on it here"
    if pending.barriers:
        cure = f"wait on barrier {' or '.join(map(str, barriers_in(pending.barriers)))} here"
    register = register_names(clash)[0]
    return f"a missing wait: {_name(culprit)} may still have to {role} {register}; {cure}"


def _name(instruction: Instruction) -> str:
    return f"the {instruction.mnemonic} on line {instruction.statement.location.line}"
