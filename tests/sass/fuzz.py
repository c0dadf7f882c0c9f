"""Damaged sources and cubins, under a cap on memory. `test_fuzz.py` runs it in its own process.

Usage: fuzz.py SEED ROUNDS FILE..., with sources and cubins to start from. It prints how many of
each kind were accepted and refused; any error but an `AssemblyError` ends it.
"""

import json
import re
import resource
import sys
from collections import Counter
from pathlib import Path
from random import Random

from warploom import elf, sass

MEMORY_BYTES = 600 * 2**20
PIECES = [
    *"!,;:[]{}()-+~|@.#`$%*/\\\0\t\r\n é²٣\u2028\ud800",
    *("RZ", "URZ", "PT", "R254", "P7", "0x", "-0x1", "1e999", "+QNAN(0x1)", "0xffffffff", "9" * 40),
    *("/*", "$@", "`(a)", ".reuse", ".BITS()", ".BITS(999)", "{stall=0 yield}", "F1.5", "c[0x0]"),
    *("\n!Unroll 3 R0 R1 1\n", "\n!Macro MOV a, b\n", "\n!EndMacro\n", "\n!Align 4096\n"),
    *("\n!Capitalize on\n", "\n!SetMasterParser nvidia\n", "\n!SetInstructionParser asfermi\n"),
    *("\n!SetInstructionParser nvidia\n", "\n!Arch sm_20\n", "\n!Machine 32\n", "\n!Cubin\n"),
]
NUMBERS = [0, 1, 2, 3, 4, 8, 9, 16, 0x7F, 0xFF, 0xFFFF, 2**16, 2**31, 2**32 - 1]


def damaged_source(source, rng):
    tokens = re.findall(r"\w+|\s+|.", source)
    for _ in range(rng.randint(1, 2)):
        place = rng.randrange(len(tokens))
        tokens[place] = rng.choice(["", rng.choice(tokens), rng.choice(PIECES), tokens[place] * 9])
    return "".join(tokens)


def damaged_cubin(cubin, rng):
    """The headers and each small section are as likely a place as a large one."""
    sections = [(each.offset, len(each.data)) for each in elf.read(cubin).sections if each.data]
    end = max(map(sum, sections))
    spans = [(0, 64), *sections, *[(end, len(cubin) - end)] * 8]
    data = bytearray(cubin)
    for start, size in rng.choices(spans, k=rng.randint(1, 3)):
        place, width = start + rng.randrange(size), rng.choice([1, 1, 2, 4])
        value = rng.choice([*NUMBERS, rng.getrandbits(32)]).to_bytes(4, "little")
        data[place : place + width] = value[:width]
    return bytes(data)


def use(sample, rng):
    if isinstance(sample, str):
        return sass.assemble(damaged_source(sample, rng))
    cubin = damaged_cubin(sample, rng)
    if rng.random() < 0.2:
        name = next(each.name for each in elf.read(sample).sections if ".text." in each.name)
        return sass.patch(cubin, name, 0, "NOP")
    source = sass.disassemble(cubin, embed=False, controls=rng.random() < 0.8)
    return sass.assemble(source.replace("}\n", "}\nNOP\n", 1), base=cubin)


def main(seed, rounds, *files):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    paths = map(Path, files)
    samples = [path.read_bytes() if path.suffix == ".cubin" else path.read_text() for path in paths]
    outcomes = Counter()
    for number in range(int(rounds)):
        sample = samples[number % len(samples)]
        kind = "source" if isinstance(sample, str) else "cubin"
        try:
            use(sample, Random(f"{seed} {number}"))
            outcomes[f"{kind} accepted"] += 1
        except sass.AssemblyError as error:
            assert error.message in str(error)
            outcomes[f"{kind} refused"] += 1
        except BaseException as error:
            error.add_note(f"in round {number} of seed {seed}")
            raise
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
