"""Packs each element of a sort, with its label, into numbers that compare in the order wanted."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from warploom.ir import DType, ops
from warploom.ir.dtypes import DTYPES, float64, int32, uint64
from warploom.passes.analysis.reordering import FRACTION_BITS, Keys
from warploom.passes.lower.math.terms import Term

_EXPONENT = int(np.float64(2.0**FRACTION_BITS).view(np.uint64))


def pack(
    op: ops.Sort, keys: Keys, tile: Term, labels: Term | None, mask: Term | None
) -> list[Term]:
    """The words of each element's key. The least key comes first."""
    rank, was_negative_zero = _rank(tile, merges_zeros=labels is not None)
    parts = [~rank if op.descending else rank]
    if labels:
        parts.append(labels * 2 + was_negative_zero.cast(int32) if was_negative_zero else labels)
    if mask:
        highest = 2**rank.dtype.bits - 1, 2**keys.low_bits - 1
        parts = [mask.select(part, top) for part, top in zip(parts, highest, strict=False)]
    if len(keys.words) == 2:
        return [part.cast(word) for part, word in zip(parts, keys.words, strict=True)]
    (word,) = keys.words
    key = parts[0].cast(_unsigned(word)) << keys.low_bits
    if labels:
        key |= parts[1].bitcast(_unsigned(int32)).cast(key.dtype)
    return [(key | key.like(_EXPONENT)).bitcast(float64) if word == float64 else key]


def unpack(op: ops.Sort, keys: Keys, words: Sequence[Term]) -> list[Term]:
    """The elements, and their labels if they have any."""
    dtype, low = (
        op.tile.dtype,
        words[-1].bitcast(uint64) if words[-1].dtype == float64 else words[-1],
    )
    rank = (words[0] if len(words) == 2 else low >> keys.low_bits).cast(_unsigned(dtype))
    rank, sign = ~rank if op.descending else rank, 1 << dtype.bits - 1
    labels = low.cast(_unsigned(int32)) & 2**keys.low_bits - 1
    if not dtype.is_float:
        bits = rank ^ sign if dtype.kind == "int" else rank
    else:
        bits = (rank < sign).select(~rank, rank ^ sign)
        if op.labels:
            bits, labels = bits | (labels.cast(bits.dtype) << dtype.bits - 1), labels >> 1
    return [bits.bitcast(dtype), labels.cast(int32)][: len(op.results)]


def _rank(tile: Term, merges_zeros: bool) -> tuple[Term, Term | None]:
    """Unsigned integers in the elements' order, and where a merged zero was negative."""
    dtype = tile.dtype
    bits, sign = tile.bitcast(_unsigned(dtype)), 1 << dtype.bits - 1
    if not dtype.is_float:
        return bits ^ sign if dtype.kind == "int" else bits, None
    signs = (tile.bitcast(DTYPES[f"int{dtype.bits}"]) >> dtype.bits - 1).bitcast(bits.dtype)
    rank = tile.equals(tile).select(bits ^ (signs | signs.like(sign)), 2 * sign - 1)
    if not merges_zeros:
        return rank, None
    is_negative_zero = bits.equals(sign)
    return is_negative_zero.select(rank.like(sign), rank), is_negative_zero


def _unsigned(dtype: DType) -> DType:
    return DTYPES[f"uint{dtype.bits}"]
