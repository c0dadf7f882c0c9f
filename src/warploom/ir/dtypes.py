"""The element types."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True)
class DType:
    """An element type, such as `wl.float32`."""

    name: str
    short: str
    """The spelling in IR text."""
    kind: Literal["float", "int", "uint", "bool"]
    bytes: int

    def __repr__(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        return 8 * self.bytes

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.name == "bfloat16":
            import ml_dtypes  # A kernel that comes from the disk cache may never need it.

            scalar: type[Any] = ml_dtypes.bfloat16
            return np.dtype(scalar)
        return np.dtype(self.name)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if self.is_integer:
            info = np.iinfo(self.numpy)
            return int(info.min), int(info.max)
        return (-np.inf, np.inf) if self.is_float else (False, True)


bool_ = DType("bool", "bool", "bool", 1)
int8 = DType("int8", "i8", "int", 1)
int16 = DType("int16", "i16", "int", 2)
int32 = DType("int32", "i32", "int", 4)
int64 = DType("int64", "i64", "int", 8)
uint8 = DType("uint8", "u8", "uint", 1)
uint16 = DType("uint16", "u16", "uint", 2)
uint32 = DType("uint32", "u32", "uint", 4)
uint64 = DType("uint64", "u64", "uint", 8)
float16 = DType("float16", "f16", "float", 2)
bfloat16 = DType("bfloat16", "bf16", "float", 2)
float32 = DType("float32", "f32", "float", 4)
float64 = DType("float64", "f64", "float", 8)

DTYPES = {dtype.name: dtype for dtype in list(globals().values()) if isinstance(dtype, DType)}
BY_SHORT_NAME = {dtype.short: dtype for dtype in DTYPES.values()}
