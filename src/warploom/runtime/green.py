"""Green contexts, which confine streams to some of an NVIDIA GPU's multiprocessors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import addressof, c_uint, c_uint64

from warploom.runtime.libcuda import RESOURCE_TYPE_SM, Group
from warploom.runtime.streams import NON_BLOCKING, Streams

_SPLIT_IGNORE_SM_COSCHEDULING = 1
_DEFAULT_STREAM = 1
_SMALLEST_GROUP = 2


def split(streams: Streams) -> list[Group]:
    """All of the GPU's SMs, in the smallest groups that the driver will make."""
    whole, remainder = Group(), Group()
    streams.call("cuDeviceGetDevResource", streams.handle, addressof(whole), RESOURCE_TYPE_SM)
    groups, count = (Group * whole.size)(), c_uint(whole.size)
    streams.call(
        "cuDevSmResourceSplitByCount",
        *map(addressof, (groups, count, whole, remainder)),
        _SPLIT_IGNORE_SM_COSCHEDULING,
        _SMALLEST_GROUP,
    )
    return [group for group in (*groups[: count.value], remainder) if group.size]


class GreenContext:
    """Groups from one `split`. It shares the primary context's modules and memory."""

    def __init__(self, streams: Streams, groups: Sequence[Group]) -> None:
        self._streams = streams
        array = (Group * len(groups))(*groups)
        description = streams.get("cuDevResourceGenerateDesc", addressof(array), len(groups))
        self._green = streams.get("cuGreenCtxCreate", description, streams.handle, _DEFAULT_STREAM)

    def create_stream(self, priority: int = 0) -> int:
        """The driver makes only streams that ignore the NULL stream."""
        return self._streams.get("cuGreenCtxStreamCreate", self._green, NON_BLOCKING, priority)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make it the calling thread's context. It can be only one thread's at a time."""
        streams = self._streams
        streams.call("cuCtxPushCurrent_v2", streams.get("cuCtxFromGreenCtx", self._green))
        try:
            yield
        finally:
            popped = c_uint64()
            streams.call("cuCtxPopCurrent_v2", addressof(popped))

    def destroy(self) -> None:
        """Its streams must be gone first."""
        self._streams.call("cuGreenCtxDestroy", self._green)
