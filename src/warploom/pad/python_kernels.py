"""Kernels in Warploom's language, from text that need not be in any file."""

from __future__ import annotations

import inspect
import io
import linecache
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from warploom.bench.footprints import launch_footprints
from warploom.codegen.binary import Route
from warploom.errors import ArgumentError, KernelError, Location, WarploomError
from warploom.files import run_as_module
from warploom.ir.dtypes import DTYPES
from warploom.jit import Compiled, Kernel
from warploom.listing.diagnostics import Diagnostic, from_error
from warploom.pad.request import Assembly, Request, Translation
from warploom.schedule import Schedule

_MODULE = "warploom_pad_source"
_MOST_PRINTED = 2000


@dataclass
class Subject:
    kernel: Kernel
    arguments: tuple[Any, ...]
    built: Compiled


_latest: dict[Request, Subject] = {}
"""The last one compiled, whose other stages are likely to be asked for."""


def translate(request: Request) -> Translation:
    """What the file prints becomes a note. The names of its kernels are known even if one fails."""
    result, printed = Translation("Warploom"), io.StringIO()
    try:
        with redirect_stdout(printed):
            _describe(_compile(request, result).built, result)
    except WarploomError as error:
        result.diagnostics.append(from_error(error, request.file))
    if text := printed.getvalue().strip():
        result.diagnostics.append(Diagnostic("info", "printed", detail=text[-_MOST_PRINTED:]))
    return result


def compiled(request: Request) -> Subject:
    return _latest.get(request) or _compile(request, Translation())


def _describe(built: Compiled, result: Translation) -> None:
    result.launches = {each.name: (each.threads, each.shared_bytes) for each in built.launches}
    if "ptx" not in built.stages:
        result.assembly = Assembly(built.binary, built.target.name, launch_footprints(built))
    result.texts = {name: built.stages[name] for name in ("ptx", "amdgcn") if name in built.stages}
    result.stages = ["stripped", *(name for name in built.stages if name != "source")]


def _compile(request: Request, found: Translation) -> Subject:
    if request.dtype not in DTYPES:
        raise ArgumentError(f"unknown dtype {request.dtype!r}", hint=f"use {', '.join(DTYPES)}")
    _latest.clear()
    with _as_script(request) as module:
        kernels = {name: item for name, item in vars(module).items() if isinstance(item, Kernel)}
        if not kernels:
            raise KernelError("the source has no kernel", hint="mark a function with @wl.kernel")
        runnable = (name for name, each in kernels.items() if each.make_inputs)
        found.kernels = list(kernels)
        found.kernel = (
            request.kernel if request.kernel in kernels else next(runnable, found.kernels[0])
        )
        kernel = kernels[found.kernel]
        if request.schedule.strip():
            kernel = kernel.with_schedule(Schedule.from_json(request.schedule))
        arguments = _arguments(kernel, request, found)
        via: Route = "mlir" if request.through_mlir else "llvm"
        built = kernel.compile(*arguments, target=request.options.target, via=via)
    _latest[request] = Subject(kernel, arguments, built)
    return _latest[request]


def _arguments(kernel: Kernel, request: Request, found: Translation) -> tuple[Any, ...]:
    if kernel.make_inputs is None:
        code = kernel.function.__code__
        raise KernelError(
            f"the shapes of {found.kernel}'s arguments are unknown",
            Location(code.co_filename, code.co_firstlineno),
            f"return them from a function (dtype, n=1024) that is marked @{found.kernel}.inputs",
        )
    signature = inspect.signature(kernel.make_inputs)
    given: dict[str, Any] = dict(request.sizes)
    if "dtype" in signature.parameters:
        given["dtype"] = DTYPES[request.dtype].numpy
    try:
        bound = signature.bind(**given)
    except TypeError as error:
        sizes = ", ".join(name for name in signature.parameters if name != "dtype") or "none"
        problem = f"the shape does not suit {found.kernel}: {error}"
        raise ArgumentError(problem, hint=f"its sizes are {sizes}") from None
    bound.apply_defaults()
    found.sizes = {name: size for name, size in bound.arguments.items() if type(size) is int}
    arguments = kernel.make_inputs(**given)
    return tuple(arguments) if isinstance(arguments, tuple | list) else (arguments,)


@contextmanager
def _as_script(request: Request) -> Iterator[ModuleType]:
    """Run the source as a module. Whatever goes wrong is reported at its innermost line."""
    file = request.file
    try:
        with _neighbours(Path(file).parent):
            yield run_as_module(_MODULE, file, request.source)
    except WarploomError:
        raise
    except SyntaxError as error:
        place = Location(error.filename or file, error.lineno or 1, error.offset or 1)
        raise KernelError(error.msg, place) from None
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = next((each.lineno for each in reversed(frames) if each.filename == file), 0)
        message = traceback.format_exception_only(error)[0].strip()
        raise KernelError(message, Location(file, line or 0, 0)) from None


@contextmanager
def _neighbours(directory: Path) -> Iterator[None]:
    """Let the modules beside the source be imported, afresh each time and leaving no bytecode."""
    known, wrote = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(directory))
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.path.remove(str(directory))
        sys.dont_write_bytecode = wrote
        for name in set(sys.modules) - known:
            origin = str(vars(sys.modules[name]).get("__file__")) if sys.modules[name] else ""
            own = origin.startswith(str(directory / name.partition(".")[0]))
            if own and not name.startswith("warploom"):
                del sys.modules[name]
                linecache.cache.pop(origin, None)
