"""The shelf of warm plans, with real PyTorch tensors, whose guard is its short cut."""

import pytest

from warploom.jit.plans import Shelf
from warploom.runtime import frameworks

torch = pytest.importorskip("torch")


@pytest.fixture
def glances(monkeypatch):
    """Notes each call that the guard did not settle."""
    calls = []

    def glance(tensors):
        calls.append(tensors)
        return frameworks._torch_glance(tensors)

    for kind in (torch.Tensor, torch.nn.Parameter):
        monkeypatch.setitem(frameworks.GLANCES, kind, glance)
    return calls


def test_tensors_like_the_last_need_no_glance(glances):
    shelf, (a, b, c) = Shelf(), torch.zeros(3, 4, 6)
    shelf.file_for((a, b), "key", "plan")
    glances.clear()
    assert shelf.find((c, a), "key") == (("plan",), [c.data_ptr(), a.data_ptr()])
    assert not glances


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[:3],
        lambda x: x[None],
        lambda x: x.T.contiguous().T,
        lambda x: x.int(),
        lambda x: x.to("meta"),
        lambda x: torch.nn.Parameter(x),
        torch._neg_view,
    ],
)
def test_any_other_tensor_finds_nothing(glances, change):
    shelf, (a, b) = Shelf(), torch.zeros(2, 4, 6)
    shelf.file_for((a, b), (), "plan")
    with pytest.raises(KeyError):
        shelf.find((a, change(b)))


def test_other_options_and_a_cleared_shelf_find_nothing(glances):
    shelf, tensors = Shelf(), (torch.zeros(4),)
    shelf.file_for(tensors, 1, "one")
    shelf.file_for(tensors, 2, "two")
    assert [shelf.find(tensors, key)[0] for key in (1, 1, 2)] == [("one",), ("one",), ("two",)]
    with pytest.raises(KeyError):
        shelf.find(tensors, 3)
    shelf.clear()
    assert shelf.find(tensors, 2)[0] == ()
