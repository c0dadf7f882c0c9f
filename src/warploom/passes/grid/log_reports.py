"""Makes each `print` and `assert` of a launch add rows to a log, which the host then reads.

                                             message(%log, 0, print, "x = {}", [f32])
    launch {                                 launch { if any(%mask) {
      report(print, "x = {}", [%x], %mask) →   %row = atomic(%log, [0, 0], add, 1, mask=%mask)
    }                                          store(%log, [%row + 1, 2], %x, mask=%mask) … } }

Nobody waits for the replay of a graph, so the runtime marks its log unheard, and an error traps.
"""

from __future__ import annotations

from warploom.ir import Block, Builder, Index, Op, Program, Tile, Value, logs, ops
from warploom.ir.dtypes import bool_, float64, int32, int64
from warploom.ir.rewrite import rewrite
from warploom.passes.context import Context
from warploom.passes.simplify.cse import tidy


def log_reports(program: Program, context: Context) -> None:
    launches, top = program.body.find(ops.Launch), Builder(Block(), program.location)
    reports = [report for launch in launches for report in launch.body.find(ops.Report)]
    messages: dict[Op, ops.Message] = {}
    for kind, rows in logs.MOST_ROWS.items():
        if not (own := [report for report in reports if report.kind == kind]):
            continue
        columns = 2 + max(max(len(report.values) for report in own), 1)
        log = top.workspace(f"{kind}s", int64, 1 + rows, columns, zeroed=True)
        for number, report in enumerate(own):
            dtypes, top.location = tuple(value.dtype for value in report.values), report.location
            messages[report] = ops.Message(log, number, report.kind, report.template, dtypes)
            top.emit(messages[report])
    if not messages:
        return

    def rule(builder: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, ops.Report) or op not in messages:
            return None
        with builder.when(_any(builder, op.mask)):
            _append(builder, op, messages[op])
        return []

    rewrite(program.body, rule)
    program.body.ops[:0] = top.block.ops
    tidy(program)


def _any(b: Builder, mask: Value) -> Value:
    found = b.cast(mask, int32)
    for axis in mask.tile.sizes:
        found = b.reduce("max", found, axis)
    return b.cast(found, bool_)


def _append(b: Builder, report: ops.Report, message: ops.Message) -> None:
    log, zero = message.log, b.constant(0)

    def count(column: int, mask: Value | None = None) -> Value:
        tile = mask.tile.astype(int64) if mask else Tile(int64)
        cell = Index(zero, tuple((axis, 0) for axis in tile.sizes)), Index(b.constant(column))
        one = b.broadcast(b.constant(1), tile)
        return b.value(ops.Atomic(log, cell, "add", one, mask=mask), tile)

    run, row = count(logs.RUNS), count(logs.ROWS, report.mask)
    fits = b.apply("and", report.mask, b.less(row, logs.MOST_ROWS[report.kind]))
    words = [b.constant(message.number), run, *(_word(b, value) for value in report.values)]
    for column, word in enumerate(words):
        cell = Index(b.add(row, 1)), Index(b.constant(column))
        b.emit(ops.Store(log, cell, b.broadcast(word, row.tile), fits))
    if report.kind == "error":
        unheard = b.value(ops.Load(log, (Index(zero), Index(b.constant(logs.UNHEARD)))), run.type)
        with b.when(b.cast(unheard, bool_)):
            b.emit(ops.Trap())


def _word(b: Builder, value: Value) -> Value:
    if value.dtype.is_float:
        return b.apply("bitcast", b.cast(value, float64), dtype=int64)
    return b.cast(value, int64)
