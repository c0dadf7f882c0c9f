"""What the library's functions do with their arrays before a launch: check, allocate, regroup."""

from __future__ import annotations

from functools import cache
from math import prod
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any

import numpy as np

from warploom import runtime
from warploom.errors import ArgumentError
from warploom.ir.dtypes import DTYPES, FP8_LARGEST, DType, bfloat16
from warploom.jit import Spec, spec
from warploom.runtime import frameworks
from warploom.runtime.arrays import row_major

Array = Any
"""An array of NumPy, PyTorch or CuPy, or any other that speaks DLPack."""
Shape = tuple[int, ...]

FLOATS = ("float32", "float16", "bfloat16")


@cache
def _translated(dtype: object) -> DType:
    return DTYPES[str(dtype).removeprefix("torch.")]


def real(value: Any) -> float | None:
    """A number as a float, and None for anything else. A graph's variable stays one."""
    if isinstance(value, Real) or frameworks.is_symbol(value, "SymInt"):
        return float(value)
    return value if frameworks.is_symbol(value, "SymFloat") else None


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) or frameworks.is_symbol(value, "SymInt")


def describe(function: str, name: str, array: Array) -> tuple[Shape, DType]:
    """An argument's shape and dtype."""
    if isinstance(array, Spec):
        return array.view(f"{function}: {name}").shape, array.dtype
    frameworks.check(array, f"{function}: {name}", traced=True)
    try:
        return array.shape, _translated(array.dtype)
    except (AttributeError, KeyError, TypeError):
        pass  # A view takes longer, but understands every array and explains the rest.
    view = runtime.view(array, f"{function}: {name}")
    return view.shape, view.dtype


def floats(function: str, name: str, array: Array, fp8: bool = False) -> tuple[Shape, DType]:
    """The shape and dtype of an argument of one of the library's three dtypes, or of `fp8`."""
    shape, dtype = describe(function, name, array)
    if dtype.name not in FLOATS and not (fp8 and dtype in FP8_LARGEST):
        hint = "convert it to float32, float16 or bfloat16"
        raise ArgumentError(f"{function}: {name} is {dtype}", hint=hint)
    return shape, dtype


def integers(function: str, name: str, array: Array, shape: Shape | None = None) -> Shape:
    """The shape of an argument that must be int32 or int64, and have `shape` if that is given."""
    found, dtype = describe(function, name, array)
    if dtype.name not in ("int32", "int64"):
        raise ArgumentError(f"{function}: {name} is {dtype}", hint="convert it to int32 or int64")
    expect(function, name, array, found if shape is None else shape, dtype)
    return found


def rows(function: str, x: Array) -> tuple[Shape, DType]:
    """The shape and dtype of an argument whose last axis the function works along."""
    shape, dtype = floats(function, "x", x)
    if not shape:
        raise ArgumentError(f"{function}: x has no axis to work along", hint="give it one or more")
    return shape, dtype


def expect_rank(function: str, name: str, shape: Shape, *axes: str) -> None:
    if len(shape) != len(axes):
        raise ArgumentError(
            f"{function}: {name} has shape {tuple(shape)}, but must be ({', '.join(axes)})"
        )


def expect(function: str, name: str, array: Array, shape: Shape, dtype: DType | None) -> None:
    """Refuse an argument of another shape or dtype. None allows any of the three floats."""
    found_shape, found_dtype = (describe if dtype else floats)(function, name, array)
    if found_shape != shape:
        raise ArgumentError(
            f"{function}: {name} has shape {tuple(found_shape)}, but must have {tuple(shape)}"
        )
    if dtype and found_dtype is not dtype:
        raise ArgumentError(f"{function}: {name} is {found_dtype}, but must be {dtype}")


def output(function: str, out: Array | None, like: Array, shape: Shape, dtype: DType) -> Array:
    """`out` once it is checked, or else a new array of the framework and device of `like`."""
    if out is None and isinstance(like, Spec):
        return spec(shape, dtype)
    if out is None:
        return runtime.empty_like(like, tuple(shape), dtype)
    expect(function, "out", out, shape, dtype)
    return out


def float_output(function: str, out: Array | None, like: Array, shape: Shape) -> Array:
    """The same for an `out` of any float. A new one has `like`'s dtype, or bfloat16 for fp8."""
    _, dtype = floats(function, "out", like if out is None else out, fp8=True)
    return output(
        function, out, like, shape, bfloat16 if out is None and dtype.is_narrow else dtype
    )


def _is_contiguous(array: Array) -> bool | None:
    """None for an array that is not NumPy's, PyTorch's or CuPy's, whose `reshape` might copy."""
    if isinstance(array, Spec):
        view = array.view("the spec")
        strides = zip(view.shape, view.strides, row_major(view.shape), strict=True)
        return 0 in view.shape or all(size == 1 or own == usual for size, own, usual in strides)
    if hasattr(array, "is_contiguous"):
        return bool(array.is_contiguous())
    return getattr(getattr(array, "flags", None), "c_contiguous", None)


def _with_leading_axis(array: Array) -> Array:
    if isinstance(array, Spec):
        return spec((1, *array.shape), array.dtype, (0, *(array.strides or ())))
    if _is_contiguous(array) is not None:
        return array[None]
    view = runtime.view(array)
    if view.device is None:
        return view.numpy()[None]
    interface = {
        "version": 3,
        "data": (view.address, view.read_only),
        "shape": (1, *view.shape),
        "strides": (0, *(stride * view.dtype.bytes for stride in view.strides)),
        "typestr": view.dtype.numpy.str,
        "stream": view.stream,
    }
    return SimpleNamespace(__cuda_array_interface__=interface, owner=view)


def merged(arrays: tuple[Array, ...], shape: Shape, kept: int) -> tuple[Array, ...]:
    """Views with one axis before the last `kept`, or with several if one would take a copy.

    Fewer axes make fuller tiles, and let arrays of every rank share one compiled kernel.
    """
    # A subclass may reshape in its own way: np.matrix keeps two axes.
    arrays = tuple(np.asarray(x) if isinstance(x, np.ndarray) else x for x in arrays)
    leading = len(shape) - kept
    if leading == 0:
        return tuple(map(_with_leading_axis, arrays))
    if leading == 1 or not all(map(_is_contiguous, arrays)):
        return arrays
    new_shape = (prod(shape[:leading]), *shape[leading:])
    return tuple(
        spec(new_shape, x.dtype) if isinstance(x, Spec) else x.reshape(new_shape) for x in arrays
    )
