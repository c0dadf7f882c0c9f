"""The gradient of each workload's kernel agrees with autograd's in float64."""

import pytest

import warploom as wl

torch = pytest.importorskip("torch")

from benchmarks.workloads import SMALL_CASES  # noqa: E402

from .autograd import Expected  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:kernels run on the")

WITHOUT_FLOAT_OUTPUTS = {"binary_search", "quantise_int8", "sample_argmax"}
SMALLER = {
    "attention_backward": {"h": 1, "n": 40, "d": 16},
    "batched_step": {"batch": 2, "width": 16, "hidden": 16, "kv_heads": 1, "length": 9},
    "binary_search": {"n": 9},
    "csr_spmm": {"n": 40},
    "decode_gqa": {"length": 50, "size": 16},
    "decoder_step": {"width": 32, "hidden": 24, "kv_heads": 1, "vocabulary": 9, "length": 9},
    "embedding_bag": {"bags": 20},
    "fp8_paged_decode": {"batch": 1, "longest": 32},
    "paged_decode": {"longest": 48, "size": 16},
    "power_law_spmv": {"n": 40},
    "prefill_head_size": {"length": 70},
    "segment_softmax": {"nodes": 20},
    "sort_rows": {"n": 4},
    "varlen_prefill": {"lengths": (7, 40, 1), "size": 16},
    "window_softcap": {"length": 75, "window": 20, "size": 16},
}
TOLERANCES = {"fp8_attention": 0.08}
"""Its forward kernel rounds the weights to fp8, which the float64 run does not."""


def first_call(name, monkeypatch):
    """The kernel that a workload calls, and its arguments."""
    calls, case = [], SMALL_CASES[name]
    torch.manual_seed(0)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "compile", lambda function, **options: function)
        patch.setattr(wl.Kernel, "__call__", lambda kernel, *args: calls.append((kernel, args)))
        case.make("cpu", **case.sizes | SMALLER.get(name, {})).ours()
    return calls[0]


@pytest.mark.sampled
@pytest.mark.parametrize("name", sorted(SMALL_CASES.keys() - WITHOUT_FLOAT_OUTPUTS))
def test_a_workload(name, run, monkeypatch):
    Expected(*first_call(name, monkeypatch)).check(run, saves=True, tolerance=TOLERANCES.get(name))


@pytest.mark.parametrize("name", sorted(WITHOUT_FLOAT_OUTPUTS))
def test_the_others_write_only_integers(name, monkeypatch):
    assert not Expected(*first_call(name, monkeypatch)).incoming
