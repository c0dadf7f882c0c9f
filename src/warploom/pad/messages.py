"""Reading what the page sends. Nothing in a message is taken on trust."""

from __future__ import annotations

import base64
import json
import re
from pathlib import Path
from typing import Any, TypeVar

from warploom.errors import ArgumentError
from warploom.listing import Options
from warploom.pad.documents import View
from warploom.pad.request import Request
from warploom.pad.running import Argument, Launch
from warploom.runtime.shaped import Size
from warploom.user_code.inputs import read_names, read_shape

MAX_MESSAGE_BYTES = 32 * 2**20

Item = TypeVar("Item")


class Message:
    """A JSON object. A field that is left out has the default that its reader gives."""

    def __init__(self, fields: object) -> None:
        if not isinstance(fields, dict):
            raise ArgumentError("a message must be a JSON object")
        self._fields: dict[str, Any] = fields

    @classmethod
    def parse(cls, text: str | bytes) -> Message:
        try:
            return cls(json.loads(text))
        except (ValueError, RecursionError):
            raise ArgumentError("a message must be JSON, a few levels deep") from None

    def get(self, name: str, default: Item) -> Item:
        value: Item = self._fields.get(name, default)
        if type(value) is not type(default):
            raise ArgumentError(f"{name} must be of type {type(default).__name__}")
        return value

    def count(self, name: str, default: int, least: int = 0) -> int:
        if not least <= (value := self.get(name, default)) < 2**31:
            raise ArgumentError(f"{name} cannot be {value}")
        return value

    def texts(self, name: str) -> tuple[str, ...]:
        items = self.get(name, list[Any]())
        if not all(isinstance(item, str) for item in items):
            raise ArgumentError(f"{name} must be a list of texts")
        return tuple(items)

    def data(self, name: str) -> bytes:
        try:
            return base64.b64decode(self.get(name, ""), validate=True)
        except ValueError:
            raise ArgumentError(f"{name} must be in base 64") from None

    def request(self, path: Path | None) -> Request:
        options = Options(
            self.get("target", Options.target),
            self.get("optimisation", Options.optimisation),
            self.get("fast_math", False),
            self.get("max_registers", 0),
            self.texts("defines"),
            self.texts("includes"),
            self.texts("instances"),
            self.get("compiler", Options.compiler),
        )
        return Request(
            self.get("language", ""),
            self.get("source", ""),
            self.data("cubin"),
            path,
            options,
            self.get("kernel", ""),
            tuple(read_shape(self.get("shape", "")).items()),
            self.get("dtype", Request.dtype),
            self.get("schedule", ""),
            self.get("through_mlir", False),
            self._origin(path),
            self.get("chip", ""),
            self._located(),
            self.get("as_source", False),
            read_names(self.get("grad", "")),
        )

    def view(self) -> View:
        threads, shared_bytes = (
            self.count("threads", View.threads, 1),
            self.count("shared_bytes", 0),
        )
        return View(self.get("symbol", ""), self.get("clean", True), threads, shared_bytes)

    def launch(self) -> Launch:
        arguments = (
            Argument(*(Message(item).get(field, "") for field in Argument._fields))
            for item in self.get("arguments", list[Any]())
        )
        shared_bytes = self.count("shared_bytes", 0)
        sizes = self._size("grid"), self._size("block")
        return Launch(*sizes, shared_bytes, tuple(arguments), self.get("detail", False))

    def _located(self) -> tuple[tuple[str, str], ...]:
        texts = self.get("located", dict[str, Any]())
        return tuple((name, Message(texts).get(name, "")) for name in texts)

    def _origin(self, path: Path | None) -> Request | None:
        fields = self.get("origin", dict[str, Any]())
        return Message(fields | {"origin": {}}).request(path) if fields else None

    def _size(self, name: str) -> Size:
        text = self.get(name, "1")
        if not re.fullmatch(r"\s*[1-9][0-9]{0,8}([\s,x]+[1-9][0-9]{0,8}){0,2}\s*", text):
            hint = "give up to three sizes, as in 16, 16"
            raise ArgumentError(f"cannot read {text[:40]!r} as a {name}", hint=hint)
        x, y, z, *_ = *map(int, re.findall("[0-9]+", text)), 1, 1
        return x, y, z
