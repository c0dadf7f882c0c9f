"""The kernel that a command names, with the arguments that its `inputs` function makes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from warploom.cli.options import read_schedule
from warploom.errors import ArgumentError
from warploom.ir import DType
from warploom.jit import Kernel
from warploom.jit.gradient_samples import run_forward
from warploom.kernels.catalog import KERNELS
from warploom.user_code import scripts
from warploom.user_code.inputs import Inputs, read_dtype, read_names, read_shape


@dataclass(frozen=True)
class Subject:
    name: str
    kernel: Kernel
    dtype: DType
    sizes: dict[str, Any]
    """Those that were given, and the defaults of the rest."""
    arguments: tuple[Any, ...]
    file: str | None = None
    """The user's file that holds the kernel."""
    before: tuple[Any, ...] = ()
    """For a backward kernel that is `ready`, the forward call's arguments from before it."""

    def __str__(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in self.sizes.items())
        return f"{self.name}({sizes}) in {self.dtype}"

    def ready(self, emulate: bool = False) -> Subject:
        """Ready to run, for which a backward kernel needs the outputs of a forward call."""
        return replace(self, before=tuple(run_forward(self.kernel, self.arguments, emulate)))

    @property
    def forward(self) -> Kernel | None:
        """The kernel that `ready` has run."""
        origin = self.kernel._origin
        return origin.forward if origin and self.before else None

    @property
    def has_reference(self) -> bool:
        return any(each and each.compute_reference for each in (self.kernel, self.forward))

    def summary(self) -> dict[str, object]:
        shape = {name: x if isinstance(x, int) else str(x) for name, x in self.sizes.items()}
        return {"kernel": self.name, "dtype": self.dtype.name, "shape": shape}


def load_subject(
    kernel: str, shape: str, dtype: str, schedule: str | None, grad: str = ""
) -> Subject:
    """From the text of the `KERNEL` argument and of the options that go with it."""
    given, element, chosen = read_shape(shape), read_dtype(dtype), read_schedule(schedule)
    name, found, file = _find_kernel(kernel)
    if grad:
        name, found = f"{name}_grad", found.grad(*read_names(grad))
    if chosen is not None:
        found = found.with_schedule(chosen)
    inputs = Inputs(name, found, given)
    with scripts.running(f"the inputs function of {name}"):
        return Subject(name, found, element, inputs.sizes, inputs.make(element), file)


def _find_kernel(text: str) -> tuple[str, Kernel, str | None]:
    if text in KERNELS:
        return text, KERNELS[text], None
    file, _, name = text.rpartition(":")
    if not file or Path(text).is_file():
        if not text.endswith(".py"):
            hint = f"use file.py:name, or one of {', '.join(KERNELS)}"
            raise ArgumentError(f"the library has no kernel {text!r}", hint=hint)
        file, name = text, ""
    found = vars(scripts.load_module(file))
    kernels = {key: item for key, item in found.items() if isinstance(item, Kernel)}
    if name in kernels:
        return name, kernels[name], file
    written = {key: item for key, item in kernels.items() if not item._origin} or kernels
    if not name and len(written) == 1:
        return *written.popitem(), file
    problem = f"{file} has no kernel {name!r}" if name else f"{file} has {len(kernels)} kernels"
    if name in found or not kernels:
        raise ArgumentError(problem, hint="mark the function with @wl.kernel")
    raise ArgumentError(problem, hint=f"use {' or '.join(f'{file}:{key}' for key in kernels)}")
