"""`warploom occupancy`: how many blocks fit a multiprocessor, and what limits them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated

import typer

from warploom import elf, runtime
from warploom.cli import output
from warploom.cli.options import (
    DEFAULT_DTYPE,
    DEFAULT_TARGET,
    DTypeOption,
    GradOption,
    JsonOption,
    ScheduleOption,
    ShapeOption,
)
from warploom.cli.subject import Subject, load_subject
from warploom.errors import ArgumentError, KernelError
from warploom.explain import residency
from warploom.explain.footprints import launch_footprints
from warploom.listing.resources import Resources, read_resources, target_of
from warploom.targets import Target, get_target
from warploom.targets.occupancy import Occupancy, occupancy

Source = Annotated[
    str | None,
    typer.Argument(metavar="[KERNEL|FILE.cubin]", help="Leave it out to give plain numbers."),
]
TargetOption = Annotated[
    str | None,
    typer.Option("--target", metavar="T", help="The chip; else the cubin's, or the GPU's."),
]
Threads = Annotated[int | None, typer.Option("--threads", metavar="N", help="Threads a block.")]
Registers = Annotated[
    int | None, typer.Option("--registers", metavar="N", help="Registers a thread.")
]
Shared = Annotated[
    int | None, typer.Option("--shared", metavar="BYTES", help="Dynamic shared memory a block.")
]
Barriers = Annotated[int | None, typer.Option("--barriers", metavar="N", help="Barriers a block.")]


@dataclass(frozen=True)
class _Question:
    """A kernel, or plain numbers with no name and no binary."""

    kernel: Resources
    dynamic_bytes: int = 0
    binary: bytes | None = None


def command(
    source: Source = None,
    target: TargetOption = None,
    threads: Threads = None,
    registers: Registers = None,
    shared: Shared = None,
    barriers: Barriers = None,
    shape: ShapeOption = "",
    dtype: DTypeOption = DEFAULT_DTYPE,
    schedule: ScheduleOption = None,
    grad: GradOption = "",
    as_json: JsonOption = False,
) -> None:
    """Show the blocks and warps that fit a multiprocessor, their limit, and the next step up.

    The numbers given replace a kernel's own. A GPU of the target's kind adds the driver's figure
    and a measured one. The exit status is 1 if no block fits.
    """
    if source is None and threads is None:
        raise typer.BadParameter("give a KERNEL, a cubin, or --threads")
    if grad and (source is None or _is_binary(source)):
        raise typer.BadParameter("--grad needs a KERNEL")
    if shared is not None and shared < 0:
        raise ArgumentError(f"a kernel cannot have {shared:,} bytes of shared memory")
    device = next(iter(runtime.devices()), None)
    if source and _is_binary(source):
        target_name, questions = _from_binary(source)
        chip = get_target(target or target_name)
    else:
        chip = device.target if device and not target else get_target(target or DEFAULT_TARGET)
        subject = load_subject(source, shape, dtype, schedule, grad) if source else None
        plain = _Question(Resources("", barriers=1))
        questions = _from_kernel(subject, chip) if subject else [plain]

    numbers = {"threads": threads, "registers": registers, "barriers": barriers}
    given = {name: number for name, number in numbers.items() if number is not None}
    reports = []
    for question in questions:
        question = replace(
            question,
            kernel=replace(question.kernel, **given),  # type: ignore[arg-type]
            dynamic_bytes=question.dynamic_bytes if shared is None else shared,
            binary=None if given or (target and source and _is_binary(source)) else question.binary,
        )
        kernel, name = question.kernel, question.kernel.symbol
        if not kernel.threads and threads is None:
            problem = f"{name} does not say how large its blocks are"
            raise ArgumentError(problem, hint="add --threads")
        found = kernel.occupancy(chip, kernel.threads, question.dynamic_bytes)
        seen = _measured(device, found, question) if device and device.runs(chip) else None
        reports.append({"kernel": name or None, **found.to_json(), "gpu": seen and seen._asdict()})
        if not as_json:
            _describe(name, found, seen)
    if as_json:
        output.print_json({"kernels": reports})
    if not all(report["blocks"] for report in reports):
        raise typer.Exit(output.FAILED)


def _is_binary(source: str) -> bool:
    return source.lower().endswith((".cubin", ".elf", ".o"))


def _from_binary(path: str) -> tuple[str, list[_Question]]:
    binary = elf.read_bytes(path)
    try:
        footprints = [each for each in read_resources(binary) if each.is_kernel]
    except elf.ElfError as error:
        raise elf.ElfError(f"{path}: {error.message}", hint=error.hint) from None
    if not footprints:
        raise ArgumentError(f"{path} holds no kernel")
    output.note("a cubin does not say how much dynamic shared memory it gets: use --shared")
    return target_of(binary), [_Question(footprint, 0, binary) for footprint in footprints]


def _from_kernel(subject: Subject, chip: Target) -> list[_Question]:
    built = subject.kernel.compile(*subject.arguments, target=chip)
    if not built.launches:
        raise KernelError(f"{subject.name} writes nothing, so has no launch")
    footprints = launch_footprints(built.binary, built.launches, built.target)
    pairs = zip(footprints, built.launches, strict=True)
    return [_Question(footprint, launch.shared_bytes, built.binary) for footprint, launch in pairs]


def _measured(
    device: runtime.Device, found: Occupancy, question: _Question
) -> residency.Residency | None:
    if device.target.vendor != "nvidia" or not occupancy(device.target, *found.demand).blocks:
        return None
    binary, name = question.binary, question.kernel.symbol
    kernel = (binary, name, question.dynamic_bytes) if binary else None
    return residency.measure(device, found.demand, kernel)


def _describe(name: str, found: Occupancy, seen: residency.Residency | None) -> None:
    threads, registers, shared_bytes, *_ = found.demand
    output.say(
        f"{name or 'a kernel'} on {found.target.name}: {threads} threads, {registers} registers, "
        f"{shared_bytes:,} bytes shared"
    )
    output.say(f"  {found}")
    alone = ", ".join(f"{resource} {limit}" for resource, limit in found.limits.items())
    output.say(f"  blocks that each resource allows: {alone}")
    output.say(f"  next step: {found.next_step or 'none, as no saving would let more warps in'}")
    if seen:
        output.say(f"  {seen.device}: the driver says {seen.driver}, and {seen.measured} measured")
