"""Every stage of one compilation, as text."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from warploom import codegen, passes, toolchain
from warploom.errors import ArgumentError
from warploom.ir import Program, to_text
from warploom.ir.rewrite import clone_program
from warploom.jit.compiler import Code
from warploom.passes.context import Remark
from warploom.runtime.dynamo import untraced

TRACED = "tile-ir"


def _pass_names() -> list[str]:
    """A pass that runs again is `name-2`, `name-3` and so on."""
    names, runs = [], Counter[str]()
    for step in passes.PASSES:
        runs[step.name] += 1
        names.append(step.name if runs[step.name] == 1 else f"{step.name}-{runs[step.name]}")
    return names


class Stages(Mapping[str, str]):
    """In order: `source`, `tile-ir`, the IR after each pass, any MLIR stages, and `llvm`. Then
    come `ptx` and `sass`, or `amdgcn`.

    Compiling keeps none of the IR stages. The passes run again, as far as one is asked for.
    """

    def __init__(self, function: Callable[..., Any], traced: Program, code: Code) -> None:
        self._function, self._code = function, code
        self.ir_names = (TRACED, *_pass_names())
        """The stages that are Warploom's own IR."""
        self._built_names = codegen.stage_names(code.target, code.via)
        disassembly = ["sass"] if "ptx" in self._built_names else []
        self._names = ["source", *self.ir_names, *self._built_names, *disassembly]
        self._texts: dict[str, str] = {}
        self._done: dict[int, tuple[Program, list[Remark]]] = {0: (traced, [])}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __repr__(self) -> str:
        return f"Stages({', '.join(self)})"

    @untraced
    def __getitem__(self, name: str) -> str:
        if name not in self:
            raise KeyError(f"no stage {name!r}: there are {', '.join(self)}")
        if name not in self._texts:
            self._texts[name] = self._text(name)
        return self._texts[name]

    def _text(self, name: str) -> str:
        if name == "sass":
            return toolchain.disassemble(self._code.build().image)
        if name in self._built_names:
            return self._code.build().stages[name]
        if name != "source":
            return to_text(self.program(name))
        try:
            return inspect.getsource(self._function)
        except OSError:
            return f"# The source of {self._function.__name__} is in no file.\n"

    def program(self, name: str) -> Program:
        """An IR stage as a program, which must not be changed."""
        if name not in self.ir_names:
            hint = f"use one of {', '.join(self.ir_names)}"
            raise ArgumentError(f"{name!r} is no stage of the IR", hint=hint)
        return self._after(self.ir_names.index(name))[0]

    @property
    def pass_remarks(self) -> tuple[Remark, ...]:
        """What the passes remarked, in the order that they ran."""
        return tuple(self._after(len(passes.PASSES))[1])

    def _after(self, count: int) -> tuple[Program, list[Remark]]:
        """The program once so many passes have run, and their remarks."""
        if count not in self._done:
            before, earlier = self._after(count - 1)
            program, remarks = clone_program(before), earlier.copy()
            context = replace(self._code.context, on_remark=remarks.append)
            passes.run(program, context, passes.PASSES[count - 1 : count])
            self._done.setdefault(count, (program, remarks))
        return self._done[count]
