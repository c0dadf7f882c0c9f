"""`warploom opt`: run passes on IR text."""

from __future__ import annotations

import re
from typing import Annotated

import typer

from warploom.cli import output
from warploom.cli.options import (
    DEFAULT_TARGET,
    JsonOption,
    ScheduleOption,
    read_schedule,
    split_list,
)
from warploom.errors import ArgumentError, IRError, WarploomError
from warploom.files import read_text
from warploom.ir import Program, to_text
from warploom.ir.parser import parse
from warploom.ir.verifier import verify
from warploom.passes import PASSES, Context, Pass
from warploom.schedule import Schedule
from warploom.targets import Target, get_target

FileArgument = Annotated[
    str, typer.Argument(metavar="FILE.ir", help="IR text, as `compile --stages` writes it.")
]
PassesOption = Annotated[
    str,
    typer.Option(
        "--passes",
        metavar="NAMES",
        show_default=False,
        help=f"In order, with commas between: {', '.join(step.name for step in PASSES)}.",
    ),
]
TargetOption = Annotated[
    str | None,
    typer.Option("--target", metavar="T", help=f"The chip. Passes take {DEFAULT_TARGET} if none."),
]
DumpOption = Annotated[bool, typer.Option("--dump", help="Print the IR after every pass.")]

_LOCATION = re.compile(r"@[0-9]+:[0-9:@ ]+(#.*)?$", re.MULTILINE)


def command(
    file: FileArgument,
    passes: PassesOption = "",
    target: TargetOption = None,
    schedule: ScheduleOption = None,
    dump: DumpOption = False,
    as_json: JsonOption = False,
) -> None:
    """Verify IR text, run passes on it, and print the result.

    The IR is verified again after each pass. With no passes, it is verified and printed.
    """
    steps = [_find_pass(name) for name in split_list(passes)]
    context = Context(get_target(target or DEFAULT_TARGET), read_schedule(schedule) or Schedule())
    program = _read_program(file, context.target if target or steps else None)
    stages = []
    for step in steps:
        _run_pass(step, program, context)
        if dump:
            stages.append({"pass": step.name, "ir": to_text(program)})
            if not as_json:
                output.say(f"# after {step.name}\n{stages[-1]['ir']}")
    if as_json:
        names = [step.name for step in steps]
        output.print_json({"passes": names, "ir": to_text(program), "stages": stages})
    elif not stages:
        output.say(to_text(program).removesuffix("\n"))


def _find_pass(name: str) -> Pass:
    known = {step.name: step for step in PASSES}
    if name not in known:
        raise ArgumentError(f"unknown pass {name!r}", hint=f"the passes are {', '.join(known)}")
    return known[name]


def _read_program(file: str, limits: Target | None) -> Program:
    text = read_text(file)
    program = parse(text, file)
    try:
        verify(program, limits)
    except WarploomError:
        # The mistake is in this file, so point there and not at the Python that it came from.
        try:
            verify(parse(_LOCATION.sub("", text), file), limits)
        except WarploomError as error:
            raise type(error)(error.message, error.location, error.hint, text) from None
        raise
    return program


def _run_pass(step: Pass, program: Program, context: Context) -> None:
    """A pass trusts that those before it have run, so on other IR it may fail in any way."""
    unsuited = f"the pass {step.name} does not suit this IR"
    try:
        step.run(program, context)
        verify(program, context.target)
    except IRError as error:
        raise IRError(f"{unsuited}: {error.message}", error.location, _expects(step)) from None
    except WarploomError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        raise IRError(f"{unsuited} ({cause[:200]})", hint=_expects(step)) from None


def _expects(step: Pass) -> str:
    place = PASSES.index(step)
    source = PASSES[place - 1].name if place else "the language"
    return f"it expects the IR as {source} leaves it, which `warploom compile --stages` writes"
