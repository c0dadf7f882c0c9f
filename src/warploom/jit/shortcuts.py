"""The warm path of a function that checks its arrays, makes its result and calls one kernel.

What such a function does follows from its arrays' shapes, strides and dtypes, and a plan's key
holds those anyway. So a call like an earlier one goes straight to that one's plan.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from warploom.ir import DType
from warploom.jit.arguments import exact_key
from warploom.jit.dispatch import WARM_PATH_MISSES, Dispatcher, borrow_plan
from warploom.jit.plans import PlanCache, Warm
from warploom.runtime import labels
from warploom.runtime.arrays import as_dtype
from warploom.runtime.dynamo import FunctionT, traced_as
from warploom.runtime.frameworks import KEY_READERS, empty_like, follower
from warploom.runtime.writes import Launch, Writes, unrecorded, warm_launch, writing

Decision = tuple[Any, Dispatcher, tuple[Any, ...]]
"""A call's result, and the kernel and arguments that compute it."""
_decisions: ContextVar[list[Decision] | None] = ContextVar("decisions", default=None)


@dataclass(slots=True)
class _Borrowed:
    """A kernel's plan, launched for the function's own arrays."""

    prepared: Warm
    floats: Sequence[float]
    launch: Launch = field(compare=False)


def shortcut(decide: Callable[..., Decision]) -> Callable[..., Any]:
    """Makes `call(inputs, out, *options)` of `decide(*inputs, out, *options)`, and its launch.

    `out` is None where `decide` is to make the result, like the first input and whatever the
    options. The kernel's tensors are views of the inputs and the result, in that order, and its
    source never changes. It replaces the whole result.
    """
    names = tuple(inspect.signature(decide).parameters)
    last = names.index("out")
    writes = Writes(decide.__name__.lstrip("_"), names[: last + 1], (last,), (last,))
    plans: PlanCache[_Borrowed] = PlanCache()
    results: PlanCache[tuple[tuple[int, ...], DType]] = PlanCache()

    def call(inputs: tuple[Any, ...], out: Any, *options: Any) -> Any:
        try:
            result = empty_like(inputs[0], *results.find(inputs)[0][0]) if out is None else out
            others = exact_key(options) if options else ()
            arrays = *inputs, result
            candidates, addresses = plans.find(arrays, others)
        except WARM_PATH_MISSES:
            candidates = ()
        for plan in candidates:
            if plan.prepared.fits(addresses) and plan.launch(arrays, addresses, plan.floats):
                return result
        result, arrays = None, ()  # Its memory is free for the one that `decide` makes.
        return call_with_checks(inputs, out, options)

    def call_with_checks(inputs: tuple[Any, ...], out: Any, options: tuple[Any, ...]) -> Any:
        who = follower(inputs if out is None else (*inputs, out), makes_more=True)
        # A tracer has the kernel's views in its graph, and a recorder goes round them.
        with nullcontext() if who == "tracer" else unrecorded():
            result, kernel, arguments = decision = decide(*inputs, out, *options)
        if (decisions := _decisions.get()) is not None:
            decisions.append(decision)
            return result
        if who == "tracer":
            from warploom.jit.pytorch import functional

            found = functional.decided(decision, writes)
            return found if out is None or found is out else out.copy_(found)
        arrays = *inputs, result
        if who == "autograd":
            from warploom.jit.pytorch.recording import Recorder, has_warm_path

            recorder = Recorder(kernel, arguments, arrays, writes)
            floats = kernel._sorted(arguments)[2]
            if has_warm_path(arrays):
                keep(arrays, options, _Borrowed(recorder, floats, recorder.launch))
            recorder.record(arrays, floats)
            return result
        with writing(writes, arrays):
            kernel(*arguments)
            with suppress(*WARM_PATH_MISSES):
                _, addresses = KEY_READERS[type(inputs[0])](arrays)
                if found := borrow_plan(kernel, arguments, addresses, plans):
                    launch = warm_launch(found[0].plan, writes, arrays)
                    keep(arrays, options, _Borrowed(*found, launch))
        return result

    def keep(arrays: tuple[Any, ...], options: tuple[Any, ...], plan: _Borrowed) -> None:
        *inputs, result = arrays
        plans.add_for(arrays, exact_key(options) if options else (), plan)
        results.add_for(inputs, (), (tuple(result.shape), as_dtype(result.dtype)))

    return in_graphs(call, out=1)


def in_graphs(function: FunctionT, out: int) -> FunctionT:
    """Makes a function one node for `torch.compile`. It returns its argument `out`, if given."""
    label = labels.label(function, function)

    def call_in_graph(*args: Any) -> Any:
        from warploom.jit.pytorch import compiling

        return compiling.call_library(label, args, out)

    return traced_as(call_in_graph)(function)


def decision_of(call: Callable[[], object]) -> Decision:
    """What such a function decides for specs. No plan fits a spec, so nothing is launched."""
    decisions: list[Decision] = []
    token = _decisions.set(decisions)
    try:
        call()
    finally:
        _decisions.reset(token)
    (decision,) = decisions
    return decision
