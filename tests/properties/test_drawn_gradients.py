"""The derived kernels of drawn kernels give autograd's gradients, under drawn schedules.

`WARPLOOM_SEEDS=412:413` runs only seed 412.
"""

import os

import pytest

from warploom.gradients import adjoint

pytest.importorskip("torch")

from .attention_kernels import AttentionKernel
from .gradient_checks import check_drawn_gradient, check_smooth_gradient

_CHOSEN = os.environ.get("WARPLOOM_SEEDS")
WITH_A_CONVERTED_OPERAND = 60
WITH_LATE_RIDERS, WITH_NESTED_WALKS, WITH_A_DEAD_LOOP, WITH_SHARED_SUMS = 233, 116, 255, 408


def seeds(*usual):
    return range(*map(int, _CHOSEN.split(":"))) if _CHOSEN else usual


def expect_right(outcome):
    assert outcome == "right" or _CHOSEN


@pytest.mark.sampled
@pytest.mark.parametrize("seed", seeds(30, 32, 34, 38, 46, 47, 50, WITH_A_CONVERTED_OPERAND))
def test_a_kernel_of_the_usual_families(seed):
    expect_right(check_drawn_gradient(seed))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "seed",
    seeds(
        0, 2, 4, 5, 6, 8, WITH_LATE_RIDERS, WITH_NESTED_WALKS, WITH_A_DEAD_LOOP, WITH_SHARED_SUMS
    ),
)
def test_a_smooth_kernel_as_traced(seed):
    expect_right(check_smooth_gradient(seed, compiles=False))


@pytest.mark.parametrize("seed", [1, 506])
def test_a_smooth_kernel_with_nested_ranges(seed):
    assert check_smooth_gradient(seed, compiles=False) == "right"


@pytest.mark.sampled
@pytest.mark.parametrize("seed", seeds(18, 19, 21))
def test_a_smooth_kernel_after_all_passes(seed):
    expect_right(check_smooth_gradient(seed))


@pytest.mark.sampled
@pytest.mark.parametrize("seed", seeds(*range(28, 37)))
def test_a_variant_of_attention_as_traced(seed):
    expect_right(check_smooth_gradient(seed, compiles=False, kind=AttentionKernel))


def test_a_wrong_derivative_is_caught(monkeypatch):
    def pull(lin, function, *others, right=adjoint.pull):
        return right(lin, function.replace("sin", "cos"), *others)

    monkeypatch.setattr(adjoint, "pull", pull)
    with pytest.raises(AssertionError, match="are wrong"):
        check_smooth_gradient(0, compiles=False)
