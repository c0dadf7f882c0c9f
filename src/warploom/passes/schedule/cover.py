"""Makes a parallel axis whole, where each of its tiles would repeat a dot that lacks it.

    parallel([h, e], …, [%heads, %width]) {          if(eq(%width, 512))
      %s = dot(%q, %k, d) : f32[h, n]          →     then { parallel([h], …) { … [0 + e] … } }
      … [%e + e] … }                                 otherwise { parallel([h, e], …) { … } }

The call's sizes suggest the extent and prove nothing, so the loop stays for any other. It is done
where the cost model expects a clear gain.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import inf

from warploom.errors import LimitError
from warploom.ir import Block, Builder, Program, Tile, Value, constant_of, ops
from warploom.ir.dtypes import int64
from warploom.ir.rewrite import blocks_in, clone, clone_program, dependencies, inputs, substitute
from warploom.ir.types import labels
from warploom.passes.analysis.loop_info import LoopInfo, loop_info, outer_loops
from warploom.passes.analysis.products import LONGEST_MATRIX_SIDE, matrix_dots
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.schedule.candidates import candidates
from warploom.passes.schedule.choice import given
from warploom.passes.schedule.cost_model import CostModel
from warploom.passes.schedule.orient import orient
from warploom.passes.schedule.reread import reread
from warploom.passes.simplify.axes import axis_names, fresh_axis, rename_axes
from warploom.passes.simplify.cse import tidy

_WIDEST = 2 * LONGEST_MATRIX_SIDE
_CLEAR_GAIN = 1.25
"""A second form of the loop doubles the time to compile it."""


def cover(program: Program, context: Context) -> None:
    for place, loop in reversed(list(enumerate(outer_loops(program)))):
        if len(loop.body.find(ops.Dot)) < 2:
            continue
        info = loop_info(loop, ValueRanges(program), context)
        for axis in _repeating_axes(info, context):
            plain, trial, extent = *map(clone_program, [program] * 2), info.extents[axis]
            _add_whole_form(trial, outer_loops(trial)[place], axis, extent)
            if _CLEAR_GAIN * cycles_of(trial, place, context) < cycles_of(plain, place, context):
                _add_whole_form(program, loop, axis, extent)
                text = f"whole where its extent is {extent}, so that no tile repeats another's dot"
                context.remark(loop.location, "schedule", f"{labels(axis)[0]}: {text}")
                break


def cycles_of(program: Program, place: int, context: Context) -> float:
    """The time of one loop, in the form that the next passes give it."""
    context = replace(context, on_remark=None)
    try:
        reread(program, context)
    except LimitError:
        return inf
    orient(program, context)
    info = loop_info(outer_loops(program)[place], ValueRanges(program), context)
    model = CostModel(info, context.target)
    return model.cycles(candidates(model, context)[0])


def _repeating_axes(info: LoopInfo, context: Context) -> Iterator[str]:
    loop, dots, said = info.loop, matrix_dots(info), context.schedule
    if loop.must_persist or len(loop.axes) < 2 or loop.body.find(ops.Parallel):
        return
    for axis, start in zip(loop.axes, loop.starts, strict=True):
        if not axis or constant_of(start) != 0 or given(said.tiles + said.clusters, [axis]):
            continue
        having = {axis in dot.result.tile.sizes for dot in dots}
        if len(having) > 1 and info.extents[axis] <= _WIDEST:
            yield axis


def _add_whole_form(program: Program, loop: ops.Parallel, axis: str, extent: int) -> None:
    """The new loop comes first among the program's."""
    taken, dimension = axis_names(program), loop.axes.index(axis)
    tiled = [*loop.axes, *(inner.axis for inner in loop.body.find(ops.For))]
    names = {name: fresh_axis(name, taken) for name in tiled if name}
    b, mapping = Builder(Block(), loop.location), dict[Value, Value]()
    b.emit(ops.Whole(names[axis], extent))
    program.body.ops.insert(0, b.block.ops.pop())
    size = b.constant(extent)

    # Each loop has tile sizes of its own, and so its own copy of what is computed from them.
    with b.inside(Block()) as then:
        for op in dependencies(inputs(loop), list(program.body.walk())):
            if isinstance(op, ops.TileSize) and op.axis in names:
                own = ops.TileSize(names[op.axis])
                mapping[op.result] = size if op.axis == axis else b.value(own, Tile(int64))
            elif not mapping.keys().isdisjoint(op.operands):
                then.ops.append(clone(op, mapping))
        twin = clone(loop, mapping)
        substitute(twin.body, {twin.body.arguments[dimension]: b.constant(0)})
        then.ops.append(twin)
    for field in ("axes", "starts", "stops", "steps"):
        parts = getattr(twin, field)
        setattr(twin, field, parts[:dimension] + parts[dimension + 1 :])
    counters = twin.body.arguments
    twin.body = replace(twin.body, arguments=counters[:dimension] + counters[dimension + 1 :])
    rename_axes(Block((), [twin]), names)

    b.emit(ops.If(b.equal(loop.stops[dimension], size), then, Block((), [loop])))
    block = next(block for block in blocks_in(program.body) if loop in block.ops)
    block.ops[block.ops.index(loop) : block.ops.index(loop) + 1] = b.block.ops
    tidy(program)
