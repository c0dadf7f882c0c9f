"""The path of a call: from its arguments to a prepared plan, and to the GPU.

A warm call with PyTorch or CuPy arrays is one lookup in `Dispatcher.__call__`, then `Plan.launch`.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

from warploom import runtime
from warploom.errors import DeviceError
from warploom.ir import host
from warploom.jit import emulation
from warploom.jit.arguments import Call, bind, exact_key
from warploom.jit.compiler import Code, Source, Variant
from warploom.jit.facts import Overlaps
from warploom.jit.recent import remember
from warploom.runtime import Device, copies
from warploom.runtime.frameworks import GLANCES, stream_source
from warploom.runtime.plan import Plan
from warploom.targets import Target

MOST_KEYS = 4096
MOST_PLANS_A_KEY = 8


class Prepared:
    """A plan, and the conditions beyond its key under which it may be used again."""

    stream: Callable[[], int]
    """Gives the current stream. It is set when the plan joins the warm path."""

    def __init__(
        self, device: Device, call: Call, variant: Variant, code: Code, watch_source: bool
    ) -> None:
        if not device.runs(code.target):
            hint = f"compile it for {device.target.name}, or emulate it"
            raise DeviceError(f"code for {code.target.name} does not run on {device}", hint=hint)
        names = {op: kernel.name for op, kernel in code.kernels(device.target).items()}
        work = host.run(code.program, call.host_values, code.launches)
        self.plan = Plan(device, work, code.build().image, names, len(call.views))
        self.written = [n for n, name in enumerate(call.views) if name in variant.outputs]

        self._is_current = variant.traced.is_current if watch_source else None
        self._floats = exact_key(tuple(call.floats)) if work.steered else None
        overlaps = Overlaps(call.views, variant.outputs)
        self._relations, self._relations_at = overlaps.at(call.addresses), overlaps.at
        self._last_fit = call.addresses

    def serves(self, addresses: list[int], floats: Sequence[float]) -> bool:
        if addresses != self._last_fit:
            if self._relations_at(addresses) != self._relations:
                return False
            self._last_fit = addresses
        if self._floats is not None and exact_key(tuple(floats)) != self._floats:
            return False
        return self._is_current is None or self._is_current()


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
        self._warm: dict[Hashable, tuple[Prepared, ...]] = {}
        self._by_views: dict[Hashable, tuple[Prepared, ...]] = {}
        self._lock = threading.Lock()

    @abstractmethod
    def _select(self, call: Call, target: Target) -> tuple[Variant, Code]:
        """The code for a call on a chip. Unfit arguments are refused."""

    @abstractmethod
    def _without_gpu(self, call: Call, why: str) -> None:
        """Deal with host arrays that have no GPU to go to."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        """Run the kernel: on its arrays' GPU and current stream, or by copy for host arrays."""
        if kwargs or len(args) != self._count:
            args = self._bind(args, kwargs)
        try:
            key, addresses, floats = self._glance(args)
            candidates = self._warm[key]
        except (KeyError, TypeError, ValueError, OverflowError, RuntimeError):
            # The call is new, its arrays have no warm path, or the checks will find it wrong.
            candidates = ()
        for prepared in candidates:
            if prepared.serves(addresses, floats):
                prepared.plan.launch(addresses, floats, prepared.stream())
                return
        self._call_with_checks(args)

    def _glance(self, args: Sequence[Any]) -> tuple[Hashable, list[int], list[float]]:
        """A key to all that a plan is fixed on, and the addresses and floats that it is not."""
        key: list[Any] = []
        addresses, floats = [], []
        for place in self._tensors:
            array = args[place]
            address, layout = GLANCES[type(array)](array)
            addresses.append(address)
            key.append(layout)
        for place in self._exact:
            key.append(exact_key(args[place]))
        for place in self._floats:
            key.append(type(args[place]))
            floats.append(float(args[place]))
        return tuple(key), addresses, floats

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return bind(self._source.function.__name__, self._source.parameters, args, kwargs)

    def _call_with_checks(self, args: Sequence[Any]) -> None:
        call = Call(self._source.parameters, args)
        if call.device is None and (why := emulation.reason()):
            self._without_gpu(call, why)
            return
        device = runtime.get_device(call.device or 0)
        prepared = self._prepare(device, call)
        if call.device is None:
            with copies.on_device(device, list(call.views.values()), prepared.written) as addresses:
                prepared.plan.launch(addresses, call.floats, 0)
            return
        arrays = [args[place] for place in self._tensors]
        one_framework = len({GLANCES.get(type(array)) for array in arrays}) == 1
        if one_framework and (stream := stream_source(arrays[0], device.index)):
            prepared.stream = stream
            self._file(self._warm, self._glance(args)[0], prepared)
        _launch_in_order(device, prepared.plan, call)

    def _prepare(self, device: Device, call: Call) -> Prepared:
        # A warm plan knows one framework's stream, so frameworks do not share plans.
        key = call.key, tuple(GLANCES.get(type(view.owner)) for view in call.views.values())
        for prepared in self._by_views.get(key, ()):
            if prepared.serves(call.addresses, call.floats):
                return prepared
        variant, code = self._select(call, device.target)
        prepared = Prepared(device, call, variant, code, self._follows_source)
        self._file(self._by_views, key, prepared)
        return prepared

    def _file(
        self, plans: dict[Hashable, tuple[Prepared, ...]], key: Hashable, prepared: Prepared
    ) -> None:
        with self._lock:
            others = (other for other in plans.get(key, ()) if other is not prepared)
            remember(plans, key, (prepared, *others)[:MOST_PLANS_A_KEY], MOST_KEYS)


def _launch_in_order(device: Device, plan: Plan, call: Call) -> None:
    """Launch so that every array's framework sees the call in the order that it was made."""
    stream, streams = call.stream, {view.stream for view in call.views.values()}
    others = [other for other in streams if other is not None and other != stream]
    with device.current():
        for other in others:
            device.order(other, stream)
        plan.launch(call.addresses, call.floats, stream)
        for other in others:
            device.order(stream, other)
        # A producer that names no stream might read or free its array on any.
        if None in streams and not device.is_capturing(stream):
            device.synchronize(stream)
