"""Evaluates expressions: at once where they are constant, and into IR where they are not."""

from __future__ import annotations

import ast
import inspect
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from io import IOBase
from types import ModuleType
from typing import Any, NoReturn

from warploom import hints
from warploom.errors import KernelError
from warploom.ir.dtypes import bool_
from warploom.language import control, effects, natives
from warploom.language.iterators import OneShot, drained, iterate, refuse_foreign
from warploom.language.objects import CODE, MISSING, is_atom, is_constant, is_users
from warploom.language.reads import Reads
from warploom.language.reports import Text
from warploom.language.scopes import Scope, nearest
from warploom.language.snapshots import Snapshot
from warploom.language.tensors import Tensor
from warploom.language.tiles import Tile, Unavailable, as_operand, axes_of, describe
from warploom.language.tracer import Tracer, refuse

MAX_NESTING = 200
"""Of statements and expressions within each other, through helpers too."""
MAX_STEPS = 200_000
"""Statements and expressions that one trace may visit."""

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_CONVERSIONS: dict[int, Callable[[Any], Any]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


class Evaluator(ABC):
    """The half of the interpreter that handles expressions."""

    def __init__(self, tracer: Tracer, reads: Reads, scope: Scope) -> None:
        self.tracer, self.reads, self.scope = tracer, reads, scope
        self.nesting = self.steps = 0
        self.suspended: list[Scope] = []
        """The scopes of the callers."""

    @abstractmethod
    def assign(self, target: ast.expr, value: object) -> None: ...

    @abstractmethod
    def call(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any: ...

    @abstractmethod
    def define(self, node: ast.Lambda) -> object: ...

    def at(self, node: ast.expr | ast.stmt) -> None:
        """New ops and errors belong to this node."""
        self.tracer.builder.location = self.scope.source.locate(node, self.scope.caller)

    @contextmanager
    def visiting(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        """Work on a node, then return to the location of the one that holds it."""
        outer = self.tracer.builder.location
        self.at(node)
        self.steps += 1
        if self.steps > MAX_STEPS:
            refuse(
                f"the kernel unrolls to more than {MAX_STEPS:,} statements and expressions",
                "turn a compile-time loop into range or wl.serial",
            )
        with self.deeper():
            yield
        self.tracer.builder.location = outer

    @contextmanager
    def deeper(self) -> Iterator[None]:
        if self.nesting >= MAX_NESTING:
            refuse(f"the code nests more than {MAX_NESTING} deep", "name some of its parts")
        self.nesting += 1
        try:
            yield
        finally:
            self.nesting -= 1

    @contextmanager
    def entered(self, scope: Scope) -> Iterator[None]:
        self.suspended.append(self.scope)
        self.scope = scope
        try:
            yield
        finally:
            self.scope = self.suspended.pop()

    def evaluate(self, node: ast.expr, *, whole: bool = True) -> Any:
        """A node's value. Without `whole`, the caller will read just one item of it."""
        with self.visiting(node):
            value = self._evaluate(node)
            if isinstance(value, Unavailable):
                value.refuse()
            if isinstance(value, Iterator) and not isinstance(value, OneShot | IOBase):
                refuse_foreign(value)
            if whole:
                self.reads.whole(value)
        return value

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.scope.lookup(name, self.reads)
            case ast.Attribute(owner, name):
                return self.attribute(self.evaluate(owner), name)
            case ast.Subscript(container, key):
                return self.item(self.evaluate(container, whole=False), self.evaluate(key))
            case ast.Call(function, arguments, keywords):
                named = [(keyword.arg, keyword.value) for keyword in keywords]
                callee, positional = self.evaluate(function), self._items(arguments)
                return self.call(callee, positional, self._keywords(named))
            case ast.BinOp(left, op, right):
                return self.operate(op, self.evaluate(left), self.evaluate(right))
            case ast.UnaryOp(ast.Not(), operand):
                return self._negation(self.evaluate(operand))
            case ast.UnaryOp(op, operand):
                return self.operate(op, self.evaluate(operand))
            case ast.Compare(left, comparisons, others):
                return self._chain(self.evaluate(left), comparisons, others)
            case ast.BoolOp(op, operands):
                return self._short_circuit(op, operands)
            case ast.IfExp(test, body, orelse):
                arms = partial(self.evaluate, body), partial(self.evaluate, orelse)
                return self._choose(self.evaluate(test), *arms)
            case ast.NamedExpr(target, value):
                result = self.evaluate(value)
                with self.entered(next(x for x in self.scope.chain() if not x.is_comprehension)):
                    self.assign(target, result)
                return result
            case ast.Lambda():
                return self.define(node)
        return self._display(node)

    def _display(self, node: ast.expr) -> Any:
        """A compile-time container or string."""
        match node:
            case ast.Tuple(items):
                return self._items(items)
            case ast.List(items):
                return list(self._items(items))
            case ast.Set(items):
                return set(self._items(items))
            case ast.Dict(keys, values):
                found: dict[object, object] = {}
                for key, value in zip(keys, values, strict=True):
                    found |= (
                        {self.evaluate(key): self.evaluate(value)}
                        if key
                        else self.native(dict, self.evaluate(value))
                    )
                return found
            case ast.Slice(lower, upper, step):
                return slice(*(part and self.evaluate(part) for part in (lower, upper, step)))
            case ast.ListComp(item, clauses):
                return [row[0] for row in self._comprehend(clauses, item)]
            case ast.GeneratorExp(item, clauses):
                return OneShot(row[0] for row in self._comprehend(clauses, item))
            case ast.SetComp(item, clauses):
                return {row[0] for row in self._comprehend(clauses, item)}
            case ast.DictComp(key, value, clauses):
                return {row[0]: row[1] for row in self._comprehend(clauses, key, value)}
            case ast.JoinedStr(parts):
                return Text.of(self._items(parts))
            case ast.FormattedValue(value, conversion, specification):
                thing = self.evaluate(value)
                if conversion in _CONVERSIONS and not isinstance(self.show(thing), Text):
                    thing = self.native(_CONVERSIONS[conversion], thing)
                return self.show(thing, self.evaluate(specification) if specification else "")
        place = self.tracer.builder.location
        raise KernelError("a kernel cannot yield or await", place, "return a tuple from a helper")

    def attribute(self, owner: object, name: str) -> Any:
        is_private = isinstance(owner, Tile | Tensor) and name.startswith("_")
        value = MISSING if is_private else self.find_attribute(owner, name)
        if value is MISSING:
            _refuse_attribute(owner, name)
        return value

    def find_attribute(self, owner: object, name: str) -> Any:
        """An attribute, or `MISSING`. The kernel's own objects have classes from outside."""
        if isinstance(owner, CODE) and is_users(owner):
            self.reads.adopt(owner)
        kind = type(owner)
        if self.reads.is_outside(owner) or is_atom(owner) or not is_users(kind):
            return self.reads.attribute(owner, name)
        if name not in getattr(owner, "__dict__", ()):
            member = self.reads.attribute(self.reads.adopt(kind), name)
            is_computed = inspect.isdatadescriptor(member) or isinstance(member, cached_property)
            if member is MISSING or is_computed:
                return effects.attribute(self.reads, owner, name)
        return getattr(owner, name, MISSING)

    def native(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What Python's syntax does to compile-time values, which may run the user's code."""
        if all(is_atom(argument) or isinstance(argument, Tile) for argument in arguments):
            return function(*arguments)
        return natives.call(self.reads, function, arguments, {})

    def show(self, thing: object, style: str = "") -> str:
        return natives.show(self.reads, thing, style)

    def is_true(self, value: object) -> bool:
        """The truth of a compile-time value."""
        if isinstance(value, Tensor):
            as_operand(value)
        return bool(self.native(bool, value))

    def iterate(self, sequence: object) -> OneShot:
        if isinstance(sequence, Iterable) and not effects.is_plain(sequence):
            sequence = self.native(iter, sequence)
        if self.reads.is_outside(sequence) and isinstance(sequence, Iterator):
            refuse_foreign(sequence)
        return iterate(sequence)

    def item(self, container: Any, key: Any) -> Any:
        if isinstance(container, Tile):
            refuse(
                f"{container} cannot be indexed",
                "tiles broadcast by axis; to pick elements, index the tensor again",
            )
        if isinstance(container, tuple | list | dict) and isinstance(key, Tile):
            key._refuse_as_constant()
        is_position = isinstance(container, tuple | list) and isinstance(key, int)
        if is_position and not -len(container) <= key < len(container):
            refuse(f"there is no item {key} in a sequence of {len(container)}")
        key = drained(key)
        if effects.is_plain(container) or (self.reads.is_outside(container) and is_constant(key)):
            return self.reads.item(container, key)
        return self.native(operator.getitem, container, key)

    def operate(self, op: ast.AST, *operands: Any) -> Any:
        match op:
            case ast.MatMult():
                refuse("@ does not say which axis to contract", "use wl.dot(a, b, axis)")
            case ast.Is() | ast.IsNot():
                return (operands[0] is operands[1]) == isinstance(op, ast.Is)
            case ast.In() | ast.NotIn():
                found = self._contains(*operands)
                return found if isinstance(op, ast.In) else self._negation(found)
        for operand in operands:
            if isinstance(operand, Tensor):
                as_operand(operand)
        return self.native(_OPERATORS[type(op)], *operands)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.scope, self.reads)

    def _contains(self, item: Any, container: Any) -> Any:
        if not isinstance(item, Tile) and isinstance(container, str | dict | set | range):
            return self.native(operator.contains, container, item)
        found: Any = False
        for candidate in self.iterate(container):
            found = found | self.native(operator.eq, item, candidate)
            if found is True and isinstance(container, OneShot):
                break
        return found

    def _negation(self, value: object) -> object:
        if not isinstance(value, Tile):
            return not self.is_true(value)
        return Tile(self.tracer.builder.apply("not", control.truth(value)), weak=True)

    def _choose(self, test: object, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        if not isinstance(test, Tile):
            return then() if self.is_true(test) else otherwise()
        condition = control.truth(test)
        return control.branch(condition, (then, otherwise), self.snapshot(), is_expression=True)

    def _short_circuit(self, op: ast.boolop, operands: Sequence[ast.expr]) -> Any:
        for count, operand in enumerate(operands, 1):
            first = self.evaluate(operand)
            if count == len(operands):
                return first
            if isinstance(first, Tile):
                break
            if self.is_true(first) != isinstance(op, ast.And):
                return first

        def rest() -> Any:
            with self.deeper():
                return self._short_circuit(op, operands[count:])

        is_bool = first.dtype == bool_
        if isinstance(op, ast.And):
            return self._choose(first, rest, lambda: False if is_bool else first)
        return self._choose(first, lambda: True if is_bool else first, rest)

    def _chain(
        self, left: Any, comparisons: Sequence[ast.cmpop], others: Sequence[ast.expr]
    ) -> Any:
        """`a < b < c`, which is element-wise on tiles."""
        right = self.evaluate(others[0])
        holds = self.operate(comparisons[0], left, right)
        if len(others) == 1:
            return holds

        def rest() -> Any:
            with self.deeper():
                return self._chain(right, comparisons[1:], others[1:])

        return holds & rest() if axes_of(holds) else self._choose(holds, rest, lambda: False)

    def _items(self, nodes: Sequence[ast.expr]) -> tuple[Any, ...]:
        items: list[object] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self.iterate(self.evaluate(node.value))
            else:
                items.append(self.evaluate(node))
        return tuple(items)

    def _keywords(self, named: Sequence[tuple[str | None, ast.expr]]) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        for name, node in named:
            more = {name: self.evaluate(node)} if name else self.native(dict, self.evaluate(node))
            for repeated in more.keys() & keywords.keys():
                refuse(f"the argument {repeated} is given twice")
            keywords |= more
        return keywords

    def _comprehend(
        self, clauses: Sequence[ast.comprehension], *outputs: ast.expr
    ) -> Iterator[tuple[Any, ...]]:
        """As in Python, only the first sequence is evaluated before a row is asked for."""
        scope = replace(
            self.scope,
            parent=self.scope,
            own_names=frozenset(),
            variables={},
            is_comprehension=True,
        )
        walks = [self.iterate(self.evaluate(clauses[0].iter))]

        def next_row() -> tuple[Any, ...] | None:
            with self.entered(scope):
                while walks:
                    clause = clauses[len(walks) - 1]
                    if (item := next(walks[-1], MISSING)) is MISSING:
                        walks.pop()
                        continue
                    self.assign(clause.target, item)
                    if not all(self.is_true(self.evaluate(test)) for test in clause.ifs):
                        continue
                    if len(walks) == len(clauses):
                        return self._items(outputs)
                    walks.append(self.iterate(self.evaluate(clauses[len(walks)].iter)))
            return None

        return iter(next_row, None)


def _refuse_attribute(owner: object, name: str) -> NoReturn:
    hint = nearest(name, (known for known in dir(owner) if not known.startswith("_")))
    wl = sys.modules["warploom"]
    if owner is wl:
        hint = hints.for_missing(name, wl.__all__)
    elif isinstance(owner, Tile):
        is_function = name in wl.__all__ and inspect.isfunction(getattr(wl, name))
        hint = f"use the function wl.{name}" if is_function else hints.equivalent(name) or hint
    elif isinstance(owner, Tensor) and hasattr(Tile, name):
        hint = "index it first, as in x[m, n]"
    subject = owner.__name__ if isinstance(owner, ModuleType) else describe(owner)
    refuse(f"{subject} has no attribute {name}", hint)
