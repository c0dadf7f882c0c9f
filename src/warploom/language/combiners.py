"""Turns the Python function that `wl.reduce` or `wl.scan` is given into an IR monoid.

The function is traced on scalars. What it uses from around it, such as a rate for each row,
is worked out before the reduction, and becomes a further argument.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from warploom import ir
from warploom.errors import KernelError
from warploom.ir import Block, Builder, DType, Effect, Op, Value, constant_of, ops
from warploom.ir.arithmetic import Number, exact
from warploom.ir.dtypes import bool_, float32, int32
from warploom.ir.rewrite import dependencies, effects, inputs
from warploom.language.meaning.monoids import checked
from warploom.language.promotion import Element, is_half, promote
from warploom.language.tiles import Tile, as_operand, axes_of, convert, describe, element_of
from warploom.language.tracer import active, refuse

_ELEMENTWISE = "use operators, element-wise functions, wl.where and if on a and b"


class TracedCombiner(NamedTuple):
    """The operands of a reduction or scan."""

    combiner: ops.Combiner | ops.Monoid
    tiles: tuple[Value, ...]
    captures: tuple[Value, ...]
    dtypes: list[DType]
    """As the kernel sees them. The op has int32 in place of bool."""
    like: object

    def shaped(self, results: Sequence[Value]) -> Any:
        """The op's results, in the form that the tiles were given in."""
        parts = map(active().builder.cast, results, self.dtypes)
        return _shaped(self.like, [Tile(part) for part in parts])


def trace_combiner(
    combine: Callable[[Any, Any], Any], tiles: object, axis: ir.Axis, identity: object
) -> TracedCombiner:
    builder = active().builder
    if not callable(combine):
        refuse(
            f"the combiner must be a function, not {describe(combine)}", "as in lambda a, b: a * b"
        )
    parts, nothing = _parts(tiles, tiles, "tiles"), _parts(identity, tiles, "identity")
    axes = {own for part in parts for own in axes_of(part)}
    if axis not in axes:
        refuse(
            f"{describe(tiles)} has no axis {axis.name}",
            "name one of its own axes, or repeat it along this one with wl.full",
        )
    dtypes = [_dtype(element_of(x), element_of(y)) for x, y in zip(parts, nothing, strict=True)]
    body, dtypes = _traced(combine, tiles, dtypes)
    body, captures = _on_scalars(body)
    if any(axis in value.axes for value in captures):
        refuse(
            f"the combiner uses a tile along {axis.name}, where a and b stand for many positions",
            "make that tile one of the tuple that is combined",
        )
    numbers = tuple(map(_number, nothing, dtypes))
    name = getattr(combine, "name", "combine")
    like = ir.Tile.of(bool_, axes.union(*(value.axes for value in captures)))
    values = (builder.cast(convert(x, d), _stored(d)) for x, d in zip(parts, dtypes, strict=True))
    spread = tuple(builder.broadcast(value, like) for value in values)
    monoid = checked(ops.Monoid(name, numbers, body), spread)
    return TracedCombiner(monoid.kind or monoid, spread, captures, dtypes, tiles)


def _parts(thing: object, like: object, what: str) -> list[Any]:
    """The items of a tuple that must be as long as `like`, or else one value."""
    lengths = [len(x) if isinstance(x, tuple | list) else None for x in (thing, like)]
    if lengths[0] != lengths[1]:
        wanted = "one value" if lengths[1] is None else f"a tuple of {lengths[1]}"
        refuse(f"the {what} is {describe(thing)}", f"make it {wanted}, like the tiles")
    return [as_operand(x) for x in (thing if isinstance(thing, tuple | list) else [thing])]


def _shaped(like: object, parts: list[Tile]) -> Any:
    return getattr(like, "_make", tuple)(parts) if isinstance(like, tuple | list) else parts[0]


def _dtype(a: Element, b: Element) -> DType:
    dtype = promote(a, b).strong.dtype
    return float32 if is_half(dtype) else dtype


def _stored(dtype: DType) -> DType:
    return int32 if dtype == bool_ else dtype


def _number(part: object, dtype: DType) -> Number:
    number = constant_of(convert(part, dtype))
    if number is None:
        refuse(f"the identity must be known at compile time, and {part} is not", "use numbers")
    return exact(number, _stored(dtype))


def _traced(
    combine: Callable[[Any, Any], Any], like: object, dtypes: list[DType]
) -> tuple[Block, list[DType]]:
    """The combiner's ops, for the narrowest dtypes that also hold its results."""
    tracer, count = active(), len(dtypes)
    while True:
        body = Block(tuple(Value(ir.Tile(_stored(x)), name) for name in "ab" for x in dtypes))
        with tracer.region("if", body):
            both = [Tile(x) for x in map(tracer.builder.cast, body.arguments, 2 * dtypes)]
            result = combine(_shaped(like, both[:count]), _shaped(like, both[count:]))
            pairs = list(zip(_parts(result, like, "combiner's result"), dtypes, strict=True))
            wider = [_dtype(element_of(x), Element(dtype)) for x, dtype in pairs]
            if wider == dtypes:
                body.yields = tuple(
                    tracer.builder.cast(convert(x, d), _stored(d)) for x, d in pairs
                )
                return body, dtypes
        dtypes = wider


def _on_scalars(traced: Block) -> tuple[Block, tuple[Value, ...]]:
    """The body of a monoid and its captures. Ops that need neither `a` nor `b` go before it."""
    outside, b = active().builder, Builder(Block(traced.arguments))
    known = {value: value for value in traced.arguments}
    captures: dict[Value, Value] = {}

    def scalar(value: Value) -> Value:
        if value in known:
            return known[value]
        if (number := constant_of(value)) is not None:
            return b.constant(number, value.dtype)
        return captures.setdefault(value, Value(ir.Tile(value.dtype), value.hint))

    def visit(op: Op) -> None:
        if effects(op) & ~Effect.READ:
            raise KernelError("a combiner cannot write, print or assert", op.location, _ELEMENTWISE)
        if known.keys().isdisjoint(inputs(op)):
            outside.block.ops.append(op)
        elif isinstance(op, ops.Apply):
            known[op.result] = b.apply(
                op.function, *map(scalar, op.arguments), dtype=op.result.dtype
            )
        elif isinstance(op, ops.Broadcast):
            known[op.result] = scalar(op.tile)
        elif isinstance(op, ops.If):
            for inner in op.then.ops + op.otherwise.ops:
                visit(inner)
            for result, *arms in zip(op.results, op.then.yields, op.otherwise.yields, strict=True):
                known[result] = b.select(scalar(op.condition), *map(scalar, arms))
        else:
            what = "a loop" if op.blocks else f"a {op.name}"
            raise KernelError(f"in a combiner, {what} cannot use a or b", op.location, _ELEMENTWISE)

    for op in traced.ops:
        visit(op)
    yields = tuple(map(scalar, traced.yields))
    body = Block((*traced.arguments, *captures.values()), dependencies(yields, b.block.ops), yields)
    return body, tuple(captures)
