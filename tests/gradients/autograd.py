"""Checks a derived kernel, element by element, against PyTorch's autograd in float64."""

import numpy as np
import torch

from warploom.ir.dtypes import DTYPES
from warploom.jit.gradients import training_pair

from . import torch_language
from .differences import by_name, on_tiles

TOLERANCES = {"float64": 1e-9, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.5e-2}
"""On an element's error, as a share of its own size plus that of a typical one."""


def as_array(x):
    """A PyTorch tensor's memory as NumPy sees it."""
    if not isinstance(x, torch.Tensor):
        return x
    bits = x.view(getattr(torch, f"int{8 * x.itemsize}"))
    return bits.numpy().view(DTYPES[str(x.dtype).removeprefix("torch.")].numpy)


def gradient_like(array):
    """An fp8 tensor's gradient would drown in its own rounding."""
    return np.full_like(array, np.nan, array.dtype if array.itemsize > 1 else np.float32)


def assert_close(found, expected, tolerance, name):
    found, finite = found.astype(np.float64), np.abs(expected[np.isfinite(expected)])
    typical = np.sqrt(np.mean(finite[finite > 0] ** 2)) if finite.any() else 1.0
    bound = tolerance * (np.abs(np.nan_to_num(expected, posinf=0, neginf=0)) + 2 * typical) + 1e-13
    wrong = np.argwhere(~np.isclose(found, expected, 0, bound, equal_nan=True))
    if len(wrong):
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} of {found.size} elements of {name} are wrong, first "
            f"{name}{list(first)} = {found[first]} in place of {expected[first]}, of {typical:.2g}"
        )


class Expected:
    """Random gradients of a call's outputs, and those of `names` that follow from them.

    By default the names are all the float tensors that the kernel does not write.
    """

    def __init__(self, kernel, arguments, names=None):
        defaults = {x.name: x.default for x in kernel.parameters}
        self.kernel, self.given = kernel, defaults | by_name(kernel, map(as_array, arguments))
        leaves, written = torch_language.run(kernel.function, self.given)
        outputs = [x for x in kernel.trace(*self.given.values())[0].outputs if x in leaves]
        self.names = names or [x for x in leaves if x not in outputs]
        random, self.incoming = np.random.default_rng(7), {}
        loss = sum(0 * leaves[name].nan_to_num().sum() for name in self.names)
        for name in outputs:
            self.incoming[name] = weights = gradient_like(self.given[name])
            weights[...] = random.normal(size=weights.shape)
            result = written.get(name, leaves[name])
            loss = loss + (result * torch.from_numpy(weights.astype(np.float64))).sum()
        found = torch.autograd.grad(loss, [leaves[name] for name in self.names])
        self.gradients = {name: x.numpy() for name, x in zip(self.names, found, strict=True)}
        kinds = (self.given[name].dtype.name for name in leaves)
        self.tolerance = max(TOLERANCES.get(kind, TOLERANCES["bfloat16"]) for kind in kinds)

    def check(self, run=on_tiles, saves=False, deterministic=False, tolerance=None, given=None):
        """Run the forward kernel and then the backward one, on `given` if not on copies."""
        given = given or {x: _copy(y, x in self.incoming) for x, y in self.given.items()}
        forward, saved = self.kernel, []
        backward = forward.grad(*self.names, deterministic=deterministic)
        if saves:
            forward, backward = pair = training_pair(forward, self.names, deterministic)
            saving = pair.saving(*given.values())
            saved = [np.full(x.shape(given), np.nan, x.dtype.numpy) for x in saving.statistics]
        run(forward, *given.values(), *saved)
        found = {name: gradient_like(given[name]) for name in self.names}
        found |= {name: np.copy(x) for name, x in self.incoming.items()}
        run(backward, *given.values(), *saved, **{f"grad_{x}": y for x, y in found.items()})
        for name, expected in self.gradients.items():
            assert_close(found[name], expected, tolerance or self.tolerance, f"grad_{name}")
        for name in self.incoming.keys() - self.names:
            assert found[name].tobytes() == self.incoming[name].tobytes(), f"grad_{name} changed"


def _copy(argument, is_written):
    return np.copy(argument) if is_written else argument
