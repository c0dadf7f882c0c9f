"""One structured SSA form at two levels, tiles and threads."""

from warploom.ir import ops
from warploom.ir.builder import Builder, constant_of
from warploom.ir.core import Block, Effect, Index, Op, Program, Value
from warploom.ir.dtypes import DType
from warploom.ir.layout import Digit, Layout
from warploom.ir.printer import to_text
from warploom.ir.types import Axis, Fact, Handle, Shared, Tensor, Tile, Type

__all__ = [
    "Axis",
    "Block",
    "Builder",
    "DType",
    "Digit",
    "Effect",
    "Fact",
    "Handle",
    "Index",
    "Layout",
    "Op",
    "Program",
    "Shared",
    "Tensor",
    "Tile",
    "Type",
    "Value",
    "constant_of",
    "ops",
    "to_text",
]
