"""Runs a kernel's own Python on PyTorch's tensors in float64, for autograd to differentiate.

It shares nothing with the compiler. Each loop over an axis is one tile, and no float is rounded.
"""

from __future__ import annotations

import itertools
import operator
from functools import partial
from unittest import mock

import numpy as np
import torch

import warploom as wl
from warploom.ir import philox
from warploom.ir.dtypes import DTYPES


def _wide(array) -> torch.Tensor:
    array = np.asarray(array)
    kind = {"b": bool, "i": np.int64, "u": np.int64}.get(array.dtype.kind, np.float64)
    return torch.from_numpy(array.astype(kind))


class Tile:
    """`data` has one dimension for each of the `axes`."""

    loaded = added = None

    def __init__(self, data, axes=(), dtype=None):
        self.data, self.axes = data, tuple(axes)
        self.dtype = dtype or (wl.float32 if data.is_floating_point() else wl.int64)

    def astype(self, dtype):
        if dtype.is_float:
            return Tile(self.data.double(), self.axes, dtype)
        return Tile(_wide(self.data.detach().numpy().astype(dtype.numpy)), self.axes, dtype)

    def bitcast(self, dtype):
        numbers = self.data.detach().numpy()
        bits = numbers.astype(
            self.dtype.numpy if self.dtype.is_float else f"u{dtype.numpy.itemsize}"
        )
        bits = bits & 15 if dtype == wl.float4_e2m1fn else bits
        return Tile(_wide(bits.view(dtype.numpy)), self.axes, dtype)

    def __bool__(self):
        return bool(self.data)

    def __index__(self):
        return operator.index(self.data)

    def __iadd__(self, other):
        total = self + other
        total.added = self.loaded and (*self.loaded, other)
        return total

    def __isub__(self, other):
        return self.__iadd__(-other)

    __hash__ = object.__hash__


class Axis(Tile):
    def __init__(self, extent):
        self.start, self.stop = map(int, extent if isinstance(extent, tuple) else (0, extent))
        super().__init__(torch.arange(self.start, max(self.start, self.stop)), [self])

    def __iter__(self):
        yield self


def _tile(x) -> Tile:
    return x if isinstance(x, Tile) else Tile(_wide(x))


def _aligned(*operands):
    """The axes of them all, and each one's data with a dimension for each of those."""
    tiles = [*map(_tile, operands)]
    places = {id(axis): axis for tile in tiles for axis in tile.axes}

    def arranged(tile):
        own = [*map(id, tile.axes)]
        data = tile.data.permute([own.index(x) for x in places if x in own])
        return data[tuple(slice(None) if x in own else None for x in places)]

    return tuple(places.values()), [*map(arranged, tiles)]


def _broadcast(*operands):
    axes, data = _aligned(*operands)
    return axes, torch.broadcast_tensors(*data)


def _place(axes, axis) -> int:
    return [*map(id, axes)].index(id(axis))


def _without(axes, *gone):
    return [x for x in axes if id(x) not in map(id, gone)]


def _elementwise(function, floats=False):
    def apply(*operands, precision=None):
        axes, data = _aligned(*operands)
        if floats or any(x.is_floating_point() for x in data):
            data = [x.double() for x in data]
        result = function(*data)
        tiles = (x for x in operands if isinstance(x, Tile))
        kinds = [x.dtype for x in tiles if x.dtype.is_float == result.is_floating_point()]
        return Tile(result, axes, max(kinds, key=lambda x: x.bits, default=None))

    return apply


_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
for _name in (*_ARITHMETIC, "and", "or", "xor", "lshift", "rshift"):
    _apply = _elementwise(getattr(operator, f"__{_name}__"), floats=_name == "truediv")
    setattr(Tile, f"__{_name}__", _apply)
    setattr(Tile, f"__r{_name}__", lambda self, other, apply=_apply: apply(other, self))
for _name in ["lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"]:
    setattr(Tile, f"__{_name}__", _elementwise(getattr(operator, f"__{_name}__")))


