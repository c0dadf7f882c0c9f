"""Gives each op of a loop a stage: the iteration that it works on, relative to the loop's own.

    stage -n   copies by `cp.async`, which fill a pipeline of n + 1 slots
    stage -1   loads into registers
    stage  0   everything else
    stage +1   the dots that end a chain of dots, as attention's second does

A dot of stage +1 runs under the next iteration's arithmetic, which would otherwise leave the tensor
cores idle. That is FlashAttention-3's overlap. It is chosen where the registers allow it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from warploom.ir import Block, Builder, Effect, Op, Tile, Value, ops
from warploom.ir.dtypes import int32
from warploom.ir.rewrite import clone, dependencies, effects, inputs, users, written_tensors
from warploom.passes.analysis.accesses import contiguous_axis, vector_of
from warploom.passes.analysis.buffers import pipeline_of
from warploom.passes.analysis.dots import runs_ahead, scale_loads
from warploom.passes.analysis.misalignment import is_misaligned, segments_of
from warploom.passes.analysis.prefetchable import prefetchable_loads
from warploom.passes.analysis.register_budget import register_split, registers_per_thread
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.pipeline.dependence_graph import DependenceGraph
from warploom.passes.pipeline.engines import SCALE_REGISTERS
from warploom.passes.pipeline.expand import Prefetch, Stages, steady_state
from warploom.passes.pipeline.issue_order import issue_order, peak_registers, unread_dots
from warploom.passes.pipeline.loads import MOST_VECTORS, SMALL_VECTOR_REGISTERS

_OPERAND_REGISTERS = 32
"""What a thread can spare for the operands of the next iteration."""
_SCALAR_REGISTERS = 24
"""What a thread needs beside its tiles, for addresses, counters and passing values."""
_SLOTS_FOR_TWO_STAGES = 3
"""Each of two stages holds a slot, and the loader needs another to fill."""


class StageAssigner:
    def __init__(self, launch: ops.Launch, ranges: ValueRanges, context: Context) -> None:
        self._launch, self._ranges, self._context = launch, ranges, context
        self._written, target = written_tensors(launch.body), context.target
        if launch.body.find(ops.Roles):
            gathers = bool(launch.body.find(ops.CopyRows))
            self._registers = register_split(target, launch.all_warps, True, gathers).compute
        else:
            self._registers = registers_per_thread(target, launch.warps, launch.resident or 1)
        shared = sum(op.result.shared.bytes for op in launch.body.find(ops.Allocate))
        # Prefetched operands keep all their buffers live at once.
        self._can_prefetch = launch.stages != 1 and shared <= target.shared_per_block

    def stages_of(self, loop: ops.For) -> Stages:
        """It may rearrange the loop's body, which keeps its meaning."""
        prefetches = [*self._operands(loop), *_copies(loop)]
        prefetches += self._small_vectors(loop, prefetches)
        plain = Stages(prefetches, self._written, self._registers - _SCALAR_REGISTERS)
        dots = loop.body.find(ops.Dot)
        nested = [x for op in loop.body.ops for block in op.blocks for x in block.walk()]
        if len(dots) < 2 or any(isinstance(op, ops.Dot | ops.Wait) for op in nested):
            self._remark_on_branches(loop)
            return plain
        return self._overlapped(loop, plain) if all(map(runs_ahead, dots)) else plain

    def stages_of_gather(self, loop: ops.For) -> Stages:
        """A load role that gathers loads its indices a step early, or each step would wait."""
        early = set() if loop.unordered else prefetchable_loads(loop, self._written)
        loads: list[Op] = [op for op in loop.body.ops if op in early]
        return Stages([Prefetch(loads, 1, repeats=True)] if loads else [], self._written, 0)

    # Early stages

    def _operands(self, loop: ops.For) -> list[Prefetch]:
        """Where nothing copies asynchronously, operands travel in registers during the dots."""
        if not self._can_prefetch or loop.unordered:
            return []
        body, uses, early = loop.body, users(loop.body), prefetchable_loads(loop, self._written)
        loads, writing, spare = list[Op](), list[Op](), _OPERAND_REGISTERS
        for write in body.ops:
            if not isinstance(write, ops.Write) or not isinstance(load := write.tile.op, ops.Load):
                continue
            multiplied = any(isinstance(user, ops.Dot) for user in uses[write.buffer])
            if uses[load.result] != [write] or load not in early or write.mask or not multiplied:
                continue
            if self._travels_in_registers(load) and load.tile.registers <= spare:
                spare -= load.tile.registers
                loads.append(load)
                writing += [op for op in (write.buffer.op, write) if op and op in body.ops]
        if not loads:
            return []
        # A barrier may wait for loads, so the writes and their barrier go before the new ones.
        first = dependencies([x for op in writing for x in op.operands], body.ops)
        top = Builder(Block((), [*dict.fromkeys(first + writing)]), loads[0].location)
        top.emit(ops.Barrier())
        body.ops = top.block.ops + [op for op in body.ops if op not in top.block.ops]
        return [Prefetch(loads, 1, after=top.block.ops[-1])]

    def _travels_in_registers(self, load: ops.Load) -> bool:
        if not self._context.target.register_prefetch:  # No engine can copy misaligned rows.
            has_vectors = bool(segments_of(load.tile, contiguous_axis(load)))
            return bool(self._launch.resident) and is_misaligned(load) and has_vectors
        _, width = vector_of(load, self._ranges) or ("", 1)
        return len(load.tile.axes) > 1 and width * load.tile.dtype.bytes >= 4

    def _small_vectors(self, loop: ops.For, others: list[Prefetch]) -> list[Prefetch]:
        """Scales and the like, whose latency would stand between one dot and the next."""
        body = loop.body
        if loop.unordered or not any(isinstance(op, ops.Dot) for op in body.ops):
            return []
        moved = {op for prefetch in others for op in prefetch.steps}
        staying = [op for op in body.ops if op not in moved]
        needed = [x for op in staying if effects(op) & ~Effect.READ for x in inputs(op)]
        early = prefetchable_loads(loop, self._written)
        scales = scale_loads(body)
        loads: list[Op] = [
            op
            for op in dependencies([*needed, *body.yields], staying)
            if isinstance(op, ops.Load) and op in early
            if len(op.tile.axes) == 1 or op in scales
            if op.tile.registers <= (SCALE_REGISTERS if op in scales else SMALL_VECTOR_REGISTERS)
        ]
        # Beside a scaled dot, the addresses are worked out while its last piece is in flight.
        after = next((op for op in reversed(body.ops) if isinstance(op, ops.ScaledDot)), None)
        return [Prefetch(loads[:MOST_VECTORS], 1, after, repeats=bool(after))] if loads else []

    # The late stage

    def _overlapped(self, loop: ops.For, plain: Stages) -> Stages:
        """The most overlap that fits the registers: deferred dots, or else reordered ones."""
        graph = DependenceGraph(loop.body, self._written)
        dots = [op for op in graph.ops if isinstance(op, ops.Dot)]
        if unread_dots(graph) == dots:
            return plain  # They only accumulate, so nothing waits for any of them.
        last = _chain_ends(graph)
        obstacle = _obstacle_to_deferring(loop, graph, last) if last else None
        if last and not obstacle:
            mapping: dict[Value, Value] = {}
            trial = clone(loop, mapping)
            deferred = _defer(trial, [mapping[dot.result].op for dot in last])
            body = steady_state(trial, replace(plain, deferred=deferred))
            if not (obstacle := self._shortage(body)):
                for dot in last:
                    text = "deferred, so that it runs under the next iteration's arithmetic"
                    self._context.remark(dot.location, "overlap", text)
                return replace(plain, deferred=_defer(loop, last))
        if obstacle:
            text = f"not deferred to run under the next iteration's arithmetic, as {obstacle}"
            self._context.remark(last[-1].location, "overlap", text)
        reordered = replace(loop.body, ops=issue_order(graph, unread_dots(graph), plain.registers))
        shortage = self._shortage(reordered)
        if shortage and peak_registers(reordered) > peak_registers(loop.body):
            text = f"the loop's dots are not reordered to start early, as {shortage}"
            self._context.remark(dots[0].location, "overlap", text)
            return plain
        order = [op for op in reordered.ops if isinstance(op, ops.Dot)]
        for place, dot in enumerate(order):
            if not set(dots[: dots.index(dot)]).issubset(order[:place]):
                text = "started once its operands are ready, ahead of a dot that is written earlier"
                self._context.remark(dot.location, "overlap", text)
        return replace(plain, reordered=True)

    def _remark_on_branches(self, loop: ops.For) -> None:
        branches = [op for op in loop.body.ops if isinstance(op, ops.If)]
        dots = [dot for op in branches for block in op.blocks for dot in block.find(ops.Dot)]
        if loop.axis and len(loop.body.find(ops.Dot)) > 1 and any(map(runs_ahead, dots)):
            text = "the loop's dots are not deferred or reordered, as this one is in a branch"
            self._context.remark(dots[0].location, "overlap", text)

    def _shortage(self, body: Block) -> str | None:
        needed = peak_registers(body) + _SCALAR_REGISTERS
        if needed <= self._registers:
            return None
        return f"that would take about {needed} registers, and a thread has {self._registers}"


