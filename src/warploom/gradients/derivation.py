"""From a traced kernel to its backward kernel, step by step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from warploom import passes
from warploom.errors import UNKNOWN, ArgumentError
from warploom.gradients.adjoint import Sweep
from warploom.gradients.emit import Emitter
from warploom.gradients.finish import prune, skip_hidden_tiles
from warploom.gradients.flatten import Flattened
from warploom.gradients.footprints import Footprints
from warploom.gradients.memory import Memory
from warploom.gradients.nests import Planner, nests_in
from warploom.gradients.replay import Replay, Tape, record
from warploom.gradients.shifts import free_shifts
from warploom.gradients.statistics import GRADIENT, MOST_SAVED, SAVED, Saving, Statistic
from warploom.gradients.storage import Storage
from warploom.gradients.tapes import Tapes, stand_in_outputs
from warploom.gradients.totals import Totals, writes_in
from warploom.gradients.windows import as_one_window
from warploom.ir import Block, Fact, Op, Program, Tensor, Value, constant_of, ops
from warploom.ir.rewrite import clone_program, written_tensors
from warploom.language import Traced
from warploom.language.meaning import Dependences
from warploom.language.meaning.copies import copy_inputs
from warploom.language.meaning.nest import Nest
from warploom.language.meaning.updates import add_contributions
from warploom.language.tracer import Dimension
from warploom.passes.simplify.canonicalize import canonicalize
from warploom.passes.simplify.cse import tidy
from warploom.targets import get_target

Types = Mapping[str, Tensor]
"""Those of a derived kernel's tensors, in the order of its parameters."""

_ANY_CHIP = passes.Context(get_target("sm_90a"))


