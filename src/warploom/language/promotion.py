"""Which dtype a mix of operands computes in. The rules are PyTorch's."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

from warploom.ir.dtypes import (
    DTYPES,
    DType,
    bool_,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    int64,
    uint64,
)
from warploom.language.tracer import refuse


class Element(NamedTuple):
    """The type of an operand's elements.

    A weak one stands for a Python number: it yields to any dtype of its own category or above.
    """

    dtype: DType
    weak: bool = False

    @property
    def strong(self) -> Element:
        """What it becomes in a tile with no other dtype to follow."""
        return Element(float32 if self == WEAK_FLOAT else self.dtype)

    @property
    def floating(self) -> Element:
        """What it becomes in true division and functions such as `exp`."""
        if self.dtype.is_float and not self.dtype.is_narrow:
            return self
        return WEAK_FLOAT if self.weak else Element(float32)


WEAK_BOOL, WEAK_INT, WEAK_FLOAT = (Element(dtype, weak=True) for dtype in (bool_, int64, float64))


def is_half(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits == 16


def promote(*elements: Element) -> Element:
    """A narrow float widens: to the float that it meets, if that holds it, and else to float32."""
    if any(element.dtype.is_narrow for element in elements):
        wide = {x.dtype for x in elements if x.dtype.is_float and not (x.weak or x.dtype.is_narrow)}
        if not wide or (float16 in wide and Element(float8_e8m0fnu) in elements):
            wide.add(float32)
        return Element(reduce(_common_dtype, wide))
    highest = max(elements, key=lambda element: _category(element.dtype))
    strong = [element.dtype for element in elements if not element.weak]
    if not strong:
        return highest
    dtype = reduce(_common_dtype, strong)
    return highest.strong if _category(highest.dtype) > _category(dtype) else Element(dtype)


def _category(dtype: DType) -> int:
    return 2 if dtype.is_float else 1 if dtype.is_integer else 0


def _common_dtype(a: DType, b: DType) -> DType:
    if a == b or _category(a) != _category(b):
        return max(a, b, key=_category)
    if a.kind == b.kind:
        return float32 if a.bits == b.bits else max(a, b, key=lambda dtype: dtype.bits)
    signed, unsigned = (a, b) if a.kind == "int" else (b, a)
    if unsigned == uint64:
        refuse(f"no dtype holds both {a} and {b}", "convert one of them with .astype()")
    return DTYPES[f"int{max(signed.bits, 2 * unsigned.bits)}"]