def _copies(loop: ops.For) -> list[Prefetch]:
    """All but one of a `copy` pipeline's slots are being filled at any time."""
    body, found = loop.body.ops, []
    for start, op in enumerate(body):
        pipeline = op.pipeline.op if isinstance(op, ops.Acquire) else None
        if isinstance(pipeline, ops.Pipeline) and pipeline.engine == "copy":
            stop = next(n for n in range(start, len(body)) if isinstance(body[n], ops.Commit))
            found.append(Prefetch(body[start : stop + 1], pipeline.slots - 1, body[start - 1]))
    return found


def _chain_ends(graph: DependenceGraph) -> list[ops.Dot]:
    """The dots that multiply what another dot gave, and whose own results none multiplies."""
    dots = [op for op in graph.ops if isinstance(op, ops.Dot)]

    def feeds(first: ops.Dot, second: ops.Dot) -> bool:
        buffers = [op for op in graph.before[second] if isinstance(op, ops.Write)]
        makers = [x.op for x in (second.a, second.b) if x.op in graph.inputs]
        return first in graph.ancestors([*makers, *buffers])

    chained = [dot for dot in dots if any(feeds(other, dot) for other in dots)]
    return [dot for dot in chained if not any(feeds(dot, other) for other in dots)]


def _late_ops(graph: DependenceGraph, dots: Iterable[Op | None]) -> list[Op]:
    """Some dots, the views that they read, and what is computed from them."""
    late = {*dots, *graph.computed_from(dot.result for dot in dots if dot)}
    late |= {x.op for op in late if op for x in op.operands if isinstance(x.op, ops.View)}
    for op in [x for x in late if isinstance(x, ops.Apply) and x.function == "add"]:
        # A rescaled sum that a dot is added to then takes one multiply-add.
        late |= {x.op for x in op.arguments if _is_product_for(graph, x, op)}
    return [op for op in graph.ops if op in late]


