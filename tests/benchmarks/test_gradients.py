"""One case of each kind in the gradients' suite at its small size, on the emulator."""

import pytest

torch = pytest.importorskip("torch")

from benchmarks import gradients  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:kernels run on the")
ONE_OF_EACH = {case.make: name for name, case in reversed(gradients.SMALL_CASES.items())}


@pytest.mark.parametrize("name", ONE_OF_EACH.values())
@pytest.mark.sampled
def test_the_derived_gradients_and_autograds_are_right(name, monkeypatch):
    monkeypatch.setenv("WARPLOOM_EMULATE", "1")
    monkeypatch.setattr(torch, "compile", lambda formula, **options: formula)
    torch.manual_seed(0)
    case = gradients.SMALL_CASES[name]
    work = case.make("cpu", **case.sizes)
    check = work.checker()
    assert check(work.ours()).passed
    if peer := work.peers.get("torch.compile"):
        peer()  # It must be able to run again.
        assert check(peer()).passed
