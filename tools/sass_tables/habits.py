"""Which control codes a form may have, and what ptxas's say of each mnemonic."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from random import Random

from tools.sass_tables.layouts import Numbers
from tools.sass_tables.oracle import Oracle
from warploom.errors import UNKNOWN
from warploom.sass.encoding.codec import Codec
from warploom.sass.encoding.control import MAX_STALL, NO_BARRIER, Control, control_of
from warploom.sass.encoding.table import Entry, Habits
from warploom.sass.encoding.words import ALWAYS
from warploom.sass.instruction import Instruction
from warploom.sass.source.statements import Statement
from warploom.sass.timing.stalls import KNOWN_DELAYS, dependencies

HORIZON = 16
ENOUGH = 200
"""With fewer uses of a mnemonic's results, the shortest gap says little, and is not kept."""

_PROBES = {
    "plain": Control(5),
    "wait": Control(5, wait=2),
    "write": Control(5, write=1),
    "read": Control(5, read=1),
}
_NOWHERE = Statement("", UNKNOWN)


def with_bans(oracle: Oracle, entries: dict[str, Entry]) -> dict[str, Entry]:
    """Asks which items of a control code are illegal. Even forms of one opcode differ in that."""
    numbers, rng = Numbers(oracle.architecture.uniform_zero), Random(0)
    examples = [numbers.sample(entry, rng) | ALWAYS for entry in entries.values()]
    words = [word | probe.bits for word in examples for probe in _PROBES.values()]
    answers, found = iter(oracle.ask(words, own_controls=True)), {}
    for key, entry in entries.items():
        illegal = [item for item in _PROBES if not next(answers).text]
        found[key] = entry if "plain" in illegal else entry._replace(bans=" ".join(illegal))
    return found


def learn_habits(codec: Codec, kernels: Iterable[list[int]]) -> dict[str, Habits]:
    controls = defaultdict(set)
    gaps: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for words in kernels:
        code = []
        for word in words:
            decoded, control = codec.decode(word), control_of(word)
            code.append(Instruction(_NOWHERE, decoded[0] if decoded else None, word, control))
            controls[code[-1].mnemonic].add(control)
        for dependency in dependencies(code, dict.fromkeys(KNOWN_DELAYS, HORIZON)):
            gaps[dependency.producer.mnemonic][dependency.use].append(dependency.cycles)
    return {
        mnemonic: Habits(
            signals=any(control.write != NO_BARRIER for control in seen),
            holds=any(control.read != NO_BARRIER for control in seen),
            least_stall=min(control.stall or MAX_STALL for control in seen),
            least_delay={
                use: min(cycles)
                for use, cycles in sorted(gaps[mnemonic].items())
                if len(cycles) >= ENOUGH
            },
        )
        for mnemonic, seen in controls.items()
        if mnemonic
    }


def with_earlier(habits: dict[str, Habits], earlier: dict[str, Habits]) -> dict[str, Habits]:
    """Both are ptxas's doing. An earlier stall stays, so that filled-in codes do not drift."""
    merged = earlier | habits
    for mnemonic in habits.keys() & earlier.keys():
        new, old = habits[mnemonic], earlier[mnemonic]
        delays = {use: min(n, old.least_delay.get(use, n)) for use, n in new.least_delay.items()}
        signals, holds = new.signals or old.signals, new.holds or old.holds
        merged[mnemonic] = Habits(signals, holds, old.least_stall, old.least_delay | delays)
    return merged
