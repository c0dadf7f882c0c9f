"""The steps that run compilers or the user's code. The pad gives each to a worker."""

from __future__ import annotations

from dataclasses import replace

from warploom import listing
from warploom.errors import ArgumentError
from warploom.listing import resources, sass
from warploom.pad import python_kernels
from warploom.pad.request import Assembly, Request, Translation
from warploom.targets import get_target


def translate(request: Request, precompile: bool = False) -> Translation:
    """Everything as far as PTX."""
    if request.language == "python":
        return python_kernels.translate(request)
    if request.language == "cubin":
        resources.target_of(request.cubin)
        return Translation("nvdisasm", stages=["sass"])
    options, stages = request.options, ["stripped", "ptx", "sass"]
    if get_target(options.target).vendor != "nvidia":
        raise ArgumentError(f"only Python kernels compile for {options.target}")
    if request.language == "ptx":
        return Translation("ptxas", stages=stages, texts={"ptx": request.source})
    if request.path:
        options = replace(options, includes=(str(request.path.parent), *options.includes))
    ptx, compiler, diagnostics = listing.translate(request.source, options, precompile)
    if ptx is None:
        return Translation(compiler, diagnostics)
    return Translation(compiler, diagnostics, stages, {"ptx": ptx})


def assemble(request: Request, translation: Translation) -> Assembly:
    if translation.assembly:
        return translation.assembly
    if request.language == "cubin":
        cubin = request.cubin
        return Assembly(cubin, resources.target_of(cubin), listing.read_resources(cubin))
    built, log, diagnostics = listing.assemble(translation.texts["ptx"], request.options)
    used = listing.read_resources(built, log) if built else []
    return Assembly(built or b"", request.options.target, used, diagnostics)


def disassemble(cubin: bytes) -> str:
    return sass.disassemble_in_full(cubin)


def stage_text(request: Request, stage: str) -> str:
    """A stage of a Python kernel that its translation left out."""
    return python_kernels.compiled(request).built.stages[stage]


def warm_up() -> None:
    """Load NVRTC before the first edit needs it."""
    listing.translate("__global__ void kernel() {}", listing.Options())
