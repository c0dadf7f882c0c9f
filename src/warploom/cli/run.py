"""`warploom run`: run a kernel on the GPU or the emulator, and verify it."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from warploom import runtime
from warploom.cli import output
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
    TargetOption,
    ViaOption,
)
from warploom.cli.subject import load_subject
from warploom.cli.verification import Verdict, verify_run
from warploom.errors import KernelError, NoDeviceError
from warploom.jit import emulation
from warploom.targets import Target, get_target
from warploom.trace import break_down, describe, summarise, write_trace
from warploom.trace.logs import refuse_to_replace

EmulateOption = Annotated[bool, typer.Option("--emulate", help="Use the emulator, not a GPU.")]
GpuOption = Annotated[bool, typer.Option("--gpu", help="Exit with 77 if no GPU can run it.")]
TraceOption = Annotated[
    bool, typer.Option("--trace", help="Record where and when each block runs. It needs a GPU.")
]
DetailOption = Annotated[
    bool, typer.Option("--detail", help="Trace the loops and waits within each block too.")
]
OutOption = Annotated[
    str | None, typer.Option("--out", metavar="FILE.json", help="Write the trace here, as a log.")
]


def command(
    kernel: KernelArgument,
    shape: ShapeOption = "",
    dtype: DTypeOption = DEFAULT_DTYPE,
    schedule: ScheduleOption = None,
    grad: GradOption = "",
    target: TargetOption = None,
    via: ViaOption = "llvm",
    emulate: EmulateOption = False,
    gpu: GpuOption = False,
    trace: TraceOption = False,
    detail: DetailOption = False,
    out: OutOption = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run a kernel on the GPU, or else on the emulator, and verify what it writes.

    The right answer comes from the kernel's reference function, or without one from the
    emulator's run of the unoptimised IR. A backward kernel is checked against central differences
    of the forward kernel's reference. The exit status is 1 if a result is wrong.
    """
    demand = "--gpu" if gpu else "--trace" if trace else ""
    if emulate and demand:
        raise typer.BadParameter(f"--emulate and {demand} exclude each other")
    if out is not None and not trace:
        raise typer.BadParameter("--out names the file for a trace, so it needs --trace")
    if detail and not trace:
        raise typer.BadParameter("--detail adds to a trace, so it needs --trace")
    if out is not None and not force:
        refuse_to_replace([Path(out)], "--force")
    chosen = get_target(target) if target else None
    device = None if emulate else _device_for(chosen, demand)
    chip = chosen or (device.target if device else get_target(DEFAULT_TARGET))
    subject = load_subject(kernel, shape, dtype, schedule, grad)
    built = subject.kernel.compile(*subject.arguments, target=chip, via=via)
    if not built.outputs:
        raise KernelError(f"{subject.name} writes to no tensor, so there is nothing to verify")
    subject = subject.ready(emulate=not device)
    verdicts, reference, caveat = verify_run(subject, built, built if device else built.emulate)
    summaries = []
    if trace:
        if not detail:  # The first launch of new code pays for cold caches.
            built.trace(*subject.arguments)
        recorded = built.trace(*subject.arguments, detail=detail)
        summaries = summarise(recorded)
        if out is not None:
            write_trace(recorded, out)

    passed = all(verdict.passed for verdict in verdicts)
    if caveat:
        output.note(caveat)
    if as_json:
        report: dict[str, object] = {
            "target": chip.name,
            "device": device.name if device else "emulator",
            "reference": reference,
            "outputs": [verdict._asdict() for verdict in verdicts],
            "passed": passed,
        }
        if trace:
            report["trace"] = [summary._asdict() for summary in summaries]
        if detail:
            report["detail"] = [each.as_json() for each in break_down(recorded)]
            report["overhead"] = recorded.overhead
        output.print_json(subject.summary() | report)
    else:
        output.say(f"ran {subject} for {chip.name} on {device or 'the emulator'}")
        for verdict in verdicts:
            output.say(f"  {_describe(verdict)}")
        output.say(f"{'verified' if passed else 'WRONG'} against the {reference}")
        for summary in summaries:
            output.say(f"traced {summary}")
        if detail and summaries:
            output.say(describe(recorded))
    if not passed:
        raise typer.Exit(output.FAILED)


def _device_for(target: Target | None, demand: str) -> runtime.Device | None:
    """The GPU, if there is one that runs the target's code. `demand` is an option that needs it."""
    obstacle = emulation.reason()
    if not obstacle:
        device = runtime.get_device()
        if target is None or device.runs(target):
            return device
        obstacle = f"code for {target.name} does not run on {device}"
    if demand:
        raise NoDeviceError(f"{demand} was given, but {obstacle}", hint="leave it out to emulate")
    output.note(f"using the emulator, as {obstacle}")
    return None


def _describe(verdict: Verdict) -> str:
    outcome = "right" if verdict.passed else "wrong"
    unwritten = f"; {verdict.unwritten:,} of its elements never written"
    figures = f"error {verdict.error:.3g}, tolerance {verdict.tolerance:.3g}"
    return f"{verdict.name}: {outcome}, {figures}{unwritten if verdict.unwritten else ''}"
