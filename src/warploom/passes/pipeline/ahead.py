"""Small loads around a multiplying loop that start early, straight into registers.

One in the loop, such as a scale, comes an iteration ahead. One after it, such as a bias, comes
before the loop.
"""

from __future__ import annotations

from math import prod

from warploom.ir import Block, Builder, Tile, Value, ops
from warploom.ir.dtypes import uint16
from warploom.ir.rewrite import blocks_in, clone, dependencies, substitute, written_tensors
from warploom.passes.analysis.dots import is_wgmma
from warploom.passes.analysis.facts import is_repeatable
from warploom.passes.pipeline.engines import recipe_ahead

_MOST_REGISTERS = 8
_MOST_REGISTERS_IN_ALL = 160


def load_ahead(launch: ops.Launch) -> None:
    written = written_tensors(launch.body)
    has_registers_to_spare = launch.warps <= 8 and all(map(is_wgmma, launch.body.find(ops.Dot)))
    for block in list(blocks_in(launch.body)):
        for loop in [op for op in block.ops if isinstance(op, ops.For) and op.axis]:
            if any(isinstance(op, ops.Dot) for op in loop.body.ops):
                for load in [op for op in loop.body.ops if isinstance(op, ops.Load)]:
                    _rotate(block, loop, load, written)
                if has_registers_to_spare:
                    _advance_epilogue(block, loop, written)


def _advance_epilogue(block: Block, loop: ops.For, written: set[Value]) -> None:
    spare = _MOST_REGISTERS_IN_ALL - sum(_registers(x.result.tile) for x in loop.body.find(ops.Dot))
    for load in block.ops[block.ops.index(loop) :]:
        if not isinstance(load, ops.Load) or len(load.tile.axes) != 1:
            continue
        place = block.ops.index(loop)
        recipe = dependencies(load.results, block.ops[place:])
        if all(is_repeatable(op, written) for op in recipe) and _registers(load.tile) <= spare:
            spare -= _registers(load.tile)
            rest = [op for op in block.ops[place:] if op not in recipe]
            block.ops = block.ops[:place] + recipe + rest


def _registers(tile: Tile) -> int:
    held = prod(tile.layout.held(*axis) for axis in tile.axes) if tile.layout else 1
    return -(-held * tile.dtype.bytes // 4)


def _rotate(outer: Block, loop: ops.For, load: ops.Load, written: set[Value]) -> None:
    tile, recipe = load.tile, recipe_ahead(load, loop, written)
    if not tile.layout or len(tile.axes) != 1 or tile.layout.held(*tile.axes[0]) > _MOST_REGISTERS:
        return
    if not recipe:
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
