"""The gradients of the examples and of the library's kernels agree with autograd's in float64."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import warploom as wl
from warploom import kernels
from warploom.kernels.catalog import KERNELS
from warploom.kernels.samples import normal

from ..examples.conftest import examples  # noqa: F401

pytest.importorskip("torch")

from .autograd import Expected

pytestmark = pytest.mark.filterwarnings("ignore:kernels run on the")

EXAMPLES = {
    "cross_entropy": {"m": 3, "n": 1500},
    "dropout": {"m": 5, "n": 77},
    "fp8_grouped_gemm": {"groups": 2, "m": 40, "n": 136, "k": 144},
    "gated_recurrence": {"batch": 1, "time": 75, "channels": 9},
    "gemm_bias_gelu": {"m": 33, "n": 17, "k": 51},
    "grouped_gemm": {"groups": 4, "m": 90, "n": 37, "k": 45},
    "grouped_query_attention": {"heads": 4, "kv_heads": 2, "length": 43, "size": 16, "causal": 1},
    "int4_gemm": {"m": 7, "n": 40, "k": 75, "group": 32},
    "mxfp4_gemm": {"m": 7, "n": 40, "k": 75},
    "rmsnorm_quantise": {"m": 2, "n": 96, "block": 32},
    "rmsnorm_residual": {"m": 5, "n": 777},
    "selective_scan": {"batch": 2, "channels": 3, "time": 37, "states": 3},
    "sort_rows": {"m": 3, "n": 77},
    "stencil": {"m": 19, "n": 45},
    "textbook_attention": {"heads": 1, "length": 75, "size": 32, "causal": 1},
    "top_k": {"m": 2, "n": 5003, "k": 6},
    "transpose": {"m": 19, "n": 45},
    "two_pass_scan": {"n": 9001},
    "welford": {"m": 2, "n": 777},
}
WITHOUT_FLOAT_OUTPUTS = {"breadth_first_search", "histogram", "sample_tokens"}
LIBRARY = {
    "attention": {"length": 40, "size": 16, "causal": 1},
    "cross_entropy": {"m": 9, "n": 77},
    "fused_gelu": {"n": 100},
    "gemm": {"m": 20, "n": 24, "k": 40},
    "layernorm": {"m": 5, "n": 77},
    "paged_attention": {"heads": 4, "length": 40, "size": 16},
    "rmsnorm": {"m": 5, "n": 77},
    "scan": {"n": 300},
    "scan_rows": {"m": 3, "n": 77},
    "softmax": {"m": 5, "n": 77},
    "softmax_online": {"m": 3, "n": 300},
    "vecadd": {"n": 100},
}


def tensors(*shapes):
    return normal(bfloat16, *shapes)


def _attention(queries, *options):
    return *tensors((1, 4, queries, 16), *[(1, 2, 40, 16)] * 2, (1, 4, queries, 16)), *options


def _scaled_gemm():
    operands = normal(float8_e4m3fn, (20, 160), (160, 24))
    scales = normal(np.float32, (20, 2), (1, 24))
    spread = import_module("warploom.kernels.gemm").Spread
    return *operands, *scales, *tensors((20, 24)), 0.5, spread(1, True, 1), spread(1, False, 0)


def _llama_attention():
    visible = normal(np.float32, (1, 40, 40))[0] > 0
    visible[0, 5] = False
    q, k, v, out = tensors((1, 2, 40, 16), *[(1, 1, 40, 16)] * 2, (1, 2, 40, 16))
    return q, k, v, visible, out, 0.25, True


def _llama_step():
    cache, gain, square = (1, 1, 4, 16), (1, 16), (1, 16, 16)
    shapes = cache, cache, (9,), (9, 16), (4, 16), (4, 16), gain, (1, 48, 16), (1, 48), square
    shapes += gain, square, square, square, (16,), (9, 16)
    return np.array([3, 1, 4, -1]), np.array(2), *(x / 2 for x in tensors(*shapes)), 1e-5, 0.0, 0


_LINEAR, _QUERIES, _KEYS = ((9, 40), (24, 40), (24,), (9, 24)), (2, 5, 4, 16), (2, 5, 2, 16)
OTHERS = {
    "llama_kernels:attention": _llama_attention,
    "llama_kernels:linear_cross_entropy": lambda: (
        *(x / 2 for x in tensors((5, 16), (300, 16))),
        np.array([7, -100, 299, 0, 7]),
        np.zeros(5, np.float32),
    ),
    "llama_kernels:rmsnorm": lambda: (*tensors((5, 77), (77,), (5, 77)), 1e-5),
    "llama_kernels:rope": lambda: tensors(_QUERIES, _KEYS, *[(2, 5, 16)] * 2, _QUERIES, _KEYS),
    "llama_kernels:swiglu": lambda: tensors(*[(5, 77)] * 3),
    "transformer_block:add_linear_kernel": lambda: tensors((9, 24), *_LINEAR),
    "transformer_block:linear_kernel": lambda: (*(x / 4 for x in tensors(*_LINEAR)), True),
    "warploom.kernels.attention:grouped_attention_kernel": lambda: _attention(
        35, 0.3, 0.5, True, True, 9
    ),
    "warploom.kernels.attention:grouped_decode_kernel": lambda: _attention(1, 0.3, 0.5),
    "warploom.kernels.gemm:scaled_gemm_kernel": _scaled_gemm,
}
"""The kernels that have no `inputs` of their own."""


def kernel_at(place):
    module, _, name = place.partition(":")
    return getattr(import_module(module), name or module)


@pytest.mark.sampled
@pytest.mark.usefixtures("examples")
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example(name, run):
    kernel = kernel_at(name)
    Expected(kernel, kernel.make_inputs(bfloat16, **EXAMPLES[name])).check(run)


@pytest.mark.sampled
@pytest.mark.parametrize("name", LIBRARY)
def test_a_kernel_of_the_library(name, run):
    kernel = KERNELS[name]
    Expected(kernel, kernel.make_inputs(np.float16, **LIBRARY[name])).check(run, saves=True)


@pytest.mark.sampled
@pytest.mark.usefixtures("examples")
@pytest.mark.parametrize("place", OTHERS)
def test_another_kernel(place, run):
    Expected(kernel_at(place), OTHERS[place]()).check(run, saves=True)


@pytest.mark.usefixtures("examples")
def test_the_step_that_advances_its_own_position_is_refused():
    with pytest.raises(wl.KernelError, match="needs the old contents of position"):
        Expected(kernel_at("llama_step"), _llama_step()).check(saves=True)


def test_no_kernel_is_left_out(examples):  # noqa: F811
    def functions(modules):
        values = (x for module in modules for x in vars(import_module(module)).values())
        return {x.function for x in values if isinstance(x, wl.Kernel)}

    scripts = [x.stem for x in examples.glob("*.py") if "@wl.kernel" in x.read_text()]
    library = [
        f"{kernels.__name__}.{x.stem}" for x in Path(kernels.__file__).parent.glob("[a-z]*.py")
    ]
    tested = [
        *map(kernel_at, (*EXAMPLES, *OTHERS, *WITHOUT_FLOAT_OUTPUTS, "llama_step")),
        *map(KERNELS.get, LIBRARY),
    ]
    assert functions([*scripts, *library]) == {kernel.function for kernel in tested}
