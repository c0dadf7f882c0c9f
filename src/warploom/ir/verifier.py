"""The rules of the IR. `docs/ir.md` lists them.

What one op takes and gives is declared by its class. This file holds what is true of all ops, of
types, and of where an op may stand.
"""

from __future__ import annotations

import re
from math import prod

from warploom.errors import IRError
from warploom.ir import ops
from warploom.ir.core import Block, Effect, Index, Op, Program, Value
from warploom.ir.declarations import KINDS, declaration, kind_noun
from warploom.ir.layout import Layout
from warploom.ir.limits import Limits, check_limits
from warploom.ir.parser import hint_of
from warploom.ir.tokens import ATOM
from warploom.ir.types import Axis, Shared, Tensor, Tile, Type

__all__ = ["Limits", "verify"]

_ATOM = re.compile(ATOM)
_AXIS = re.compile(rf"(?![-%0-9]){ATOM}")
_HOST_ONLY = (ops.Temporary, ops.TensorMap, ops.SameSize, ops.Report, ops.Message)
_LANE_COUNTS = (32, 64)
_SWIZZLES = (0, 32, 64, 128)


def verify(program: Program, limits: Limits | None = None) -> None:
    """Raise IRError at the first op that breaks a rule, or LimitError if it exceeds `limits`."""
    _Verifier(program, limits).run()


class _Verifier:
    def __init__(self, program: Program, limits: Limits | None) -> None:
        self.program, self.limits = program, limits
        self.defined: set[Value] = set()
        self.visible: set[Value] = set()
        self.launch: ops.Launch | None = None
        self.role_warps = 0
        """Those of a role that lays its tiles over warps of its own."""
        self.sound_types: set[Type] = set()
        """Those that have been checked within `launch`, or within such a role."""

    def run(self) -> None:
        body = self.program.body
        for value in body.arguments:
            if not (KINDS["tensor"](value.type) or KINDS["scalar"](value.type)):
                raise self.error(None, f"a parameter must be a tensor or a scalar: {_show(value)}")
        if body.yields:
            raise self.error(None, "its body must yield nothing")
        self.block(body, None)

    def error(self, op: Op | None, problem: str) -> IRError:
        if op is None:
            return IRError(f"kernel {self.program.name}: {problem}", self.program.location)
        name = op.function if isinstance(op, ops.Apply) else op.name
        return IRError(f"{name}: {problem}", op.location)

    def block(self, block: Block, owner: Op | None) -> None:
        for argument in block.arguments:
            self.define(argument, owner, made_by=None)
        self.visible.update(block.arguments)
        for op in block.ops:
            if isinstance(op, ops.Role) and not isinstance(owner, ops.Roles):
                raise self.error(op, "it must stand directly in `roles`")
            self.op(op)
        for value in block.yields:
            self.use(value, owner)
        self.visible.difference_update(block.arguments, *(op.results for op in block.ops))

    def op(self, op: Op) -> None:
        """Each step relies on those before it, so `check` sees only well-formed fields."""
        if problem := _field_problem(op) or _result_problem(op) or self.place_problem(op):
            raise self.error(op, problem)
        for value in op.operands:
            self.use(value, op)
        for value in op.results:
            self.define(value, op, made_by=op)
        if problem := _own_problem(op):
            raise self.error(op, problem)
        if self.limits:
            check_limits(op, self.limits)
        if isinstance(op, ops.Launch):
            self.launch, self.sound_types = op, set()
        if isinstance(op, ops.Role):
            self.role_warps, self.sound_types = op.warps, set()
        for block in op.blocks:
            if block.yields and op.returns is None:
                raise self.error(op, "its blocks must yield nothing")
            if isinstance(op, ops.If) and op.warps and block is op.then:
                self.on_some_warps(op)
            else:
                self.block(block, op)
        if isinstance(op, ops.Role):
            self.role_warps, self.sound_types = 0, set()
        if op is self.launch:
            self.launch, self.sound_types = None, set()
        self.visible.update(op.results)

    def on_some_warps(self, op: ops.If) -> None:
        launch = self.launch
        if not launch or self.program.level != "tiles" or not 0 < op.warps < launch.warps:
            raise self.error(op, "its warps must be only some of those of a tile-level launch")
        self.launch, self.sound_types = launch.narrowed(op), set()
        self.block(op.then, op)
        self.launch, self.sound_types = launch, set()

    def use(self, value: Value, user: Op | None) -> None:
        if value not in self.visible:
            seen = value in self.defined
            why = "is out of scope here" if seen else "is not defined before this use"
            raise self.error(user, f"{_show(value)} {why}")

    def define(self, value: Value, owner: Op | None, made_by: Op | None) -> None:
        if value in self.defined:
            raise self.error(owner, f"{_show(value)} is defined twice")
        if value.op is not made_by:
            raise self.error(owner, f"{_show(value)} says that another op defines it")
        if value.hint and not (_ATOM.fullmatch(value.hint) and hint_of(value.hint) == value.hint):
            raise self.error(owner, f"IR text cannot spell a value named {value.hint!r}")
        self.defined.add(value)
        if value.type not in self.sound_types:
            if problem := self.type_problem(value.type):
                raise self.error(owner, f"{value.type} {problem}")
            self.sound_types.add(value.type)

    def place_problem(self, op: Op) -> str | None:
        level = self.program.level
        if op.level not in (None, level):
            return f"it belongs to the level of {op.level}, but this program is of {level}"
        if isinstance(op, ops.Launch):
            return "launches cannot nest" if self.launch else None
        if isinstance(op, ops.For) and op.reverse and (self.launch or level == "threads"):
            return "the loops of a launch count upwards"
        waits = isinstance(op, ops.GridBarrier | ops.WaitFor)
        if waits and not (self.launch and self.launch.cooperative):
            return "it could deadlock outside a cooperative launch"
        if level == "tiles":
            return None
        if isinstance(op, ops.Collective) and not _suits_a_thread(op):
            return "a thread can only scan a sum forwards, or take a sum, a maximum or a minimum"
        if isinstance(op, _HOST_ONLY):
            return (
                "it runs on the host, so it must be outside every launch" if self.launch else None
            )
        on_host = op.level is None and op.effects == Effect.NONE
        if not self.launch and (not on_host or any(value.axes for value in op.results)):
            return "the host runs only scalar ops, so it must be inside a launch"
        return None

    def type_problem(self, type_: Type) -> str | None:
        match type_:
            case Tile():
                if list(type_.axes) != sorted(type_.axes):
                    return "must have its axes sorted by name"
                problem = self.axes_problem(type_.axes)
                if problem or not type_.layout:
                    return problem
                return self.layout_problem(type_, type_.layout)
            case Shared():
                if type_.swizzle not in _SWIZZLES or type_.slots < 1:
                    return "must have a swizzle of 0, 32, 64 or 128, and at least one slot"
                if type_.align < 1 or type_.align % 16:
                    return "must have an alignment that is a multiple of 16"
                last = type_.axes[-1].size if type_.axes and not type_.swizzle else 1
                if type_.blocks < 1 or last % type_.blocks:
                    return "must have no swizzle, and a last axis that its blocks divide"
                return self.axes_problem(type_.axes)
            case Tensor():
                return _tensor_problem(type_)
        return None

    def axes_problem(self, axes: tuple[Axis, ...]) -> str | None:
        if len({axis.name for axis in axes}) < len(axes):
            return "has an axis twice"
        for name, size in axes:
            if not _AXIS.fullmatch(name):
                return f"has an axis named {name!r}, which IR text cannot spell"
            if size < 0:
                return f"has a negative size along {name}"
            if size == 0 and (self.program.masked or self.program.level == "threads"):
                return f"needs a size along {name} at this stage"
        return None

    def layout_problem(self, tile: Tile, layout: Layout) -> str | None:
        if self.program.level == "threads":
            return "has a layout, but at the level of threads a tile is one thread's registers"
        if problem := _cover_problem(tile, layout):
            return problem
        owners = layout.lanes, layout.warps, layout.blocks
        lanes, warps, blocks = (prod(digit.size for digit in digits) for digits in owners)
        counts = (self.limits.lanes,) if self.limits else _LANE_COUNTS
        if lanes not in counts:
            return f"spans {lanes} lanes, but a warp has {' or '.join(map(str, counts))}"
        if self.role_warps and warps != self.role_warps:
            return f"spans {warps} warps, but its role has {self.role_warps}"
        if self.launch and not self.role_warps and warps != self.launch.warps:
            return f"spans {warps} warps, but the launch has {self.launch.warps}"
        if self.launch and blocks != (spread := (self.launch.spread or ("", 1))[1]):
            return f"spans {blocks} blocks, but the launch spreads its tiles over {spread}"
        return None


