"""`warploom compile`: write a kernel's binary, manifest, assembly and LLVM IR for each target."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from warploom.cli import output
from warploom.cli.destination import Destination, Mark
from warploom.cli.options import (
    DEFAULT_DTYPE,
    DEFAULT_TARGET,
    DTypeOption,
    ForceOption,
    GradOption,
    JsonOption,
    KernelArgument,
    ScheduleOption,
    ShapeOption,
    ViaOption,
    split_list,
)
from warploom.cli.subject import Subject, load_subject
from warploom.errors import ToolError
from warploom.jit import Compiled
from warploom.jit.manifest import manifest
from warploom.targets import get_target
from warploom.targets.ptx import Cubin
from warploom.toolchain.locator import CUDA_EXTRA

TargetOption = Annotated[
    list[str] | None,
    typer.Option("--target", metavar="T...", help=f"One chip or more; {DEFAULT_TARGET} if none."),
]
MoreTargets = Annotated[list[str] | None, typer.Argument(metavar="T", hidden=True)]
"""Catches `b` and `c` in `--target a b c`, since an option takes only one word."""
OutOption = Annotated[str, typer.Option("--out", metavar="DIR", help="Where the files go.")]
StagesOption = Annotated[
    bool, typer.Option("--stages", help="Also write the IR after each pass, which `opt` reads.")
]

_BINARY_SUFFIXES = {"nvidia": "cubin", "amd": "hsaco"}
_SUFFIXES = {"ptx": "ptx", "amdgcn": "s", "llvm": "ll", "mlir": "mlir"}
"""The stages that are always written, where the route has them."""
_MANIFEST = rb'\A{\s+"version": \d+,\s+"kernel": .+\s+"target": .+\s+"binary": '


def command(
    kernel: KernelArgument,
    out: OutOption,
    more_targets: MoreTargets = None,
    target: TargetOption = None,
    shape: ShapeOption = "",
    dtype: DTypeOption = DEFAULT_DTYPE,
    schedule: ScheduleOption = None,
    grad: GradOption = "",
    via: ViaOption = "llvm",
    stages: StagesOption = False,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a kernel's binary, manifest, assembly and LLVM IR, and report its resources.

    It needs no GPU. Nothing is written unless the kernel compiles for every target.
    """
    if more_targets and not target:
        raise typer.BadParameter(f"unexpected argument {more_targets[0]!r}")
    names = split_list(",".join([*(target or ()), *(more_targets or ())])) or [DEFAULT_TARGET]
    chips = [get_target(name) for name in dict.fromkeys(names)]
    subject = load_subject(kernel, shape, dtype, schedule, grad)
    builds = [subject.kernel.compile(*subject.arguments, target=chip, via=via) for chip in chips]
    for built in builds:
        if isinstance(built.binary, Cubin) and built.binary.stand_in:
            hint = f"for a later one, {CUDA_EXTRA}, or set WARPLOOM_PTXAS"
            raise ToolError(f"this ptxas does not know {built.target.name}", hint=hint)
    destination, planned = Destination("compile", force, (subject.file, schedule)), []
    for built in builds:
        stem = Path(out, _stem(subject, built))
        code = {Path(f"{stem}.{end}"): data for end, data in _code(subject, built).items()}
        staged = _stages(built, stem) if stages else {}
        destination.check(code | staged, Mark(Path(f"{stem}.json"), _MANIFEST))
        planned.append((built, code, staged))
    reports = []
    for built, code, staged in planned:
        destination.save(code | staged)
        files, stage_files = list(code), list(staged)
        reports.append(
            {
                "target": built.target.name,
                "files": list(map(str, files)),
                "stages": list(map(str, stage_files)),
                "launches": [asdict(launch) for launch in built.launches],
                "notices": built.notices,
            }
        )
        if not as_json:
            output.say(f"compiled {subject} for {built.target.name}")
            _describe(built, files, stage_files)
    if as_json:
        output.print_json(subject.summary() | {"targets": reports})


def _stem(subject: Subject, built: Compiled) -> str:
    return f"{subject.name}.{built.target.name}"


def _code(subject: Subject, built: Compiled) -> dict[str, bytes | str]:
    """What to write, by the suffix of its file."""
    suffix = _BINARY_SUFFIXES[built.target.vendor]
    call = manifest(built, subject.arguments, f"{_stem(subject, built)}.{suffix}")
    texts = {end: built.stages[name] for name, end in _SUFFIXES.items() if name in built.stages}
    return {suffix: built.binary, "json": call, **texts}


def _stages(built: Compiled, stem: Path) -> dict[Path, bytes | str]:
    return {
        Path(f"{stem}.stages", f"{number:02}-{name}.ir"): built.stages[name]
        for number, name in enumerate(built.stages.ir_names)
    }


def _describe(built: Compiled, files: list[Path], stage_files: list[Path]) -> None:
    for launch in built.launches:
        cluster = f", clusters of {launch.cluster}" if launch.cluster > 1 else ""
        registers = f"{launch.registers} registers"
        if built.target.vendor == "amd":
            registers = f"{launch.registers} VGPRs, {launch.scalar_registers} SGPRs"
        output.say(
            f"  {launch.name}: {launch.threads} threads, {registers}, "
            f"{launch.shared_bytes:,} bytes shared, {launch.spill_bytes} bytes spilled{cluster}"
        )
    for notice in built.notices:
        output.say(f"  ptxas: {notice}")
    for path in files:
        output.say(f"  wrote {path}")
    if stage_files:
        output.say(f"  wrote the IR of {len(stage_files)} stages in {stage_files[0].parent}")
