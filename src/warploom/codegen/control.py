"""Loops, branches and variables. Every carried word gets a phi."""

from __future__ import annotations

from collections.abc import Sequence

from warploom.codegen.emitter import Emitter, Rules
from warploom.codegen.function import Function, Operand, llvm_type
from warploom.ir import ops

RULES = Rules()


def _join(code: Function, label: str, arrivals: dict[str, Sequence[Operand]]) -> list[Operand]:
    """Begin a block where paths meet, and merge the words that each brings."""
    place, merged = code.start(label), []
    for words in zip(*arrivals.values(), strict=True):
        merged.append(code.fresh(words[0].type))
        code.phi(place, merged[-1], dict(zip(arrivals, words, strict=True)))
    return merged


@RULES.of(ops.For)
def _for(emitter: Emitter, op: ops.For) -> None:
    code, sign = emitter.code, "s" if op.start.dtype.kind == "int" else "u"
    start, stop, step = map(emitter.scalar, (op.start, op.stop, op.step))
    initial = emitter.words(op.initial, op.carried)
    # The loop tests the counter before it steps, because the last step may wrap around.
    last = code.intrinsic(stop.type, f"{sign}sub.sat", stop, step)
    body, done = code.labels("for", "done")
    before = code.label
    code.branch(code.binary(f"icmp {sign}lt", start, stop), body, done)

    with code.scope():
        place = code.start(body)
        counter, carried = code.fresh(start.type), [code.fresh(word.type) for word in initial]
        emitter.define_words(op.body.arguments, [counter, *carried])
        emitter.block(op.body)
        yielded = emitter.words(op.body.yields, op.carried)
        again = code.binary(f"icmp {sign}lt", counter, last)
        code.phi(place, counter, {before: start, code.label: code.binary("add", counter, step)})
        for word, first, later in zip(carried, initial, yielded, strict=True):
            code.phi(place, word, {before: first, code.label: later})
        code.branch(again, body, done, emitter.metadata.loop())

    results = _join(code, done, {before: initial, code.label: yielded})
    emitter.define_words(op.results, results, op.carried)


@RULES.of(ops.While)
def _while(emitter: Emitter, op: ops.While) -> None:
    code, like = emitter.code, op.body.arguments
    initial = emitter.words(op.initial, like)
    test, body, done = code.labels("while", "body", "done")
    before = code.label
    code.jump(test)

    place = code.start(test)
    carried = [code.fresh(word.type) for word in initial]
    for values in (op.test.arguments, op.body.arguments, op.results):
        emitter.define_words(values, carried, like)
    emitter.block(op.test)
    code.branch(emitter.scalar(op.test.yields[0]), body, done)

    with code.scope():
        code.start(body)
        emitter.block(op.body)
        yielded = emitter.words(op.body.yields, like)
        for word, first, later in zip(carried, initial, yielded, strict=True):
            code.phi(place, word, {before: first, code.label: later})
        code.jump(test, emitter.metadata.loop())
    code.start(done)


@RULES.of(ops.If)
def _if(emitter: Emitter, op: ops.If) -> None:
    code = emitter.code
    then, otherwise, done = code.labels("then", "else", "done")
    code.branch(emitter.scalar(op.condition), then, otherwise)
    arrivals: dict[str, Sequence[Operand]] = {}
    for label, block in ((then, op.then), (otherwise, op.otherwise)):
        with code.scope():
            code.start(label)
            emitter.block(block)
            arrivals[code.label] = emitter.words(block.yields, op.results)
            code.jump(done)
    emitter.define_words(op.results, _join(code, done, arrivals))


@RULES.of(ops.Variable)
def _variable(emitter: Emitter, op: ops.Variable) -> None:
    initial = emitter.scalar(op.initial)
    slot = emitter.pointers[op.result] = emitter.code.allocate(initial.type)
    emitter.code.do(f"store {initial}, {slot}")


@RULES.of(ops.Get)
def _get(emitter: Emitter, op: ops.Get) -> None:
    type_, slot = llvm_type(op.result.dtype), emitter.pointers[op.variable]
    emitter.define(op.result, [emitter.code.value(type_, f"load {type_}, {slot}")])


@RULES.of(ops.Set)
def _set(emitter: Emitter, op: ops.Set) -> None:
    emitter.code.do(f"store {emitter.scalar(op.value)}, {emitter.pointers[op.variable]}")
