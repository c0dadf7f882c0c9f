"""The arguments and options that several commands share, and how their text is read."""

from __future__ import annotations

from typing import Annotated, Literal

import typer

from warploom.errors import ScheduleError
from warploom.files import read_text
from warploom.schedule import Schedule

KernelArgument = Annotated[
    str, typer.Argument(metavar="KERNEL", help="A library kernel's name, or file.py:name.")
]
ShapeOption = Annotated[
    str,
    typer.Option(
        "--shape", metavar="SIZES", show_default=False, help="Sizes, as in m=512,n=512,k=512."
    ),
]
DTypeOption = Annotated[
    str, typer.Option("--dtype", metavar="DTYPE", help="The element type of the inputs.")
]
ScheduleOption = Annotated[
    str | None,
    typer.Option("--schedule", metavar="JSON|FILE", help="A schedule, or a file that holds one."),
]
GradOption = Annotated[
    str,
    typer.Option(
        "--grad",
        metavar="NAMES",
        show_default=False,
        help="Take the backward kernel for these tensors, as in x,weight.",
    ),
]
ViaOption = Annotated[
    Literal["llvm", "mlir"],
    typer.Option("--via", help="Write LLVM IR directly, or go through MLIR."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace any file that is in the way.")]

DEFAULT_DTYPE = "float32"
DEFAULT_TARGET = "sm_90a"
"""Where neither the user nor a GPU names one."""

TargetOption = Annotated[
    str | None,
    typer.Option("--target", metavar="T", help=f"The chip; else the GPU's, or {DEFAULT_TARGET}."),
]
DirectoryOption = Annotated[str, typer.Option("--out", metavar="DIR", help="Where the files go.")]


def split_list(text: str) -> list[str]:
    """The items of `a,b, c`."""
    return [item.strip() for item in text.split(",") if item.strip()]


def read_schedule(text: str | None) -> Schedule | None:
    """Text that starts with a brace is the JSON itself, and any other names a file."""
    if text is None:
        return None
    if text.lstrip().startswith("{"):
        return Schedule.from_json(text)
    try:
        return Schedule.from_json(read_text(text))
    except ScheduleError as error:
        raise ScheduleError(f"{text}: {error.message}", hint=error.hint) from None
