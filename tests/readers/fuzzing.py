"""Seeded damage to text and to JSON, and a capped process in which a reader meets it.

`WARPLOOM_ROUNDS=100` makes a hundred times as many inputs.
"""

import copy
import json
import os
import random
import re
import resource
import traceback
from collections import Counter
from pathlib import Path

from warploom.errors import WarploomError

from ..faults.forks import Fork

SCALE = int(os.environ.get("WARPLOOM_ROUNDS", "1"))
SPARE_BYTES = 1 << 30

_PIECE = re.compile(r"\d+|\w+|\s+|.")
_NUMBERS = ["0", "1", "-1", "3", "64", "999999999", "9" * 20, "9" * 5000, "1e+999", "٣", "²"]
_ODDITIES = [*'"\\#@%$[](){}<>,.:;=!*/\n\0\u2028\ud800é', "", "/*", "//"]
_VALUES = [
    *(None, True, "", "1", "\0", "\ud800", "../é" * 300, [], {}, [[]], [0], [1, 2, 3], {"": 1}),
    *(0, 1, 2, -1, 0.5, 1e-320, 2**31, 2**64, 10**400, 1e308, float("inf"), float("nan")),
]


def damaged_text(text: str, chance: random.Random) -> str:
    kind = chance.random()
    if kind < 0.05:
        return text[: chance.randrange(len(text))]
    pieces = text.splitlines(keepends=True) if kind < 0.25 else _PIECE.findall(text)
    for _ in range(chance.choice([1, 1, 2, 5])):
        place = chance.randrange(len(pieces))
        others = _NUMBERS if pieces[place].isdigit() else chance.choice([pieces, _ODDITIES])
        pieces[place] = chance.choice(others)
    return "".join(pieces)


def damaged_json(text: str, chance: random.Random) -> str:
    """Mostly still JSON, so that it gets past the syntax."""
    if chance.random() < 0.15:
        return damaged_text(text, chance)
    document = json.loads(text)
    holder, key = chance.choice(list(_places(document)))
    if (kind := chance.random()) < 0.15:
        del holder[key]
    elif kind < 0.3:
        other, other_key = chance.choice(list(_places(document)))
        holder[key] = copy.deepcopy(other[other_key])
    else:
        holder[key] = chance.choice(_VALUES)
    return json.dumps(document)


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        if not isinstance(holder[key], dict | list):
            if isinstance(key, str) or key < 2:
                yield holder, key
        else:
            yield holder, key
            yield from _places(holder[key])


def capped(work):
    """Runs it in a process with 1 GiB to spare. One that hangs fails the test."""

    def run():
        held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (held + SPARE_BYTES,) * 2)
        return work()

    return Fork(run).result(scale=SCALE)


def outcome(read, text: str) -> str:
    try:
        read(text)
    except WarploomError as error:
        assert error.message in str(error)
        return "refused"
    except Exception:
        raise AssertionError(f"{text[:3000]!a}\n{traceback.format_exc()[-3000:]}") from None
    return "read"


def fuzz(read, sample: str, damage, rounds: int) -> Counter:
    """How many damaged copies were read and refused. Any error but Warploom's fails the test."""

    def work():
        read(sample)
        chance = random.Random(1)
        return Counter(outcome(read, damage(sample, chance)) for _ in range(rounds * SCALE))

    outcomes = capped(work)
    assert isinstance(outcomes, Counter), f"the process ended with status {outcomes}"
    return outcomes
