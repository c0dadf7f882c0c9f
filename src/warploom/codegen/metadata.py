"""A module's metadata: source lines, and the notes that loops and loads carry."""

from __future__ import annotations

import re

from warploom.codegen.function import quoted
from warploom.errors import Location

LAST_COLUMN = 2**16 - 1


def file_name(path: str) -> str:
    """A path as a string literal that every later tool can read."""
    # ptxas cannot read a quotation mark even escaped, and crashes on a final separator.
    # LLVM's comments escape nothing, so a control character would break their line.
    return quoted(re.sub(r'["\x00-\x1f\x7f]|[/\\]$', "?", path or "<unknown>"))


class Metadata:
    """Numbered nodes. Locations belong to the kernel that was opened last."""

    def __init__(self, file: str) -> None:
        self._nodes: list[str] = []
        self._numbers: dict[str, str] = {}
        self._places: dict[Location, str] = {}
        self._kernel = ""
        self._unit = self._node(
            f"distinct !DICompileUnit(language: DW_LANG_Python, file: {self._file(file)}, "
            "isOptimized: true, emissionKind: DebugDirectivesOnly)"
        )
        self._version = self._node('!{i32 2, !"Debug Info Version", i32 3}')

    def open_kernel(self, name: str, location: Location) -> str:
        """What follows `!dbg` in the function's header."""
        self._kernel = self._subprogram(name, location.file, location.line)
        self._places = {}
        return self._kernel

    def location(self, location: Location) -> str:
        """The end of an instruction that came from this place, if the place is known."""
        return f", !dbg {self._place(location)}" if location.line else ""

    def loop(self) -> str:
        """The end of a loop's backward branch. Only our own pass unrolls, not LLVM or ptxas."""
        rolled = self._node('!{!"llvm.loop.unroll.disable"}')
        return f", !llvm.loop {self._node(f'distinct !{{!{len(self._nodes)}, {rolled}}}')}"

    def lines(self) -> list[str]:
        named = [f"!llvm.dbg.cu = !{{{self._unit}}}", f"!llvm.module.flags = !{{{self._version}}}"]
        return named + [f"!{number} = {node}" for number, node in enumerate(self._nodes)]

    def _node(self, text: str) -> str:
        if text not in self._numbers:
            self._numbers[text] = f"!{len(self._nodes)}"
            self._nodes.append(text)
        return self._numbers[text]

    def _file(self, path: str) -> str:
        return self._node(f'!DIFile(filename: {file_name(path)}, directory: "")')

    def _subprogram(self, name: str, file: str, line: int) -> str:
        return self._node(
            f'distinct !DISubprogram(name: "{name}", linkageName: "{name}", '
            f"file: {self._file(file)}, line: {line}, type: !DISubroutineType(types: !{{}}), "
            f"spFlags: DISPFlagDefinition, unit: {self._unit})"
        )

    def _place(self, location: Location) -> str:
        if location not in self._places:
            if location.caller and location.caller.line:
                helper = self._subprogram("inlined$helper", location.file, 0)
                scope = f"{helper}, inlinedAt: {self._place(location.caller)}"
            else:
                file = self._file(location.file)
                scope = self._node(
                    f"!DILexicalBlockFile(scope: {self._kernel}, file: {file}, discriminator: 0)"
                )
            line, column = location.line, min(location.column, LAST_COLUMN)
            node = f"!DILocation(line: {line}, column: {column}, scope: {scope})"
            self._places[location] = self._node(node)
        return self._places[location]
