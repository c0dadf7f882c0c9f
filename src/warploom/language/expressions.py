"""Evaluates expressions: at once where they are constant, and into IR where they are not."""

from __future__ import annotations

import ast
import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

from warploom.errors import KernelError
from warploom.ir.dtypes import bool_
from warploom.language import control, operations
from warploom.language.natives import unrolled
from warploom.language.reads import MISSING, Reads
from warploom.language.reports import Text, shown
from warploom.language.scopes import Scope, Snapshot, nearest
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
        if self.nesting >= MAX_NESTING:
            refuse(f"the code nests more than {MAX_NESTING} deep", "name some of its parts")
        self.nesting += 1
        try:
            yield
        finally:
            self.nesting -= 1
        self.tracer.builder.location = outer

    @contextmanager
    def entered(self, scope: Scope) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = outer

    def evaluate(self, node: ast.expr, *, whole: bool = True) -> Any:
        """A node's value. Without `whole`, the caller will read just one item of it."""
        with self.visiting(node):
            value = self._evaluate(node)
            if isinstance(value, Unavailable):
                value.refuse()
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
                self.assign(target, result := self.evaluate(value))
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
                        {self.evaluate(key): self.evaluate(value)} if key else self.evaluate(value)
                    )
                return found
            case ast.Slice(lower, upper, step):
                return slice(*(part and self.evaluate(part) for part in (lower, upper, step)))
            case ast.ListComp(item, clauses):
                return [row[0] for row in self._comprehend(clauses, item)]
            case ast.GeneratorExp(item, clauses):
                return tuple(row[0] for row in self._comprehend(clauses, item))
            case ast.SetComp(item, clauses):
                return {row[0] for row in self._comprehend(clauses, item)}
            case ast.DictComp(key, value, clauses):
                return {row[0]: row[1] for row in self._comprehend(clauses, key, value)}
            case ast.JoinedStr(parts):
                return Text.of(self._items(parts))
            case ast.FormattedValue(value, conversion, specification):
                thing = self.evaluate(value)
                if conversion in _CONVERSIONS and not isinstance(shown(thing), Text):
                    thing = _CONVERSIONS[conversion](thing)
                return shown(thing, self.evaluate(specification) if specification else "")
        place = self.tracer.builder.location
        raise KernelError("a kernel cannot yield or await", place, "return a tuple from a helper")

    def attribute(self, owner: object, name: str) -> Any:
        is_traced = isinstance(owner, Tile | Tensor)
        value = MISSING if is_traced and name.startswith("_") else self.reads.attribute(owner, name)
        if value is MISSING:
            _refuse_attribute(owner, name)
        return value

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
        return self.reads.item(container, key)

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
        return _OPERATORS[type(op)](*operands)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.scope, self.reads)

    def _contains(self, item: Any, container: Any) -> Any:
        if not isinstance(item, Tile) and isinstance(container, str | dict | set | range):
            return item in container
        found: Any = False
        for candidate in unrolled(container):
            found = found | (item == candidate)
        return found

    def _negation(self, value: object) -> object:
        if not isinstance(value, Tile):
            return not value
        return Tile(self.tracer.builder.apply("not", control.truth(value)), weak=True)

    def _choose(self, test: object, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        if not isinstance(test, Tile):
            return then() if is_true(test) else otherwise()
        condition = control.truth(test)
        return control.branch(condition, (then, otherwise), self.snapshot(), is_expression=True)

    def _short_circuit(self, op: ast.boolop, operands: Sequence[ast.expr]) -> Any:
        first = self.evaluate(operands[0])
        if len(operands) == 1:
            return first
        rest = partial(self._short_circuit, op, operands[1:])
        is_bool = isinstance(first, Tile) and first.dtype == bool_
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
        rest = partial(self._chain, right, comparisons[1:], others[1:])
        return holds & rest() if axes_of(holds) else self._choose(holds, rest, lambda: False)

    def _items(self, nodes: Sequence[ast.expr]) -> tuple[Any, ...]:
        items: list[object] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += unrolled(self.evaluate(node.value))
            else:
                items.append(self.evaluate(node))
        return tuple(items)

    def _keywords(self, named: Sequence[tuple[str | None, ast.expr]]) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        for name, node in named:
            more = {name: self.evaluate(node)} if name else dict(self.evaluate(node))
            for repeated in more.keys() & keywords.keys():
                refuse(f"the argument {repeated} is given twice")
            keywords |= more
        return keywords

    def _comprehend(
        self, clauses: Sequence[ast.comprehension], *outputs: ast.expr
    ) -> list[tuple[Any, ...]]:
        rows = []

        def walk(clause: ast.comprehension, *inner: ast.comprehension) -> None:
            for item in unrolled(self.evaluate(clause.iter)):
                self.assign(clause.target, item)
                if not all(is_true(self.evaluate(test)) for test in clause.ifs):
                    continue
                if inner:
                    walk(*inner)
                else:
                    rows.append(self._items(outputs))

        with self.entered(
            replace(self.scope, parent=self.scope, own_names=frozenset(), variables={})
        ):
            walk(*clauses)
        return rows


def is_true(value: object) -> bool:
    """The truth of a compile-time value."""
    if isinstance(value, Tensor):
        as_operand(value)
    return bool(value)


def _refuse_attribute(owner: object, name: str) -> NoReturn:
    hint = nearest(name, (known for known in dir(owner) if not known.startswith("_")))
    if isinstance(owner, Tile) and inspect.isfunction(getattr(operations, name, None)):
        hint = f"use the function wl.{name}"
    elif isinstance(owner, Tile) and name in ("shape", "T", "transpose", "reshape"):
        hint = "a tile has named axes in no order; an axis has .start and .stop"
    elif isinstance(owner, Tensor) and hasattr(Tile, name):
        hint = "index it first, as in x[m, n]"
    subject = owner.__name__ if isinstance(owner, ModuleType) else describe(owner)
    refuse(f"{subject} has no attribute {name}", hint)
