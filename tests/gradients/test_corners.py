"""Gradients at kinks, under masks, through memory and over empty extents are autograd's."""

import pytest

pytest.importorskip("torch")

from .autograd import Expected
from .corners import CORNERS

pytestmark = pytest.mark.filterwarnings("ignore:kernels run on the")


@pytest.mark.sampled
@pytest.mark.parametrize("name", CORNERS)
def test_a_gradient_is_autograds(name, run):
    saves, deterministic = (bool(len(name) & bit) for bit in (1, 2))
    Expected(*CORNERS[name]).check(run, saves=saves, deterministic=deterministic)
