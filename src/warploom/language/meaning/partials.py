"""Follows the values that depend on how an axis is tiled.

A reduction, scan or `dot` along a tiled axis covers one tile, and `.start` and `.stop` are one
tile's bounds. Each value that is computed from those is a `Partial`. `tiling` checks their uses.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from warploom.ir import Block, Op, Value, constant_of, ops
from warploom.ir.aliasing import read_only
from warploom.ir.rewrite import written_tensors
from warploom.language.meaning.nest import Nest
from warploom.language.meaning.polynomials import ONE, Polynomial

Form = Literal["add", "max", "min", "extreme", "none", "unknown"]
"""What combines all tiles' values into one that no tiling changes. An `extreme` is a function of a
maximum or a minimum, which one of the two may combine."""
Trait = Literal["reduced", "scanned", "edge", "carried", "open"]
"""What a value is made from. An `open` one may make up for the tiling, and is not checked."""
Element = tuple[Value, tuple[Polynomial, ...]]

_EXTREMES = ("max", "min", "extreme")
_COMPARISONS = ("lt", "le", "eq", "ne")


class Partial(NamedTuple):
    origin: Op
    """What first made it depend on the tiling."""
    form: Form
    traits: frozenset[Trait]

    @property
    def is_local(self) -> bool:
        """Whether it is made from this tile alone."""
        return self.traits.isdisjoint(("carried", "open"))


def _partial(origin: Op, form: Form, *traits: Trait) -> Partial:
    return Partial(origin, form, frozenset(traits))


def joined(parts: Iterable[Partial | None], form: Form = "unknown") -> Partial | None:
    if not (present := [part for part in parts if part]):
        return None
    traits: frozenset[Trait] = frozenset().union(*(part.traits for part in present))
    if "carried" in traits and not traits.isdisjoint(("scanned", "edge")):
        traits |= {"open"}  # What earlier tiles left, and a place within this one.
    if traits >= {"scanned", "edge"}:
        traits |= {"open"}  # The same, with the earlier tiles summed afresh.
    return Partial(present[0].origin, form, traits)


def is_zero(value: Value) -> bool:
    return constant_of(value) == 0


class Partials:
    """The partial values in one loop, along one of its axes."""

    def __init__(self, nest: Nest, loop: ops.For | ops.Parallel, axis: str) -> None:
        self.nest, self.loop, self.axis = nest, loop, axis
        self._position = Polynomial.of(nest.axes[axis])
        self._written = written_tensors(loop.body)
        self._stored: dict[Element, Partial | None] = {}
        self._found: dict[Value, Partial | None] = {}
        if isinstance(loop, ops.For):
            self._found |= dict.fromkeys(loop.carried, _partial(loop, "unknown", "carried"))
            bounds = [loop.counter, loop.step]
        else:
            number = loop.axes.index(axis)
            bounds = [loop.body.arguments[number], loop.steps[number]]
        self._found |= dict.fromkeys(bounds, _partial(loop, "unknown", "edge"))
        self._edge, self._settled = nest.of[bounds[0]], False
        while not self._settled:
            self._settled = True
            self._stored.clear()
            self._block(loop.body)

    def __getitem__(self, value: Value | None) -> Partial | None:
        return self._found.get(value) if value else None

    def has_edge(self, value: Value) -> bool:
        """Whether a value is made from a tile's bounds."""
        return bool((part := self[value]) and "edge" in part.traits)

    def of_indices(self, access: ops.Access) -> Partial | None:
        return joined(self[index.origin] for index in access.indices if not index.steps)

    def element(self, access: ops.Access) -> Element:
        return access.tensor, self.nest.sites[access].indices

    def _block(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, ops.If):
                # Its condition does not count: skipping a tile's work seldom changes the result.
                self._block(op.then)
                self._block(op.otherwise)
                arms = zip(op.then.yields, op.otherwise.yields, strict=True)
                self._found.update(zip(op.results, map(self._either, arms), strict=True))
            elif op.blocks:
                self._inner_loop(op)
            elif isinstance(op, ops.Store):
                self._stored[self.element(op)] = self[op.value]
            elif op.results:
                self._found |= dict.fromkeys(op.results, self._result(op))

    def _inner_loop(self, loop: Op) -> None:
        if not isinstance(loop, ops.For | ops.While):
            self._block(*loop.blocks)
            return
        names = [loop.carried] if isinstance(loop, ops.For) else [x.arguments for x in loop.blocks]
        first = names[0] and names[0][0] not in self._found
        for values in names if first else ():
            self._found.update(zip(values, (self[x] for x in loop.initial), strict=True))
        for block in loop.blocks:
            self._block(block)
        reach = None
        if isinstance(loop, ops.For) and (reach := joined([self[loop.start], self[loop.stop]])):
            reach = None if self._is_masked(loop) else reach
        for number, result in enumerate(loop.results):
            old = self[names[0][number]]
            new = self._either((loop.initial[number], loop.body.yields[number]))
            if old and new != old:
                new = joined([old, new], old.form if new and new.form == old.form else "unknown")
            self._settled &= new == old
            self._found |= {values[number]: new for values in names}
            self._found[result] = joined([new, reach]) if reach else new

    def _is_masked(self, loop: ops.For) -> bool:
        """Whether a loop that runs to this tile's edge may tell each position where to stop."""
        (counter,) = self.nest.loops[loop]
        for op in loop.body.walk():
            cuts = isinstance(op, ops.Load) or getattr(op, "function", "") in ("max", "min")
            for value in (x for x in op.results if cuts or not x.dtype.is_float):
                axes = value.tile.sizes
                along = loop.axis in axes if loop.axis else counter in self.nest.of[value].uses
                if along and self.axis in axes:
                    return True
        return False

    def _either(self, values: Iterable[Value]) -> Partial | None:
        parts = [self[value] for value in values if not is_zero(value)]
        forms = {part.form if part else "unknown" for part in parts}
        return joined(parts, forms.pop() if len(forms) == 1 else "unknown")

    def _result(self, op: Op) -> Partial | None:
        match op:
            case ops.Iota() if op.result.axes[0].name == self.axis:
                return _partial(op, "unknown", "edge")
            case ops.Broadcast(tile) | ops.Apply("cast", (tile,)):
                return self[tile]
            case ops.Apply():
                return self._applied(op)
            case ops.Reduce() | ops.Scan():
                return self._collected(op)
            case ops.Dot(a, b, axis):
                return self._reduced(
                    op, "add", joined([self[a], self[b]], self._scaled(a, b)), axis
                )
            case ops.Load() | ops.Atomic():
                return self._loaded(op)
            case ops.InlinePtx():
                return self[op.meaning]
            case ops.Sort() | ops.Take():
                return joined(self[value] for value in op.operands)
        return None

    def _collected(self, op: ops.Reduce | ops.Scan) -> Partial | None:
        parts = [self[value] for value in op.operands]
        if isinstance(op, ops.Scan) and op.axis == self.axis:
            return joined([_partial(op, "unknown", "scanned"), *parts])
        if op.kind:
            return self._reduced(op, op.kind, parts[0], op.axis)
        return joined(
            [_partial(op, "unknown", "reduced") if op.axis == self.axis else None, *parts]
        )

    def _loaded(self, op: ops.Load | ops.Atomic) -> Partial | None:
        others = (op.mask, op.fill) if isinstance(op, ops.Load) else (op.mask, op.value)
        found = joined([self.of_indices(op), *(self[value] for value in others)])
        if isinstance(op, ops.Load) and read_only(op.tensor, self._written):
            return found
        if isinstance(op, ops.Load) and self.element(op) in self._stored:
            return self._stored[self.element(op)]
        if self.axis in op.tile.sizes and not found:
            return None
        return _partial(op, "unknown", "carried", "open")

    def _reduced(
        self, op: Op, combiner: ops.Combiner, part: Partial | None, axis: str
    ) -> Partial | None:
        if axis != self.axis:
            kept = part and part.form in (combiner, "unknown")
            vague = part and part.form == "extreme" and combiner != "add"
            return joined([part], part.form if part and kept else "unknown" if vague else "none")
        own = _partial(op, combiner, "reduced")
        if part:
            plain = combiner == "add" and part.traits == {"reduced"}
            return joined([own, part], "none" if plain else "unknown")
        if isinstance(op, ops.Reduce) and (picked := self._picked(op.tile)):
            span, is_reversed = self.nest.axes[axis], getattr(self.loop, "reverse", False)
            if picked == (span.start if is_reversed else span.stop - ONE):
                return _partial(op, "unknown", "reduced", "open")  # The last tile has it.
            return own if combiner == "add" else own._replace(form="unknown")
        return own

    def _picked(self, tile: Value) -> Polynomial | None:
        """The one position that a tile keeps, if it is `where(axis == position, ...)`."""
        while isinstance(tile.op, ops.Apply) and tile.op.function == "cast":
            tile = tile.op.arguments[0]
        match tile.op:
            case ops.Apply("select", (Value(op=ops.Apply("eq", (a, b))), _, _)):
                sides = {self.nest.of[a], self.nest.of[b]}
                if self._position in sides:
                    return next(iter(sides - {self._position}), None)
        return None

    def _applied(self, op: ops.Apply) -> Partial | None:
        found, polynomial = joined(self[x] for x in op.arguments), self.nest.of[op.result]
        vanishes = op.function == "mul" and any(map(is_zero, op.arguments))
        if not found or vanishes or polynomial == self._position:
            return None
        if op.function in _COMPARISONS and "edge" in found.traits:
            return found._replace(traits=found.traits | {"open"})
        stop = (polynomial + self._edge).atom
        is_length = stop and stop.function == "min" and self.axis in stop.edges
        return found._replace(form="add" if is_length else self._form(op))

    def _form(self, op: ops.Apply) -> Form:
        function, values = op.function, op.arguments
        forms = [part.form for value in values if (part := self[value])]
        if function == "select":
            either = self._either(values[1:])
            return either.form if either and not self[values[0]] else "unknown"
        if function in ("mul", "neg") or (function == "div" and not self[values[1]]):
            return self._scaled(*values)
        if function in ("add", "sub") and set(forms) <= {"add", "none"}:
            terms = [value for value in values if not is_zero(value)]
            return "add" if forms == ["add"] * len(terms) else "none"
        if function in ("max", "min") and set(forms) == {function}:
            return forms[0]
        if len(forms) == 1 and forms[0] in _EXTREMES:
            return "extreme"
        bends = op.result.dtype.is_float and function not in ("max", "min", "mod")
        return "none" if bends and set(forms) <= {"add", "max", "min"} else "unknown"

    def _scaled(self, *factors: Value) -> Form:
        forms = [part.form for value in factors if (part := self[value])]
        if len(forms) == 1:
            return "extreme" if forms[0] in _EXTREMES else forms[0]
        return "none" if set(forms) == {"add"} else "unknown"
