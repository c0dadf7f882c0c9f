"""Small loads that a multiplying loop makes one iteration early, straight into registers."""

from __future__ import annotations

from warploom.ir import Block, Builder, Value, ops
from warploom.ir.dtypes import uint16
from warploom.ir.rewrite import blocks_in, clone, dependencies, substitute, written_tensors
from warploom.passes.analysis.facts import is_repeatable

_MOST_REGISTERS = 8


def load_ahead(launch: ops.Launch) -> None:
    written = written_tensors(launch.body)
    for block in list(blocks_in(launch.body)):
        for loop in [op for op in block.ops if isinstance(op, ops.For) and op.axis]:
            if any(isinstance(op, ops.Dot) for op in loop.body.ops):
                for load in [op for op in loop.body.ops if isinstance(op, ops.Load)]:
                    _rotate(block, loop, load, written)


def _rotate(outer: Block, loop: ops.For, load: ops.Load, written: set[Value]) -> None:
    tile, recipe = load.tile, dependencies(load.results, loop.body.ops)
    if not tile.layout or len(tile.axes) != 1 or tile.layout.held(*tile.axes[0]) > _MOST_REGISTERS:
        return
    used = {value for op in recipe for value in op.operands}
    if not used.isdisjoint(loop.carried) or not all(is_repeatable(x, written) for x in recipe):
        return

    # 16-bit floats would be packed in pairs as they arrive, which means waiting for them.
    tile = tile.astype(uint16) if tile.dtype.bytes == 2 else tile

    def fetch(builder: Builder, counter: Value, otherwise: Value) -> Value:
        mapping = {loop.counter: counter}
        with builder.inside(Block((), [clone(op, mapping) for op in recipe])) as body:
            body.yields = (builder.apply("bitcast", mapping[load.result], dtype=tile.dtype),)
        choice = ops.If(builder.less(counter, loop.stop), body, Block(yields=(otherwise,)))
        return builder.value(choice, tile)

    before, inside = Builder(Block(), load.location), Builder(Block(), load.location)
    current = Value(tile, load.result.hint)
    first = fetch(before, loop.start, before.broadcast(before.constant(0, tile.dtype), tile))
    following = fetch(inside, inside.add(loop.counter, loop.step), current)
    substitute(loop.body, {load.result: inside.apply("bitcast", current, dtype=load.tile.dtype)})
    loop.body.ops[:0] = inside.block.ops
    loop.initial, loop.results = (*loop.initial, first), (*loop.results, Value(tile, op=loop))
    loop.body.arguments += (current,)
    loop.body.yields += (following,)
    place = outer.ops.index(loop)
    outer.ops[place:place] = before.block.ops
