"""`Kernel`: a function with a schedule, compiled when it is called."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from warploom import runtime
from warploom.codegen import Route
from warploom.errors import LimitError, ScheduleError
from warploom.jit import emulation
from warploom.jit.arguments import Call
from warploom.jit.choices import Sizes
from warploom.jit.compiled import Compiled
from warploom.jit.compiler import Code, Source, Variant
from warploom.jit.dispatch import Dispatcher
from warploom.jit.tuning import store
from warploom.jit.writes import writes_of
from warploom.language import Parameter
from warploom.runtime.dynamo import untraced
from warploom.runtime.writes import writing
from warploom.schedule import Schedule
from warploom.targets import Target

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from typing_extensions import ParamSpec

    from warploom.jit.gradients import Origin
    from warploom.jit.tuning.search import Tuning

    Parameters = ParamSpec("Parameters", default=...)
else:
    from typing import ParamSpec  # It takes a default only from Python 3.13 on.

    Parameters = ParamSpec("Parameters")

MAX_CANDIDATES = 150
TUNING_SECONDS = 40.0

Function = Callable[..., Any]
FunctionT = TypeVar("FunctionT", bound=Function)


@dataclass
class Companions:
    """The functions that let the command line run a kernel, whatever its schedule."""

    make_inputs: Function | None = None
    compute_reference: Function | None = None


class Kernel(Dispatcher, Generic[Parameters]):
    """What `@wl.kernel` makes of a function. Call it as you would the function."""

    _follows_source = True
    __name__: str

    def __init__(
        self,
        source: Source,
        schedule: Schedule,
        companions: Companions,
        origin: Origin | None = None,
    ) -> None:
        """Only a backward kernel has an `origin`."""
        super().__init__(source)
        self._schedule, self._companions, self._origin = schedule, companions, origin
        functools.update_wrapper(self, source.function, updated=())
        self.__name__ = source.name
        if origin:
            self.__qualname__ = source.name
            self.__doc__ = (
                f"The gradients of {', '.join(origin.names)} in {origin.forward.__name__}."
            )
            self.__signature__ = _signature(source.parameters, len(origin.forward.parameters))

    if TYPE_CHECKING:

        def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> None: ...

    def __repr__(self) -> str:
        return f"<kernel {self.__name__} with {self.schedule}>"

    @property
    def function(self) -> Function:
        """For a backward kernel it is the forward function, with another name and parameters."""
        return self._source.function

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self._source.parameters

    @property
    def schedule(self) -> Schedule:
        return self._schedule

    @property
    def make_inputs(self) -> Function | None:
        """The function marked `@kernel.inputs`, or else one that follows from the forward's."""
        origin, own = self._origin, self._companions.make_inputs
        if own or not (origin and (make := origin.forward.make_inputs)):
            return own
        from warploom.jit.gradient_samples import backward_inputs

        return backward_inputs(origin, self, make)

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

    @untraced
    def with_schedule(self, schedule: Schedule) -> Kernel[Parameters]:
        """The same function under another schedule. This kernel is unchanged."""
        if not isinstance(schedule, Schedule):
            raise ScheduleError(f"with_schedule takes a Schedule, not {type(schedule).__name__}")
        return Kernel(self._source, schedule, self._companions, self._origin)

    @untraced
    def grad(self, /, *names: str, deterministic: bool = False) -> Kernel:
        """The backward kernel, which gives the gradients of some tensors.

        It takes this kernel's arguments as a call left them, then `grad_OUT` for each float output,
        then `grad_NAME` for each name, which it overwrites. A `deterministic` one gives the same
        bits in every run.
        """
        from warploom.jit.gradients import backward_kernel

        return backward_kernel(self, names, deterministic)

    @untraced
    def compile(
        self, /, *args: Any, target: Target | str | None = None, via: Route = "llvm", **kwargs: Any
    ) -> Compiled:
        """Build the code that a call with these arguments would run. It needs no GPU.

        A `spec` may stand for any array. The default target is the GPU's, or else sm_90a.
        With `via="mlir"`, the code goes through MLIR on its way to LLVM.
        """
        call = Call(self._source.parameters, self._bind(args, kwargs), specs=True)
        variant, code = self._select(call, emulation.target_for(call, target))
        return Compiled(self._source, variant, code.through(via), call.host_values)

    @untraced
    def precompile(self, /, *args: Any, target: Target | str | None = None, **kwargs: Any) -> int:
        """Build every binary that calls of these sizes need, in parallel and into the disk cache.

        A `spec` may have a `range` for a size, and an `int` argument may be one. One `range` object
        stands for one size. It gives the number of binaries, and needs no GPU.
        """
        from warploom.jit.precompile import precompile
        from warploom.jit.size_ranges import SizeRanges

        parameters = self._source.parameters
        values = {x.name: y for x, y in zip(parameters, self._bind(args, kwargs), strict=True)}
        ranges = SizeRanges(values, [x.name for x in parameters if x.kind == "const"])
        return precompile(lambda given: (self, [*given.values()]), ranges, target)

    @untraced
    def tune(
        self,
        /,
        *args: Any,
        max_candidates: int = MAX_CANDIDATES,
        seconds: float = TUNING_SECONDS,
        workers: int | None = None,
        executor: Executor | None = None,
        fresh: bool = False,
        progress: Callable[[store.Trial], None] | None = None,
        **kwargs: Any,
    ) -> Tuning:
        """Find the fastest schedule for these arguments. Later calls with their like use it.

        The search runs on copies, so the arguments are only read. It keeps the choices of this
        kernel's schedule, and resumes an earlier search unless it is `fresh`. At most `workers`
        candidates are under way at once, on this machine or on `executor`.
        """
        from warploom.jit.tuning.search import Budget, search

        budget = Budget(max_candidates, seconds, workers)
        variant, call = self.trace(*args, **kwargs)
        tuning = search(variant, call, self._schedule, budget, executor, fresh, progress)
        self._forget_plans()
        return tuning

    @untraced
    def schedule_for(self, /, *args: Any, **kwargs: Any) -> Schedule:
        """The schedule of a call on this machine's GPU: a stored winner, or this kernel's own."""
        variant, call = self.trace(*args, **kwargs)
        return self._winner(variant, call.sizes, call.device) or self._schedule

    @untraced
    def trace(self, /, *args: Any, **kwargs: Any) -> tuple[Variant, Call]:
        """For Warploom's own tools: the trace that fits some arguments, and those as checked."""
        call = Call(self._source.parameters, self._bind(args, kwargs))
        variant = self._source.variant(call)
        variant.check_tilings()
        return variant, call

    def _select(self, call: Call, target: Target) -> tuple[Variant, Code]:
        variant = self._source.variant(call)
        winner = self._winner(variant, call.sizes, call.device, target)
        if not winner and (plain := self._source.plain_call(call)):
            winner = self._winner(*plain, call.device, target)
        if winner:
            with suppress(ScheduleError, LimitError):  # A later compiler may refuse it.
                code = variant.code(call, winner, target)
                code.kernels(target)
                return variant, code
        return variant, variant.code(call, self._schedule, target)

    def _winner(
        self, variant: Variant, sizes: Sizes, index: int | None, target: Target | None = None
    ) -> Schedule | None:
        """The schedule that a search has stored for these sizes on a GPU of this machine."""
        folder = store.folder_of(variant.traced.program.name)
        if not (folder and os.access(folder, os.R_OK) and runtime.devices()):
            return None
        device = runtime.get_device(index or 0)
        if target and not (device.runs(target) and device.target == target):
            return None
        record = store.Entry(variant, sizes, self._schedule, device.name).load()
        return record.winner.schedule if record and record.winner else None

    def _without_gpu(self, call: Call, why: str) -> None:
        variant, code = self._select(call, emulation.TARGET)
        program = code.program
        emulation.announce(why, stacklevel=4)
        with writing(writes_of(variant), call.arrays):
            emulation.emulate(program, call, code.target)


def _signature(parameters: Sequence[Parameter], own: int) -> inspect.Signature:
    """The gradients show as keywords, since their positions depend on what the kernel writes."""
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    listed = (
        inspect.Parameter(name, kinds[place >= own], default=default)
        for place, (name, _, default) in enumerate(parameters)
    )
    return inspect.Signature([*listed], __validate_parameters__=False)


@untraced
def kernel(function: Callable[Parameters, object]) -> Kernel[Parameters]:
    """Makes a kernel of a function in Warploom's language, with the default schedule."""
    return Kernel(Source(function), Schedule(), Companions())
