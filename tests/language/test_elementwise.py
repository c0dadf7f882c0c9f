"""Rounding, `clamp` and the like mean what they do in PyTorch, on every target."""

import math

import numpy as np
import pytest

import warploom as wl

X = [-math.inf, -1e30, -2.5, -1.5, -0.5, -0.0, 0.0, 0.3, 0.5, 1.5, 2.5, 1e30, math.inf, math.nan]
MEANINGS = {
    "floor": (wl.floor, np.floor),
    "ceil": (wl.ceil, np.ceil),
    "round": (wl.round, np.rint),
    "math.floor": (math.floor, np.floor),
    "math.ceil": (math.ceil, np.ceil),
    "math.trunc": (math.trunc, np.trunc),
    "builtin round": (round, np.rint),
    "isnan": (wl.isnan, np.isnan),
    "math.isinf": (math.isinf, np.isinf),
    "math.isfinite": (math.isfinite, np.isfinite),
    "math.fabs": (math.fabs, np.fabs),
    "math.atan": (math.atan, np.arctan),
    "math.pow": (lambda x: math.pow(x, 3), lambda x: x * x * x),
    "clamp": (lambda x: wl.clamp(x, -1, 2), lambda x: np.clip(x, -1, 2)),
    "crossed clamp": (lambda x: wl.clamp(x, 2, 1), lambda x: np.clip(x, 2, 1)),
    "clamp from above": (lambda x: wl.clamp(x, max=1), lambda x: np.minimum(x, 1)),
    "atan2": (lambda x: math.atan2(x, -1), lambda x: np.arctan2(x, -1)),
    "sigmoid": (wl.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "expm1": (wl.expm1, np.expm1),
    "log2": (wl.log2, np.log2),
    "log1p": (wl.log1p, np.log1p),
    "tanh": (wl.tanh, np.tanh),
    "fast tanh": (lambda x: wl.tanh(x, precision="fast"), np.tanh),
}
FUNCTIONS = tuple(function for function, _ in MEANINGS.values())


@wl.kernel
def apply_all(x: wl.Tensor, y: wl.Tensor) -> None:
    for i in wl.parallel(x.shape[0]):
        for row, function in enumerate(FUNCTIONS):
            y[row, i] = function(x[i])


def arrays(dtype=np.float32):
    return np.array(X, dtype), np.zeros((len(MEANINGS), len(X)), dtype)


def check(x, y):
    for found, (name, (_, meaning)) in zip(y, MEANINGS.items(), strict=True):
        with np.errstate(all="ignore"):
            wanted = meaning(x).astype(x.dtype)
        np.testing.assert_allclose(found, wanted, 1e-3 if "fast" in name else 1e-6, err_msg=name)
        assert (np.signbit(found) == np.signbit(wanted))[wanted == 0].all(), name


@pytest.mark.parametrize(("target", "dtype"), [("sm_90a", "f4"), ("sm_75", "f8"), ("gfx942", "f4")])
def test_special_values_on_each_vendor(target, dtype):
    x, y = arrays(dtype)
    built = apply_all.compile(x, y, target=target)
    built.emulate(x, y)
    check(x, y)
    assert ("tanh.approx" in built.stages.get("ptx", "")) == (target == "sm_90a")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_special_values_on_the_gpu(dtype):
    x, y = arrays(dtype)
    apply_all(x, y)
    check(x, y)


def test_rounding_keeps_integers_as_they_are(run):
    def kernel(x: wl.Tensor, y: wl.Tensor):
        for i in wl.parallel(x.shape[0]):
            y[i] = wl.round(wl.ceil(wl.floor(x[i]))) + wl.isnan(x[i])

    x, y = np.array([2**62 + 1, -3]), np.zeros(2, np.int64)
    run(kernel, x, y)
    assert y.tolist() == x.tolist()


@pytest.mark.parametrize(
    ("expression", "hint"),
    [
        ("wl.rand(0, i)", "wl.random(seed, index)"),
        ("wl.program_id(0)", "wl.parallel"),
        ("wl.sigmod(x[i])", "did you mean sigmoid?"),
        ("wl.frobnicate", "dir(wl)"),
        ("x[i].to(wl.float16)", "astype"),
        ("x[i].sigmoid()", "wl.sigmoid"),
        ("wl.clamp(x[i])", "min, max or both"),
        ("round(x[i], 2)", "round(x * 100)"),
        ("wl.tanh(x[i], precision='tf32')", '"fast"'),
    ],
)
def test_a_mistake_gets_a_hint(define, traced, expression, hint):
    source = f"def kernel(x: wl.Tensor):\n    for i in wl.parallel(4):\n        x[i] = {expression}"
    with pytest.raises(wl.KernelError) as caught:
        traced(define(source)["kernel"], np.zeros(4))
    assert hint in caught.value.hint
    assert caught.value.location.line == 3


def test_a_missing_name_gets_its_hint_outside_a_kernel_too():
    with pytest.raises(AttributeError, match=r"annotate the parameter as wl\.Const"):
        wl.constexpr  # noqa: B018
