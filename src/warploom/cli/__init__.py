"""The `warploom` command: arguments in, text out.

Each command is the function `command` in the module of its name. Only the one that was asked for
is imported, so `warploom --help` loads neither NumPy nor the compiler. A command reports a
mistake by raising a `WarploomError`, and a failed check with `typer.Exit(output.FAILED)`.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from warploom import __version__
from warploom.cli import output
from warploom.errors import NoDeviceError, WarploomError

COMMANDS = {
    "run": "Run a kernel on the GPU or the emulator, and verify it.",
    "compile": "Write a kernel's binary, manifest, assembly and LLVM IR.",
    "opt": "Run passes on IR text.",
    "bench": "Time the library's kernels beside their peers.",
    "sched": "Run, predict and plot where and when every block runs.",
    "tune": "Search for a kernel's fastest schedule, and store it.",
    "explore": "Write every stage, and explain the compiler's choices.",
    "occupancy": "Show how many blocks fit a multiprocessor, and why.",
    "report": "Make charts and a report from a benchmark's results.",
    "pad": "Type a kernel in a page, and watch its assembly change.",
    "view": "Print a file's assembly, its changes and its resources.",
    "asm": "Assemble SASS into a cubin.",
    "disasm": "Print a cubin as source that assembles to the same code.",
    "doctor": "Show the tools and devices found, and what to install.",
}


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line and exit: 0 done, 1 bad input or a failed check, 2 usage, 77 no GPU."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    output.tolerate_any_text()
    try:
        _application(arguments[0] if arguments else "")(arguments, prog_name="warploom")
    except WarploomError as error:
        output.report(error, as_json="--json" in arguments)
        sys.exit(output.NO_DEVICE if isinstance(error, NoDeviceError) else output.FAILED)
    sys.exit(0)


def _application(chosen: str) -> typer.Typer:
    application = typer.Typer(
        help="A GPU kernel workbench: plain Python kernels, with every stage in view.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, summary in COMMANDS.items():
        function = import_module(f"{__name__}.{name}").command if name == chosen else _unloaded
        application.command(name, short_help=summary)(function)
    return application


def _show_version(asked: bool) -> None:
    if asked:
        output.say(f"warploom {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Those that come before any command."""


def _unloaded() -> None:
    """Holds a command's place in the list that `--help` shows."""
    raise typer.BadParameter("put the command first, as in: warploom run gemm")