class Derivation:
    """Of the gradients of the tensors `names`. Each object makes one program."""

    def __init__(self, forward: Traced, names: Sequence[str]) -> None:
        self.forward, self.program = forward, _simplified(forward.program)
        self.parameters = {value.hint: value for value in self.program.body.arguments}
        self.wanted = [self.parameters[name] for name in names]
        written = written_tensors(self.program.body)
        self.outputs = [x for x in self.parameters.values() if x in written and x.dtype.is_float]
        self.flat = flat = Flattened(self.program, forward.clamps)
        self.graph, self.footprints = flat.graph, Footprints(flat.graph)
        self.memory = Memory(self.graph, self.footprints, self.wanted)
        self.storage = Storage(self.graph)
        self.shifts = free_shifts(flat, self.memory)
        stand_in_outputs(flat, self.memory)
        self.tapes = Tapes(flat, self.memory, self.storage)

    def _sweep(self, gradients: Mapping[Value, Value]) -> Sweep:
        given = {x: gradients[x] for x in self.outputs if x in gradients}
        wanted = {x: gradients[x] for x in self.wanted}
        self.graph.shapes |= {y: self.graph.shape(x) for x, y in gradients.items()}
        return Sweep(self.flat, self.memory, self.storage, self.shifts, given, wanted)

    def _statistics(self) -> tuple[list[Tape], Sweep]:
        """They are chosen as if every output had a gradient."""
        sweep = self._sweep({x: Value(x.type) for x in (*self.outputs, *self.wanted)})
        return self.tapes.statistics(writes_in(sweep.root.steps), MOST_SAVED), sweep

    def _use(self, tape: Tape, tensor: Value) -> None:
        load = self.graph.load(tensor, self.storage.indices(tape.dimensions))
        self.graph.stand_ins[tape.value] = load

    def _saved(self, tapes: Sequence[Tape], types: Types) -> list[Value]:
        wanted = [(tape.value.dtype, len(tape.dimensions)) for tape in tapes]
        if [(types[x].dtype, types[x].rank) for x in SAVED if x in types] != wanted:
            raise ArgumentError(f"{self.program.name} saves other statistics than those given")
        return [Value(types[name], name) for name in SAVED if name in types]

    def saving(self) -> Saving:
        tapes, sweep = self._statistics()
        if sweep.refusals:
            raise sweep.refusals[0]
        statistics = []
        for tape in tapes:
            counters = {counter.axis: counter for counter in tape.origin.counters}
            bounds = ((counters[x.axis].start, counters[x.axis].stop) for x in tape.dimensions)
            statistics.append(Statistic(tape.value.dtype, tuple(bounds)))
            self.graph.stand_ins[tape.value] = self.graph.constant(0, tape.value.dtype)
        reads = self.tapes.inputs(writes_in(sweep.root.steps)) & {*self.parameters.values()}
        return Saving(tuple(statistics), frozenset(value.hint for value in reads))

    def saving_forward(self, types: Types) -> Traced:
        """The kernel itself, which also stores its statistics."""
        tapes, body = self._statistics()[0], self.program.body
        saved = self._saved(tapes, types)
        for tape, tensor in zip(tapes, saved, strict=True):
            record(body, tape, tensor)
        body.arguments += tuple(saved)
        axes = {op.axis for op in body.find(ops.TileSize)}
        doubts = [doubt for doubt in self.forward.doubts if doubt.axis in axes]
        plain = clone_program(self.program)
        plain.location = UNKNOWN
        for op in plain.body.walk():
            op.location = UNKNOWN
        return replace(self._traced(self.program), as_written=plain, doubts=doubts)

    def backward(self, types: Types, saves: bool, deterministic: bool) -> Traced:
        saved: list[Value] = []
        if saves:
            tapes = self._statistics()[0]
            for tape, tensor in zip(tapes, saved := self._saved(tapes, types), strict=True):
                self._use(tape, tensor)
        owners = {GRADIENT + x.hint: x for x in (*self.outputs, *self.wanted)}
        gradients = {owners[x]: Value(kind, x) for x, kind in types.items() if x in owners}
        body = Block((*self.parameters.values(), *saved, *gradients.values()))
        for value in (x for x in self.parameters.values() if x.hint in types):
            marks = types[value.hint]
            value.type = replace(value.tensor, overlap=marks.overlap, shifted=marks.shifted)
        program = Program(f"{self.program.name}_grad", body, self.program.location)

        replay = Replay(self.flat, self.memory)
        emitter = self._write(body, self._sweep(gradients), replay, deterministic)
        body.ops[:0] = self._declarations(gradients)
        body.ops.sort(key=lambda op: not isinstance(op, ops.Whole) or bool(op.stop))
        prune(body, (gradients[x] for x in self.wanted), replay.checks | emitter.checks)
        copy_inputs(self._nest(program))
        add_contributions(self._nest(program), emitter.updates)
        skip_hidden_tiles(program, emitter.sums)
        canonicalize(program, _ANY_CHIP)
        tidy(program)
        return replace(self._traced(program), doubts=())

    def _write(self, body: Block, sweep: Sweep, replay: Replay, deterministic: bool) -> Emitter:
        g, steps = self.graph, sweep.root.steps
        if sweep.refusals:
            raise sweep.refusals[0]
        self.tapes.inputs(writes_in(steps))  # It refuses what cannot be had again.
        tapes = {}
        for tape in self.tapes.replayed(writes_in(steps)):
            shape, is_partial = (
                [x.size for x in tape.dimensions],
                tape.value not in self.flat.totals,
            )
            tensor = g.temporary(tape.value.hint, tape.value.dtype, shape, zeroed=is_partial)
            tapes[tensor] = tape
        for tensor, tape in tapes.items():
            self._use(tape, tensor)

        totals = Totals(sweep.lin, self.footprints, self.storage)
        sums = {x: [y for y in writes_in(steps) if y.tensor is x] for x in sweep.empty}
        last = steps[-1] if steps and isinstance(steps[-1], list) else []
        for tensor, writes in sums.items():
            is_scattered = writes and {*writes} <= {*last} and totals.cover(writes) is None
            if is_scattered and (window := as_one_window(sweep.lin, self.footprints, writes)):
                last[:], sums[tensor] = [*(x for x in last if x not in writes), window], [window]
        covers = {x: totals.cover(y) if {*y} <= {*last} else None for x, y in sums.items()}
        if deterministic:
            for tensor, cover in covers.items():
                totals.start(tensor, sums.pop(tensor), cover)
            steps = totals.in_a_fixed_order(steps)
        planner = Planner(g, self.storage, rides=not deterministic)
        first = Planner(g, self.storage, rides=False).plan(replay.steps)
        planned = planner.plan(steps)
        riders = {write for nest in nests_in(planned) for write in nest.riders}
        for tensor, writes in sums.items():
            totals.start(tensor, writes, covers[tensor] if riders.isdisjoint(writes) else None)
        before, after = (planner.plan([y]) for y in (totals.before, totals.after))

        forward = self.program.body
        taken = {op.axis for op in forward.walk() if isinstance(op, ops.TileSize | ops.Whole)}
        emitter = Emitter(g, body, taken | {x for x in g.spans if g.spans[x].kind == "whole"})
        emitter.run(first)
        replay.redirect(
            {x: emitter.tensor(x) for x in (*replay.copies.values(), *replay.marks.values())}
        )
        for tensor, tape in tapes.items():
            record(forward, tape, emitter.tensor(tensor))
        body.ops += forward.ops
        emitter.run([*before, *planned, *after])
        return emitter

    def _declarations(self, gradients: Mapping[Value, Value]) -> list[Op]:
        declared = {op.axis for op in self.program.body.find(ops.Whole)}
        found: list[Op] = [
            ops.Whole(axis, int(constant_of(span.extent) or 0))
            for axis, span in self.graph.spans.items()
            if span.kind == "whole" and axis not in declared
        ]
        for tensor, gradient in gradients.items():
            found += (
                ops.SameSize(f"shape_{i}", tensor, i, gradient, i)
                for i in range(tensor.tensor.rank)
            )
        for op in found:
            op.location = self.program.location
        return found

    def _nest(self, program: Program) -> Nest:
        pins = self.forward.pins.items()
        return Nest(program, {Dimension(self.parameters[x], i): size for (x, i), size in pins})

    def _traced(self, program: Program) -> Traced:
        """Its `as_written` is still the forward kernel's."""
        return replace(self.forward, program=program, dependences=Dependences(self._nest(program)))


def _simplified(traced: Program) -> Program:
    """Its sizes stay symbolic, since those of its statistics must suit every call."""
    program = clone_program(traced)
    types = {x: x.tensor for x in program.body.arguments if isinstance(x.type, Tensor)}
    for value, kind in types.items():
        value.type = replace(kind, shape=(Fact(),) * kind.rank)
    passes.run(program, _ANY_CHIP, passes.PREPARE[:3])
    for value, kind in types.items():
        value.type = kind
    return program
