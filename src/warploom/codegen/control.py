"""Loops, branches and variables."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from warploom.codegen.emitter import Emitter, Rules
from warploom.codegen.function import Operand, Words
from warploom.ir import Block, Value, ops

RULES = Rules()


def _region(emitter: Emitter, block: Block, like: Sequence[Value]) -> Words:
    emitter.block(block)
    return emitter.words(block.yields, like)


@RULES.of(ops.For)
def _for(emitter: Emitter, op: ops.For) -> None:
    def body(counter: Operand, carried: Words) -> Words:
        emitter.define_words(op.body.arguments, [counter, *carried])
        return _region(emitter, op.body, op.carried)

    start, stop, step = map(emitter.scalar, (op.start, op.stop, op.step))
    signed, initial = op.start.dtype.kind == "int", emitter.words(op.initial, op.carried)
    results = emitter.code.count((start, stop, step), signed, initial, body)
    emitter.define_words(op.results, results, op.carried)


@RULES.of(ops.While)
def _while(emitter: Emitter, op: ops.While) -> None:
    like = op.body.arguments

    def test(carried: Words) -> tuple[Operand, Words]:
        emitter.define_words(op.test.arguments, carried, like)
        emitter.block(op.test)
        return emitter.scalar(op.test.yields[0]), carried

    def body(carried: Words) -> Words:
        emitter.define_words(op.body.arguments, carried)
        return _region(emitter, op.body, like)

    results = emitter.code.repeat(emitter.words(op.initial, like), test, body)
    emitter.define_words(op.results, results, like)


@RULES.of(ops.If)
def _if(emitter: Emitter, op: ops.If) -> None:
    then, otherwise = (partial(_region, emitter, block, op.results) for block in op.blocks)
    results = emitter.code.choose(emitter.scalar(op.condition), then, otherwise)
    emitter.define_words(op.results, results)


@RULES.of(ops.Trap)
def _trap(emitter: Emitter, op: ops.Trap) -> None:
    emitter.code.collective("void", "trap")


@RULES.of(ops.Variable)
def _variable(emitter: Emitter, op: ops.Variable) -> None:
    code, initial = emitter.code, emitter.scalar(op.initial)
    emitter.pointers[op.result] = code.variable(initial.type, emitter.backend.stack_space)
    code.set(emitter.pointers[op.result], initial)


@RULES.of(ops.Get)
def _get(emitter: Emitter, op: ops.Get) -> None:
    emitter.define(op.result, [emitter.code.get(emitter.pointers[op.variable])])


@RULES.of(ops.Set)
def _set(emitter: Emitter, op: ops.Set) -> None:
    emitter.code.set(emitter.pointers[op.variable], emitter.scalar(op.value))
