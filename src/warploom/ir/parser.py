"""Programs from text: the inverse of the printer. `docs/ir.md` describes the format.

The parser knows no op by name. It fills in the fields that each op's class declares, and leaves
the rules that relate them to the verifier.
"""

from __future__ import annotations

import re
from difflib import get_close_matches
from typing import Any, get_args

from warploom.errors import UNKNOWN, IRError, Location
from warploom.ir import ops
from warploom.ir.arithmetic import FUNCTIONS
from warploom.ir.core import OPS, Block, Index, Level, Op, Program, Value
from warploom.ir.declarations import Field, declaration
from warploom.ir.printer import FORMAT_VERSION, KEYWORDS, WORD
from warploom.ir.tokens import END, Tokens
from warploom.ir.type_parser import read_type
from warploom.ir.types import Type
from warploom.ir.upgrade import Version1Tokens

MAX_CHARACTERS = 32 * 2**20
MAX_NESTING = 100
"""Of blocks, of lists, and of the calls in one location."""

_WORD = re.compile(WORD)
_FLOAT = re.compile(r"-?(inf|[0-9]+(\.[0-9]*)?(e[+-]?[0-9]+)?)")
_PLACE = re.compile(r"([0-9]{1,9}):([0-9]{1,9}):([0-9]{1,9}) *")


def parse(text: str, file: str = "<text>") -> Program:
    """The program that a text spells, not yet verified. `file` names the text in errors.

    An op that is written without a location gets its own place in the text.
    """
    if len(text) > MAX_CHARACTERS:
        raise IRError(f"{file} is longer than the limit of {MAX_CHARACTERS:,} characters")
    return _Parser(Tokens(text.removeprefix("\ufeff"), file)).program()


def hint_of(name: str) -> str:
    """The hint that a value's name stands for: `acc` for `acc.2`, and none for `17`."""
    stem, dot, count = name.rpartition(".")
    while dot and count.isdecimal():
        name = stem
        stem, dot, count = name.rpartition(".")
    return "" if name.isdecimal() else name


