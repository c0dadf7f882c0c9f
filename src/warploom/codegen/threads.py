"""Who a thread is, and the part of a shuffle that is the same for every vendor."""

from __future__ import annotations

from collections.abc import Callable

from warploom.codegen.emitter import Emitter, Rules
from warploom.codegen.function import Function, Operand, bits_of
from warploom.ir import ops

RULES = Rules()

Move = Callable[[Operand], Operand]
"""Gives another lane's int32."""


def thread_number(emitter: Emitter) -> Operand:
    threads = emitter.launch.warps * emitter.target.lanes
    return emitter.code.thread_number(emitter.backend.thread_number, threads)


@RULES.of(ops.ThreadId)
def _thread_id(emitter: Emitter, op: ops.ThreadId) -> None:
    emitter.define(op.result, [thread_number(emitter)])


@RULES.of(ops.SharedBase)
def _shared_base(emitter: Emitter, op: ops.SharedBase) -> None:
    emitter.define(op.result, [emitter.code.shared_base()])


def shuffle(emitter: Emitter, op: ops.Shuffle, move: Move) -> None:
    words = emitter.words([op.tile], op.results)
    emitter.define_words(op.results, [_exchange(emitter.code, word, move) for word in words])


def _exchange(code: Function, word: Operand, move: Move) -> Operand:
    if bits_of(word.type) == 64:
        pair = code.convert("bitcast", word, "<2 x i32>")
        halves = [move(code.element(pair, index)) for index in (0, 1)]
        return code.convert("bitcast", code.vector(halves), word.type)
    there, back = ("bitcast", "bitcast") if word.type == "float" else ("zext", "trunc")
    return code.convert(back, move(code.convert(there, word, "i32")), word.type)
