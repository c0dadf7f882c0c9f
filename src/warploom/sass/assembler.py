"""Source to a cubin, for any target."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from warploom import elf
from warploom.errors import UNKNOWN, Location
from warploom.sass import fermi, modern
from warploom.sass.architectures import ARCHITECTURES, FERMI, INSTRUCTION_BYTES, check_target
from warploom.sass.cubin import build, edit
from warploom.sass.cubin.reader import TEXT, Cubin, target_of
from warploom.sass.encoding.codec import codec_for
from warploom.sass.errors import AssemblyError, Notice, Refusal
from warploom.sass.kernel import Kernel
from warploom.sass.source import parsers
from warploom.sass.source.expansion import Expander
from warploom.sass.source.program import DEFAULT_TARGET, Draft, Program

_COMPILER_BANK = re.compile(r"c\[0x[24]\]\[")


@dataclass(frozen=True)
class Assembly:
    cubin: bytes
    target: str
    kernels: tuple[Kernel, ...]
    """Those of the source."""
    warnings: tuple[Notice, ...]
    """Hazards, and what an edit had to leave out."""


def assemble(
    source: str,
    target: str | None = None,
    *,
    file: str = "<source>",
    base: bytes | None = None,
    bits: int | None = None,
    syntax: str = "asfermi",
    hazards: bool = True,
) -> Assembly:
    """Assemble source, or raise an `AssemblyError` at its first fault.

    `!Arch` and `!Machine` in the source override `target` and `bits`. `base` is a cubin whose
    kernels the source replaces, in place of a `!Cubin` block. `syntax` is the first master parser.
    """
    if base is not None:
        target = target or Cubin(base).architecture.name
    program = Program(target and check_target(target), bits)
    try:
        with _pointing_into(source):
            return _assemble(program, source, file, syntax, base, hazards)
    except AssemblyError:
        if target is None and program.chosen_target in (None, *FERMI):
            with suppress(AssemblyError):
                built = assemble(source, FERMI[0], file=file, bits=bits, syntax=syntax)
                why = f"this is not code for {DEFAULT_TARGET}, so it was taken as {built.target}'s"
                return replace(built, warnings=(Notice(why, UNKNOWN), *built.warnings))
        raise


def patch(
    cubin: bytes, section: str, offset: int, source: str, *, file: str = "<source>"
) -> Assembly:
    """Overwrite code from an offset of a section, and change no other byte of the file.

    The source has no `!Kernel`. Its branch targets count from the start of the patch.
    """
    parsed = elf.read(cubin)
    target = target_of(parsed)
    target = target if target in FERMI else Cubin(cubin).architecture.name
    old, step = parsed.section(section), fermi.WORD_BYTES if target in FERMI else INSTRUCTION_BYTES
    if not section.startswith(TEXT) or offset < 0 or offset % step:
        raise AssemblyError(f"a patch starts at a multiple of {step} in a {TEXT}NAME section")
    draft = Draft(Kernel(section.removeprefix(TEXT)), Location(file, 1))
    program, warnings = Program(target, parsed.bits, draft), []
    with _pointing_into(source):
        for each in _drafts(program, source, file, "asfermi"):
            warnings += _assemble_kernel(program, each, hazards=True, whole=False)
    code = draft.kernel.code
    if program.target != target and not (program.is_fermi and target in FERMI):
        raise AssemblyError(f"the source is for {program.target}, but the cubin is for {target}")
    if offset + len(code) > old.size:
        raise AssemblyError(
            f"{len(code)} bytes from {offset:#x} do not fit the {old.size} bytes of {section}"
        )
    declared = old.info >> 24
    if target not in FERMI:
        declared = Cubin(cubin).originals[draft.kernel.name].kernel.registers
    if draft.kernel.registers > declared:
        problem = f"the patch needs {draft.kernel.registers} registers, of {declared} declared"
        warnings.append(Notice(problem, draft.location))
    start = old.offset + offset
    image = cubin[:start] + code + cubin[start + len(code) :]
    return Assembly(image, target, (draft.kernel,), tuple(warnings))


@contextmanager
def _pointing_into(source: str) -> Iterator[None]:
    """Lets errors show their line, whether or not the source is a file."""
    try:
        yield
    except AssemblyError as error:
        raise AssemblyError(error.message, error.location, error.hint, source) from None
    except Refusal as refusal:
        raise AssemblyError(refusal.message, hint=refusal.hint) from None


def _drafts(program: Program, source: str, file: str, syntax: str) -> Iterator[Draft]:
    return program.drafts(Expander().expand(parsers.read_statements(source, file, syntax)))


def _assemble_kernel(program: Program, draft: Draft, hazards: bool, whole: bool) -> list[Notice]:
    if program.is_fermi:
        return fermi.assemble_kernel(draft)
    return modern.assemble_kernel(codec_for(program.target), draft, hazards, whole)


def _assemble(
    program: Program, source: str, file: str, syntax: str, base: bytes | None, hazards: bool
) -> Assembly:
    located, warnings = [], []
    for draft in _drafts(program, source, file, syntax):
        warnings += _assemble_kernel(program, draft, hazards, whole=True)
        located.append((draft.kernel, draft.location))
    kernels, target = [kernel for kernel, _ in located], program.target
    constants = bytes(program.bank.data) if program.bank else None
    base = program.cubin if base is None else base
    if not kernels and base is None:
        raise AssemblyError("the source has no kernel", hint="start one with !Kernel NAME")
    if base is not None:
        if (theirs := Cubin(base).architecture.name) != target:
            raise AssemblyError(f"the source is for {target}, but the original is for {theirs}")
        cubin, notices = edit.edit(base, located, constants)
        warnings += notices
    elif program.is_fermi:
        cubin = fermi.build(target, program.bits or 32, kernels, constants)
    elif program.bits == 32:
        raise AssemblyError(f"{target} has no 32-bit cubins", hint="only Fermi has")
    else:
        cubin = build.build(ARCHITECTURES[target], kernels, constants or b"")
        if use := _COMPILER_BANK.search(source):
            problem = f"a new cubin has no bank 2 or 4: on {target}, !Constant2 is c[0x3]"
            warnings.append(Notice(problem, Location(file, source.count("\n", 0, use.start()) + 1)))
    if program.strict and warnings:
        raise AssemblyError(*warnings[0], "!SelfDebug makes warnings errors")
    return Assembly(cubin, target, tuple(kernels), tuple(warnings))
