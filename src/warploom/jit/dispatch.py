"""The path of a call: from its arguments to a prepared plan, and to the GPU.

A warm call with PyTorch or CuPy arrays is one lookup in `Dispatcher.__call__`, then `Plan.launch`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

from warploom import runtime
from warploom.jit import emulation
from warploom.jit.arguments import Call, exact_key
from warploom.jit.compiler import Code, Source, Variant
from warploom.jit.plans import PlanCache, Prepared, Warm
from warploom.language.parameters import OptionalTensor
from warploom.runtime import Device, copies, labels
from warploom.runtime.dynamo import traced_as
from warploom.runtime.frameworks import KEY_READERS, follower, is_tensor
from warploom.runtime.plan import Plan
from warploom.runtime.workspaces import allocator_of
from warploom.runtime.writes import warm_launch, writing
from warploom.targets import Target

WARM_PATH_MISSES = (LookupError, AttributeError, TypeError, ValueError, OverflowError, RuntimeError)
"""What reading a key and looking it up raise where a call is new, has no warm path, or is wrong."""


def _call_in_graph(self: Dispatcher, /, *args: Any, **kwargs: Any) -> None:
    from warploom.jit.pytorch import compiling

    compiling.call(self, args, kwargs)


class Dispatcher(ABC):
    """Something that is called with a kernel's arguments."""

    _follows_source: ClassVar[bool]
    """A change to a global or a helper that the kernel reads leads to new code."""

    def __init__(self, source: Source) -> None:
        self._source, self._count = source, len(source.parameters)
        kinds = list(enumerate(parameter.kind for parameter in source.parameters))
        self._tensors = [place for place, kind in kinds if kind == "tensor"]
        self._floats = [place for place, kind in kinds if kind == "float"]
        self._exact = [place for place, kind in kinds if kind in ("int", "const")]
        self._optional = [x for x, _ in kinds if isinstance(source.parameters[x], OptionalTensor)]
        self._only_tensors = len(self._tensors) == self._count and not self._optional
        self._warm, self._by_views = PlanCache[Warm](), PlanCache[Prepared]()
        self._borrowers: set[PlanCache[Any]] = set()
        self._label = labels.label(self, source.function)

    @abstractmethod
    def _select(self, call: Call, target: Target) -> tuple[Variant, Code]:
        """The code for a call on a chip. Unfit arguments are refused."""

    @abstractmethod
    def _without_gpu(self, call: Call, why: str) -> None:
        """Deal with host arrays that have no GPU to go to."""

    @traced_as(_call_in_graph)
    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        """Run the kernel: on its arrays' GPU and current stream, or by copy for host arrays."""
        if kwargs or len(args) != self._count:
            args = self._bind(args, kwargs)
        arrays: Sequence[Any]
        floats: Sequence[float] = ()
        try:
            if self._only_tensors:
                arrays = args
                candidates, addresses = self._warm.find(args)
            else:
                arrays, others, floats = self._sorted(args)
                candidates, addresses = self._warm.find(arrays, others)
        except WARM_PATH_MISSES:
            candidates = ()
        for prepared in candidates:
            if prepared.serves(addresses, floats) and prepared.launch(arrays, addresses, floats):
                return
        self._call_with_checks(args)

    def _arrays(self, args: Sequence[Any]) -> list[Any]:
        return [args[x] for x in self._tensors if args[x] is not None or x not in self._optional]

    def _sorted(self, args: Sequence[Any]) -> tuple[list[Any], Hashable, list[float]]:
        """The arrays, a key to the rest of what a plan is fixed on, and the floats."""
        arrays, floats = [], []
        key: tuple[object, ...] = ()
        for place in self._tensors:
            if (array := args[place]) is None:
                key += (place,)
            else:
                arrays.append(array)
        for place in self._exact:
            key += (exact_key(args[place]),)
        for place in self._floats:
            key += (type(args[place]),)
            floats.append(float(args[place]))
        return arrays, key, floats

    def _forget_plans(self) -> None:
        caches: list[PlanCache[Any]] = [self._warm, self._by_views, *self._borrowers]
        for cache in caches:
            cache.clear()

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return self._source.bind(args, kwargs)

    def _call_with_checks(self, args: Sequence[Any]) -> None:
        if who := follower(self._arrays(args)):
            from warploom.jit.pytorch import functional, recording

            if who == "autograd":
                recording.call(self, args, self._warm)
            else:
                functional.copy(functional.changes(self, args))
            return
        call = Call(self._source.parameters, args)
        if call.device is None and (why := emulation.reason()):
            self._without_gpu(call, why)
            return
        device = runtime.get_device(call.device or 0)
        prepared = self._prepare(device, call)
        plan, writes = prepared.plan, prepared.writes
        arrays, others, _ = self._sorted(args)
        with writing(writes, arrays):
            if call.device is None:
                views = list(call.views.values())
                with copies.on_device(device, views, writes.written) as addresses:
                    plan.launch(addresses, call.floats, 0)
                return
            readers = {KEY_READERS.get(type(array)) for array in arrays}
            if len(readers) == 1 and None not in readers:
                prepared.launch = warm_launch(plan, writes, arrays)
                self._warm.add_for(arrays, others, prepared)
            _launch_in_order(device, plan, call)

    def _prepare(self, device: Device, call: Call) -> Prepared:
        # A warm launch is for one framework, and knows whether autograd has a part in it.
        kinds = ((KEY_READERS.get(type(x)), is_tensor(x) and x.requires_grad) for x in call.arrays)
        key = call.key, tuple(kinds)
        for prepared in self._by_views.get(key):
            if prepared.serves(call.addresses, call.floats):
                return prepared
        variant, code = self._select(call, device.target)
        prepared = Prepared(device, call, variant, code, self._follows_source)
        self._by_views.add(key, prepared)
        return prepared


def borrow_plan(
    dispatcher: Dispatcher, args: Sequence[Any], addresses: list[int], borrower: PlanCache[Any]
) -> tuple[Prepared, Sequence[float]] | None:
    """The warm plan and the floats of a call, if its arrays are at these addresses.

    `borrower` is cleared whenever the dispatcher forgets its plans.
    """
    dispatcher._borrowers.add(borrower)
    arrays, others, floats = dispatcher._sorted(args)
    candidates, own_addresses = dispatcher._warm.find(arrays, others)
    for prepared in candidates:
        fits = addresses == own_addresses and prepared.serves(addresses, floats)
        if fits and isinstance(prepared, Prepared):
            return prepared, floats
    return None


def _launch_in_order(device: Device, plan: Plan, call: Call) -> None:
    """Launch so that every array's framework sees the call in the order that it was made."""
    stream, streams = call.stream, {view.stream for view in call.views.values()}
    others = [other for other in streams if other is not None and other != stream]
    owners = (view.owner for view in call.views.values() if view.stream == stream)
    allocator = next(filter(None, (allocator_of(owner, device.index) for owner in owners)), None)
    with device.current():
        for other in others:
            device.order(other, stream)
        plan.launch(call.addresses, call.floats, stream, allocator)
        for other in others:
            device.order(stream, other)
        # A producer that names no stream might read or free its array on any.
        if None in streams and not device.is_capturing(stream):
            device.synchronize(stream)
