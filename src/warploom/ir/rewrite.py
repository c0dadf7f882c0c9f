"""Copying, replacing and asking about ops: the tools that passes are made of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from warploom.ir import ops
from warploom.ir.builder import Builder
from warploom.ir.core import Block, Effect, Op, OpT, Program, Value

Mapping = dict[Value, Value]
Uses = defaultdict[Value, list[Op | Block]]
Rule = Callable[[Builder, Op], Value | Sequence[Value] | None]
"""Gives the values that replace an op's results, or None to keep the op after what it emitted."""


def clone(op: OpT, mapping: Mapping) -> OpT:
    """A deep copy that uses `mapping` for its operands, and adds its own values to it."""
    twin = object.__new__(type(op))  # As `copy.copy` does, in a fifth of its time.
    vars(twin).update(vars(op))
    twin.map_operands(lambda value: mapping.get(value, value))
    for name in op.block_names:
        setattr(twin, name, clone_block(getattr(op, name), mapping))
    twin.results = tuple([Value(result.type, result.hint, twin) for result in op.results])
    mapping.update(zip(op.results, twin.results, strict=True))
    return twin


def clone_block(block: Block, mapping: Mapping) -> Block:
    arguments = tuple(replace(argument) for argument in block.arguments)
    mapping.update(zip(block.arguments, arguments, strict=True))
    body = [clone(op, mapping) for op in block.ops]
    return Block(arguments, body, tuple(mapping.get(value, value) for value in block.yields))


def clone_program(program: Program) -> Program:
    return replace(program, body=clone_block(program.body, {}))


def inline(builder: Builder, block: Block, arguments: Sequence[Value]) -> tuple[Value, ...]:
    """Append a copy of a block's ops, and give what it yields."""
    mapping = dict(zip(block.arguments, arguments, strict=True))
    builder.block.ops += [clone(op, mapping) for op in block.ops]
    return tuple(mapping.get(value, value) for value in block.yields)


def rewrite(block: Block, rule: Rule, mapping: Mapping | None = None) -> None:
    """Offer each op to a rule, in order and with an op's regions before the op itself."""
    replaced = {} if mapping is None else mapping
    builder, old = Builder(block), block.ops
    block.ops = []
    for op in old:
        if replaced:
            op.map_operands(lambda value: replaced.get(value, value))
        for inner in op.blocks:
            rewrite(inner, rule, replaced)
        builder.location = op.location
        results = op.results
        outcome = rule(builder, op)
        if outcome is None:
            block.ops.append(op)
            continue
        values = [outcome] if isinstance(outcome, Value) else outcome
        for result, value in zip(results, values, strict=True):
            value.hint = value.hint or result.hint
            replaced[result] = value
    block.yields = tuple(replaced.get(value, value) for value in block.yields)


def substitute(block: Block, mapping: Mapping) -> None:
    """Replace uses of values throughout a block."""
    rewrite(block, lambda builder, op: None, mapping)


def blocks_in(block: Block) -> Iterator[Block]:
    """A block and all within it, outermost first."""
    yield block
    for op in block.ops:
        for inner in op.blocks:
            yield from blocks_in(inner)


def values_in(block: Block) -> Iterator[Value]:
    """Every value that is defined in a block, at any depth."""
    for inner in blocks_in(block):
        yield from inner.arguments
        for op in inner.ops:
            yield from op.results


def captures(block: Block) -> list[Value]:
    """The values that a block uses from outside, in order of first use.

    For the body of a `launch`, these are the kernel's parameters, and constants to fold in.
    """
    own = set(values_in(block))
    used = [value for op in block.walk() for value in op.operands]
    used += [value for inner in blocks_in(block) for value in inner.yields]
    return [value for value in dict.fromkeys(used) if value not in own]


def parameters(launch: ops.Launch) -> list[Value]:
    """A kernel's parameters, in order: tensors as their addresses, scalars and tensor maps."""
    return [value for value in captures(launch.body) if not isinstance(value.op, ops.Constant)]


def inputs(op: Op) -> list[Value]:
    """An op's operands, and whatever its regions use from outside."""
    return op.operands + [value for block in op.blocks for value in captures(block)]


def users(block: Block) -> Uses:
    """For each value, the ops that take it and the blocks that yield it."""
    found: Uses = defaultdict(list)
    for inner in blocks_in(block):
        for op in inner.ops:
            for value in op.operands:
                found[value].append(op)
        for value in inner.yields:
            found[value].append(inner)
    return found


def effects(op: Op) -> Effect:
    """What an op and all within it do."""
    total = Effect.NONE
    for inner in op.walk():
        total |= inner.effects
    return total


def dependencies(values: Iterable[Value], among: Sequence[Op]) -> list[Op]:
    """Those of a sequence of ops that `values` are computed from, in their order."""
    needed, found = set(values), []
    for op in reversed(among):
        if not needed.isdisjoint(op.results):
            needed.update(inputs(op))
            found.append(op)
    return found[::-1]


def writes(op: Op) -> bool:
    """Whether an op itself may change a tensor. An atomic load has the effect, but does not."""
    return Effect.WRITE in op.effects and getattr(op, "function", None) != "load"


def written_tensors(block: Block) -> set[Value]:
    """The tensors that a block stores to, updates or waits for, at either level."""
    found: set[Value] = set()
    for op in block.walk():
        if isinstance(op, ops.WaitFor):
            found.update(op.tensors)
        elif writes(op):
            target = op.operands[0]
            found.add(target.op.tensor if isinstance(target.op, ops.TensorMap) else target)
    return found
