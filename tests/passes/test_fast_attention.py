"""At full size, a variant's main loop is the plain kernel's, plus the variant's own work."""

import re
from functools import cache

import pytest

import warploom as wl

from .attention_variants import SCORES, backward, forward
from .main_loop import main_loop

HEADS = wl.spec((32, 4096, 128), "bfloat16")
WEIGHTS = 64
"""The scores of a tile that each thread holds."""

EXTRA = {
    "divided": 0,
    "a factor for each query": 0.5,
    "bias matrix": 2.5,
    "bias vector": 1.25,
    "symmetric alibi": 2.75,
    "sliding window": 0,
    "window by abs": 0,
    "window by and": 0,
    "hidden by or": 0,
    "sinks": 0,
    "added mask": 0,
}
"""The instructions that a variant may add for each score."""


def fast_loop(built):
    sass = built.stages["sass"]
    assert "UTMALDG" in sass
    assert not built.notices
    assert not re.search(r"\b(STL|LDL)\b", sass)
    loop = main_loop(sass)
    kinds = ("FSEL", "SEL", "ISETP", "MUFU.RCP", "I2F", "CALL")
    assert sum(count for name, count in loop.items() if name.startswith(kinds)) < WEIGHTS / 2
    return loop


def compiled(name):
    bias = wl.spec((4096, 4096), "bfloat16"), wl.spec((4096,), "float32")
    kernel = forward.with_schedule(wl.Schedule().tile(m=128, n=128))
    return kernel.compile(*[HEADS] * 3, *bias, HEADS, 0.1, 1024, SCORES[name], target="sm_90a")


@cache
def plain():
    return fast_loop(compiled("plain")).total()


def test_a_plain_score_takes_under_eight_instructions():
    assert plain() < 8 * WEIGHTS


@pytest.mark.parametrize("name", EXTRA)
@pytest.mark.sampled
def test_a_variant_adds_only_its_own_work(name):
    assert fast_loop(compiled(name)).total() <= plain() + (EXTRA[name] + 0.25) * WEIGHTS


def test_a_soft_cap_divides_only_within_its_tanh():
    built = compiled("soft cap")
    loop = main_loop(built.stages["sass"])
    assert not built.notices
    assert not loop["LDL"] + loop["STL"]
    assert loop["MUFU.RCP"] <= WEIGHTS
    assert loop.total() <= plain() + 19.5 * WEIGHTS


def test_the_backward_pass_works_without_masks():
    rows = wl.spec((32, 4096), "float32")
    kernel = backward.with_schedule(wl.Schedule().tile(m=64, n=128))
    loop = fast_loop(kernel.compile(*[HEADS] * 4, rows, rows, HEADS, HEADS, 0.1, target="sm_90a"))
    assert loop["MUFU.EX2"] == 32
    assert not [name for name in loop if name.startswith("LDG")]  # TMA brings the rows' vectors.
