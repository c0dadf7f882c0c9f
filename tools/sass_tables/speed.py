"""Times both directions on a million instructions: `python -m tools.sass_tables.speed`.

The code is that of the held-out kernels, repeated as needed. Each step has a process of its own.
"""

from __future__ import annotations

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from tools.sass_tables import corpus
from warploom import sass
from warploom.sass.architectures import ARCHITECTURES
from warploom.sass.cubin.build import build
from warploom.sass.encoding.words import INSTRUCTION_BYTES

TARGET = "sm_90a"
STEPS = ("disassemble", "assemble with hazards", "assemble")


def write_cubin(path: Path, cubins: list[bytes], instructions: int) -> int:
    kernels, count = [], 0
    for kernel in cycle([each for cubin in cubins for each in sass.read_cubin(cubin)[1]]):
        kernels.append(replace(kernel, name=f"k{len(kernels)}"))
        count += len(kernel.code) // INSTRUCTION_BYTES
        if count >= instructions:
            break
    path.write_bytes(build(ARCHITECTURES[TARGET], kernels))
    return count


def measure(step: str, cubin: Path) -> tuple[float, float]:
    """Seconds of processor time, and the process's peak megabytes."""
    source, start = cubin.with_suffix(".sass"), time.process_time()
    if step == "disassemble":
        source.write_text(sass.disassemble(cubin.read_bytes()))
    else:
        sass.assemble(source.read_text(), hazards=step != "assemble")
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=corpus.DIRECTORY)
    parser.add_argument("--instructions", type=int, default=1_000_000)
    options = parser.parse_args()
    groups = corpus.held_out(options.corpus, TARGET, corpus.HELD_OUT_SEED, 3)
    cubins = [cubin for group in groups.values() for cubin in group]
    with TemporaryDirectory() as directory:
        count = write_cubin(path := Path(directory, "large.cubin"), cubins, options.instructions)
        for step in STEPS:
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                seconds, megabytes = pool.submit(measure, step, path).result()
            print(
                f"{step}: {count / seconds:,.0f} a second of {count:,}, {megabytes:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
