"""A traced program as a loop nest: each value as a polynomial, and each access with its loops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from warploom.ir import Block, Index, Op, Program, Tensor, Value, ops
from warploom.ir.aliasing import read_only
from warploom.ir.dtypes import int64
from warploom.ir.rewrite import written_tensors
from warploom.language.meaning.polynomials import ONE, ZERO, Atom, Polynomial, Variable, Walk
from warploom.language.tracer import Dimension

Guard = tuple[Polynomial, bool]
"""A condition, and the value that it must have."""


@dataclass(eq=False)
class Site:
    """A load, store or atomic, and all that stands around it."""

    op: ops.Load | ops.Store | ops.Atomic
    order: int
    indices: tuple[Polynomial, ...]
    guards: frozenset[Guard]
    """The branches that it is in, and its mask."""
    loops: tuple[Variable, ...]
    axes: tuple[Variable, ...]
    region: Op
    """The outermost parallel loop around it, or else its statement beside the parallel loops."""

    @property
    def writes(self) -> bool:
        return not isinstance(self.op, ops.Load) and getattr(self.op, "function", "") != "load"

    @property
    def variables(self) -> tuple[Variable, ...]:
        """What tells the elements that it touches in a call apart, outermost first."""
        return (*self.loops, *(axis for axis in self.axes if axis.walk == "whole"))


class Nest:
    """A snapshot: build it again after changing the program. `pins` are taken for constants."""

    def __init__(self, program: Program, pins: Mapping[Dimension, int]) -> None:
        self.program, self.written = program, written_tensors(program.body)
        self.of: dict[Value, Polynomial] = {}
        """Values that are computed alike have equal polynomials."""
        self.axes: dict[str, Variable] = {}
        self.loops: dict[Op, tuple[Variable, ...]] = {}
        self.sites: dict[Op, Site] = {}
        self.parent: dict[Op, Block] = {}
        self.regions: defaultdict[Op, list[Site]] = defaultdict(list)
        self._atoms: dict[Hashable, Polynomial] = {}
        self._equal = _equal_sizes(program.body)
        self._pins = {self._equal.get(place, place): size for place, size in pins.items()}
        self._open: tuple[Variable, ...] = ()
        for value in program.body.arguments:
            if not isinstance(value.type, Tensor):
                self.of[value] = (
                    self.size(value, None) if value.dtype == int64 else self._any(value)
                )
        self._block(program.body, frozenset(), None)

    def size(self, value: Value, dimension: int | None) -> Polynomial:
        """A tensor's size or, with no dimension, an `int` parameter."""
        if isinstance(value.op, ops.Temporary) and dimension is not None:
            return self.of[value.op.shape[dimension]]
        place = Dimension(value, dimension)
        place = self._equal.get(place, place)
        if place in self._pins:
            return Polynomial.of(self._pins[place])
        detail, signed = (place.value.hint, place.number), dimension is not None
        return self._atom(place, function="size", detail=detail, known=True, nonnegative=signed)

    def _block(self, block: Block, guards: frozenset[Guard], region: Op | None) -> None:
        for op in block.ops:
            self.parent[op] = block
            on_host = not region and not isinstance(op, ops.Parallel) and _holds_parallel(op)
            inner = None if on_host else region or op
            match op:
                case ops.Whole():
                    stop = self.of[op.stop] if op.stop else Polynomial.of(op.extent)
                    self.axes[op.axis] = _variable("whole", op.axis, ZERO, stop)
                case ops.If():
                    for arm, wanted in (op.then, True), (op.otherwise, False):
                        self._block(arm, guards | {(self.of[op.condition], wanted)}, inner)
                case ops.For() | ops.While() | ops.Parallel():
                    with self._inside(op, on_host):
                        for body in op.blocks:
                            self.of |= {x: self._any(x) for x in body.arguments if x not in self.of}
                            self._block(body, guards, inner)
                case ops.Load() | ops.Store() | ops.Atomic():
                    self._note(op, guards, region or op)
            for result in op.results:
                if not isinstance(result.type, Tensor):
                    self.of[result] = self._result(op, result)

    @contextmanager
    def _inside(self, loop: ops.For | ops.While | ops.Parallel, on_host: bool) -> Iterator[None]:
        if isinstance(loop, ops.For):
            spans = [(loop.axis, loop.counter, loop.start, loop.stop, loop.step)]
        elif isinstance(loop, ops.Parallel):
            parts = loop.axes, loop.body.arguments, loop.starts, loop.stops, loop.steps
            spans = list(zip(*parts, strict=True))
        else:
            spans = []
        walks: tuple[Walk, Walk] = ("grid", "parallel")
        if not isinstance(loop, ops.Parallel):
            walks = ("range", "serial")
        made = [self._counter(walks[bool(axis)], axis, *rest) for axis, *rest in spans]
        uncounted = Polynomial.of(Atom(uses=frozenset(self._open)))
        self.loops[loop] = tuple(made or [_variable(walks[0], "", ZERO, uncounted)])
        for variable in self.loops[loop]:
            variable.on_host = on_host
        outer, self._open = self._open, self._open + self.loops[loop]
        yield
        self._open = outer

    def _counter(self, walk: Walk, axis: str | None, counter: Value, *bounds: Value) -> Variable:
        start, stop, step = (self.of[bound] for bound in bounds)
        variable = _variable(walk, axis or counter.hint, start, stop, ONE if axis else step)
        self.of[counter] = Polynomial.of(variable)
        if axis:
            # Tiles of one position are as good a tiling as any to show a parallel loop wrong.
            edge = Atom(
                function="edge",
                operands=(self.of[counter],),
                uses=variable.uses,
                known=variable.known and walk == "parallel",
                edges=frozenset([axis]),
                nonnegative=variable.nonnegative,
            )
            self.axes[axis], self.of[counter] = variable, Polynomial.of(edge)
            self._atoms["edge", axis] = self.of[counter]
            assert step.atom
            step.atom.known = walk == "parallel"
        return variable

    def _note(
        self, op: ops.Load | ops.Store | ops.Atomic, guards: frozenset[Guard], region: Op
    ) -> None:
        guards |= {(self.of[op.mask], True)} if op.mask else set()
        indices, axes = tuple(map(self._index, op.indices)), self._axes(op.tile.sizes)
        self.sites[op] = Site(op, len(self.sites), indices, guards, self._open, axes, region)
        self.regions[region].append(self.sites[op])

    def _axes(self, names: Mapping[str, int]) -> tuple[Variable, ...]:
        return tuple(self.axes[name] for name in names)

    def _index(self, index: Index) -> Polynomial:
        steps = (self._iota(axis) * Polynomial.of(step) for axis, step in index.steps)
        return sum(steps, self.of[index.origin])

    def _iota(self, axis: str) -> Polynomial:
        return Polynomial.of(self.axes[axis]) - self._atoms.get(("edge", axis), ZERO)

    def _result(self, op: Op, result: Value) -> Polynomial:
        match op:
            case ops.Constant(number) if result.dtype == int64:
                return Polynomial.of(int(number))
            case ops.Constant(number):
                key, dtype = (result.dtype, repr(number)), result.dtype
                return self._atom(key, function="constant", detail=number, dtype=dtype, known=True)
            case ops.Size(tensor, dimension):
                return self.size(tensor, dimension)
            case ops.TileSize(axis):
                edges = frozenset([axis])
                return self._atom(op, function="constant", detail=1, edges=edges, nonnegative=True)
            case ops.Iota() if result.dtype == int64:
                return self._iota(result.axes[0].name)
            case ops.Broadcast(tile):
                return self.of[tile]
            case ops.Apply(function, arguments):
                return self._apply(function, tuple(self.of[x] for x in arguments), result)
            case ops.Load() if read_only(op.tensor, self.written):
                parts = [*self.sites[op].indices, *(self.of[x] for x in (op.mask, op.fill) if x)]
                return self._atom((op.tensor, bool(op.mask), *parts), uses=_uses(parts))
        return self._any(result)

    def _apply(self, function: str, operands: tuple[Polynomial, ...], result: Value) -> Polynomial:
        if result.dtype == int64 and function in ("add", "sub", "mul", "neg"):
            exact: Polynomial = getattr(Polynomial, f"__{function}__")(*operands)
            if exact.is_small:
                return exact
        signs = [operand.at_least(0) for operand in operands]
        remainder = function == "mod" and result.dtype == int64 and signs[1]
        kept = {"max": any(signs), "min": all(signs), "floordiv": all(signs), "mod": remainder}
        return self._atom(
            (function, result.dtype, operands),
            function=function,
            operands=operands,
            dtype=result.dtype,
            uses=_uses(operands),
            known=all(operand.known for operand in operands),
            edges=frozenset().union(*(operand.edges for operand in operands)),
            nonnegative=kept.get(function, False),
            low=ZERO if remainder else None,
            high=operands[1] - ONE if remainder else None,
        )

    def _any(self, value: Value) -> Polynomial:
        """A value that may differ in each iteration, and at each position."""
        return Polynomial.of(Atom(uses=frozenset(self._open + self._axes(value.tile.sizes))))

    def _atom(self, key: Hashable, **fields: Any) -> Polynomial:
        if key not in self._atoms:
            self._atoms[key] = Polynomial.of(Atom(**fields))
        return self._atoms[key]


def _variable(
    walk: Walk, name: str, start: Polynomial, stop: Polynomial, step: Polynomial = ONE
) -> Variable:
    return Variable(walk=walk, name=name.rstrip("'"), start=start, stop=stop, step=step)


def _uses(parts: Sequence[Polynomial]) -> frozenset[Variable]:
    return frozenset().union(*(part.uses for part in parts))


def _holds_parallel(op: Op) -> bool:
    return any(isinstance(inner, ops.Parallel) for inner in op.walk())


def _equal_sizes(body: Block) -> dict[Dimension, Dimension]:
    """For each of the parameters' sizes that must equal others, the one that stands for all."""
    groups: dict[Dimension, list[Dimension]] = {}
    for op in body.find(ops.SameSize):
        pair = Dimension(op.source, op.source_dimension), Dimension(op.tensor, op.dimension)
        if not (op.source.op or op.tensor.op):
            joined = list(dict.fromkeys(x for place in pair for x in groups.get(place, [place])))
            groups |= dict.fromkeys(joined, joined)
    return {place: group[0] for place, group in groups.items()}
