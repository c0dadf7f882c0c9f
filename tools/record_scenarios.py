"""Draws scheduling scenarios at random and records them on the GPU, to score the simulator by.

    python tools/record_scenarios.py DIRECTORY FIRST_SEED COUNT

Each goes to `DIRECTORY/FAMILY_SEED/`, as `scenario.json` and its logs. All run in this one process,
since starting CUDA takes longer than a scenario does.
"""

import json
import random
import sys
from pathlib import Path

from warploom.files import write_whole
from warploom.scheduling import parse_scenario
from warploom.scheduling.running.conductor import Conductor
from warploom.scheduling.running.recorder import Recorder, check
from warploom.scheduling.running.worker import work
from warploom.trace import write_trace

FAMILIES = "streams", "priority", "nullstream", "sharedmem", "small", "chains", "mixed", "many"
LARGE, SMALL = (128, 256, 512, 768, 1024), (32, 64, 96, 128, 160, 256)
SHARED_WORDS = 0, 4096, 8192, 10240


def draw_kernel(draw: random.Random, family: str) -> dict[str, int]:
    sizes = {"small": SMALL + LARGE[2:], "mixed": SMALL + LARGE}.get(family, LARGE)
    threads = draw.choice(sizes)
    counts = [40, 100, 132, 200, 300, 400, *([700, 1500] if family == "small" else [])]
    shares = family in ("sharedmem", "mixed") or (family == "small" and draw.random() < 0.4)
    return {
        "thread_count": threads,
        "block_count": draw.choice((4, 16, 40, 100) if family == "many" else counts),
        "duration": draw.randrange(5000, 14000) * 1000,
        "shared_memory_size": draw.choice(SHARED_WORDS) if shares else 0,
    }


def draw_benchmark(draw: random.Random, family: str, number: int) -> dict[str, object]:
    kernel = draw_kernel(draw, family)
    gap = 0.0007 if family == "many" else 0.0023
    benchmark = {
        "label": f"K{number}",
        "log_name": f"{number}.json",
        "thread_count": kernel.pop("thread_count"),
        "block_count": kernel.pop("block_count"),
        "release_time": round(number * gap, 6),
    }
    if family in ("nullstream", "mixed") and number and draw.random() < 0.35:
        plugin, info = "timer_spin_default_stream", kernel["duration"]
    elif family in ("chains", "mixed", "many") and draw.random() < 0.5:
        links = range(draw.randint(2, 3))
        plugin = "multikernel"
        info = [draw_kernel(draw, family) | {"kernel_label": f"K{number}.{n}"} for n in links]
    elif kernel["shared_memory_size"]:
        plugin, info = "sharedmem_timer_spin", kernel
    else:
        plugin, info = "timer_spin", kernel["duration"]
    if family == "priority" or (family == "mixed" and draw.random() < 0.4):
        benchmark["stream_priority"] = draw.choice((0, 0, -1, -1, -2))
    return benchmark | {"filename": f"./bin/{plugin}.so", "additional_info": info}


def draw_scenario(seed: int) -> dict[str, object]:
    draw, family = random.Random(seed), FAMILIES[seed % len(FAMILIES)]
    count = draw.randint(6, 14) if family == "many" else draw.randint(2, 5)
    return {
        "name": f"{family}_{seed}",
        "max_iterations": 1,
        "max_time": 0,
        "cuda_device": 0,
        "benchmarks": [draw_benchmark(draw, family, number) for number in range(count)],
    }


def record(configuration: dict[str, object], directory: Path) -> None:
    text = json.dumps(configuration, indent=1)
    scenario = parse_scenario(text)
    recorder = Recorder(scenario, print)
    Conductor(scenario, check(scenario, None), recorder.add, work, aligns=True).run(lambda: False)
    paths = scenario.log_paths(directory / scenario.name)
    for place, trace in recorder.traces().items():
        write_trace(trace, paths[place])
    write_whole(directory / scenario.name / "scenario.json", text)


if __name__ == "__main__":
    first, count = map(int, sys.argv[2:4])
    for seed in range(first, first + count):
        record(draw_scenario(seed), Path(sys.argv[1]))
