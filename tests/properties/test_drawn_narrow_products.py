"""Products of fp8 and of packed weights are right at drawn sizes, under drawn schedules."""

import random

import numpy as np
import pytest

import warploom as wl

from ..passes.harness import BF16
from ..passes.narrow_floats import (
    E4M3,
    E5M2,
    PACKINGS,
    block_scaled_case,
    chained_case,
    packed_case,
    product_case,
)

TARGETS = ["sm_90a"] * 5 + ["sm_89", "sm_80", "sm_75", "gfx942", "gfx1100"]


def draw(seed):
    """A case, a schedule and a target."""
    pick = random.Random(seed).choice
    m, n, kind = pick([1, 5, 16, 40, 130]), pick([8, 24, 64, 144, 200]), seed % 4
    tiles = {"m": pick([8, 16, 64, 128, 256]), "n": pick([16, 32, 64, 96, 128, 256])}
    if kind == 0:
        dtypes = pick([E4M3, E5M2]), pick([E4M3, E5M2, BF16])
        case = product_case(m, n, pick([31, 96, 400]), pick(["CF", "CF", "CC", "FF", "FC"]), dtypes)
    elif kind == 1:
        case = block_scaled_case(m, n, pick([1, 3, 5]), pick([E4M3, np.int8]), pick([32, 128, 256]))
    elif kind == 2:
        case = chained_case(m, pick([30, 200]), pick([E4M3, BF16]), pick("CF"))
    else:
        case = packed_case(pick([*PACKINGS]), m, n, pick([128, 384]), pick([BF16, np.float16]))
    depth = {"k": pick([16, 32, 64, 128, 256])} if kind in (0, 3) else {}
    schedule = wl.Schedule().tile(**pick([{}, tiles, tiles | depth, depth]))
    for change in (
        lambda x: x.warps(pick([1, 2, 4, 8])),
        lambda x: x.stages(pick([1, 2, 3, 5])),
        lambda x: x.persistent(),
        lambda x: x.stream_k() if depth else x,
    ):
        schedule = change(schedule) if pick([True, False, False]) else schedule
    return case, schedule, pick(TARGETS)


def check(seed):
    """The compiled kernel, or None if its schedule does not fit the chip."""
    case, schedule, target = draw(seed)
    try:
        built = case.kernel.with_schedule(schedule).compile(*case.arguments, target=target)
    except wl.LimitError:
        return None
    case.check(lambda arguments: built.emulate(*arguments), f"{schedule} for {target}")
    return built


@pytest.mark.parametrize("first", range(0, 16, 4))
@pytest.mark.sampled
def test_drawn_products(first):
    assert sum(check(seed) is not None for seed in range(first, first + 4))
