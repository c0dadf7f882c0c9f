"""One of each kind of variant at a small size, on the emulator."""

import pytest

pytest.importorskip("torch")

from benchmarks.variants import CASES

pytestmark = pytest.mark.filterwarnings("ignore:kernels run on the")
SMALL = {
    "batch": 1,
    "b": 1,
    "heads": 1,
    "h": 1,
    "length": 40,
    "m": 64,
    "n": 48,
    "k": 128,
    "latent": 64,
    "rope": 32,
}


@pytest.mark.parametrize(
    "name",
    [
        "unmasked/d40",
        "backward/unmasked64",
        "latent/whole",
        "scores/window",
        "product/accumulating_square",
        "product/block_scaled",
    ],
)
def test_a_variant_is_right(name, monkeypatch):
    monkeypatch.setenv("WARPLOOM_EMULATE", "1")
    case = CASES[name]
    work = case.make("cpu", **{key: SMALL.get(key, x) for key, x in case.sizes.items()})
    assert work.checker()(work.ours()).passed
