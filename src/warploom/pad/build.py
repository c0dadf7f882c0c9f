"""One request with all that has been made of it, and its listings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import TypeVar

from warploom import listing
from warploom.errors import ArgumentError, Location, ToolError
from warploom.listing import Diagnostic, Listing
from warploom.listing.declarations import Definition, definition_of, definitions
from warploom.listing.diagnostics import from_error
from warploom.listing.idle import idle_lines
from warploom.listing.model import Function
from warploom.listing.resources import Resources
from warploom.listing.stripping import Stripped
from warploom.pad import jobs
from warploom.pad.request import Assembly, Request, Translation

Part = TypeVar("Part", Function, Resources)


@dataclass(eq=False)
class Build:
    request: Request
    translation: Translation
    assembly: Assembly | None = None
    revision: int = 0
    """Which of the page's requests this answers."""
    _listings: dict[tuple[str, bool], Listing] = field(default_factory=dict)

    @classmethod
    def make(cls, request: Request, stage: str) -> Build:
        """Do in this process all that the resources and a stage, or the last one, need."""
        build = cls(request, jobs.translate(request))
        stages, texts = build.translation.stages, build.translation.texts
        if not stages:
            return build
        if (stage := stage or stages[-1]) not in stages:
            raise ArgumentError(f"there is no stage {stage!r}", hint=f"use {', '.join(stages)}")
        try:
            build.assembly = jobs.assemble(request, build.translation)
        except ToolError as error:
            build.assembly = Assembly(diagnostics=[from_error(error, request.file)])
        if stage == "sass" and build.assembly.cubin and not build.has(stage):
            texts[stage] = jobs.disassemble(build.translation, build.assembly)
        elif stage != "sass" and not build.has(stage):
            texts[stage] = jobs.stage_text(request, stage)
        return build

    @property
    def file(self) -> str:
        """What line information calls the source that listings are linked to."""
        named = self.translation.named
        is_beside = named and named.text is not None and not self.request.as_source
        return named.name if named and is_beside else self.request.file

    def focus(self, symbol: str) -> str:
        """The symbol to show when one is asked for. A compiled file was read for its own."""
        return self.translation.symbol or symbol

    @cached_property
    def stripped(self) -> Stripped:
        return Stripped(self.request.source, self.request.language)

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return self.translation.diagnostics + (self.assembly.diagnostics if self.assembly else [])

    @cached_property
    def _definitions(self) -> list[Definition]:
        return list(definitions(self.stripped.tokens)) if self.request.language == "cuda" else []

    def definition(self, symbol: str) -> Definition | None:
        return definition_of(symbol, self._definitions)

    def has(self, stage: str) -> bool:
        return stage == "stripped" or stage in self.translation.texts

    def text(self, stage: str) -> str:
        if stage == "stripped":
            return "".join(f"{line.text}\n" for line in self.listing(stage).lines)
        return self.translation.texts[stage]

    def symbols(self) -> list[str]:
        """What there is to pick from: the kernels, or without any the functions."""
        if self.request.language in ("python", "cubin") or self.request.origin:
            return []
        if self.has("ptx"):
            found = [(each.symbol, each.is_kernel) for each in self.listing("ptx").functions]
        elif self.translation.source_lines:  # The base of edited SASS may have more kernels.
            written = self.translation.source_lines
            found = [(x.symbol, x.is_kernel) for x in self.resources() if x.symbol in written]
        else:
            found = [(each.symbol, each.is_kernel) for each in self.resources()]
        kernels = [symbol for symbol, is_kernel in found if is_kernel]
        return kernels or [symbol for symbol, _ in found if symbol]

    def resources(self, symbol: str = "") -> list[Resources]:
        """Of one symbol; or, if it is not there, of every kernel."""
        known = self._in_order(self.assembly.resources if self.assembly else [])
        chosen = [each for each in known if each.symbol == symbol]
        return chosen or [each for each in known if each.is_kernel] or known

    def _in_order(self, parts: Sequence[Part]) -> list[Part]:
        """A Python kernel's launches as they run, each with its subroutines."""
        launches, rank, ranked = [*self.translation.launches], -1, []
        for part in parts:
            rank = launches.index(part.symbol) if part.symbol in launches else rank
            ranked.append((rank, part))
        return [part for _, part in sorted(ranked, key=itemgetter(0))]

    def listing(self, stage: str, clean: bool = True) -> Listing:
        if (stage, clean) not in self._listings:
            self._listings[stage, clean] = self._read(stage, clean)
        return self._listings[stage, clean]

    def idle_lines(self, stage: str, clean: bool) -> list[int]:
        """Source lines that have nothing in a stage, whichever kernel is shown."""
        if stage in ("stripped", self.request.language) or self.file != self.request.file:
            return []
        file, lines = self.request.file, self.listing(stage, clean).lines
        busy = {frame.line for line in lines for frame in line.frames if frame.file == file}
        return idle_lines(self.request.source, self.request.language, busy)

    def _read(self, stage: str, clean: bool) -> Listing:
        if stage == "stripped":
            return self.stripped.listing(self.request.file)
        text = self.translation.texts[stage]
        result = listing.read(stage, text, clean, self._parameter_names)
        result.functions = self._in_order(result.functions)
        if self.request.language == "ptx" and self.file == self.request.file:
            for line in result.lines:
                linked = line.opcode and line.ptx_line
                line.frames = (Location(self.request.file, line.ptx_line),) if linked else ()
        elif self.request.language == "sass":
            self._link_to_sass_source(result)
        elif stage == "ptx" and self.translation.compiler == "nvdisasm":
            # The PTX that a cubin carries has lost its `.loc`s, but the SASS knows both lines.
            frames = {line.ptx_line: line.frames for line in self.listing("sass").lines[::-1]}
            for line in result.lines:
                line.frames = frames.get(line.ptx_line, ()) if line.opcode else ()
        return result

    def _link_to_sass_source(self, result: Listing) -> None:
        """A subroutine follows its kernel, and its addresses go on from the kernel's."""
        numbers: list[int] = []
        for function in result.functions:
            numbers = self.translation.source_lines.get(function.symbol, numbers)
            for line in function.lines:
                place = len(numbers) if line.address is None else line.address // 16
                own = numbers[place : place + 1]
                line.frames, line.ptx_line = tuple(Location(self.request.file, x) for x in own), 0

    def _parameter_names(self, symbol: str) -> tuple[str, ...]:
        found = self.definition(symbol)
        return found.names if found else ()
