"""Executes a kernel's statements, and inlines the helpers that it calls."""

from __future__ import annotations

import ast
import inspect
import operator
from collections import deque
from collections.abc import MutableMapping, MutableSequence, MutableSet, Sequence
from dataclasses import replace
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from warploom.errors import KernelError
from warploom.ir import DType
from warploom.ir.dtypes import bool_
from warploom.ir.ops.reports import ASSERTION
from warploom.language import control, effects, natives, reductions
from warploom.language.axes import RangeLoop, SpanLoop
from warploom.language.expressions import Evaluator
from warploom.language.iterators import drained
from warploom.language.objects import MISSING, is_users
from warploom.language.queues import DrainLoop, drain_loop
from warploom.language.reads import Reads
from warploom.language.reports import Text, report
from warploom.language.scopes import Helper, Scope
from warploom.language.snapshots import Slot, own_objects
from warploom.language.source import Definition, assigned_names, definition_of
from warploom.language.tensors import Tensor, note_update
from warploom.language.tiles import Axis, Tile, convert, describe
from warploom.language.tracer import Tracer, refuse

MAX_CALL_DEPTH = 32

_CHANGEABLE = (MutableSequence, MutableMapping, MutableSet, np.ndarray)
_IN_PLACE = {ast.Add: "iadd", ast.Sub: "isub", ast.Mult: "imul", ast.Div: "itruediv"}
_IN_PLACE |= {ast.FloorDiv: "ifloordiv", ast.Mod: "imod", ast.Pow: "ipow", ast.BitAnd: "iand"}
_IN_PLACE |= {ast.BitOr: "ior", ast.BitXor: "ixor", ast.LShift: "ilshift", ast.RShift: "irshift"}
_MUTATORS = {"append", "extend", "insert", "pop", "remove", "clear", "sort", "reverse"}
_MUTATORS |= {"update", "setdefault", "popitem", "add", "discard", "fill", "put"}
_MUTATORS |= {"appendleft", "extendleft", "popleft", "rotate", "__setitem__", "__delitem__"}
_LEAVE_EARLY = "put the rest of the body under an if, or use while with a condition"
_UNSUPPORTED: dict[type[ast.stmt], tuple[str, str]] = {
    ast.Break: ("break", _LEAVE_EARLY),
    ast.Continue: ("continue", _LEAVE_EARLY),
    ast.Import: ("import", "import at the top of the file"),
    ast.ImportFrom: ("import", "import at the top of the file"),
    ast.Global: ("global", "store results to a tensor"),
    ast.Nonlocal: ("nonlocal", "return the new value from the helper"),
    ast.ClassDef: ("class", "define it outside the kernel"),
    ast.Match: ("match", "use if and elif"),
    ast.Delete: ("del", "leave it out: a tile takes no room after its last use"),
}


class Returned(NamedTuple):
    value: object


