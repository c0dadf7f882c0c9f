"""Registers that are used while an access, which a barrier should guard, may be at work on them."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from warploom.sass.encoding.control import BARRIERS, NO_BARRIER, barriers_in
from warploom.sass.encoding.fields import FILE_MASKS, register_names
from warploom.sass.encoding.words import ALWAYS
from warploom.sass.instruction import Instruction
from warploom.sass.timing import classes

_ALL_BARRIERS = (1 << BARRIERS) - 1


class _Pending(NamedTuple):
    """A kind of unfinished work on registers."""

    is_write: bool
    mnemonic: str
    condition: int
    barriers: int
    """Waiting on any of these shows it finished."""


_State = dict[_Pending, int]


def missing_waits(
    code: Sequence[Instruction], jumps: Mapping[int, int], most: int
) -> dict[Instruction, str]:
    """Carries the pending work along every path until no branch target learns of more."""
    starts = set(jumps.values())
    # Code that only calls and indirect branches reach starts with nothing known to be pending.
    queue = [0, *(position + 1 for position, each in enumerate(code) if _ends_path(each))]
    entries: dict[int, _State] = {position: {} for position in queue}
    queued = set(queue)
    found: dict[Instruction, str] = {}

    def reach(position: int, state: _State) -> None:
        is_new, known = position not in entries, entries.setdefault(position, {})
        more = {key: known.get(key, 0) | registers for key, registers in state.items()}
        if is_new or any(known.get(key) != registers for key, registers in more.items()):
            known.update(more)
            if position not in queued:
                queued.add(position)
                heapq.heappush(queue, position)

    while queue:
        queued.discard(first := heapq.heappop(queue))
        state = dict(entries[first])
        for position in range(first, len(code)):
            if position != first and position in starts:
                reach(position, state)
                break
            instruction = code[position]
            state = state and _after_waits(instruction, state)
            for pending, registers in _clashes(instruction, state) if state else ():
                state[pending] &= ~registers
                if len(found) < most:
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
        if not registers & (reads | writes) or instruction.excludes(pending.condition):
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
    return f"a missing wait: {culprit.description} may still have to {role} {register}; {cure}"
