"""All that there is to say of one compilation, at the user's lines and in their order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import get_args

from warploom.errors import Location
from warploom.explain.dots import declined_instructions, dot_remarks
from warploom.explain.transfers import shape_text, transfer_remarks
from warploom.ir import Op, Program, ops
from warploom.ir.rewrite import values_in
from warploom.passes.analysis.banks import shared_accesses
from warploom.passes.analysis.dense_rows import stacked_axes
from warploom.passes.analysis.loop_info import outer_loops
from warploom.passes.context import Remark, Topic
from warploom.targets import Target


def last_with(kind: type[Op], stages: Sequence[Program]) -> Program | None:
    """The last tile-level stage that has an op of some kind."""
    return next((x for x in reversed(stages) if x.level == "tiles" and x.body.find(kind)), None)


def stage_remarks(stages: Sequence[Program], target: Target) -> Iterator[Remark]:
    """What the compiler did, as the program after each pass shows it."""
    if tiled := last_with(ops.Parallel, stages):
        yield from _schedules(tiled)
    if converting := last_with(ops.Convert, stages):
        yield from _conversions(converting)
    if final := last_with(ops.Launch, stages):
        yield from transfer_remarks(final)
        yield from dot_remarks(final)
    # Only in the first stage with layouts does a dot have both its instruction and its loads.
    laid_out = (x for x in stages if any(dot.result.tile.layout for dot in x.body.find(ops.Dot)))
    if chosen := next(laid_out, None):
        yield from declined_instructions(chosen, target)
    yield from _banks(stages[-1], target)


def arrange(remarks: Iterable[Remark], file: str) -> tuple[Remark, ...]:
    """Each remark once, by line of the kernel's `file` and then by topic."""
    topics = get_args(Topic)

    def place(remark: Remark) -> tuple[bool, str, int, int]:
        location = remark.location
        return location.file != file, location.file, location.line, topics.index(remark.topic)

    return tuple(sorted(dict.fromkeys(_in_file(x, file) for x in remarks), key=place))


def _in_file(remark: Remark, file: str) -> Remark:
    """A remark on a helper from another file moves to the call, and names the helper's line."""
    inner, topic, text = remark
    place = inner
    while place.file != file and place.caller:
        place = place.caller
    if place is not inner:
        text += f" (in {Path(inner.file).name}:{inner.line})"
    return Remark(Location(place.file, place.line), topic, text)


def _schedules(program: Program) -> Iterator[Remark]:
    for loop in outer_loops(program):
        inner = {
            x for op in loop.body.find(ops.Window) for x in {*op.tile.axes} - {*op.result.axes}
        }
        inner |= stacked_axes(loop.body)
        axes = dict.fromkeys(
            x for value in values_in(loop.body) for x in value.axes if x not in inner
        )
        shown = ", ".join(f"{name}={size}" for name, size in axes)
        warps = f"{loop.warps} computing warp" + "s" * (loop.warps > 1)
        parts = [f"tiles of {shown}" if axes else "scalars only", warps]
        if runs := ", ".join(f"{axis}={run}" for axis, run in loop.register_tile):
            parts.append(f"register tiles of {runs}")
        parts += [f"up to {loop.teams} such teams"] * (loop.teams > 1)
        pairs = zip(loop.axes, loop.cluster, strict=False)
        parts += [f"clusters of {blocks} along {axis}" for axis, blocks in pairs if blocks > 1]
        if loop.spread:
            parts.append("{} is spread over a cluster of {}".format(*loop.spread))
        parts += ["persistent blocks"] * loop.persistent
        parts += ["tiles drawn from a counter"] * loop.dynamic
        parts += [f"stream-K along {loop.streamed}"] * bool(loop.streamed)
        parts += ["items taken from a queue"] * loop.every_block
        parts += ["in one cooperative launch with the other loops"] * loop.cooperative
        parts += [f"bands {loop.band} deep"] * (loop.band > 1)
        yield Remark(loop.location, "schedule", "; ".join(parts))


def _conversions(program: Program) -> Iterator[Remark]:
    for op in program.body.find(ops.Convert):
        before, after = op.tile.tile, op.result.tile
        what = f"a tile of {shape_text(before)}, {before.elements * before.dtype.bytes:,} bytes,"
        if before.layout == after.layout:
            yield Remark(op.location, "layout", f"{what} waits in shared memory")
        else:
            change = f"from {before.layout} to {after.layout}"
            yield Remark(op.location, "layout", f"{what} goes through shared memory, {change}")


def _banks(program: Program, target: Target) -> Iterator[Remark]:
    worst: dict[tuple[Location, str], int] = {}
    for op, ways in shared_accesses(program, target.lanes):
        key = op.location._replace(column=1), op.name
        worst[key] = max(worst.get(key, 1), ways)
    for (location, name), ways in worst.items():
        verdict = "no bank conflicts" if ways == 1 else f"{ways}-way bank conflicts"
        yield Remark(location, "banks", f"{name}: {verdict}")
