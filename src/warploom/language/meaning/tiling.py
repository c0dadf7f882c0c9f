"""Refuses a result that depends on the tile size.

A value that covers one tile must be combined with the other tiles' before it is stored: by a
carried value, `+=` or an atomic, and with a function that suits it. Only what is shown to be wrong
is refused here. A combination that is not recognised, such as an online softmax, is left in doubt.
"""

from __future__ import annotations

from collections.abc import Callable

from warploom.errors import KernelError, Location
from warploom.ir import Block, Value, constant_of, ops
from warploom.ir.rewrite import Uses, users
from warploom.language.meaning.doubts import Doubt, doubt_of
from warploom.language.meaning.flow import unconverted
from warploom.language.meaning.nest import Nest
from warploom.language.meaning.partials import Element, Partial, Partials, is_zero, joined

_FAMILIES = {"add": "add", "sub": "add", "mul": "mul", "div": "mul", "max": "max", "min": "min"}
_NOUNS = {"add": "sum", "max": "maximum", "min": "minimum"}
_POSITIONS = {"argmax": "maximum", "argmin": "minimum"}
_CARRIES = {
    "add": "total += wl.sum(...)",
    "max": "top = wl.maximum(top, wl.max(...))",
    "min": "low = wl.minimum(low, wl.min(...))",
    "any": "before = combine(before, wl.reduce(...))",
}


def check_tiling(nest: Nest) -> list[Doubt]:
    uses, doubts = users(nest.program.body), []
    for loop in nest.loops:
        if isinstance(loop, ops.For | ops.Parallel):
            for axis in loop.axes if isinstance(loop, ops.Parallel) else [loop.axis]:
                if axis and not nest.axes[axis].is_single:
                    _Judge(partials := Partials(nest, loop, axis), uses).run()
                    doubts.append(doubt_of(partials, uses))
    return [doubt for doubt in doubts if doubt]


def _noun(op: ops.Reduce | ops.Scan | ops.Dot) -> str:
    if isinstance(op, ops.Dot):
        return "dot"
    if isinstance(op, ops.Scan):
        return "running sum" if op.kind == "add" else "scan"
    return (
        _NOUNS[op.kind] if op.kind else "position" if op.monoid.name in _POSITIONS else "reduction"
    )


