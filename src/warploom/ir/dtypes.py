"""The element types."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, cast

import numpy as np


@dataclass(frozen=True)
class DType:
    """An element type, such as `wl.float32`."""

    name: str
    short: str
    """The spelling in IR text."""
    kind: Literal["float", "int", "uint", "bool"]
    bytes: int

    def __hash__(self) -> int:
        return hash(self.name)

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

    @property
    def is_narrow(self) -> bool:
        """A float of 8 bits or fewer, which takes a byte. No arithmetic is done in it."""
        return self.is_float and self.bytes == 1

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.name == "bfloat16" or self.is_narrow:
            import ml_dtypes  # A kernel that comes from the disk cache may never need it.

            scalar: type[Any] = getattr(ml_dtypes, self.name)
            return np.dtype(scalar)
        return np.dtype(self.name)

    @property
    def info(self) -> np.finfo[Any]:
        """A float's precision and range."""
        if self.name != "bfloat16" and not self.is_narrow:
            return np.finfo(self.numpy)
        import ml_dtypes

        return cast("type[np.finfo[Any]]", ml_dtypes.finfo)(self.numpy)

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
float4_e2m1fn = DType("float4_e2m1fn", "e2m1", "float", 1)
float8_e4m3fn = DType("float8_e4m3fn", "e4m3", "float", 1)
float8_e5m2 = DType("float8_e5m2", "e5m2", "float", 1)
float8_e8m0fnu = DType("float8_e8m0fnu", "e8m0", "float", 1)
float16 = DType("float16", "f16", "float", 2)
bfloat16 = DType("bfloat16", "bf16", "float", 2)
float32 = DType("float32", "f32", "float", 4)
float64 = DType("float64", "f64", "float", 8)

DTYPES = {dtype.name: dtype for dtype in list(globals().values()) if isinstance(dtype, DType)}
BY_SHORT_NAME = {dtype.short: dtype for dtype in DTYPES.values()}

FP8_LARGEST = {float8_e4m3fn: 448.0, float8_e5m2: 57344.0}
"""The narrow floats that a kernel can round to and multiply, with the value at which each stops."""
FP8_NAN = 0x7F
"""The bits that a NaN is rounded to."""
