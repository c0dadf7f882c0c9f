"""A parameter annotated `wl.Tensor | None`, and the strides of a spec."""

import json
import typing

import numpy as np
import pytest

import warploom as wl
from warploom.jit.manifest import manifest
from warploom.language import signature
from warploom.language.parameters import OptionalTensor

from ..runtime import stand_in
from ..runtime.stand_in import TorchTensor, aligned


@wl.kernel
def affine(
    x: wl.Tensor, y: wl.Tensor, scale: wl.Tensor | None = None, bias: "wl.Tensor | None" = None
) -> None:
    for i in wl.parallel(x.shape[0]):
        scaled = x[i] if scale is None else x[i] * scale[i]
        y[i] = scaled if bias is None else scaled + bias[i]


@pytest.mark.parametrize(
    "annotation",
    [
        None | wl.Tensor,
        typing.Optional[wl.Tensor],  # noqa: UP045
        typing.Optional["wl.Tensor"],
        "typing.Optional[wl.Tensor]",
        "Union[None, wl.Tensor]",
        "'wl.Tensor | None'",
    ],
    ids=str,
)
def test_the_ways_to_spell_it(annotation):
    def kernel(x: annotation): ...

    assert isinstance(signature(kernel)[0], OptionalTensor)


@pytest.mark.parametrize("annotation", [int | None, "wl.Tensor | int", None, "wl.Tensr", "a b"])
def test_other_unions_are_refused(annotation):
    def kernel(x: annotation): ...

    with pytest.raises(wl.KernelError, match="has the annotation"):
        signature(kernel)


def test_each_choice_gets_its_own_code(emulated):
    x, y, other = np.arange(5.0), np.zeros(5), np.full(5, 3.0)
    for given, expected in [
        ({}, x),
        ({"scale": other}, 3 * x),
        ({"bias": other}, x + 3),
        ({"scale": other, "bias": other}, 3 * x + 3),
    ]:
        affine(x, y, **given)
        assert (y == expected).all()


def test_warm_calls_tell_the_choices_apart(driver, steps, monkeypatch):
    stand_in.install_frameworks(monkeypatch)
    x, y, other = (TorchTensor(aligned(512, np.float32), 0) for _ in range(3))
    kernel = wl.kernel(affine.function)
    choices = (other, None), (None, other), (None, None)
    for choice in choices:
        kernel(x, y, *choice)
    monkeypatch.setattr(kernel, "_call_with_checks", None)
    for choice in choices:
        kernel(x, y, *choice)
    assert (steps["build"], len(driver.launches)) == (3, 6)


def test_compiled_code_keeps_its_choice():
    x, y = np.arange(4.0), np.zeros(4)
    built = affine.compile(x, y, bias=x)
    with pytest.raises(wl.ArgumentError, match="bias is None, but the code is for an array"):
        built.emulate(x, y, scale=x)
    with pytest.raises(wl.ArgumentError, match="x must be an array") as caught:
        built.emulate(None, y, bias=x)
    assert "wl.Tensor | None" in caught.value.hint
    arguments = json.loads(manifest(built, [x, y, None, x], "code"))["arguments"]
    assert arguments[2] == {"name": "scale", "kind": "const", "value": None}
    assert arguments[3]["kind"] == "tensor"


def test_a_spec_with_strides_gives_the_code_of_such_an_array():
    x = aligned(128, np.float32)[::2]
    spec, y = wl.spec(64, "float32", strides=[2]), wl.spec(64, "float32")
    assert affine.compile(spec, y).stages["tile-ir"] == affine.compile(x, y).stages["tile-ir"]
    assert affine.compile(spec, y).stages["tile-ir"] != affine.compile(y, y).stages["tile-ir"]
    with pytest.raises(wl.ArgumentError, match="needs 2 strides, not 1"):
        wl.spec((4, 4), "float32", strides=(1,))
