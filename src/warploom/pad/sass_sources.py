"""SASS as a source: a listing opened for editing, or a file for the assembler."""

from __future__ import annotations

from warploom import sass
from warploom.listing import Diagnostic
from warploom.listing.diagnostics import from_error
from warploom.listing.resources import read_resources
from warploom.pad.request import Assembly, Request, Translation


def editable(cubin: bytes) -> str:
    """Source that assembles to the same code, given the cubin as its base."""
    return sass.disassemble(cubin, embed=False)


def translate(request: Request) -> Translation:
    """Hazards are warnings."""
    base = request.cubin or None
    target = None if base else request.options.target
    try:
        built = sass.assemble(request.source, target, file=request.file, base=base)
    except sass.AssemblyError as error:
        return Translation("Assembler", [from_error(error, request.file)])
    warnings = [
        Diagnostic("warning", message, place.file, place.line, place.column)
        for message, place in built.warnings
    ]
    result = Translation("Assembler", warnings, ["sass"])
    result.assembly = Assembly(built.cubin, built.target, read_resources(built.cubin))
    result.source_lines = {kernel.name: kernel.lines for kernel in built.kernels}
    return result
