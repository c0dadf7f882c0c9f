"""Warploom: GPU kernels in a few lines of Python. Use it as `import warploom as wl`."""

from importlib import import_module
from math import inf
from typing import TYPE_CHECKING

from warploom.errors import (
    ArgumentError,
    DeviceError,
    EmulationError,
    IRError,
    KernelError,
    LimitError,
    NoDeviceError,
    RunError,
    ScheduleError,
    ToolError,
    WarploomError,
)

if TYPE_CHECKING:
    from warploom.ir.dtypes import (
        DType,
        bfloat16,
        float16,
        float32,
        float64,
        int8,
        int16,
        int32,
        int64,
        uint8,
        uint16,
        uint32,
        uint64,
    )
    from warploom.ir.dtypes import bool_ as bool
    from warploom.jit import Compiled, EmulationWarning, Kernel, kernel, spec
    from warploom.language import (
        Axis,
        Const,
        Queue,
        Tensor,
        Tile,
        abs,
        argmax,
        argmin,
        atan2,
        atomic_add,
        atomic_and,
        atomic_cas,
        atomic_exchange,
        atomic_load,
        atomic_max,
        atomic_min,
        atomic_or,
        atomic_store,
        ceil,
        clamp,
        cos,
        cumsum,
        dot,
        drain,
        erf,
        exp,
        exp2,
        expm1,
        floor,
        full,
        grid,
        index,
        inline_ptx,
        isnan,
        load,
        log,
        log1p,
        log2,
        max,
        maximum,
        min,
        minimum,
        parallel,
        queue,
        random,
        random_bits,
        random_normal,
        reduce,
        round,
        rsqrt,
        scan,
        serial,
        sigmoid,
        sin,
        sort,
        sqrt,
        store,
        sum,
        take,
        tanh,
        temporary,
        topk,
        where,
        whole,
        zeros,
    )
    from warploom.schedule import Schedule

__version__ = "0.2.0"

__all__ = [
    "ArgumentError",
    "Axis",
    "Compiled",
    "Const",
    "DType",
    "DeviceError",
    "EmulationError",
    "EmulationWarning",
    "IRError",
    "Kernel",
    "KernelError",
    "LimitError",
    "NoDeviceError",
    "Queue",
    "RunError",
    "Schedule",
    "ScheduleError",
    "Tensor",
    "Tile",
    "ToolError",
    "WarploomError",
    "__version__",
    "abs",
    "argmax",
    "argmin",
    "atan2",
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_exchange",
    "atomic_load",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_store",
    "bfloat16",
    "bool",
    "ceil",
    "clamp",
    "cos",
    "cumsum",
    "dot",
    "drain",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "float16",
    "float32",
    "float64",
    "floor",
    "full",
    "grid",
    "index",
    "inf",
    "inline_ptx",
    "int8",
    "int16",
    "int32",
    "int64",
    "isnan",
    "kernel",
    "load",
    "log",
    "log1p",
    "log2",
    "max",
    "maximum",
    "min",
    "minimum",
    "parallel",
    "queue",
    "random",
    "random_bits",
    "random_normal",
    "reduce",
    "round",
    "rsqrt",
    "scan",
    "serial",
    "sigmoid",
    "sin",
    "sort",
    "spec",
    "sqrt",
    "store",
    "sum",
    "take",
    "tanh",
    "temporary",
    "topk",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "where",
    "whole",
    "zeros",
]


def _load(name: str) -> object:
    if name in ("Compiled", "EmulationWarning", "Kernel", "kernel", "spec"):
        return getattr(import_module("warploom.jit"), name)
    if name == "Schedule":
        return import_module("warploom.schedule").Schedule
    dtypes = import_module("warploom.ir.dtypes")
    if name == "DType":
        return dtypes.DType
    return dtypes.DTYPES.get(name) or getattr(import_module("warploom.language"), name)


if not TYPE_CHECKING:
    # Names load on first use, so that tools that compile nothing start without NumPy.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            hint = import_module("warploom.hints").for_missing(name, __all__)
            # With no name, Python adds no guess of its own.
            raise AttributeError(f"module 'warploom' has no attribute {name!r}: {hint}", name=None)
        globals()[name] = value = _load(name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
