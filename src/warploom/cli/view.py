"""`warploom view`: the pad's listings, diffs and resources in a terminal."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from warploom.cli import output
from warploom.cli.disasm import ListOption, list_kernels, note_the_rest
from warploom.cli.options import (
    DEFAULT_DTYPE,
    DEFAULT_TARGET,
    DTypeOption,
    GradOption,
    JsonOption,
    ScheduleOption,
    ShapeOption,
    ViaOption,
    read_schedule,
)
from warploom.errors import ArgumentError, KernelError, Location
from warploom.files import read_text
from warploom.listing import Diagnostic, Options
from warploom.listing.binaries import Binary
from warploom.pad import documents
from warploom.pad.build import Build
from warploom.pad.documents import Document, Shown, View
from warploom.pad.request import ALL_KERNELS, MAX_SOURCE_BYTES, Request, language_of
from warploom.toolchain.demangling import pick
from warploom.user_code.inputs import read_names, read_shape

_SIGNS = {"added": ("+", "green"), "removed": ("-", "red"), "same": (" ", None)}


def command(
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="A .cu, .py, .ptx or .sass file, or any compiled one."),
    ],
    stage: Annotated[
        str, typer.Option(help="ptx, sass, amdgcn, stripped or a stage of IR; the last if none.")
    ] = "",
    target: Annotated[
        str, typer.Option(metavar="T", help=f"The chip; else the file's own, or {DEFAULT_TARGET}.")
    ] = "",
    kernel: Annotated[str, typer.Option(metavar="NAME", help="Show this kernel alone.")] = "",
    list_only: ListOption = False,
    source: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What PTX or a binary was compiled from.")
    ] = None,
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
    grad: GradOption = "",
    via: ViaOption = "llvm",
    as_json: JsonOption = False,
) -> None:
    """Print a file's assembly with source lines and live registers, and each kernel's resources.

    It needs no GPU. With --against, it marks what changed, seeing through renumbered registers.
    """
    is_compiled = language_of(file) == "cubin"
    if list_only and not is_compiled:
        raise typer.BadParameter("--list is for compiled files")
    if grad and language_of(file) != "python":
        raise typer.BadParameter("--grad is for Python files")
    if list_only:
        return list_kernels(Binary.open(file), target, kernel, as_json)
    lists = tuple(define or ()), tuple(include or ()), tuple(instance or ())
    usual = DEFAULT_TARGET if is_compiled else target or DEFAULT_TARGET
    options = Options(usual, optimisation, fast_math, max_registers, *lists, compiler)
    chosen = read_schedule(schedule)
    sizes = tuple(read_shape(shape).items())
    request = Request("cuda", options=options, sizes=sizes, dtype=dtype, chip=target)
    request = replace(request, kernel=kernel or ALL_KERNELS * is_compiled, grad=read_names(grad))
    if source:
        request = replace(request, located=(("", read_text(source, MAX_SOURCE_BYTES)),))
    request = replace(
        request, schedule=chosen.to_json() if chosen else "", through_mlir=via == "mlir"
    )
    build = _build(request, file, stage)
    stage = stage or build.translation.stages[-1]
    if is_compiled and not kernel:
        note_the_rest(
            len(build.resources()), len(build.translation.kernels), build.translation.chip
        )
    earlier = _build(request, against, stage) if against else None
    view = View(_symbol(build, kernel), clean, threads)
    listing = Shown(build, earlier, stage, view).document()
    resources = documents.resources(build, earlier, view)
    if as_json:
        notes = documents.diagnostics(build.diagnostics, build.file)
        heading = {"version": documents.FORMAT_VERSION, "compiler": build.translation.compiler}
        heading["target"] = build.assembly and build.assembly.target
        output.print_json(heading | listing | {"kernels": resources, "diagnostics": notes})
    elif plain:
        output.say("\n".join(row.get("copy", row["text"]) for row in listing["rows"]))
    else:
        named = build.translation.named
        _print_listing(listing, named.text.split("\n") if named and named.text else [])
        for entry in resources:
            _print_resources(entry, build)
    return _fail_on_error(build, file)


def _build(request: Request, path: Path, stage: str) -> Build:
    """Every diagnostic is printed. The last error ends the command, once PTX has been shown."""
    request = replace(request, language=language_of(path), path=path)
    if request.language != "cubin":
        request = replace(request, source=read_text(path, MAX_SOURCE_BYTES))
    build = Build.make(request, stage)
    for each in _diagnostics(build, path):
        if each not in _errors(build, path)[-1:]:
            print(each, file=sys.stderr)
    if not (stage == "ptx" and build.has(stage)):
        _fail_on_error(build, path)
    return build


def _diagnostics(build: Build, path: Path) -> list[Diagnostic]:
    own = build.request.file
    return [x._replace(file=str(path)) if x.file == own else x for x in build.diagnostics]


def _errors(build: Build, path: Path) -> list[Diagnostic]:
    return [each for each in _diagnostics(build, path) if each.severity == "error"]


def _fail_on_error(build: Build, path: Path) -> None:
    for last in _errors(build, path)[-1:]:
        source = build.request.source if last.file == str(path) else None
        place = Location(last.file, last.line, last.column or 1)
        raise KernelError(last.message, place, last.detail, source)


def _symbol(build: Build, name: str) -> str:
    """Of a Python file or a compiled one, only the kernel that was named has been read."""
    if not name or name == build.translation.kernel or build.request.language == "cubin":
        return ""
    if kernels := build.translation.kernels:
        raise ArgumentError(f"{name!r} names no kernel", hint=f"use {' or '.join(kernels)}")
    return pick(name, build.symbols())


def _print_listing(listing: Document, source: list[str]) -> None:
    """Each line of a source that is not the input is printed before its first instruction."""
    lines, quoted = ["  line live"], set[int]()
    for row in listing["rows"]:
        if 0 < (number := row.get("source", 0)) <= len(source) and number not in quoted:
            quoted.add(number)
            quote = "".join(filter(str.isprintable, source[number - 1])).strip()
            lines.append(typer.style(f"{number:>6}       // {quote}", dim=True))
        sign, colour = _SIGNS[row.get("change", "same")]
        live = row.get("live", "")
        peak = "*" if live == listing["peak"] else " "
        address = f"{row['address']:04x}" if "address" in row and "/*" not in row["text"] else ""
        address = f"{address:4} " if listing["dialect"] == "sass" else ""
        text = f"{sign}{row.get('source', ''):>5} {live:>4}{peak} {address}{row['text']}".rstrip()
        lines.append(typer.style(text, fg=colour) if colour else text)
    typer.echo("\n".join(lines))


def _print_resources(entry: Document, build: Build) -> None:
    target = build.assembly and build.assembly.target
    output.say(f"\n{entry['name']}, for {target} by {build.translation.compiler}")
    rows = []
    for name, figure in entry["figures"].items():
        if figure is not None:
            unit = {"registers": "", "scalar_registers": "", "occupancy": "%"}.get(name, " bytes")
            change = f"{change:+,}" if (change := entry["changes"].get(name)) else ""
            rows.append(["", name.replace("_", " "), f"{figure:,}{unit}", change])
    output.table(rows)
    if "occupancy" in entry:
        output.say(f"  with {entry['threads']} threads a block: {entry['occupancy']}")