class Tensor:
    def __init__(self, contents: torch.Tensor, dtype):
        self.contents, self.dtype, self.is_written = contents, dtype, False
        self.shape, self.ndim = tuple(contents.shape), contents.ndim

    def _located(self, indices, where, tile):
        """The positions' axes, which of them touch an element, those elements, and the tile."""
        indices = indices if isinstance(indices, tuple) else (indices,)
        axes, (*indices, live, data) = _broadcast(*indices, True if where is None else where, tile)
        number = torch.zeros(live.shape, dtype=torch.int64)
        for index, size in zip(indices, self.shape, strict=True):
            live, number = live & (index >= 0) & (index < size), number * size + index
        return axes, live, number[live], data.to(self.contents.dtype)

    def load(self, indices, fill=None, where=None, order=None):
        axes, live, places, data = self._located(indices, where, 0 if fill is None else fill)
        tile = Tile(data.masked_scatter(live, self.contents.flatten()[places]), axes, self.dtype)
        tile.loaded = self, indices
        return tile

    def store(self, indices, tile, where=None, order=None, how=None):
        _, live, places, data = self._located(indices, where, tile)
        flat, self.is_written = self.contents.flatten(), True
        if how:
            flat = flat.scatter_reduce(0, places, data[live], how)
        else:
            flat = flat.index_put((places,), data[live])
        self.contents = flat.reshape(self.shape)

    def __setitem__(self, indices, tile):
        match _tile(tile).added:
            case tensor, same, term if tensor is self and same is indices:
                self.store(indices, term, how="sum")
            case _:
                self.store(indices, tile)

    __getitem__ = load


def _temporary(shape, dtype, fill=None):
    shape = [*map(int, shape)] if isinstance(shape, tuple | list) else [int(shape)]
    return Tensor(_wide(np.full(shape, fill or 0, dtype.numpy)), dtype)


def _loop(*extents):
    axes = [*map(Axis, extents)]
    return [axes[0] if len(axes) == 1 else axes] * all(len(axis.data) for axis in axes)


class _Counter(int):
    def astype(self, dtype):
        return _tile(self).astype(dtype)


def _range(*bounds):
    return [*map(_Counter, range(*bounds))]


def _grid(*extents):
    rows = itertools.product(*(_range(x.start, x.stop) for x in map(Axis, extents)))
    return [row[0] if len(row) == 1 else row for row in rows]


def _full(axes, value, dtype=None):
    axes, (*_, data) = _broadcast(*axes, value)
    return Tile(data, axes).astype(dtype) if dtype else Tile(data, axes)


def _reduction(function):
    def reduce(tile, axis):
        axes, (data, *_) = _broadcast(tile, *axis)
        places = [_place(axes, x) for x in axis]
        return Tile(
            function(data, places[0] if len(places) == 1 else places), _without(axes, *axis)
        )

    return reduce


def _dot(a, b, axis, precision=None):
    axes, (left, right, _) = _aligned(a, b, axis)
    if left.is_floating_point() != right.is_floating_point():
        left, right = left.double(), right.double()
    every, kept = [*range(len(axes))], _without(axes, axis)
    return Tile(torch.einsum(left, every, right, every, [_place(axes, x) for x in kept]), kept)


def _cumsum(tile, axis, reverse=False):
    axes, (_, data) = _broadcast(axis, tile)
    return Tile(data.flip(0).cumsum(0).flip(0) if reverse else data.cumsum(0), axes)


def _scan(combine, tiles, axis, identity, reverse=False):
    """Each step combines every position with one twice as far back as before."""
    pack = tuple if isinstance(tiles, tuple) else next
    axes, (_, *rows) = _broadcast(axis, *(tiles if pack is tuple else [tiles]))
    flip = [0] * reverse
    rows, hop = [row.flip(flip) for row in rows], 1
    while hop < len(axis.data):
        pairs = Axis(len(axis.data) - hop), *axes[1:]
        parts = slice(-hop), slice(hop, None)
        both = combine(*(pack(Tile(row[part], pairs) for row in rows) for part in parts))
        both = _broadcast(*pairs, *(both if pack is tuple else [both]))[1][len(pairs) :]
        rows, hop = [torch.cat([x[:hop], y]) for x, y in zip(rows, both, strict=True)], 2 * hop
    return pack(Tile(row.flip(flip), axes) for row in rows)