def _suits_a_thread(op: ops.Collective) -> bool:
    if isinstance(op, ops.Scan):
        return op.combiner == "add" and not op.reverse and not op.totals
    return isinstance(op.combiner, str)


def _field_problem(op: Op) -> str | None:
    for name, form in declaration(type(op)).fields:
        if not form.fits(item := getattr(op, name)):
            return f"{name} must be {form.noun}, not {_show(item)}"
    return None


def _result_problem(op: Op) -> str | None:
    if op.returns is None:
        return "it has no results" if op.results else None
    if op.returns == "many":
        return None
    if len(op.results) != 1:
        return f"it has one result, not {len(op.results)}"
    if not KINDS[op.returns](op.result.type):
        return f"its result must be {kind_noun(op.returns)}, not {op.result.type}"
    return None


def _own_problem(op: Op) -> str | None:
    """A `check` may index and assert freely: if that fails, the op is malformed."""
    try:
        return op.check()
    except (AssertionError, ArithmeticError, LookupError, ValueError):
        return "its operands, attributes and results do not fit together"


def _tensor_problem(tensor: Tensor) -> str | None:
    if len(tensor.shape) != len(tensor.strides):
        return "must have one stride for each dimension"
    if tensor.align < 1 or any(fact.divisor < 1 for fact in tensor.shape + tensor.strides):
        return "must have a positive alignment and positive divisors"
    if any(fact.value is not None and fact.value < 0 for fact in tensor.shape):
        return "has a negative size"
    return None


def _cover_problem(tile: Tile, layout: Layout) -> str | None:
    if not tile.axes:
        return "is a scalar, so it can have no layout"
    for digit in layout.digits:
        if digit.axis is not None and digit.axis not in tile.sizes:
            return f"has a layout along {digit.axis}, which is not one of its axes"
        if digit.size < 1 or (digit.stride < 1 if digit.axis else digit.stride != 0):
            return f"has the digit {digit}, whose size or stride is impossible"
    if layout != (canonical := Layout.of(layout.lanes, layout.warps, layout.blocks)):
        return f"must have its layout spelt {canonical}"
    for name, size in tile.axes:
        if not size or not layout.covers(name, size):
            return f"has a layout that does not cover each position along {name} exactly once"
    return None


def _show(item: object) -> str:
    match item:
        case Value():
            return f"%{item.hint}: {item.type}" if item.hint else f"a value of type {item.type}"
        case Index():
            return f"an index from {_show(item.origin)} with the steps {item.steps}"
        case tuple():
            return f"[{', '.join(map(_show, item))}]"
    return repr(item)