class _Parser:
    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        self.files: dict[int, str] = {}
        self.visible: dict[str, Value] = {}
        """In order of definition, so that leaving a block pops its values."""
        self.monoids: dict[object, ops.Monoid] = {}
        self.depth = 0
        # Most lines repeat the types and the location of an earlier one.
        self.known_types: dict[tuple[str, ...], tuple[Type, ...]] = {}
        self.known_places: dict[str, Location] = {}

    def program(self) -> Program:
        self.header()
        tokens = self.tokens
        while tokens.accept("monoid"):
            self.monoid()
            tokens.next_line()
        location = self.place()
        tokens.expect("kernel")
        name = tokens.string() if tokens.peek().startswith('"') else tokens.name("a kernel's name")
        level = next((level for level in get_args(Level) if tokens.accept(level)), None)
        if level is None:
            raise tokens.expected("'tiles' or 'threads'")
        masked = tokens.accept("masked")
        tokens.expect(END)
        body = self.block("body")
        if tokens.next_line():
            raise tokens.expected("nothing after the kernel")
        return Program(name, body, location, masked, level)

    def header(self) -> None:
        """The version and the table of files. It leaves the cursor on the line after them."""
        tokens = self.tokens
        tokens.next_line()
        if not tokens.accept("warploom-ir"):
            raise tokens.error("this is not IR text", f"it starts 'warploom-ir {FORMAT_VERSION}'")
        if (version := tokens.integer()) not in (1, FORMAT_VERSION):
            problem = f"this is format {version}, but this Warploom reads formats 1 and 2"
            raise tokens.error(problem, "compile the kernel again", position=1)
        tokens.expect(END)
        if version == 1:
            tokens = self.tokens = Version1Tokens(tokens)
        while tokens.next_line() and tokens.accept("file"):
            if (number := tokens.integer()) in self.files:
                raise tokens.error(f"file {number} is declared twice", position=1)
            self.files[number] = tokens.string()
            tokens.expect(END)

    def monoid(self) -> None:
        tokens = self.tokens
        name, identity = self.literal(), self.literal()
        if type(name) is not str or name in (*self.monoids, *get_args(ops.Combiner)):
            raise tokens.error("a monoid needs a name of its own", position=1)
        if type(identity) is not tuple or not all(type(x) in (int, float) for x in identity):
            raise tokens.error("a monoid's identity must be a list of numbers", position=2)
        tokens.expect(END)
        self.monoids[name] = ops.Monoid(name, identity, body := self.block("body"))
        for op in body.ops:
            op.location = UNKNOWN  # They stand wherever the monoid is used.

    def block(self, label: str) -> Block:
        tokens, outside = self.tokens, len(self.visible)
        tokens.next_line()
        if not tokens.accept(label):
            raise tokens.expected(f"the block '{label} {{'")
        opened = tokens.start()
        self.descend("blocks")
        block = Block(tokens.sequence(self.argument, ")") if tokens.accept("(") else ())
        tokens.expect("{")
        tokens.expect(END)
        while tokens.next_line() and tokens.items[0] not in ("yield", "}"):
            block.ops.append(self.op())
        if tokens.accept("yield"):
            block.yields = tokens.sequence(self.operand, END)
            tokens.next_line()
        if tokens.peek() == END:
            raise IRError("this block is never closed", opened, source=tokens.text)
        tokens.expect("}")
        tokens.expect(END)
        self.depth -= 1
        while len(self.visible) > outside:
            self.visible.popitem()
        return block

    def descend(self, what: str) -> None:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise self.tokens.error(f"{what} nest deeper than the limit of {MAX_NESTING}")

    def argument(self) -> Value:
        name = self.new_name()
        self.tokens.expect(":")
        value = self.visible[name] = Value(read_type(self.tokens), hint_of(name[1:]))
        return value

    def new_name(self) -> str:
        tokens = self.tokens
        name = tokens.peek()
        if len(name) < 2 or name[0] != "%":
            raise tokens.expected("a value such as %x")
        if name in self.visible:
            raise tokens.error(f"{name} is already defined")
        tokens.position += 1
        return name

    def operand(self) -> Value:
        tokens = self.tokens
        name = tokens.items[tokens.position]
        value = self.visible.get(name)
        if value is None:
            if name.startswith("%"):
                raise tokens.error(f"{name} is not defined here")
            raise tokens.expected("a value such as %x")
        tokens.position += 1
        return value

    def op(self) -> Op:
        tokens = self.tokens
        location = self.place()
        names = tokens.sequence(self.new_name, "=") if tokens.items[0].startswith("%") else ()
        if len(names) > 1 and len(set(names)) < len(names):
            raise tokens.error("two results have the same name", position=0)
        kind, given = self.call()
        types = self.result_types(len(names))
        for label in declaration(kind).blocks:
            given[label] = self.block(label)
        op = kind(**given)
        op.location = location
        if names:
            for name, result in zip(names, op.define(*types), strict=True):
                result.hint = hint_of(name[1:])
                self.visible[name] = result
        return op

    def call(self) -> tuple[type[Op], dict[str, Any]]:
        """An op's class, and its fields but for the blocks."""
        tokens = self.tokens
        name = tokens.peek()
        if name not in FUNCTIONS and name not in OPS:
            tokens.name("an op")
            similar = get_close_matches(name[:40], [*OPS, *FUNCTIONS], n=1)
            hint = f"did you mean {similar[0]}?" if similar else ""
            raise tokens.error(f"there is no op {name[:40]}", hint, tokens.position - 1)
        tokens.position += 1
        tokens.expect("(")
        if name in FUNCTIONS:
            return ops.Apply, {"function": name, "arguments": tokens.sequence(self.operand, ")")}
        kind, given = OPS[name], dict[str, Any]()
        tokens.sequence(lambda: self.field(kind, given), ")")
        for field in declaration(kind).positional:
            if field.name not in given:
                problem = f"{name} needs its {field.name}: {field.form.noun}"
                raise tokens.error(problem, position=tokens.position - 1)
        return kind, given

    def field(self, kind: type[Op], given: dict[str, Any]) -> None:
        tokens = self.tokens
        name, form = self.next_field(kind, given)
        start = tokens.position
        item = self.literal()
        item = self.monoids.get(item, item) if name == "combiner" else item
        given[name] = item = form.convert(item) if form.convert else item
        if not form.fits(item):
            raise tokens.error(f"{kind.name}: {name} must be {form.noun}", position=start)

    def next_field(self, kind: type[Op], given: dict[str, Any]) -> Field:
        """Required fields come first, by position, and the others follow by name."""
        tokens, declared = self.tokens, declaration(kind)
        if len(given) < len(declared.positional):
            return declared.positional[len(given)]
        name = tokens.peek()
        if name in declared.named and name not in given:
            tokens.position += 1
            tokens.expect("=")
            return declared.named[name]
        left = [f"{name}=" for name in declared.named if name not in given]
        raise tokens.expected(" or ".join([*left, "')'"]))

    def literal(self) -> object:
        tokens = self.tokens
        token = tokens.items[tokens.position]
        if token.startswith("%"):
            value = self.operand()
            return self.index(value) if tokens.items[tokens.position] == "+" else value
        if tokens.accept("["):
            self.descend("lists")
            items = tokens.sequence(self.literal, "]")
            self.depth -= 1
            return items
        if tokens.at_integer():
            return tokens.integer()
        if token.startswith('"'):
            return tokens.string()
        if _WORD.fullmatch(token):
            tokens.position += 1
            return KEYWORDS.get(token, token)
        if _FLOAT.fullmatch(token):
            tokens.position += 1
            return float(token)
        raise tokens.expected("a value, a number, a name or a list")

    def index(self, origin: Value) -> Index:
        tokens, steps = self.tokens, []
        while tokens.accept("+"):
            step = 1
            if tokens.at_integer():
                step = tokens.integer()
                tokens.expect("*")
            steps.append((tokens.name("an axis"), step))
        return Index(origin, tuple(steps))

    def result_types(self, count: int) -> tuple[Type, ...]:
        """The rest of an op's line."""
        tokens = self.tokens
        start = tokens.position
        spelling = tuple(tokens.items[start:])
        types = self.known_types.get(spelling)
        if types is None:
            if tokens.accept(":"):
                types = tokens.sequence(lambda: read_type(tokens), END)
            else:
                tokens.expect(":" if count else END)
                types = ()
            self.known_types[spelling] = types
        if len(types) != count:
            problem = f"the op names {count} results, but gives {len(types)} types"
            raise tokens.error(problem, position=start)
        return types

    def place(self) -> Location:
        """Take the location off the end of the line, or give the line's own."""
        items = self.tokens.items
        if len(items) < 3 or items[-2][0] != "@":
            return self.tokens.start()
        if items[-2] not in self.known_places:
            self.known_places[items[-2]] = self.calls(len(items) - 2)
        return self.known_places[items.pop(-2)]

    def calls(self, position: int) -> Location:
        """A place, followed by the places that it was called from."""
        tokens, location = self.tokens, None
        places = tokens.items[position].split("@")[1:]
        if len(places) > MAX_NESTING:
            raise tokens.error(f"calls nest deeper than the limit of {MAX_NESTING}", "", position)
        for place in reversed(places):
            match = _PLACE.fullmatch(place)
            file, line, column = map(int, match.groups()) if match else (0, 0, 0)
            if not line:
                hint = "write @file:line:column, where lines count from 1"
                raise tokens.error("this is not a location", hint, position)
            if file not in self.files:
                hint = f'put a line such as file {file} "kernel.py" before the kernel'
                raise tokens.error(f"file {file} is not declared", hint, position)
            location = Location(self.files[file], line, column, location)
        assert location
        return location
