"""Running the user's Python, so that a mistake in it shows their line and no traceback."""

from __future__ import annotations

import inspect
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType

from warploom.errors import UNKNOWN, KernelError, Location, WarploomError
from warploom.files import read_text, run_as_module

_NOT_THE_USERS = (
    "<",
    str(Path(__file__).parents[1]) + "/",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)


_MOST_CALLERS = 8


@contextmanager
def running(what: str) -> Iterator[None]:
    """As `blaming`, and what it prints goes to standard error, clear of JSON."""
    with blaming(what), redirect_stdout(sys.stderr):
        yield


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Report any exception as `what`'s."""
    try:
        yield
    except WarploomError:
        raise
    except SyntaxError as error:
        place = Location(error.filename or "", error.lineno or 0, error.offset or 1)
        raise KernelError(f"{type(error).__name__}: {error.msg}", place) from None
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        raise KernelError(f"{what} raised {cause}", _users_line(error)) from None


def load_module(file: str) -> ModuleType:
    """Run a file as a module. It can import its neighbours, as a script can."""
    text, path = read_text(file), Path(file).absolute()
    sys.path.insert(0, str(path.parent))
    with running(path.name):
        return run_as_module(f"warploom_user_{path.stem}", str(path), text)


def place_of(function: object) -> Location:
    """Where a function is defined."""
    code = getattr(inspect.unwrap(function) if callable(function) else None, "__code__", None)
    return Location(code.co_filename, code.co_firstlineno) if code else UNKNOWN


def _users_line(error: BaseException) -> Location:
    """The innermost place outside Python's library and installed packages, with its callers."""
    places = {}
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.lineno and not frame.filename.startswith(_NOT_THE_USERS):
            before = linecache.getline(frame.filename, frame.lineno).encode()[: frame.colno or 0]
            places[frame.filename, frame.lineno] = len(before.decode(errors="ignore")) + 1
    place = None
    for (file, line), column in list(places.items())[-1 - _MOST_CALLERS :]:
        place = Location(file, line, column, place)
    return place or UNKNOWN