class Interpreter(Evaluator):
    """Runs a kernel's source once, which leaves its IR in the tracer."""

    def __init__(self, tracer: Tracer, reads: Reads, scope: Scope) -> None:
        super().__init__(tracer, reads, scope)
        self.calls: list[int] = []
        """For each function that is running, how many regions were open when it was called."""

    def run(self, definition: Definition, scope: Scope) -> object:
        """A function's result. `scope` holds its arguments."""
        self.calls.append(len(self.tracer.regions))
        try:
            with self.entered(scope):
                if isinstance(definition, ast.Lambda):
                    return self.evaluate(definition.body)
                returned = self.execute(definition.body)
                return returned.value if returned else None
        finally:
            self.calls.pop()

    def execute(self, statements: Sequence[ast.stmt]) -> Returned | None:
        for statement in statements:
            with self.visiting(statement):
                returned = self._execute(statement)
            if returned:
                return returned
        return None

    def _execute(self, node: ast.stmt) -> Returned | None:
        match node:
            case ast.Expr(value):
                self.evaluate(value)
            case ast.Assign(targets, value):
                result = self.evaluate(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target, _, optional):
                if optional:
                    self.assign(target, self.evaluate(optional))
            case ast.AugAssign():
                self._update(node)
            case ast.If():
                return self._if(node)
            case ast.For():
                return self._for(node) or self.execute(node.orelse)
            case ast.While():
                self._while(node)
                return self.execute(node.orelse)
            case ast.Return(optional):
                return self._return(self.evaluate(optional) if optional else None)
            case ast.FunctionDef():
                self._bind(node.name, self.define(node))
            case ast.Assert(test, message):
                self._assert(test, message)
            case ast.Raise(exception):
                self._raise(exception)
            case ast.Pass():
                pass
            case _:
                keyword, hint = _UNSUPPORTED.get(type(node), (type(node).__name__.lower(), ""))
                refuse(f"a kernel cannot use `{keyword}`", hint)
        return None

    def assign(self, target: ast.expr, value: object) -> None:
        with self.visiting(target):
            match target:
                case ast.Name(name):
                    self._bind(name, value)
                case ast.Tuple(targets) | ast.List(targets):
                    self._unpack(targets, value)
                case ast.Subscript(container, key):
                    self._set_item(self.evaluate(container), self.evaluate(key), value)
                case _:
                    refuse("a kernel cannot assign to an attribute", "use a variable or a list")

    def _bind(self, name: str, value: object) -> None:
        self.scope.variables[name] = value
        _label(value, name)

    def _unpack(self, targets: Sequence[ast.expr], value: object) -> None:
        stars = [i for i, target in enumerate(targets) if isinstance(target, ast.Starred)]
        if isinstance(value, Tile):
            refuse(f"cannot unpack {value} into {len(targets)} names", "give one value for each")
        items = list(self.iterate(value))
        if len(items) < len(targets) - 1 if stars else len(items) != len(targets):
            refuse(f"cannot unpack {len(items)} values into {len(targets)} names")
        for first in stars:
            starred = slice(first, first + len(items) - len(targets) + 1)
            items[starred] = [items[starred]]
        for target, item in zip(targets, items, strict=True):
            self.assign(target.value if isinstance(target, ast.Starred) else target, item)

    def _set_item(self, container: Any, key: Any, value: Any) -> None:
        self._require_own(container)
        if not isinstance(container, Tensor | list | deque | dict):
            hint = "make a new tile with wl.where" if isinstance(container, Tile) else ""
            refuse(f"cannot assign to an item of {describe(container)}", hint)
        if isinstance(key, Tile) and not isinstance(container, Tensor):
            key._refuse_as_constant()
        if effects.is_plain(container):
            container[drained(key)] = value
        else:
            self.native(operator.setitem, container, key, value)

    def _require_own(self, container: object) -> None:
        """Refuse a change in place that would not reach all who hold the container."""
        if self.reads.is_outside(container):
            effects.refuse_change(container)
        aliases, scopes = self.tracer.aliases, [self.scope, *self.suspended]
        if aliases.concern(container) and aliases.has_twin(
            container, own_objects(scopes, self.reads)
        ):
            refuse(
                f"this {type(container).__name__} may be another variable's too, "
                "depending on a run-time loop or branch, so it cannot change in place",
                "give each variable a copy of its own, or build a new one",
            )

    def _update(self, node: ast.AugAssign) -> None:
        target = node.target
        if isinstance(target, ast.Subscript):
            container, key = self.evaluate(target.value), drained(self.evaluate(target.slice))
            old = self.item(container, key)
            self._set_item(container, key, self._updated(node.op, old, self.evaluate(node.value)))
            if isinstance(container, Tensor):
                note_update(old)
            return
        old, change = self.evaluate(target), self.evaluate(node.value)
        self.assign(target, self._updated(node.op, old, change))

    def _updated(self, op: ast.operator, old: Any, change: object) -> object:
        """`old op= change`, which changes a list, a set or an array in place."""
        method = f"__{_IN_PLACE.get(type(op))}__"
        is_array_with_tile = isinstance(old, np.ndarray) and isinstance(change, Tile)
        if not hasattr(type(old), method) or is_array_with_tile:
            return self.operate(op, old, change)
        self._require_own(old)
        if isinstance(old, list) and isinstance(op, ast.Add):
            old.extend(tuple(self.iterate(change)))
            return old
        return self.native(getattr(operator, method), old, change)

    def _if(self, node: ast.If) -> Returned | None:
        test = self.evaluate(node.test)
        self.at(node.test)
        if not isinstance(test, Tile):
            return self.execute(node.body if self.is_true(test) else node.orelse)
        condition = control.truth(test)
        self.at(node)
        arms = partial(self.execute, node.body), partial(self.execute, node.orelse)
        control.branch(condition, arms, self.snapshot())
        return None

    def _for(self, node: ast.For) -> Returned | None:
        loop = self.evaluate(node.iter)
        self.at(node.iter)
        if isinstance(loop, range | RangeLoop):
            control.range_loop(loop, self._body(node))
        elif isinstance(loop, SpanLoop):
            trace = control.serial_loop if loop.construct == "serial" else control.parallel_loop
            trace(loop, self._body(node))
        elif isinstance(loop, DrainLoop):
            drain_loop(loop, self._body(node), _first_name(node.target))
        else:
            for item in self.iterate(loop):
                self.assign(node.target, item)
                if returned := self.execute(node.body):
                    return returned
        return None

    def _while(self, node: ast.While) -> None:
        def test() -> object:
            before = self.snapshot()
            condition = self.evaluate(node.test)
            self.at(node.test)
            if before.changes():
                refuse("the condition of a while loop cannot assign", "assign in its body")
            return condition if isinstance(condition, Tile) else self.is_true(condition)

        control.while_loop(test, self._body(node))

    def _body(self, node: ast.For | ast.While) -> control.Body:
        def run(item: object) -> None:
            if isinstance(node, ast.For):
                takes_one = isinstance(node.target, ast.Tuple) and isinstance(item, Tile)
                self.assign(node.target, (item,) if takes_one else item)
            self.execute(node.body)

        assigned = [Slot(self.scope.variables, name) for name in sorted(assigned_names(node))]
        return control.Body(run, self.snapshot(), assigned)

    def _return(self, value: object) -> Returned:
        if len(self.tracer.regions) > self.calls[-1]:
            refuse(
                "return cannot stand in a run-time loop or branch",
                "assign the result to a variable, and return it at the end",
            )
        if len(self.calls) == 1 and value is not None:
            refuse("a kernel returns nothing", "store the result to a tensor parameter")
        return Returned(value)

    def _assert(self, test: ast.expr, message: ast.expr | None) -> None:
        holds = self.evaluate(test)
        if not isinstance(holds, Tile) and self.is_true(holds):
            return
        why = self.show(self.evaluate(message)) if message else ast.unparse(test)
        self.at(test)
        text = Text.of([ASSERTION, why])
        if not isinstance(holds, Tile) and not self._in_branch():
            refuse(text)
        if __debug__:
            truth = convert(holds if isinstance(holds, Tile) else False, bool_)
            report("error", text, self.tracer.builder.apply("not", truth))

    def _in_branch(self) -> bool:
        return any(region.construct == "if" for region in self.tracer.regions)

    def _raise(self, exception: ast.expr | None) -> NoReturn:
        if self._in_branch() or not exception:
            refuse("raise needs a compile-time condition", "use assert for one at run time")
        error = self.evaluate(exception)
        refuse(f"the kernel raised {getattr(error, '__name__', repr(error))}")

    def define(self, node: Definition) -> Any:
        if getattr(node, "decorator_list", None):
            refuse("a helper inside a kernel cannot have decorators", "define it outside")
        arguments, parameter = node.args, inspect.Parameter
        positional: list[tuple[str, Any]]
        positional = [(a.arg, parameter.POSITIONAL_ONLY) for a in arguments.posonlyargs]
        positional += [(a.arg, parameter.POSITIONAL_OR_KEYWORD) for a in arguments.args]
        defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
        rows: list[tuple[str, Any, ast.expr | None]]
        rows = [(*pair, default) for pair, default in zip(positional, defaults, strict=True)]
        if arguments.vararg:
            rows.append((arguments.vararg.arg, parameter.VAR_POSITIONAL, None))
        for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
            rows.append((argument.arg, parameter.KEYWORD_ONLY, default))
        if arguments.kwarg:
            rows.append((arguments.kwarg.arg, parameter.VAR_KEYWORD, None))
        parameters = [
            parameter(name, kind, default=self.evaluate(default) if default else parameter.empty)
            for name, kind, default in rows
        ]
        name = getattr(node, "name", "lambda")
        return Helper(name, node, inspect.Signature(parameters), self.scope, self._inline)

    def call(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if isinstance(function, Helper):
            return self._inline(function, arguments, keywords)
        if isinstance(function, FunctionType) and _is_helper(function):
            return self._inline(self._helper(function), arguments, keywords)
        if _is_backward(function):
            refuse(
                "a kernel cannot call a backward kernel that `grad` derives",
                "call that from Python, after this kernel",
            )
        if isinstance(function, MethodType) and _is_helper(function.__func__):
            return self.call(function.__func__, (function.__self__, *arguments), keywords)
        if isinstance(function, partial):
            inner, given, named = (
                self.attribute(function, x) for x in ("func", "args", "keywords")
            )
            for part in given, named:
                self.reads.whole(part)
            return self.call(inner, (*given, *arguments), named | keywords)
        if _is_kernel(function):
            return self.call(function.function, arguments, keywords)
        if not callable(function):
            hint = f"convert with .astype(wl.{function})" if isinstance(function, DType) else ""
            refuse(f"cannot call {describe(function)}", hint)
        if _is_helper(type(function).__call__):
            method = self.reads.attribute(self.reads.adopt(type(function)), "__call__")
            return self.call(method, (function, *arguments), keywords)
        if function is getattr and len(arguments) in (2, 3):
            value = self.find_attribute(*arguments[:2])
            if value is not MISSING or len(arguments) == 3:
                return arguments[2] if value is MISSING else value
        owner = getattr(function, "__self__", None)
        if isinstance(owner, _CHANGEABLE) and function.__name__ in _MUTATORS:
            self._require_own(owner)
        takes_a_combiner = function is reductions.reduce or function is reductions.scan
        if (
            takes_a_combiner
            and arguments
            and callable(own := arguments[0])
            and not _is_inlined(own)
        ):
            arguments = (lambda *pair: self.call(own, pair, {})), *arguments[1:]
        named = {name: self._inlinable(argument) for name, argument in keywords.items()}
        return natives.call(self.reads, function, tuple(map(self._inlinable, arguments)), named)

    def _inlinable(self, argument: Any) -> Any:
        """A helper that goes to `map` or `functools.reduce` is still inlined."""
        return self._helper(argument) if _is_helper(argument) else argument

    def _helper(self, function: FunctionType) -> Helper:
        try:
            source, definition = definition_of(function)
        except KernelError as error:
            refuse(error.message, error.hint)
        self.reads.attribute(self.reads.adopt(function), "__code__")
        for name in "__defaults__", "__kwdefaults__":
            if getattr(function, name):
                self.reads.whole(self.reads.attribute(function, name))
        signature = inspect.signature(function, follow_wrapped=False)
        return Helper(
            function.__name__, definition, signature, Scope(function, source), self._inline
        )

    def _inline(self, helper: Helper, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if len(self.calls) > MAX_CALL_DEPTH:
            refuse(
                f"helpers call each other more than {MAX_CALL_DEPTH} deep",
                "helpers are inlined, so recursion must end on a compile-time condition",
            )
        try:
            bound = helper.signature.bind(*arguments, **keywords)
        except TypeError as error:
            refuse(f"{helper.name}: {error}")
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            _label(value, name)
        scope = replace(
            helper.scope,
            parent=helper.scope,
            caller=self.tracer.builder.location,
            own_names=assigned_names(helper.definition),
            variables=dict(bound.arguments),
            is_comprehension=False,
        )
        return self.run(helper.definition, scope)


def _is_helper(function: object) -> bool:
    return isinstance(function, FunctionType) and is_users(function)


def _is_kernel(thing: object) -> bool:
    return type(thing).__module__.startswith("warploom.jit") and hasattr(thing, "function")


def _is_backward(function: Any) -> bool:
    """Whether it is `kernel.grad` or what that gives, whose `function` is the forward one."""
    if isinstance(function, MethodType):
        return _is_kernel(function.__self__) and function.__name__ == "grad"
    return _is_kernel(function) and function._origin is not None


def _is_inlined(function: object) -> bool:
    return isinstance(function, Helper) or _is_helper(function)


def _first_name(target: ast.expr) -> str:
    names = target.elts if isinstance(target, ast.Tuple) else []
    if len(names) != 2 or not isinstance(names[0], ast.Name):
        refuse("wl.drain gives an axis and its items", "write `for i, item in wl.drain(todo)`")
    return names[0].id


def _label(value: object, name: str) -> None:
    """Name what is still nameless after the variable that gets it."""
    for part in value if isinstance(value, tuple | list) else [value]:
        if isinstance(part, Axis):
            part._label(name)
        elif isinstance(part, Tile | Tensor):
            part._value.hint = part._value.hint or name
