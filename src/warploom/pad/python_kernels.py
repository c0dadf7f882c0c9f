"""Kernels in Warploom's language, from text that need not be in any file."""

from __future__ import annotations

import io
import linecache
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warploom import listing
from warploom.codegen.binary import Route
from warploom.errors import KernelError, WarploomError
from warploom.explain.footprints import launch_footprints
from warploom.files import run_as_module
from warploom.jit import Compiled, Kernel
from warploom.jit.gradient_samples import run_forward
from warploom.listing.diagnostics import Diagnostic, from_error
from warploom.listing.diff import compare
from warploom.pad.request import Assembly, Explanation, Request, Translation
from warploom.schedule import Schedule
from warploom.user_code.inputs import Inputs, read_dtype
from warploom.user_code.scripts import blaming

_MODULE = "warploom_pad_source"
_MOST_PRINTED = 2000


@dataclass
class Subject:
    kernel: Kernel
    arguments: tuple[Any, ...]
    built: Compiled
    _is_ready: bool = False

    def make_ready(self) -> None:
        """Ready to run, for which a backward kernel needs the outputs of a forward call."""
        if not self._is_ready:
            run_forward(self.kernel, self.arguments)
            self._is_ready = True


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


def explanation(request: Request) -> Explanation:
    """It runs the passes again, so it comes after the listings."""
    built = compiled(request).built
    names = built.stages.ir_names
    listings = [listing.read(name, built.stages[name]) for name in names]
    passes = {}
    for name, before, after in zip(names, [None, *listings], listings, strict=False):
        changes = Counter(row.change for row in compare(before, after))
        passes[name] = changes["added"], changes["removed"]
    remarks: list[tuple[int, str, str]] = []
    for place, topic, text in built.remarks:
        is_own = place.file == request.file
        where = "" if is_own or not place.line else f" ({Path(place.file).name}:{place.line})"
        remarks.append((place.line if is_own else 0, topic, text + where))
    return Explanation(remarks, passes)


def _describe(built: Compiled, result: Translation) -> None:
    result.launches = {each.name: (each.threads, each.shared_bytes) for each in built.launches}
    if "ptx" not in built.stages:
        footprints = launch_footprints(built.binary, built.launches, built.target)
        result.assembly = Assembly(built.binary, built.target.name, footprints)
    result.texts = {name: built.stages[name] for name in ("ptx", "amdgcn") if name in built.stages}
    result.passes = list(built.stages.ir_names)
    result.stages = ["stripped", *(name for name in built.stages if name != "source")]


def _compile(request: Request, found: Translation) -> Subject:
    dtype = read_dtype(request.dtype)
    _latest.clear()
    with blaming("the source"), _neighbours(Path(request.file).parent):
        module = run_as_module(_MODULE, request.file, request.source)
        kernels = {name: item for name, item in vars(module).items() if isinstance(item, Kernel)}
        if not kernels:
            raise KernelError("the source has no kernel", hint="mark a function with @wl.kernel")
        runnable = (name for name, each in kernels.items() if each.make_inputs)
        found.kernels = list(kernels)
        found.kernel = (
            request.kernel if request.kernel in kernels else next(runnable, found.kernels[0])
        )
        kernel = kernels[found.kernel]
        if request.grad:
            kernel = kernel.grad(*request.grad)
        if request.schedule.strip():
            kernel = kernel.with_schedule(Schedule.from_json(request.schedule))
        inputs = Inputs(found.kernel, kernel, dict(request.sizes))
        found.sizes = {name: size for name, size in inputs.sizes.items() if type(size) is int}
        arguments = inputs.make(dtype)
        via: Route = "mlir" if request.through_mlir else "llvm"
        built = kernel.compile(*arguments, target=request.options.target, via=via)
    _latest[request] = Subject(kernel, arguments, built)
    return _latest[request]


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
