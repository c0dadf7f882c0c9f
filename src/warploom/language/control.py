"""Run-time loops and branches: from Python's variables to the IR's carried values.

A loop's body is traced with a guess at what it carries. Each variable that turns out to change, or
to need a wider type, extends the guess, and the body is traced again until nothing does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from warploom import ir
from warploom.errors import KernelError
from warploom.ir import Block, Effect, Value, constant_of, ops
from warploom.ir.dtypes import bool_, int64
from warploom.language.axes import RangeLoop, SpanLoop
from warploom.language.extents import as_integer
from warploom.language.iterators import MAX_UNROLLED
from warploom.language.merging import Varying, flatten, instantiate, merge, types_of
from warploom.language.objects import MISSING
from warploom.language.snapshots import Slot, Snapshot, refuse_new_keys
from warploom.language.tiles import Axis, Tile, Unavailable, axes_of, convert, is_operand
from warploom.language.tracer import UNORDERED, Construct, active, refuse

Forms = dict[Slot, Any]


@dataclass
class Body:
    """The Python side of a loop."""

    run: Callable[[Any], None]
    """Traces one iteration, given what the loop assigns to its target."""
    before: Snapshot
    assigned: Sequence[Slot]
    """The variables that its text assigns."""


def truth(condition: Tile) -> Value:
    """A scalar as a bool."""
    if axes_of(condition):
        refuse(
            f"a condition must be a scalar, not {condition}",
            "choose by element with wl.where, combine masks with &, | and ~, or reduce the tile",
        )
    return convert(condition, bool_)


def branch(
    condition: Value,
    arms: Sequence[Callable[[], Any]],
    before: Snapshot,
    *,
    is_expression: bool = False,
) -> Any:
    """Trace both arms of an `if`, merge the variables that they set, and give their value."""
    tracer = active()
    place = f"the condition on line {tracer.builder.location.line}"
    outcome = Slot([None], 0)
    blocks, changes, new_keys = (Block(), Block()), [], []
    for block, arm in zip(blocks, arms, strict=True):
        with tracer.region("if", block):
            value = arm()
        changes.append(before.changes() | {outcome: value})
        new_keys.append(before.new_keys())
        before.restore()
    if new_keys[0] != new_keys[1]:
        refuse_new_keys()

    unchanged = {slot: slot.get() for slot in changes[0] | changes[1]}
    exits = [unchanged | changed for changed in changes]
    one_sided = Unavailable(f"is set on only one side of {place}", "give it a value before the if")
    forms: Forms = {}
    for slot in unchanged:
        first, second = (values[slot] for values in exits)
        is_one_sided = first is MISSING or second is MISSING
        forms[slot] = one_sided if is_one_sided else merge(first, second, place)
    for block, values in zip(blocks, exits, strict=True):
        with tracer.region("if", block):
            block.yields = _flattened(forms, values)

    if is_expression and all(map(_is_arithmetic, blocks[0].ops + blocks[1].ops)):
        tracer.builder.block.ops += blocks[0].ops + blocks[1].ops
        pairs = zip(blocks[0].yields, blocks[1].yields, strict=True)
        _assign(forms, [_select(condition, a, b) for a, b in pairs])
    else:
        _assign(forms, tracer.builder.emit(ops.If(condition, *blocks), *_types(forms)))
    return outcome.get()


def range_loop(loop: RangeLoop | range, body: Body) -> None:
    builder = active().builder
    start, stop, step = (
        as_integer(bound, "a bound of range") for bound in (loop.start, loop.stop, loop.step)
    )
    known_step = constant_of(step)
    if known_step == 0:
        refuse("the step of range cannot be 0")
    if known_step is not None and known_step > 0:
        _for(start, stop, step, "range", lambda counter: Tile(counter, weak=True), body)
        return

    def target(count: Value) -> Tile:
        return Tile(builder.add(start, builder.mul(count, step)), weak=True)

    trips = builder.apply("neg", builder.floordiv(builder.sub(start, stop), step))
    _for(builder.constant(0), trips, builder.constant(1), "range", target, body)


def serial_loop(loop: SpanLoop, body: Body) -> None:
    (span,) = loop.spans()
    size = tile_size()

    def target(counter: Value) -> Axis:
        return Axis(size, counter, span.stop, span.source)

    op = _for(span.start, span.stop, size.result, "serial", target, body)
    op.axis, op.reverse = size.axis, loop.reverse


def parallel_loop(loop: SpanLoop, body: Body) -> None:
    builder, spans = active().builder, loop.spans()
    _check_nesting(loop)
    sizes = [tile_size() for _ in loop.extents] if loop.construct == "parallel" else []
    steps = tuple(size.result for size in sizes) or (builder.constant(1),) * len(spans)

    def run(starts: Sequence[Value]) -> None:
        targets: list[Tile] = [Tile(start, weak=True) for start in starts]
        for number, size in enumerate(sizes):
            targets[number] = Axis(size, starts[number], spans[number].stop, spans[number].source)
        count = len(loop.extents)
        body.run(targets[0] if count == 1 else tuple(targets[:count]))

    block = unordered_body(loop.construct, len(spans), run, body)
    _check_writes(block)
    axes = tuple(size.axis for size in sizes) or (None,) * len(spans)
    starts, stops = tuple(span.start for span in spans), tuple(span.stop for span in spans)
    builder.emit(ops.Parallel(axes, starts, stops, steps, block))


def unordered_body(
    construct: Construct, counters: int, run: Callable[[Sequence[Value]], None], body: Body
) -> Block:
    """The block of a loop that blocks share. The variables that it sets are gone afterwards."""
    block, forms = _settle(construct, counters, run, body)
    _assign(forms, ())
    return block


def while_loop(test: Callable[[], object], body: Body) -> None:
    tracer = active()
    if _finishes_at_compile_time(test, body):
        return
    block, forms = _settle("while", 0, lambda _: body.run(None), body)
    initial = _flattened(forms, {slot: slot.get() for slot in forms})
    test_block = Block(tuple(map(Value, _types(forms))))
    with tracer.region("while", test_block):
        _assign(forms, test_block.arguments)
        condition = test()
        if not isinstance(condition, Tile):
            refuse("this loop never ends", "its condition must depend on something that it changes")
        test_block.yields = (truth(condition),)
    _assign(forms, tracer.builder.emit(ops.While(initial, test_block, block), *_types(forms)))


def _finishes_at_compile_time(test: Callable[[], object], body: Body) -> bool:
    """Run a `while` loop here and now, if it works on constants alone."""
    tracer = active()
    location = tracer.builder.location
    # If this fails, tracing the loop either succeeds or reports the failure.
    with suppress(Exception), tracer.discarded("while") as block:
        for _ in range(MAX_UNROLLED):
            condition = test()
            if isinstance(condition, Tile) or block.ops:
                break
            if not condition:
                return True
            body.run(None)
    body.before.restore()
    tracer.builder.location = location
    return False


def _for(
    start: Value,
    stop: Value,
    step: Value,
    construct: Construct,
    target: Callable[[Value], Tile],
    body: Body,
) -> ops.For:
    block, forms = _settle(construct, 1, lambda counters: body.run(target(*counters)), body)
    op = ops.For(start, stop, step, _flattened(forms, {slot: slot.get() for slot in forms}), block)
    _assign(forms, active().builder.emit(op, *_types(forms)))
    return op


def _settle(
    construct: Construct, counters: int, run: Callable[[Sequence[Value]], None], body: Body
) -> tuple[Block, Forms]:
    """A loop's block, and the form of each variable that it sets. They keep their old values."""
    tracer = active()
    location, declarations = tracer.builder.location, tracer.declarations
    is_parallel = construct in UNORDERED
    guesses = [] if is_parallel else [slot for slot in body.assigned if is_operand(slot.get())]
    forms: Forms = {}
    while True:
        tracer.declarations, tracer.builder.location = declarations.copy(), location
        types = [ir.Tile(int64)] * counters + _types(forms)
        block = Block(tuple(map(Value, types)))
        try:
            with tracer.region(construct, block):
                _assign(forms, block.arguments[counters:])
                run(block.arguments[:counters])
        except Exception:
            # The first values may be to blame, as in `1 / i` with `i = 0` still a constant.
            body.before.restore()
            constants = [slot for slot in guesses if slot not in forms]
            if all(isinstance(slot.get(), Tile) for slot in constants):
                raise
            forms |= {slot: Varying.of(slot.get()) for slot in constants}
            continue
        exits = {slot: slot.get() for slot in forms} | body.before.changes()
        if body.before.new_keys():
            refuse_new_keys()
        body.before.restore()
        fresh = [s for s in exits if s.get() is MISSING or isinstance(s.get(), Unavailable)]
        old = {slot: forms.get(slot, slot.get()) for slot in exits if slot not in fresh}
        new = {slot: _next_form(form, exits[slot], construct) for slot, form in old.items()}
        if all(new[slot] is form for slot, form in old.items()):
            with tracer.region(construct, block):
                block.yields = _flattened(forms, exits)
            return block, forms | dict.fromkeys(fresh, _confined(construct))
        forms |= {slot: form for slot, form in new.items() if form is not old[slot]}


