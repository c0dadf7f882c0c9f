"""Draws a kernel's source line by line, and computes its result in NumPy along the way.

The data are small integers, so every sum and product is exact in the kernel's dtype whatever the
order. A result must then match bit for bit, and no tolerance can hide a wrong element. Only a last,
optional step applies a function that rounds.
"""

from __future__ import annotations

import math
import random
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from warploom.ir.dtypes import DTYPES

AXES = "bgmnke"
"""A twin has one dimension for each, of size 1 where it lacks the axis. `g` is a grid's scalar."""
EXACT_UP_TO = {"bfloat16": 2**8, "float16": 2**11}
GAP = 77
"""What lies around and between a view's elements, and in an output before the kernel runs."""


class InexactError(Exception):
    """The values outgrew their dtype, so the kernel must be drawn again."""


@dataclass(frozen=True)
class Term:
    """An expression, and its value at every position of its axes."""

    text: str
    axes: frozenset[str]
    value: np.ndarray


@dataclass(frozen=True)
class View:
    """A tensor argument: a buffer, and where in it the elements lie."""

    buffer: np.ndarray
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def over(self, buffer: np.ndarray) -> np.ndarray:
        size = buffer.itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, buffer.dtype, buffer, self.offset * size, strides)

    def __str__(self) -> str:
        return f"{self.buffer.dtype}{list(self.shape)} strides {self.strides} offset {self.offset}"


def aligned_copy(buffer: np.ndarray) -> np.ndarray:
    """A copy on a 256-byte boundary, so that the seed alone decides a view's alignment."""
    memory = np.empty(buffer.nbytes + 256, np.uint8)
    start = -memory.ctypes.data % 256
    copy = memory[start : start + buffer.nbytes].view(buffer.dtype)
    copy[...] = buffer
    return copy


def along(axis: str) -> int:
    return AXES.index(axis)


def constant(number: int) -> Term:
    return Term(str(number), frozenset(), np.full([1] * len(AXES), float(number)))


def spelled(parts) -> str:
    """The source of a tuple."""
    parts = list(parts)
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})"


_BINARY = {
    "({} + {})": np.add,
    "({} - {})": np.subtract,
    "({} * {})": np.multiply,
    "wl.maximum({}, {})": np.maximum,
    "wl.minimum({}, {})": np.minimum,
}
_UNARY = {
    "(-{})": np.negative,
    "wl.abs({})": np.abs,
    "({} + 1)": lambda x: x + 1,
    "({} - 4)": lambda x: x - 4,
    "(2 * {})": lambda x: 2 * x,
    "wl.clamp({}, -2, 5)": lambda x: np.clip(x, -2, 5),
}
_INTEGER_UNARY = {
    "({} // 3)": lambda x: x // 3,
    "({} % 5)": lambda x: x % 5,
    "({} >> 1)": lambda x: x // 2,
    "({} & 6)": lambda x: (x.astype(np.int64) & 6).astype(np.float64),
}
_COMPARISONS = {"<": np.less, "<=": np.less_equal, ">": np.greater, "==": np.equal}
_ROUNDING = {
    "wl.tanh({} / 8)": lambda x: np.tanh(x / 8),
    "wl.erf({} / 8)": lambda x: np.vectorize(math.erf, otypes=[float])(x / 8),
    "wl.exp(wl.minimum(wl.abs({}), 9) / 3)": lambda x: np.exp(np.minimum(abs(x), 9) / 3),
    "wl.log(2 + wl.abs({}))": lambda x: np.log(2 + abs(x)),
    "wl.sqrt(wl.abs({}))": lambda x: np.sqrt(abs(x)),
    "wl.rsqrt(1 + wl.abs({}))": lambda x: 1 / np.sqrt(1 + abs(x)),
    "wl.cos(wl.minimum(wl.abs({}), 9))": lambda x: np.cos(np.minimum(abs(x), 9)),
    "wl.floor({} / 4)": lambda x: np.floor(x / 4),
    "wl.ceil({} / 4)": lambda x: np.ceil(x / 4),
    "wl.round({} / 4)": lambda x: np.rint(x / 4),
    "wl.sigmoid({} / 8)": lambda x: (1 + np.tanh(x / 16)) / 2,
    "wl.log2(2 + wl.abs({}))": lambda x: np.log2(2 + abs(x)),
    "wl.log1p(wl.abs({}))": lambda x: np.log1p(abs(x)),
    "wl.expm1(wl.minimum({}, 9) / 4)": lambda x: np.expm1(np.minimum(x, 9) / 4),
    "wl.atan2(3, {})": lambda x: np.arctan2(3, x),
    "wl.isnan(wl.sqrt({})).astype(wl.float32)": lambda x: x < 0,
    "wl.inline_ptx('abs.f32 %0, %1', {}, dtype=wl.float32, meaning=wl.abs)": np.abs,
    "(7 / (1 + wl.abs({})))": lambda x: 7 / (1 + abs(x)),
}


