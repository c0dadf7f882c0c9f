"""Random numbers. Each is a function of a seed and an index, so no schedule changes it."""

from __future__ import annotations

from warploom.ir import DType, Value
from warploom.ir.dtypes import int64, uint64
from warploom.language.tiles import Operand, Tile, as_operand, convert, describe, element_of
from warploom.language.tracer import active, refuse


def random_bits(seed: Operand, index: Operand) -> Tile:
    """uint32: word `index % 4` of Philox4x32-10, for key `seed` and counter `index // 4`."""
    dtype = uint64 if element_of(index).dtype == uint64 else int64
    operands = _wide("seed", seed, dtype), _wide("index", index, dtype)
    return Tile(active().builder.apply("philox", *operands))


def random(seed: Operand, index: Operand) -> Tile:
    """float32, uniform from 0 up to but not including 1: `(random_bits >> 8) / 2**24`."""
    return _drawn("uniform", seed, index)


def random_normal(seed: Operand, index: Operand) -> Tile:
    """float32, with mean 0 and variance 1: the quantile of `(random_bits + 0.5) / 2**32`."""
    return _drawn("normal", seed, index)


def _drawn(distribution: str, seed: Operand, index: Operand) -> Tile:
    bits = random_bits(seed, index)._read()
    return Tile(active().builder.apply(distribution, bits))


def _wide(name: str, given: Operand, dtype: DType) -> Value:
    """The low 64 bits of an integer."""
    operand, builder = as_operand(given), active().builder
    if not element_of(operand).dtype.is_integer:
        hint = "pass an int parameter, or an expression such as m * width + n"
        refuse(f"the {name} must be an integer, not {describe(operand)}", hint)
    if isinstance(operand, Tile):
        return builder.cast(operand._read(), dtype)
    return builder.cast(convert(operand, int64 if operand < 0 else uint64), dtype)