def _next_form(form: Any, value: Any, construct: Construct) -> Any:
    merged = merge(form, value, f"the loop on line {active().builder.location.line}")
    return _confined(construct) if construct in UNORDERED and merged is not form else merged


def _confined(construct: Construct) -> Unavailable:
    """What is left of a variable that cannot leave an iteration."""
    line = active().builder.location.line
    if construct in UNORDERED:
        return Unavailable(
            f"is set in the parallel loop on line {line}, "
            "so it cannot be carried between iterations or out of the loop",
            "use a new name, accumulate in wl.serial or with wl.atomic_add, or store to a tensor",
        )
    return Unavailable(
        f"is set only inside the loop on line {line}",
        "give it a value before the loop to carry it out; an axis ends with its loop",
    )


def _check_nesting(loop: SpanLoop) -> None:
    regions = active().regions
    outer = [r.construct for r in regions if r.construct in (*UNORDERED, "serial")]
    if not outer:
        return
    if loop.construct != "parallel" or regions[-1].construct != "grid":
        hint = "give one loop several extents, or make the inner one wl.serial"
        if outer == ["grid"] and loop.construct == "parallel":
            refuse("wl.parallel must stand directly inside wl.grid", "move the rest inside it")
        if outer == ["serial"]:
            hint = "put the parallel loop outside, or repeat it with range"
        refuse(f"wl.{loop.construct} cannot stand inside wl.{outer[-1]}", hint)
    if any(isinstance(op, ops.Parallel) for op in regions[-1].block.ops):
        refuse("a wl.grid loop can hold only one wl.parallel loop", "write a second wl.grid loop")


