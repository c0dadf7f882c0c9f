"""`warploom view`: the pad's listings, diffs and resources in a terminal."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from warploom import elf
from warploom.cli import output
from warploom.cli.options import (
    DEFAULT_DTYPE,
    DEFAULT_TARGET,
    DTypeOption,
    JsonOption,
    ScheduleOption,
    ShapeOption,
    ViaOption,
    read_schedule,
)
from warploom.errors import ArgumentError, KernelError, Location
from warploom.files import read_text
from warploom.listing import Options
from warploom.pad import documents
from warploom.pad.build import Build
from warploom.pad.documents import Document, Shown, View
from warploom.pad.request import MAX_SOURCE_BYTES, Request, language_of
from warploom.toolchain.demangling import demangle, short_name
from warploom.user_code.inputs import read_shape

_SIGNS = {"added": ("+", "green"), "removed": ("-", "red"), "same": (" ", None)}


def command(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A .cu, .py, .ptx, .sass or .cubin file.")
    ],
    stage: Annotated[
        str, typer.Option(help="ptx, sass, amdgcn, stripped or a stage of IR; the last if none.")
    ] = "",
    target: Annotated[str, typer.Option(metavar="T", help="The chip.")] = DEFAULT_TARGET,
    kernel: Annotated[str, typer.Option(metavar="NAME", help="Show this kernel alone.")] = "",
    against: Annotated[Path | None, typer.Option(metavar="FILE", help="An older version.")] = None,
    clean: Annotated[bool, typer.Option("--clean/--raw", help="Tidy the compiler's text.")] = True,
    plain: Annotated[
        bool, typer.Option("--plain", help="Print the code alone, as copied.")
    ] = False,
    optimisation: Annotated[int, typer.Option("-O", metavar="LEVEL", help="From 0 to 3.")] = 3,
    fast_math: Annotated[bool, typer.Option("--fast-math", help="Approximate freely.")] = False,
    max_registers: Annotated[int, typer.Option(metavar="N", help="Cap each thread's.")] = 0,
    define: Annotated[list[str] | None, typer.Option("-D", metavar="NAME[=VALUE]")] = None,
    include: Annotated[list[str] | None, typer.Option("-I", metavar="DIR")] = None,
    instance: Annotated[list[str] | None, typer.Option(help="A template to instantiate.")] = None,
    compiler: Annotated[str, typer.Option(help="auto, nvrtc or nvcc.")] = "auto",
    threads: Annotated[int, typer.Option(min=1, help="A block's, for occupancy.")] = View.threads,
    shape: ShapeOption = "",
    dtype: DTypeOption = DEFAULT_DTYPE,
    schedule: ScheduleOption = None,
    via: ViaOption = "llvm",
    as_json: JsonOption = False,
) -> None:
    """Print a file's assembly with source lines and live registers, and each kernel's resources.

    It needs no GPU. With --against, it marks what changed, seeing through renumbered registers.
    """
    lists = tuple(define or ()), tuple(include or ()), tuple(instance or ())
    options = Options(target, optimisation, fast_math, max_registers, *lists, compiler)
    chosen = read_schedule(schedule)
    sizes = tuple(read_shape(shape).items())
    request = Request("cuda", options=options, kernel=kernel, sizes=sizes, dtype=dtype)
    request = replace(
        request, schedule=chosen.to_json() if chosen else "", through_mlir=via == "mlir"
    )
    build = _build(request, file, stage)
    stage = stage or build.translation.stages[-1]
    earlier = _build(request, against, stage) if against else None
    view = View(_symbol(build, kernel), clean, threads)
    listing = Shown(build, earlier, stage, view).document()
    resources = documents.resources(build, earlier, view)
    if as_json:
        notes = documents.diagnostics(build.diagnostics, build.request.file)
        heading = {"version": documents.FORMAT_VERSION, "compiler": build.translation.compiler}
        output.print_json(heading | listing | {"kernels": resources, "diagnostics": notes})
    elif plain:
        output.say("\n".join(row.get("copy", row["text"]) for row in listing["rows"]))
    else:
        _print_listing(listing)
        for entry in resources:
            _print_resources(entry, build.translation.compiler)


def _build(request: Request, path: Path, stage: str) -> Build:
    """Every diagnostic is printed, and the last error ends the command."""
    request = replace(request, language=language_of(path), path=path)
    if request.language == "cubin":
        request = replace(request, cubin=elf.read_bytes(path))
    else:
        request = replace(request, source=read_text(path, MAX_SOURCE_BYTES))
    build = Build.make(request, stage)
    found = [x._replace(file=str(path)) if x.file == request.file else x for x in build.diagnostics]
    errors = [each for each in found if each.severity == "error"]
    for each in found:
        if each not in errors[-1:]:
            print(each, file=sys.stderr)
    for last in errors[-1:]:
        source = request.source if last.file == str(path) else None
        place = Location(last.file, last.line, last.column or 1)
        raise KernelError(last.message, place, last.detail, source)
    return build


def _symbol(build: Build, name: str) -> str:
    """A kernel goes by its symbol, its whole signature, or its bare name."""
    if not name or name == build.translation.kernel:
        return ""
    symbols = build.symbols()
    for spelling in (str, demangle, short_name, lambda each: short_name(each).partition("<")[0]):
        if len(found := [each for each in symbols if spelling(each) == name]) == 1:
            return found[0]
    known = build.translation.kernels or map(demangle, symbols)
    raise ArgumentError(f"{name!r} does not name one kernel", hint=f"use {' or '.join(known)}")


def _print_listing(listing: Document) -> None:
    lines = ["  line live"]
    for row in listing["rows"]:
        sign, colour = _SIGNS[row.get("change", "same")]
        live = row.get("live", "")
        peak = "*" if live == listing["peak"] else " "
        address = f"{row['address']:04x}" if "address" in row and "/*" not in row["text"] else ""
        address = f"{address:4} " if listing["dialect"] == "sass" else ""
        text = f"{sign}{row.get('source', ''):>5} {live:>4}{peak} {address}{row['text']}".rstrip()
        lines.append(typer.style(text, fg=colour) if colour else text)
    typer.echo("\n".join(lines))


def _print_resources(entry: Document, compiler: str) -> None:
    output.say(f"\n{entry['name']}, by {compiler}")
    rows = []
    for name, figure in entry["figures"].items():
        if figure is not None:
            unit = {"registers": "", "scalar_registers": "", "occupancy": "%"}.get(name, " bytes")
            change = f"{change:+,}" if (change := entry["changes"].get(name)) else ""
            rows.append(["", name.replace("_", " "), f"{figure:,}{unit}", change])
    output.table(rows)
    if "occupancy" in entry:
        output.say(f"  with {entry['threads']} threads a block: {entry['occupancy']}")