def _is_product_for(graph: DependenceGraph, value: Value, total: Op) -> bool:
    is_product = value.op in graph.inputs and getattr(value.op, "function", "") == "mul"
    readers = [op for op in graph.ops if value in graph.inputs[op]]
    return is_product and readers == [total] and value not in graph.body.yields


def _pipelines_read(readers: Iterable[Op]) -> set[ops.Pipeline]:
    found = (pipeline_of(value) for op in readers for value in op.operands)
    return {pipeline for pipeline in found if pipeline}


def _shared_pipelines(graph: DependenceGraph, late: list[Op]) -> set[ops.Pipeline]:
    """Those whose slots both stages read."""
    readers = (x for op in graph.ops if op not in late for x in op.walk())
    early = _pipelines_read(op for op in readers if isinstance(op, ops.Dot | ops.Read))
    return _pipelines_read(late) & early


def _obstacle_to_deferring(
    loop: ops.For, graph: DependenceGraph, dots: list[ops.Dot]
) -> str | None:
    late = _late_ops(graph, dots)
    waits = {op.pipeline.op: op for op in graph.ops if isinstance(op, ops.Wait)}
    if any(effects(op) for op in late):
        return "its result is stored, or passes between warps, within the iteration"
    if any(isinstance(pipeline, ops.Pipeline) and pipeline.engine == "copy" for pipeline in waits):
        return "the loop loads by cp.async, and not by TMA"
    rewritten = {op.buffer for op in loop.body.find(ops.Write) if not pipeline_of(op.buffer)}
    if any(operand in rewritten for op in late for operand in op.operands):
        return "the warps write one of its operands to shared memory in each iteration"
    made = {value for op in late for value in op.results}
    results = [x for x, new in zip(loop.carried, loop.body.yields, strict=True) if new in made]
    if any(isinstance(op, ops.Dot) and op not in late for op in graph.computed_from(results)):
        return "the next iteration's first dots need its result"
    shared, order = _shared_pipelines(graph, late), list(waits)
    held = _pipelines_read(late) & set(waits)
    for pipeline in held:
        # A slot that is held longer stops the loader, and with it all that it loads later.
        blocks_loader = not held.issuperset(order[order.index(pipeline) :])
        fewest = _SLOTS_FOR_TWO_STAGES if pipeline in shared else 1 + blocks_loader
        if pipeline.slots < fewest:
            return f"that takes {fewest} slots in shared memory, and there are {pipeline.slots}"
    return None


def _defer(loop: ops.For, dots: Iterable[Op | None]) -> set[Op]:
    """The ops of the late stage: some dots, what follows from them, and their pipelines' steps.

    Where the loop's own stage has already waited for a slot, the late one finds it by `oldest`.
    """
    graph = DependenceGraph(loop.body, set())
    late = _late_ops(graph, list(dots))
    shared, deferred = _shared_pipelines(graph, late), set(late)
    for wait in [op for op in graph.ops if isinstance(op, ops.Wait)]:
        if wait.pipeline.op not in _pipelines_read(late):
            continue
        deferred |= {
            x for x in graph.ops if isinstance(x, ops.Release) and x.pipeline is wait.pipeline
        }
        if wait.pipeline.op in shared:
            deferred |= _find_slots_again(loop.body, wait, late)
        else:
            slots = [op.result for op in graph.ops if wait.result in op.operands]
            deferred |= {
                wait,
                *(x for x in graph.ops if {wait.result, *slots} & {*graph.inputs[x]}),
            }
    return deferred


def _find_slots_again(body: Block, wait: ops.Wait, readers: list[Op]) -> set[Op]:
    builder = Builder(Block(), wait.location)
    oldest = builder.value(ops.Oldest(wait.pipeline), Tile(int32))
    again = {
        op.result: builder.value(ops.Slot(op.buffer, oldest), op.result.type)
        for op in body.ops
        if isinstance(op, ops.Slot) and op.number is wait.result
    }
    for op in readers:
        op.map_operands(lambda value: again.get(value, value))
    place = body.ops.index(wait) + 1
    body.ops[place:place] = builder.block.ops
    return set(builder.block.ops)