class Drawing:
    """A kernel being drawn. In its lines, `$m` stands for the extent of the axis `m`."""

    def __init__(self, seed: str) -> None:
        self.random = random.Random(seed)
        self._data = np.random.default_rng(self.random.getrandbits(64))
        self.dtype = self.pick(*["float32"] * 6, "int32", "int32", "int64", "float64")
        """What the kernel computes in."""
        self.sizes: dict[str, int] = {}
        self.tiled: list[str] = []
        """The axes that a schedule may name."""
        self.arguments: dict[str, View | int] = {}
        self.expected: dict[str, np.ndarray] = {}
        """What each output holds afterwards."""
        self.exact = True
        self.overlaps: tuple[str, ...] = ()
        """Arguments of which the call may have to copy one first, and may refuse by name."""
        self.tidy = self.chance(0.35)
        """All is aligned and contiguous, which is what the fastest paths ask for."""
        self.fast = False
        """It is tidy, and its sizes, target and schedule suit tensor cores and TMA."""
        self._extents: dict[str, str] = {}
        self._lines: list[str] = []
        self._depth = 1

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def shuffled(self, axes) -> list[str]:
        ordered = sorted(axes, key=along)
        return self.random.sample(ordered, len(ordered)) if self.chance(0.4) else ordered

    def size(self, axis: str, most: int) -> None:
        """Give an axis an extent: 1, small and odd, next to a round number, or round."""
        round_ = self.pick(*[size for size in (8, 16, 32, 48, 64, 128, 256) if size <= most], most)
        ragged = self.pick(1, 3, 7, round_ - 1, round_ + 1, self.random.randint(1, most), round_)
        self.sizes[axis] = round_ if self.tidy else max(1, ragged)
        if self.fast and most >= 64:
            self.sizes[axis] = self.pick(64, most, 8 * self.random.randint(5, most // 8))

    # The source

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header + ":")
        self._depth += 1
        yield
        self._depth -= 1

    def loop(self, kind: str, axes: str, extents: str = "", reverse: bool = False):
        self.tiled += [axis for axis in axes if axis not in self.tiled]
        extents = extents or ", ".join(f"${axis}" for axis in axes)
        loop = f"reversed(wl.{kind}({extents}))" if reverse else f"wl.{kind}({extents})"
        return self.block(f"for {', '.join(axes)} in {loop}")

    @contextmanager
    def steps(self, counts: bool) -> Iterator[None]:
        """A `range` or a `while` over `g`. If it `counts`, `moved` goes up by 2 in each step."""
        is_while = self.chance(0.2)
        for name in ["g"] * is_while + ["moved"] * counts:
            self.line(f"{name} = 0")
        with self.block("while g < $g" if is_while else "for g in range($g)"):
            yield
            for line in ["g += 1"] * is_while + ["moved += 2"] * counts:
                self.line(line)

    @contextmanager
    def nested(self, loops) -> Iterator[None]:
        """Loops inside one another, each given as a function that opens it."""
        with ExitStack() as stack:
            for loop in loops:
                stack.enter_context(loop())
            yield

    def whole(self, axis: str) -> None:
        self.line(f"{axis} = wl.whole(${axis})")

    def named(self, name: str, term: Term) -> Term:
        self.line(f"{name} = {term.text}")
        return replace(term, text=name)

    def source(self) -> str:
        kinds = {View: "wl.Tensor", int: "int"}
        parameters = ", ".join(f"{name}: {kinds[type(x)]}" for name, x in self.arguments.items())
        body = "\n".join(self._lines)
        body = re.sub(r"\$(.)", lambda at: self._extents.get(at[1], str(self.sizes[at[1]])), body)
        return f"import warploom as wl\n\n@wl.kernel\ndef drawn({parameters}) -> None:\n{body}\n"

    # Arguments

    def tensor(self, prefix: str, shape, dtype: str, values=None) -> tuple[str, np.ndarray]:
        """A new argument in a drawn view, and its contents. `values` bounds an input's data."""
        order = list(range(len(shape)))
        if self.chance(0.25):
            self.random.shuffle(order)
        kinds = ["plain"] * 4 + ["padded", "stepped", "offset"] + ["broadcast"] * bool(values)
        kind = "plain" if self.tidy else self.pick(*kinds)
        strides, span = [0] * len(shape), 2 if kind == "stepped" else 1
        for dimension in reversed(order):
            strides[dimension] = span
            span = span * shape[dimension] + (self.pick(1, 8) if kind == "padded" else 0)
        if kind == "broadcast":
            strides[self.pick(*order)] = 0
        offset = 64 + (kind == "offset")
        buffer = np.full(offset + span + 64, GAP, DTYPES[dtype].numpy)
        view = View(buffer, tuple(shape), tuple(strides), offset)
        if values:
            view.over(buffer)[...] = self._data.integers(*values, shape, endpoint=True)
        name = f"{prefix}{len(self.arguments)}"
        self.arguments[name] = view
        return name, view.over(buffer).astype(np.float64)

    def integer(self, low: int, high: int) -> tuple[str, int]:
        """A new run-time integer argument."""
        value = self.random.randint(low, high)
        return self.parameter(value), value

    def parameter(self, value: int) -> str:
        name = f"count{len(self.arguments)}"
        self.arguments[name] = value
        return name

    def holding(self, data: np.ndarray, prefix: str = "x") -> str:
        """A new argument with given contents."""
        name, _ = self.tensor(prefix, data.shape, data.dtype.name)
        view = self.arguments[name]
        view.over(view.buffer)[...] = data
        return name

    def preset(self, shape, dtype: str | None = None) -> tuple[str, np.ndarray]:
        """A new output that holds data before the kernel runs, and those data."""
        data = self._data.integers(-3, 3, shape, endpoint=True)
        name = self.holding(data.astype(DTYPES[dtype or self.dtype].numpy), "out")
        return name, data.astype(np.float64)

    def storage(self) -> str:
        """A dtype in which to keep what the kernel computes with."""
        if DTYPES[self.dtype].is_integer:
            return self.pick(self.dtype, "int32", "int16", "int8")
        return self.pick(self.dtype, "float32", "float16", "bfloat16")

    def spanning(self, prefix: str, axes, dtype: str, values=None) -> tuple[str, np.ndarray]:
        """A new argument with one dimension for each axis."""
        name, contents = self.tensor(prefix, [self.sizes[axis] for axis in axes], dtype, values)
        for dimension, axis in enumerate(axes):
            self._extents.setdefault(axis, f"{name}.shape[{dimension}]")
        return name, contents

    # Expressions

    def combine(self, pattern: str, function, *terms: Term) -> Term:
        value = np.asarray(function(*(term.value for term in terms)), np.float64)
        self.expect_exact(value)
        axes = frozenset().union(*(term.axes for term in terms))
        return Term(pattern.format(*(term.text for term in terms)), axes, value)

    def expect_exact(self, value: np.ndarray) -> None:
        if np.abs(value).max() > EXACT_UP_TO.get(self.dtype, 2**24):
            raise InexactError

    def converted(self, term: Term, dtype: str | None = None) -> Term:
        dtype = dtype or self.dtype
        value = term.value.astype(DTYPES[dtype].numpy).astype(np.float64)
        if not np.array_equal(value, term.value):
            raise InexactError
        return replace(term, text=f"{term.text}.astype(wl.{dtype})")

    def position(self, axis: str) -> Term:
        shape = [self.sizes[axis] if other == axis else 1 for other in AXES]
        return Term(axis, frozenset(axis), np.arange(self.sizes[axis], dtype=float).reshape(shape))

    def plain(self, axes, dtype: str, values=(-3, 3)) -> Term:
        """A new input, indexed by bare axes."""
        order = self.shuffled(axes)
        name, contents = self.spanning("x", order, dtype, values)
        return self.read(name, contents, [self.position(axis) for axis in order])

    def read(self, name: str, contents: np.ndarray, indices: list[Term], fill: int = 0) -> Term:
        places, inside = located(indices, contents.shape)
        texts = [index.text for index in indices]
        text = f"{name}[{', '.join(texts)}]"
        if fill:
            text = f"wl.load({name}, {spelled(texts)}, fill={fill})"
        axes = frozenset().union(*(index.axes for index in indices))
        return Term(text, axes, np.where(inside, contents[places], fill))

    def index(self, axis: str, one_to_one: bool = False) -> tuple[Term, int]:
        """An index along an axis, and a size for its dimension. It may reach outside that."""
        size = self.sizes[axis]
        choices = [
            ("{} + 1", lambda i: i + 1, size),
            ("{} + 8", lambda i: i + 8, size + 8),
            ("{} - 2", lambda i: i - 2, size),
            ("2 * {} + 1", lambda i: 2 * i + 1, 2 * size),
            ("3 * {}", lambda i: 3 * i, 2 * size),
            (f"{size - 1} - {{}}", lambda i: size - 1 - i, size),
        ]
        if not one_to_one:
            if self.chance(0.25):
                return self.plain(axis, self.pick("int32", "int64"), (-1, size)), size
            choices += [("{} // 2", lambda i: i // 2, size), ("{} % 5", lambda i: i % 5, 5)]
        pattern, function, dimension = self.pick(*choices)
        position = self.position(axis)
        return Term(pattern.format(axis), position.axes, function(position.value)), dimension

    def load(self, axes, dtype: str) -> Term:
        """A new input: plain, or with an index that is shifted, strided or gathered."""
        if self.chance(0.85 if self.tidy else 0.65):
            return self.plain(axes, dtype)
        order = self.shuffled(axes)
        odd = self.pick(*order)
        pairs = [self.index(a) if a == odd else (self.position(a), self.sizes[a]) for a in order]
        name, contents = self.tensor("x", [size for _, size in pairs], dtype, (-3, 3))
        return self.read(name, contents, [index for index, _ in pairs], self.pick(0, 0, 2))

    def leaf(self, axes) -> Term:
        if len(axes) == 1 and "g" not in axes and self.chance(0.2):
            (axis,) = axes
            return self.converted(self.combine("(({} + 0) % 7)", _modulo, self.position(axis)))
        storage = self.storage()
        term = self.load(axes, storage)
        return term if storage == self.dtype else self.converted(term)

    def some(self, axes) -> list[str]:
        return self.random.sample(sorted(axes), self.random.randint(1, len(axes)))

    def condition(self, axes) -> Term:
        symbol = self.pick(*_COMPARISONS)
        operands = self.leaf(self.some(axes)), self.leaf(self.some(axes))
        return self.combine(f"({{}} {symbol} {{}})", _COMPARISONS[symbol], *operands)

    def join(self, left: Term, right: Term) -> Term:
        pattern = self.pick(*_BINARY)
        return self.combine(pattern, _BINARY[pattern], *self.random.sample([left, right], 2))

    def grow(self, term: Term, steps: int) -> Term:
        """A term with up to so many element-wise operations on top, which add no axis."""
        unary = _UNARY | (_INTEGER_UNARY if DTYPES[self.dtype].is_integer else {})
        for _ in range(self.random.randint(0, steps)):
            kind = self.pick("unary", "binary", "binary", "where")
            if kind == "unary":
                pattern = self.pick(*unary)
                term = self.combine(pattern, unary[pattern], term)
            elif kind == "binary":
                term = self.join(term, self.tree(self.some(term.axes), steps // 2))
            else:
                operands = self.condition(term.axes), term, self.leaf(self.some(term.axes))
                term = self.combine("wl.where({}, {}, {})", np.where, *operands)
        return term

    def tree(self, axes, steps: int = 2) -> Term:
        return self.grow(self.leaf(axes), steps)

    # Results

    def store(self, term: Term) -> None:
        """Write a term to a new output: plainly, or shifted, strided or masked."""
        if self.dtype == "float32" and self.chance(0.2):
            pattern = self.pick(*_ROUNDING)
            term, self.exact = self.combine(pattern, _ROUNDING[pattern], term), False
        order = self.shuffled(term.axes)
        indices = [self.position(axis) for axis in order]
        dtype = self.storage() if DTYPES[self.dtype].is_float else self.pick("int32", "int64")
        if self.chance(0.85):
            name, contents = self.spanning("out", order, dtype)
        else:
            shape = [self.sizes[axis] for axis in order]
            indices[-1], shape[-1] = self.index(order[-1], one_to_one=True)
            name, contents = self.tensor("out", shape, dtype)
        self.write(name, contents, indices, term, self.chance(0.15))

    def write(self, name: str, contents, indices: list[Term], term: Term, masked=False) -> None:
        texts = [index.text for index in indices]
        places, inside = located(indices, contents.shape)
        if masked:
            mask = self.condition(term.axes)
            inside = inside & (mask.value != 0)
            self.line(f"wl.store({name}, {spelled(texts)}, {term.text}, where={mask.text})")
        else:
            self.line(f"{name}[{', '.join(texts)}] = {term.text}")
        values = np.broadcast_to(term.value, inside.shape)
        contents[tuple(place[inside] for place in places)] = values[inside]
        self.expected[name] = contents


def _modulo(positions: np.ndarray) -> np.ndarray:
    return positions % 7


def located(indices: list[Term], shape) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """NumPy indices that are clipped to a shape, and where no clipping was needed."""
    places = np.broadcast_arrays(*(index.value.astype(np.int64) for index in indices))
    clipped = tuple(np.clip(place, 0, size - 1) for place, size in zip(places, shape, strict=True))
    return clipped, np.all([a == b for a, b in zip(places, clipped, strict=True)], axis=0)
