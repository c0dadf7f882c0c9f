"""What code is specialised on: the facts that hold of a call's tensors.

The facts are coarse on purpose, so that most new shapes and addresses fit code that exists.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import combinations
from math import gcd

import numpy as np

from warploom.errors import ArgumentError
from warploom.ir import Fact, Program, Tensor, ops
from warploom.ir.types import LONGEST_REGULAR_DIMENSION
from warploom.runtime import View

VECTOR_BYTES = 16
"""No access needs more alignment than this."""
SIZE_DIVISOR = 16
SHORT_ROW = 4
"""Code knows if rows this short lie back to back, as pixels do, so that vectors can span them."""
_STRIDE_BYTES_LIMIT = 1 << 40
_ANYWHERE, _MOST_WORK = 1 << 62, 100_000


def normalised(view: View) -> View:
    """The same elements, with the kindest strides where strides are free.

    They are free along a dimension of size 1, and along all of an empty tensor. The last
    dimension gets 1 if no other has it, and the others 16 bytes.
    """
    free = [size == 1 or 0 in view.shape for size in view.shape]
    if not any(free):
        return view
    wide = VECTOR_BYTES // view.dtype.bytes
    strides = [wide if f else stride for f, stride in zip(free, view.strides, strict=True)]
    if free[-1] and 1 not in strides:
        strides[-1] = 1
    return view._replace(strides=tuple(strides), address=0 if 0 in view.shape else view.address)


def tensor_type(view: View) -> Tensor:
    """The facts of one normalised view, as if it overlapped no other."""
    pairs, width = list(zip(view.shape, view.strides, strict=True)), view.dtype.bytes
    rows = (size for size, stride in pairs if stride == 1 and size <= SHORT_ROW)
    short = {size for size in rows if size * width % VECTOR_BYTES and size in view.strides} - {0, 1}
    exact = {0, 1, *short}

    def contiguous(size: int) -> Fact:
        return Fact(size) if size in short else Fact(None, gcd(size, SIZE_DIVISOR))

    return Tensor(
        view.dtype,
        tuple(contiguous(size) if stride == 1 else Fact() for size, stride in pairs),
        tuple(
            Fact(stride) if stride in exact else Fact(None, gcd(stride, VECTOR_BYTES // width))
            for stride in view.strides
        ),
        align=gcd(view.address, VECTOR_BYTES),
        regular=all(
            0 < size <= LONGEST_REGULAR_DIMENSION and 0 < stride * width < _STRIDE_BYTES_LIMIT
            for size, stride in pairs
        ),
    )


@lru_cache(maxsize=1024)
def _share_memory(first: View, second: View, distance: int) -> bool:
    """Whether two views have a byte in common when the second starts so far after the first.

    Neither is read. Where the strides make that too hard to tell, they are taken to have one.
    """
    places = (first, _ANYWHERE), (second, _ANYWHERE + distance)
    a, b = (view._replace(address=address).numpy() for view, address in places)
    try:
        return bool(np.shares_memory(a, b, _MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _placeless(view: View) -> View:
    return View(0, view.shape, view.strides, view.dtype, None)


def check_rivals(views: Mapping[str, View], rivals: Iterable[tuple[str, str]]) -> None:
    """Refuse pairs of outputs that overlap without being the very same view."""
    for names in sorted(rivals):
        pair = {name: views[name] for name in names}
        if Overlaps(pair, names).marked({x: tensor_type(pair[x]) for x in names})[names[0]].shifted:
            raise ArgumentError(
                f"the kernel writes to both {names[0]} and {names[1]}, which overlap",
                hint="give each of them memory of its own",
            )


class Overlaps:
    """How tensors of given shapes and strides overlap, wherever they are put.

    Two overlap if they have a byte in common. That matters only if one of them is written.
    """

    APART, SHIFTED, SAME_START = 0, 1, 2

    def __init__(self, views: Mapping[str, View], outputs: Collection[str]) -> None:
        # Plans keep this, so it must not keep the arrays.
        self.views = {name: view._replace(owner=None) for name, view in views.items()}
        self._shapes = [_placeless(view) for view in views.values()]
        self.pairs: list[tuple[int, int, int, int]] = []
        """Two tensors' numbers, and the open range of the distances at which they may overlap."""
        for (i, first), (j, second) in combinations(enumerate(views), 2):
            (low, high), (other_low, other_high) = views[first].reach, views[second].reach
            if (first in outputs or second in outputs) and high and other_high:
                self.pairs.append((i, j, low - other_high, high - other_low))

    def at(self, addresses: Sequence[int]) -> list[int]:
        """APART, SHIFTED or SAME_START for each pair."""
        return [
            _share_memory(self._shapes[i], self._shapes[j], distance) + (distance == 0)
            if low < (distance := addresses[j] - addresses[i]) < high
            else 0
            for i, j, low, high in self.pairs
        ]

    def marked(self, types: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The types, with `overlap` and `shifted` saying how the views lie now."""
        names, views = list(self.views), list(self.views.values())
        groups = [frozenset([number]) for number in range(len(names))]
        relations = self.at([view.address for view in views])
        for (i, j, _, _), relation in zip(self.pairs, relations, strict=True):
            if relation != self.APART:
                joined = groups[i] | groups[j]
                groups = [joined if group <= joined else group for group in groups]
        result = dict(types)
        shared = dict.fromkeys(group for group in groups if len(group) > 1)
        for number, group in enumerate(shared, 1):
            members = [views[member] for member in group]
            shifted = len({(x.address, x.shape, x.strides, x.dtype) for x in members}) > 1
            for name in (names[member] for member in group):
                result[name] = replace(types[name], overlap=number, shifted=shifted)
        return result


def without_short_rows(kind: Tensor) -> Tensor:
    """The type with only the divisors of a short row's size and stride."""
    unit = VECTOR_BYTES // kind.dtype.bytes
    shape = (Fact(None, gcd(x.value, SIZE_DIVISOR)) if x.value else x for x in kind.shape)
    strides = (
        Fact(None, gcd(x.value, unit)) if x.value and x.value > 1 else x for x in kind.strides
    )
    return replace(kind, shape=tuple(shape), strides=tuple(strides))


def without_divisors(kind: Tensor) -> Tensor:
    return replace(kind.unaligned(), shape=tuple(Fact(fact.value) for fact in kind.shape))


def erase_divisors(program: Program) -> None:
    """Erase what a thread-level program has no more use for, so that equal code has equal text.

    A temporary keeps its strides' divisors, which say how its rows are padded.
    """
    temporaries = (op.result for op in program.body.find(ops.Temporary))
    for value in (*program.body.arguments, *temporaries):
        if isinstance(kind := value.type, Tensor):
            erased = without_divisors(kind)
            value.type = replace(kind, shape=erased.shape) if value.op else erased


def _holds(fact: Fact, number: int) -> bool:
    return number % fact.divisor == 0 if fact.value is None else number == fact.value


def _wanted(fact: Fact) -> str:
    return f"a multiple of {fact.divisor}" if fact.value is None else str(fact.value)


def violation(name: str, view: View, found: Tensor, assumed: Tensor) -> str | None:
    """How a view of the type `found` breaks what code assumes, if it does."""
    if (found.dtype, found.rank) != (assumed.dtype, assumed.rank):
        return (
            f"{name} is {found.dtype} of rank {found.rank}, "
            f"but the code is for {assumed.dtype} of rank {assumed.rank}"
        )
    measures = ("size", view.shape, assumed.shape), ("stride", view.strides, assumed.strides)
    for what, numbers, facts in measures:
        for dimension, (number, fact) in enumerate(zip(numbers, facts, strict=True)):
            if not _holds(fact, number):
                return (
                    f"{name} has {what} {number} along dimension {dimension}, "
                    f"but the code is for {_wanted(fact)}"
                )
    if found.align < assumed.align:
        return f"{name} is aligned to {found.align} bytes, but the code is for {assumed.align}"
    if assumed.regular and not found.regular:
        return f"{name} is empty, huge, broadcast or reversed, but the code is for one that is not"
    if (found.overlap, found.shifted) != (assumed.overlap, assumed.shifted):
        return f"{name} does not overlap the other arguments in the way that the code is for"
    return None
