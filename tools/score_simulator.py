"""Scores the simulator on recorded scenarios: directories with `scenario.json` and its logs.

python tools/score_simulator.py TARGET DIRECTORY...
"""

import sys
from collections import defaultdict
from pathlib import Path

from warploom import scheduling
from warploom.scheduling.comparison import add_up
from warploom.targets import Target, get_target
from warploom.trace import read_trace


def score(directory: Path, target: Target) -> scheduling.Score:
    scenario = scheduling.read_scenario(directory / "scenario.json")
    predicted, paths = scheduling.simulate(scenario, target), scenario.log_paths(directory)
    recorded = [read_trace(paths[place]) for place in predicted]
    return scheduling.compare(list(predicted.values()), recorded).total._replace(name=scenario.name)


def show(name: str, scores: list[scheduling.Score]) -> None:
    total, shares = add_up(name, scores), [each.on_time / each.blocks for each in scores]
    print(
        f"{name:12}{len(scores):4} scenarios {total.blocks:7} blocks, on time "
        f"{total.on_time / total.blocks:7.2%} (worst {min(shares):6.1%}, "
        f"{sum(share < 0.9 for share in shares)} under 90%), on the right SM "
        f"{total.on_sm / total.blocks:5.1%}, by number {total.same_sm / total.blocks:5.1%}"
    )


if __name__ == "__main__":
    scores = [score(Path(directory), get_target(sys.argv[1])) for directory in sys.argv[2:]]
    families = defaultdict(list)
    for each in scores:
        families[each.name.rpartition("_")[0] or each.name].append(each)
    for family, members in families.items():
        show(family, members)
    show("all", scores)
    print("under 90%:", *(each.name for each in scores if each.on_time < 0.9 * each.blocks))