class _Judge:
    def __init__(self, partials: Partials, uses: Uses) -> None:
        self.partials, self.uses, self.loop = partials, uses, partials.loop
        self.name = partials.nest.axes[partials.axis].name
        self.wrong: dict[Element, KernelError] = {}
        """The stores that are wrong unless a later statement stores to the same elements."""

    def run(self) -> None:
        self.block(self.loop.body, guarded=False)
        for error in self.wrong.values():
            raise error
        if isinstance(self.loop, ops.For):
            for each in zip(
                self.loop.carried, self.loop.body.yields, self.loop.results, strict=True
            ):
                self.carried(*each)

    def block(self, block: Block, guarded: bool) -> None:
        """`guarded` says that the tile decides whether or how often the block runs."""
        for op in block.ops:
            if isinstance(op, ops.Store):
                self.store(op, guarded)
            elif isinstance(op, ops.Atomic):
                self.atomic(op, guarded)
            elif isinstance(op, ops.Load) and op.tensor.op:
                self.wrong.pop(self.partials.element(op), None)  # A temporary, as scratch space.
            elif op.blocks:
                tests = op.test.yields if isinstance(op, ops.While) else ()
                bounds = [x for x in op.operands if x not in getattr(op, "initial", ())]
                steered = any(self.partials[x] for x in (*bounds, *tests))
                for inner in op.blocks:
                    self.block(inner, guarded or steered)

    def store(self, op: ops.Store, guarded: bool) -> None:
        partials, element = self.partials, self.partials.element(op)

        def is_old(value: Value) -> bool:
            return isinstance(value.op, ops.Load) and partials.element(value.op) == element

        self.wrong.pop(element, None)
        if partials.of_indices(op):
            self.placed(op, guarded)
        elif error := self.stored(op, op.value):
            self.wrong[element] = error
        elif partials.axis in op.tile.sizes:
            mask = partials[op.mask] if op.mask and partials.axis in op.mask.tile.sizes else None
            if mask and mask.is_local:
                raise self.depends("which elements this stores", mask, op.location)
        elif not guarded and not partials[op.mask]:
            self.combined(op.value, is_old, op.location)

    def atomic(self, op: ops.Atomic, guarded: bool) -> None:
        guarded = guarded or bool(self.partials[op.mask])
        if not op.value or op.function == "cas" or op.order != "relaxed" or self.uses[op.result]:
            return
        if self.partials.of_indices(op):
            self.placed(op, guarded)
        elif self.partials.axis in op.tile.sizes or op.function in ("store", "exchange"):
            if not guarded and (error := self.stored(op, op.value)):
                raise error
        elif op.function in _NOUNS and not guarded:
            self.terms(op.function, [op.value], op.location)

    def placed(self, op: ops.Access, guarded: bool) -> None:
        """A write whose indices move with the tile may give each tile a place of its own."""
        index = self.partials.of_indices(op)
        if index and index.is_local and "edge" not in index.traits and not guarded:
            raise self.depends("where this writes", index, op.location)

    def stored(self, op: ops.Access, value: Value) -> KernelError | None:
        part = self.partials[value]
        if not part or "open" in part.traits:
            return None
        if part.is_local:
            spread = self.partials.axis in op.tile.sizes
            return self.depends("what this stores", part, op.location, spread)
        if self.partials.axis not in op.tile.sizes:
            return None  # The last tile's store stands.
        if any(self.partials.has_edge(inner.start) for inner in self.loop.body.find(ops.For)):
            return None  # An inner loop may add this tile's own share, as in a chunked scan.
        return KernelError(
            f"what this stores depends on the tile size: it uses a value that is carried along "
            f"{self.name}, which has only seen the tiles so far",
            op.location,
            "finish the value in one wl.serial loop and store in a second; for a running sum, "
            "add wl.cumsum to the total before this tile; "
            f"for a recurrence, walk {self.name} with range",
        )

    def carried(self, old: Value, new: Value, result: Value) -> None:
        part, location = self.partials[new], (new.op or self.loop).location
        is_used = any(not isinstance(user, ops.Report) for user in self.uses[result])
        if part and part.is_local:
            # A maximum that the next tile reads may be a mere point of reference.
            if part.form == "add" if self.uses[old] else is_used:
                raise self.depends("this value, which each tile overwrites,", part, location)
        elif is_used:
            self.combined(new, lambda value: value is old, location)

    def combined(self, new: Value, is_old: Callable[[Value], bool], location: Location) -> None:
        """Check how a value is made from what it was after the tile before."""
        family, leaves = self.leaves(new)
        others = [leaf for leaf in leaves if not is_old(leaf)]
        if len(others) == len(leaves) - 1:
            self.terms(family, others, location)
        elif family == "add" and len(others) == len(leaves):
            running = [x for x in leaves if (part := self.partials[x]) and not part.is_local]
            if len(running) == 1 and self.leaves(running[0])[0] == "mul":
                self.combined(running[0], is_old, location)

    def leaves(self, value: Value) -> tuple[str, list[Value]]:
        """A value as one sum, product, maximum or minimum of others."""
        family = _FAMILIES.get(getattr(unconverted(value)[0].op, "function", ""), "")
        pending, seen, found = [value], set(), []
        while family and pending:
            value = unconverted(pending.pop())[0]
            part, function = self.partials[value], getattr(value.op, "function", "")
            splits = value.op and part and not part.is_local and _FAMILIES.get(function) == family
            if splits and value not in seen and isinstance(value.op, ops.Apply):
                pending += value.op.arguments
            else:
                found.append(value)
            seen.add(value)
        return family, found

    def terms(self, family: str, values: list[Value], location: Location) -> None:
        """Check what each tile contributes to a sum, a product, a maximum or a minimum."""
        neutral = 1 if family == "mul" else 0
        parts = [self.partials[x] for x in values if constant_of(x) != neutral]
        known = all(not part or (part.is_local and part.form != "unknown") for part in parts)
        if not known or (family == "mul" and (any(parts) or any(map(is_zero, values)))):
            return
        if family in ("add", "mul") and not all(parts):
            raise KernelError(
                f"this {'adds a term' if family == 'add' else 'applies a factor'} once for each "
                f"tile of {self.name}, so the result depends on the tile size",
                location,
                f"do it outside the loop over {self.name}, or once for each position, as in "
                f"{'term *' if family == 'add' else 'factor **'} "
                f"({self.name}.stop - {self.name}.start)",
            )
        suitable = ("add",) if family == "add" else (family, "extreme")
        if part := joined(part for part in parts if part and part.form not in suitable):
            raise KernelError(
                f"the {_NOUNS[family]} of this value over the tiles of {self.name} depends on the "
                f"tile size: it is made from {self.described(part, location)}",
                location,
                "add up sums, and take the maximum of maxima or the minimum of minima; "
                "apply anything else after the loop",
            )

    def depends(
        self, what: str, part: Partial, location: Location, spread: bool = False
    ) -> KernelError:
        """`spread` says that the value goes to each position of the tile."""
        message = f"{what} depends on the tile size: it uses {self.described(part, location)}"
        whole, origin = f"make {self.name} a wl.whole axis", part.origin
        combiner = origin.kind if isinstance(origin, ops.Collective) else "add"
        walk = f"{whole}, or walk it with wl.serial and"
        if not isinstance(origin, ops.Reduce | ops.Scan | ops.Dot):
            hint = f"use wl.index({self.name}), or loop over chunks of a fixed size with wl.grid"
        elif isinstance(origin, ops.Reduce) and origin.monoid.name in _POSITIONS:
            hint = f"{walk} carry the {_POSITIONS[origin.monoid.name]} and its position"
        elif _noun(origin) == "running sum":
            hint = f"{walk} add the sum of the tiles before"
        elif isinstance(origin, ops.Scan):
            hint = f"{walk} store combine(before, wl.scan(...)), with {_CARRIES['any']}"
        elif not combiner:
            hint = f"{walk} carry {_CARRIES['any']}"
        elif spread:
            hint = f"{whole}, or finish the {_NOUNS[combiner]} in a loop of its own first"
        elif isinstance(self.loop, ops.For):
            hint = f"carry it with {_CARRIES[combiner]}, and store it after the loop"
        else:
            combine = "t[...] += ..." if combiner == "add" else f"wl.atomic_{combiner}"
            hint = f"combine the tiles with {combine}, carry it along wl.serial, or {whole}"
        return KernelError(message, location, hint)

    def described(self, part: Partial, location: Location) -> str:
        origin = part.origin
        if not isinstance(origin, ops.Reduce | ops.Dot | ops.Scan):
            return f"the bounds of one tile of {self.name}"
        line = f", from line {origin.location.line}" * (origin.location.line != location.line)
        return f"a {_noun(origin)} over one tile of {self.name}{line}"
