"""`Kernel`: a function with a schedule, compiled when it is called."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from warploom import runtime
from warploom.codegen import Route
from warploom.errors import ScheduleError
from warploom.jit import emulation
from warploom.jit.arguments import Call
from warploom.jit.compiled import Compiled
from warploom.jit.compiler import Code, Source, Variant
from warploom.jit.dispatch import Dispatcher
from warploom.schedule import Schedule
from warploom.targets import Target, get_target

Function = Callable[..., Any]
FunctionT = TypeVar("FunctionT", bound=Function)


@dataclass
class _Companions:
    """The functions that let the command line run a kernel, whatever its schedule."""

    make_inputs: Function | None = None
    compute_reference: Function | None = None


class Kernel(Dispatcher):
    """What `@wl.kernel` makes of a function. Call it as you would the function."""

    _follows_source = True
    __name__: str

    def __init__(self, source: Source, schedule: Schedule, companions: _Companions) -> None:
        super().__init__(source)
        self._schedule, self._companions = schedule, companions
        functools.update_wrapper(self, source.function, updated=())

    def __repr__(self) -> str:
        return f"<kernel {self.__name__} with {self.schedule}>"

    @property
    def function(self) -> Function:
        return self._source.function

    @property
    def schedule(self) -> Schedule:
        return self._schedule

    @property
    def make_inputs(self) -> Function | None:
        """The function marked `@kernel.inputs`."""
        return self._companions.make_inputs

    @property
    def compute_reference(self) -> Function | None:
        """The function marked `@kernel.reference`."""
        return self._companions.compute_reference

    def inputs(self, function: FunctionT) -> FunctionT:
        """Marks the function that makes the kernel's arguments from a dtype and sizes."""
        self._companions.make_inputs = function
        return function

    def reference(self, function: FunctionT) -> FunctionT:
        """Marks the function that computes the right answer in NumPy."""
        self._companions.compute_reference = function
        return function

    def with_schedule(self, schedule: Schedule) -> Kernel:
        """The same function under another schedule. This kernel is unchanged."""
        if not isinstance(schedule, Schedule):
            raise ScheduleError(f"with_schedule takes a Schedule, not {type(schedule).__name__}")
        return Kernel(self._source, schedule, self._companions)

    def compile(
        self, /, *args: Any, target: Target | str | None = None, via: Route = "llvm", **kwargs: Any
    ) -> Compiled:
        """Build the code that a call with these arguments would run. It needs no GPU.

        A `spec` may stand for any array. The default target is the GPU's, or else sm_90a.
        With `via="mlir"`, the code goes through MLIR on its way to LLVM.
        """
        call = Call(self._source.parameters, self._bind(args, kwargs), specs=True)
        if target is None:
            emulated = call.device is None and emulation.reason()
            target = emulation.TARGET if emulated else runtime.get_device(call.device or 0).target
        chip = target if isinstance(target, Target) else get_target(target)
        variant, code = self._select(call, chip)
        return Compiled(self._source, variant, code.through(via))

    def _select(self, call: Call, target: Target) -> tuple[Variant, Code]:
        variant = self._source.variant(call)
        return variant, variant.code(call, self._schedule, target)

    def _without_gpu(self, call: Call, why: str) -> None:
        _, code = self._select(call, emulation.TARGET)
        program = code.program
        emulation.announce(why, stacklevel=4)
        emulation.emulate(program, call, code.target)


def kernel(function: Function) -> Kernel:
    """Makes a kernel of a function in Warploom's language, with the default schedule."""
    return Kernel(Source(function), Schedule(), _Companions())
