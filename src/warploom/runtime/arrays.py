"""`View`: where an array's elements are, whichever framework owns them."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warploom.errors import ArgumentError
from warploom.ir.dtypes import DTYPES, DType


class View(NamedTuple):
    address: int
    """That of the first element."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    dtype: DType
    device: int | None
    """The GPU's index, or None for host memory."""
    read_only: bool = False
    stream: int | None = None
    """The stream on which its framework would use it next, if the framework tells."""
    owner: object = None
    """What keeps the memory alive."""

    @property
    def reach(self) -> tuple[int, int]:
        """Where its lowest byte is and where its highest ends, counted from `address`."""
        if 0 in self.shape:
            return 0, 0
        steps = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(step for step in steps if step < 0), sum(step for step in steps if step > 0)
        return low * self.dtype.bytes, (high + 1) * self.dtype.bytes

    @property
    def overlaps_itself(self) -> bool:
        """Whether two elements may be one in memory. False for every slice of a plain array."""
        if 0 in self.shape:
            return False
        covered = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride <= covered:
                return True
            covered += (size - 1) * stride
        return False

    def numpy(self) -> NDArray[Any]:
        """A NumPy array over the same memory, which must not be read unless it is the host's."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype.numpy)
        return np.asarray(_Exposed(self)).view(self.dtype.numpy)


class _Exposed:
    def __init__(self, view: View) -> None:
        self.owner = view.owner
        self.__array_interface__ = {
            "version": 3,
            "data": (view.address, view.read_only),
            "shape": view.shape,
            "strides": tuple(stride * view.dtype.bytes for stride in view.strides),
            "typestr": f"=u{view.dtype.bytes}",
        }


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a contiguous array."""
    return tuple(prod(shape[after:]) for after in range(1, len(shape) + 1))


def unsupported(name: str, dtype: object) -> ArgumentError:
    hint = f"use one of {', '.join(DTYPES)}"
    return ArgumentError(f"{name} has the unsupported dtype {dtype}", hint=hint)


def as_dtype(dtype: Any, name: str = "the array") -> DType:
    """Our dtype for one of ours, a name, NumPy's or PyTorch's. `name` is for the error."""
    if isinstance(dtype, DType):
        return dtype
    if dtype is None:
        raise unsupported(name, dtype)
    if not isinstance(dtype, np.dtype):
        if named := DTYPES.get(str(dtype).removeprefix("torch.")):
            return named
        try:
            dtype = np.dtype(dtype)
        except (TypeError, ValueError):
            raise unsupported(name, dtype) from None
    if not dtype.isnative:
        hint = "convert it with .astype(array.dtype.newbyteorder('='))"
        raise ArgumentError(f"{name} is byte-swapped ({dtype.str})", hint=hint)
    if dtype.name not in DTYPES:
        raise unsupported(name, dtype)
    return DTYPES[dtype.name]


def misaligned(name: str, dtype: DType) -> ArgumentError:
    return ArgumentError(
        f"{name} is misaligned: its elements are not all at multiples of {dtype.bytes} bytes",
        hint="pass a copy",
    )


def in_elements(
    name: str, shape: Sequence[int], strides: Sequence[int], dtype: DType
) -> tuple[int, ...]:
    """Strides that are given in bytes."""
    used = (stride for size, stride in zip(shape, strides, strict=True) if size > 1)
    if 0 not in shape and any(stride % dtype.bytes for stride in used):
        raise misaligned(name, dtype)
    return tuple(stride // dtype.bytes for stride in strides)
