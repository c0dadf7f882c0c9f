"""Loads operands one iteration ahead into registers, for chips that cannot copy asynchronously.

    for %k {                            %first = load(… %start …)
      %a = load(… %k …)                 for %k, carrying %a = %first {
      write(%buffer, %a)         →        write(%buffer, %a); barrier()
      %acc = dot(%buffer, …)              %next = load(… %k + %step …)
    }                                     %acc = dot(%buffer, …)
                                          yield %next }

A barrier may wait for loads, so the new ones start just after it and travel during the dots.
"""

from __future__ import annotations

from math import prod

from warploom.ir import Block, Builder, Value, ops
from warploom.ir.rewrite import blocks_in, clone, dependencies, substitute, users, written_tensors
from warploom.passes.analysis.accesses import vector_of
from warploom.passes.analysis.facts import Facts, is_repeatable
from warploom.targets import Target

_MOST_REGISTERS = 32
"""What a thread can spare for operands that are on their way."""


def prefetch_to_registers(launch: ops.Launch, facts: Facts, target: Target) -> None:
    shared = sum(op.result.shared.bytes for op in launch.body.find(ops.Allocate))
    # The buffers are then all live at once, so none can take another's place.
    if launch.stages == 1 or shared > target.shared_per_block:
        return
    for block in list(blocks_in(launch.body)):
        for loop in [op for op in block.ops if isinstance(op, ops.For) and not op.unordered]:
            if writes := _early_writes(loop, launch, facts):
                _rotate(block, loop, writes)


def _early_writes(loop: ops.For, launch: ops.Launch, facts: Facts) -> dict[ops.Write, ops.Load]:
    """The writes to shared memory whose loads can start an iteration early, as many as fit."""
    uses, written = users(loop.body), written_tensors(launch.body)
    found, spare = {}, _MOST_REGISTERS
    for write in loop.body.ops:
        if not isinstance(write, ops.Write) or not isinstance(load := write.tile.op, ops.Load):
            continue
        if uses[load.result] != [write] or load not in loop.body.ops or write.mask:
            continue
        needed = [*dependencies(load.operands, loop.body.ops), load]
        if not all(is_repeatable(op, written) for op in needed):
            continue
        steady = {value for op in needed for value in op.operands}.isdisjoint(loop.carried)
        multiplied = any(isinstance(user, ops.Dot) for user in uses[write.buffer])
        if steady and multiplied and (registers := _registers(load, facts)) <= spare:
            found[write], spare = load, spare - registers
    return found


def _registers(load: ops.Load, facts: Facts) -> int:
    """What a thread's share takes, or too many if a load would fill only part of a register."""
    tile, (_, width) = load.tile, vector_of(load, facts) or ("", 1)
    if not tile.layout or width * tile.dtype.bytes < 4:
        return _MOST_REGISTERS + 1
    return prod(tile.layout.held(*axis) for axis in tile.axes) * tile.dtype.bytes // 4


def _rotate(outer: Block, loop: ops.For, writes: dict[ops.Write, ops.Load]) -> None:
    body, loads = loop.body, list(writes.values())
    recipe = [*dependencies([x for load in loads for x in load.operands], body.ops), *loads]
    kinds = [load.result.tile for load in loads]

    def fetch(builder: Builder, counter: Value, otherwise: list[Value]) -> tuple[Value, ...]:
        """The tiles of the iteration at `counter`, if there is one."""
        mapping = {loop.counter: counter}
        then = Block((), [clone(op, mapping) for op in recipe])
        then.yields = tuple(mapping[load.result] for load in loads)
        exists = builder.less(counter, loop.stop)
        return builder.emit(ops.If(exists, then, Block(yields=tuple(otherwise))), *kinds)

    before = Builder(Block(), loads[0].location)
    zeros = [before.broadcast(before.constant(0, kind.dtype), kind) for kind in kinds]
    loop.initial += fetch(before, loop.start, zeros)
    place = outer.ops.index(loop)
    outer.ops[place:place] = before.block.ops

    arrived = [Value(kind, "ahead") for kind in kinds]
    substitute(body, {load.result: tile for load, tile in zip(loads, arrived, strict=True)})
    moved = [op for write in writes for op in (write.buffer.op, write) if op in body.ops]
    top = Builder(Block((), moved), loads[0].location)
    top.emit(ops.Barrier())
    body.yields += fetch(top, top.add(loop.counter, loop.step), arrived)
    body.ops = top.block.ops + [op for op in body.ops if op not in (*moved, *loads)]
    body.arguments += tuple(arrived)
    loop.results += tuple(Value(kind, op=loop) for kind in kinds)
