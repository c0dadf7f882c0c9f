"""A CUDA graph with a while node, which repeats its launches without the host."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import POINTER, addressof, c_int, c_uint, c_uint64, c_void_p

from warploom.errors import DeviceError
from warploom.runtime.cuda import CudaDevice
from warploom.runtime.libcuda import CAPTURE_MODE_RELAXED
from warploom.runtime.streams import Streams

NODE_CONDITIONAL = 13
CONDITION_WHILE = 1
ASSIGN_DEFAULT = 1
SET_DEPENDENCIES = 1


class ConditionalNode(ctypes.Structure):
    """`CUgraphNodeParams` that holds `CUDA_CONDITIONAL_NODE_PARAMS`. The rest must be zero."""

    _fields_ = (
        ("type", c_int),
        ("reserved", c_int * 3),
        ("condition", c_uint64),
        ("kind", c_int),
        ("size", c_uint),
        ("bodies", POINTER(c_void_p)),
        ("context", c_void_p),
        ("rest", c_uint64 * 26),
    )


def record_while(
    device: CudaDevice, stream: int, before: Callable[[], None], body: Callable[[int], None]
) -> Callable[[], None]:
    """A function that puts on the stream what `before` would, and then `body` again and again.

    `body` is given the loop's condition, for a kernel to pass to `cudaGraphSetConditional`. It
    runs at least once, and may not allocate. The device must be current. It needs CUDA 12.4.
    """
    driver, context = Streams(device), device.driver.get("cuCtxGetCurrent")
    driver.call("cuStreamBeginCapture_v2", stream, CAPTURE_MODE_RELAXED)
    with _capturing(driver, stream):
        before()
        status, graph, last, edges, count = answers = [c_uint64() for _ in range(5)]
        places = map(addressof, answers[1:])
        driver.call("cuStreamGetCaptureInfo_v3", stream, addressof(status), 0, *places)
        condition = driver.get(
            "cuGraphConditionalHandleCreate", graph.value, context, 1, ASSIGN_DEFAULT
        )
        loop = ConditionalNode(
            NODE_CONDITIONAL, condition=condition, kind=CONDITION_WHILE, size=1, context=context
        )
        after = last.value, edges.value, count.value
        node = c_uint64(driver.get("cuGraphAddNode_v2", graph.value, *after, addressof(loop)))
        driver.call(
            "cuStreamUpdateCaptureDependencies_v2", stream, addressof(node), 0, 1, SET_DEPENDENCIES
        )

    inside = loop.bodies[0]
    driver.call("cuStreamBeginCaptureToGraph", stream, inside, 0, 0, 0, CAPTURE_MODE_RELAXED)
    with _capturing(driver, stream):
        body(condition)

    arguments = (
        c_void_p(driver.get("cuGraphInstantiateWithFlags", graph.value, 0)),
        c_void_p(stream),
    )
    launch = device.driver.bare("cuGraphLaunch")

    def replay() -> None:
        if failure := launch(*arguments):
            raise device.driver.error("cuGraphLaunch", failure)

    return replay


@contextmanager
def _capturing(driver: Streams, stream: int) -> Iterator[None]:
    """Ends a capture that has begun. Where the work failed, that is the failure to report."""
    graph = c_uint64()
    try:
        yield
    except BaseException:
        with suppress(DeviceError):
            driver.call("cuStreamEndCapture", stream, addressof(graph))
        raise
    driver.call("cuStreamEndCapture", stream, addressof(graph))