def _check_writes(block: Block) -> None:
    """Every block of an inner parallel loop repeats the rest of the grid's body."""
    rest = [op for op in block.ops if not isinstance(op, ops.Parallel)]
    if len(rest) == len(block.ops):
        return
    for op in Block(ops=rest).walk():
        prints = isinstance(op, ops.Report) and op.kind == "print"
        if prints or (Effect.WRITE in op.effects and getattr(op, "function", None) != "load"):
            raise KernelError(
                "a wl.grid loop that holds a wl.parallel loop cannot write outside it",
                op.location,
                "move the write into the parallel loop, or into a loop of its own",
            )


def tile_size() -> ops.TileSize:
    """A step, which gets its axis's name when the loop's target is assigned."""
    op = ops.TileSize("")
    active().builder.value(op, ir.Tile(int64))
    return op


def _types(forms: Forms) -> list[ir.Tile]:
    return [type_ for form in forms.values() for type_ in types_of(form)]


def _flattened(forms: Forms, values: dict[Slot, Any]) -> tuple[Value, ...]:
    return tuple(part for slot, form in forms.items() for part in flatten(form, values[slot]))


def _assign(forms: Forms, values: Iterable[Value]) -> None:
    remaining = iter(values)
    for slot, form in forms.items():
        is_name = isinstance(slot.key, str) and slot.key.isidentifier()
        slot.set(instantiate(form, remaining, str(slot.key) if is_name else ""))


def _is_arithmetic(op: ir.Op) -> bool:
    return not op.blocks and op.effects == Effect.NONE


def _select(condition: Value, a: Value, b: Value) -> Value:
    builder = active().builder
    if a.dtype == bool_ and not a.axes:
        if constant_of(b) is False:
            return builder.apply("and", condition, a)
        if constant_of(a) is True:
            return builder.apply("or", condition, b)
    return builder.select(condition, a, b)
