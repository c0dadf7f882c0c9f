"""`warploom explore`: write every stage of a kernel, and explain the compiler's choices."""

from __future__ import annotations

from pathlib import Path

from warploom.cli import output
from warploom.cli.destination import Destination, Mark
from warploom.cli.exploration import by_line, explore
from warploom.cli.options import (
    DEFAULT_DTYPE,
    DirectoryOption,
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


def command(
    kernel: KernelArgument,
    out: DirectoryOption,
    target: TargetOption = None,
    shape: ShapeOption = "",
    dtype: DTypeOption = DEFAULT_DTYPE,
    schedule: ScheduleOption = None,
    grad: GradOption = "",
    via: ViaOption = "llvm",
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write the source, every stage, the binary, its resources and an index that explains them.

    It needs no GPU.
    """
    subject = load_subject(kernel, shape, dtype, schedule, grad)
    built = subject.kernel.compile(*subject.arguments, target=target, via=via)
    title = f"{subject} for {built.target.name}"
    found = explore(built, title)
    files = {Path(out, name): contents for name, contents in found.files.items()}
    mark = Mark(Path(out, "index.md"), rb"\n## Resources\n\n\| Launch \| Threads \|")
    Destination("explore", force, (subject.file, schedule)).write(files, mark)
    for note in found.notes:
        output.note(note)
    if as_json:
        remarks = [
            {"file": place.file, "line": place.line, "topic": topic, "text": text}
            for place, topic, text in found.remarks
        ]
        output.print_json(
            subject.summary() | found.resources | {"remarks": remarks, "files": [*map(str, files)]}
        )
        return
    output.say(title)
    for launch, occupancy in zip(built.launches, found.occupancies, strict=True):
        output.say(
            f"  {launch.name}: {launch.threads} threads, {launch.registers} registers, "
            f"{launch.shared_bytes:,} bytes shared, {launch.spill_bytes} bytes spilled"
        )
        output.say(f"  {occupancy}")
    for place, line, remarks_there in by_line(found.remarks):
        output.say(f"{place}: {line}")
        for remark in remarks_there:
            output.say(f"  {remark.topic:9} {remark.text}")
    output.say(f"wrote {len(found.files)} files; start with {Path(out, 'index.md')}")
