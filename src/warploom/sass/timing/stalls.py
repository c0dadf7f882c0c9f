"""Results that are used too soon, where only stalls protect them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from warploom.sass.encoding.control import MAX_STALL, NO_BARRIER
from warploom.sass.encoding.fields import FILE_MASKS, FILE_STARTS, register_names
from warploom.sass.encoding.table import Habits
from warploom.sass.instruction import Instruction
from warploom.sass.timing import classes

KNOWN_DELAYS = {"R": 4, "P": 4, "UR": 2, "UP": 2, "guard": 9}
"""No more than this is asked of a gap, as a longer one in ptxas's code may be chance."""

_PREDICATES = FILE_STARTS["P"]


class Dependency(NamedTuple):
    producer: Instruction
    consumer: Instruction
    use: str
    """A register file, or `guard`."""
    registers: int
    cycles: int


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
    return not is_wide and not consumer.excludes(producer.condition)


def short_stalls(
    code: Sequence[Instruction], habits: Mapping[str, Habits]
) -> dict[Instruction, str]:
    found = {}
    for producer, consumer, use, registers, cycles in dependencies(code, KNOWN_DELAYS):
        known = habits.get(producer.mnemonic)
        needed = min(known.least_delay.get(use, 0), KNOWN_DELAYS[use]) if known else 0
        if cycles < needed and not producer.mnemonic.endswith("GMMA"):
            gap = f"{cycles} cycle{'s' * (cycles != 1)}"
            found[consumer] = (
                f"too short a stall: {register_names(registers)[0]} is used {gap} "
                f"after {producer.description}, which needs at least {needed}"
            )
    return found
