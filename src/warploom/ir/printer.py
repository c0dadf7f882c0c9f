"""Programs as text. `docs/ir.md` describes the format."""

from __future__ import annotations

import json
import re
from collections import Counter
from dataclasses import MISSING, fields
from typing import Any, get_args

from warploom.errors import Location
from warploom.ir import ops
from warploom.ir.core import Block, Index, Op, Program, Value

FORMAT_VERSION = 2
WORD = r"[^\W\d][\w'/]*"
"""A string of this form is printed without quotes, unless it is one of `KEYWORDS`."""
KEYWORDS = {"true": True, "false": False, "none": None, "inf": float("inf"), "nan": float("nan")}


def to_text(program: Program) -> str:
    """The same program always gives the same text, and that text parses back to it."""
    return _Printer().program(program)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.uses: Counter[str] = Counter()
        self.files: dict[str, int] = {}
        self.lines: list[str] = []
        self.monoids: dict[ops.Monoid, str] = {}

    def program(self, program: Program) -> str:
        for op in program.body.walk():
            if isinstance(op, ops.Collective) and isinstance(op.combiner, ops.Monoid):
                self.monoid(op.combiner)
        flags = [self.literal(program.name), program.level] + ["masked"] * program.masked
        self.lines.append(f"kernel {' '.join(flags)}{self.place(program.location)}")
        self.block("body", program.body, "")
        header = [f"warploom-ir {FORMAT_VERSION}"]
        header += [f"file {number} {json.dumps(file)}" for file, number in self.files.items()]
        return "\n".join(header + self.lines) + "\n"

    def monoid(self, monoid: ops.Monoid) -> None:
        """Declare a combiner's region, under a name that no other has."""
        if monoid not in self.monoids:
            name = monoid.name
            while name in (*self.monoids.values(), *get_args(ops.Combiner)):
                name += "'"
            self.monoids[monoid] = name
            self.lines.append(f"monoid {self.literal(name)} {self.literal(monoid.identity)}")
            self.block("body", monoid.body, "")

    def block(self, label: str, block: Block, indent: str) -> None:
        arguments = ", ".join(f"{self.define(value)}: {value.type}" for value in block.arguments)
        self.lines.append(f"{indent}{label}{f'({arguments})' if arguments else ''} {{")
        for op in block.ops:
            self.op(op, indent + "  ")
        if block.yields:
            self.lines.append(f"{indent}  yield {', '.join(map(self.literal, block.yields))}")
        self.lines.append(f"{indent}}}")

    def op(self, op: Op, indent: str) -> None:
        call = self.call(op)
        if op.results:
            names = ", ".join(map(self.define, op.results))
            call = f"{names} = {call} : {', '.join(str(value.type) for value in op.results)}"
        self.lines.append(f"{indent}{call}{self.place(op.location)}")
        for name, block in zip(op.block_names, op.blocks, strict=True):
            self.block(name, block, indent)

    def call(self, op: Op) -> str:
        """Required fields go by position, and the others by name where they are not the default."""
        if isinstance(op, ops.Apply):
            return f"{op.function}({', '.join(map(self.literal, op.arguments))})"
        declared: Any = op
        parts = []
        for field in fields(declared):
            item = getattr(op, field.name)
            if isinstance(op, ops.Collective) and isinstance(item, tuple) and len(item) == 1:
                (item,) = item
            if field.default is MISSING and not isinstance(item, Block):
                parts.append(self.literal(item))
            elif field.default is not MISSING and item != field.default:
                parts.append(f"{field.name}={self.literal(item)}")
        return f"{op.name}({', '.join(parts)})"

    def literal(self, item: object) -> str:
        match item:
            case Value():
                return self.names.get(item, "%undefined")
            case Index(origin, steps):
                terms = [axis if step == 1 else f"{step}*{axis}" for axis, step in steps]
                return " + ".join([self.literal(origin), *terms])
            case ops.Monoid():
                return self.literal(self.monoids[item])
            case tuple():
                return f"[{', '.join(map(self.literal, item))}]"
            case str():
                bare = re.fullmatch(WORD, item) and item not in KEYWORDS
                return item if bare else json.dumps(item)
            case _:
                return repr(item).lower()

    def define(self, value: Value) -> str:
        count = self.uses[value.hint]
        self.uses[value.hint] += 1
        name = f"{value.hint}.{count}" if value.hint and count else value.hint or str(count)
        self.names[value] = f"%{name}"
        return self.names[value]

    def place(self, location: Location | None) -> str:
        """`@file:line:column`, followed by the places that it was called from."""
        text = ""
        while location and location.line:
            file = self.files.setdefault(location.file, len(self.files))
            text += f" @{file}:{location.line}:{location.column}"
            location = location.caller
        return text and f" {text}"