def _reduce(combine, tiles, axis, identity):
    def last(tile):
        return Tile(tile.data[-1], tile.axes[1:])

    scanned = _scan(combine, tiles, axis, identity)
    return tuple(map(last, scanned)) if isinstance(tiles, tuple) else last(scanned)


def _sort(tile, axis, descending=False):
    axes, (_, data) = _broadcast(axis, tile)
    values, positions = data.sort(dim=0, descending=descending, stable=True)
    return Tile(values, axes, tile.dtype), Tile(positions, axes)


def _topk(tile, axis, places):
    return tuple(_take(x, axis, places) for x in _sort(tile, axis, descending=True))


def _take(tile, axis, index):
    axes, (_, data) = _broadcast(axis, tile)
    return Tensor(data, tile.dtype).load((index, *axes[1:]))


def _where(condition, a, b):
    axes, (condition, *sides) = _aligned(condition, a, b)
    return Tile(torch.where(condition.bool(), *sides), axes)


def _clamp(tile, min=None, max=None):
    tile = tile if min is None else _elementwise(torch.clamp_min)(tile, min)
    return tile if max is None else _elementwise(torch.clamp_max)(tile, max)


def _random_bits(seed, index):
    axes, data = _broadcast(seed, index)
    return Tile(_wide(philox.random_bits(*(x.numpy() for x in data))), axes, wl.uint32)


_SMOOTH = "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "sigmoid", "erf"
_SMOOTH += "sin", "cos", "atan2", "tanh"
_KINKED = ["maximum", "minimum", "abs", "isnan", "floor", "ceil", "round"]
_LANGUAGE = {
    **{name: _elementwise(getattr(torch, name), floats=True) for name in _SMOOTH},
    **{name: _elementwise(getattr(torch, name)) for name in _KINKED},
    **{name: _reduction(getattr(torch, name)) for name in ("sum", "argmax", "argmin")},
    "max": _reduction(torch.amax),
    "min": _reduction(torch.amin),
    "parallel": _loop,
    "serial": _loop,
    "grid": _grid,
    "whole": Axis,
    "index": lambda axis: axis + 0,
    "temporary": _temporary,
    "load": Tensor.load,
    "store": Tensor.store,
    "atomic_load": Tensor.load,
    "atomic_store": Tensor.store,
    "atomic_add": partial(Tensor.store, how="sum"),
    "atomic_max": partial(Tensor.store, how="amax"),
    "atomic_min": partial(Tensor.store, how="amin"),
    "full": _full,
    "zeros": lambda axes, dtype=wl.float32: _full(axes, 0, dtype),
    "where": _where,
    "clamp": _clamp,
    "dot": _dot,
    "cumsum": _cumsum,
    "scan": _scan,
    "reduce": _reduce,
    "sort": _sort,
    "topk": _topk,
    "take": _take,
    "inline_ptx": lambda text, *tiles, dtype, meaning: meaning(*tiles),
    "random_bits": _random_bits,
    "random": lambda seed, index: (_random_bits(seed, index) >> 8) / 2**24,
    "random_normal": lambda seed, index: _elementwise(torch.special.ndtri)(
        (_random_bits(seed, index) + 0.5) / 2**32
    ),
}


def run(function, arguments):
    """The leaves that stand for the float arrays, and what each written array then holds."""
    arrays = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}
    tensors = {name: Tensor(_wide(x), DTYPES[x.dtype.name]) for name, x in arrays.items()}
    leaves = {name: x.contents.requires_grad_() for name, x in tensors.items() if x.dtype.is_float}
    counters = mock.patch.dict(function.__globals__, range=_range)
    with mock.patch.multiple(wl, **_LANGUAGE), counters, torch.enable_grad():
        function(**arguments | tensors)
    return leaves, {name: x.contents for name, x in tensors.items() if x.is_written}
