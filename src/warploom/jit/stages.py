"""Every stage of one compilation, as text."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from warploom import codegen, passes, toolchain
from warploom.errors import ArgumentError
from warploom.ir import Program, to_text
from warploom.ir.rewrite import clone_program

TRACED = "tile-ir"


def _pass_names() -> list[str]:
    """A pass that runs again is `name-2`, `name-3` and so on."""
    names, runs = [], Counter[str]()
    for step in passes.PASSES:
        runs[step.name] += 1
        names.append(step.name if runs[step.name] == 1 else f"{step.name}-{runs[step.name]}")
    return names


class Stages(Mapping[str, str]):
    """In order: `source`, `tile-ir`, the IR after each pass, `llvm`, `ptx` and `sass`.

    Compiling keeps none of the IR stages. The passes run again when the first is asked for.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        traced: Program,
        context: passes.Context,
        binary: codegen.Binary,
    ) -> None:
        self._function, self._traced, self._context = function, traced, context
        self._binary = binary
        self._ir_names = [TRACED, *_pass_names()]
        self._names = ["source", *self._ir_names, "llvm", "ptx", "sass"]
        self._texts = {"llvm": binary.llvm, "ptx": binary.ptx}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __repr__(self) -> str:
        return f"Stages({', '.join(self)})"

    def __getitem__(self, name: str) -> str:
        if name not in self:
            raise KeyError(f"no stage {name!r}: there are {', '.join(self)}")
        if name not in self._texts:
            self._texts[name] = self._text(name)
        return self._texts[name]

    def _text(self, name: str) -> str:
        if name == "sass":
            return toolchain.disassemble(self._binary.cubin)
        if name != "source":
            return to_text(self.program(name))
        try:
            return inspect.getsource(self._function)
        except OSError:
            return f"# The source of {self._function.__name__} is in no file.\n"

    def program(self, name: str) -> Program:
        """An IR stage as a program, which must not be changed."""
        if name not in self._ir_names:
            hint = f"use one of {', '.join(self._ir_names)}"
            raise ArgumentError(f"{name!r} is no stage of the IR", hint=hint)
        return self._traced if name == TRACED else self._programs[name]

    @cached_property
    def _programs(self) -> dict[str, Program]:
        copies: list[Program] = []
        passes.run(
            clone_program(self._traced),
            self._context,
            after=lambda _, program: copies.append(clone_program(program)),
        )
        return dict(zip(self._ir_names[1:], copies, strict=True))
