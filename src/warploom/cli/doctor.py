"""`warploom doctor`: which tools, drivers and devices were found, and what to install."""

from __future__ import annotations

import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from typing import Literal, NamedTuple

import typer

from warploom import runtime, toolchain
from warploom.cli import output
from warploom.cli.options import JsonOption
from warploom.codegen.nvidia import ptxas
from warploom.errors import WarploomError
from warploom.files import cache_directory
from warploom.jit import emulation
from warploom.runtime.cuda import CudaDevice
from warploom.targets import TARGETS, ptx
from warploom.toolchain import nvrtc
from warploom.toolchain.locator import CUDA_EXTRA

Status = Literal["ok", "absent", "problem"]
"""What is absent is optional. A problem stops kernels from compiling."""

_LEAST_LLVMLITE = (0, 50)


class Finding(NamedTuple):
    name: str
    status: Status
    detail: str
    advice: str = ""


def command(as_json: JsonOption = False) -> None:
    """Show which tools, drivers and devices were found, and what to install.

    The exit status is 1 if kernels cannot be compiled. A missing GPU is no failure.
    """
    findings = [
        Finding("python", "ok", f"{platform.python_version()} at {sys.executable}"),
        _package("numpy", "hold arrays"),
        _package("ml-dtypes", "hold bfloat16 and fp8 arrays"),
        _package("charset-normalizer", "read text files"),
        _llvmlite(),
        _ptxas(),
        _tool("nvdisasm", "show machine code", lacking="absent"),
        _tool("cuobjdump", "open objects, libraries and programs", lacking="absent"),
        _tool("nvcc", "compile CUDA C++", lacking="absent"),
        _nvrtc(),
        _mlir(),
        _package("torch", "make PyTorch operators and use `warploom bench`"),
        _package("triton", "time kernels beside Triton's"),
        _package("distributed", "tune on a Dask cluster"),
        *_devices(),
        _cache(),
    ]
    healthy = all(finding.status != "problem" for finding in findings)
    if as_json:
        output.print_json({"findings": [each._asdict() for each in findings], "healthy": healthy})
    else:
        output.table(finding[:3] for finding in findings)
        if advice := [finding.advice for finding in findings if finding.advice]:
            output.say("\n".join(["", *advice]))
    if not healthy:
        raise typer.Exit(output.FAILED)


def _package(name: str, purpose: str) -> Finding:
    try:
        return Finding(name, "ok", metadata.version(name))
    except metadata.PackageNotFoundError:
        return Finding(name, "absent", "not installed", f"To {purpose}, run `pip install {name}`.")


def _llvmlite() -> Finding:
    found = _package("llvmlite", "generate code")
    release = tuple(int(part) for part in found.detail.split(".")[:2] if part.isdecimal())
    if release >= _LEAST_LLVMLITE:
        return found
    advice = "To generate code, run `pip install 'llvmlite>={}.{}'`.".format(*_LEAST_LLVMLITE)
    return found._replace(status="problem", advice=advice)


def _mlir() -> Finding:
    found = _package("xtc-mlir-python-bindings", "")._replace(name="mlir")
    advice = "To compile with `--via mlir`, run `pip install '.[mlir]'` in Warploom's checkout."
    return found._replace(advice=advice) if found.advice else found


def _tool(name: str, purpose: str, lacking: Status) -> Finding:
    try:
        tool = toolchain.find_tool(name)
        return Finding(name, "ok", f"{tool.version} at {tool.path}")
    except WarploomError as error:
        remedy = error.hint or f"reinstall {name}"
        return Finding(name, lacking, " ".join(error.message.split()), f"To {purpose}, {remedy}.")


def _ptxas() -> Finding:
    found = _tool("ptxas", "assemble PTX", lacking="problem")
    if found.status != "ok":
        return found
    chips = (name for name in TARGETS if re.fullmatch(r"sm_\d+", name))
    unknown = [name for name in chips if name not in ptxas.chips()]
    advice = f"To write cubins for {', '.join(unknown)}, install a later CUDA's ptxas."
    return found._replace(advice=advice) if unknown else found


def _release(tool: str) -> ptx.Version | None:
    """The CUDA release of a tool, if it is there and says."""
    with suppress(WarploomError):
        if found := re.match(r"(\d+)\.(\d+)", toolchain.find_tool(tool).version):
            return int(found[1]), int(found[2])
    return None


def _nvrtc() -> Finding:
    try:
        release = nvrtc.version()
    except WarploomError as error:
        return Finding("nvrtc", "absent", error.message)
    detail, assembler = "{}.{}".format(*release), _release("ptxas")
    if assembler and assembler < release:
        advice = f"To compile CUDA C++ with tools of one release, {CUDA_EXTRA}."
        return Finding("nvrtc", "absent", f"{detail}, which is too new for this ptxas", advice)
    return Finding("nvrtc", "ok", detail)


def _route(device: runtime.Device) -> str:
    """What to add to a GPU's description if its driver gets PTX, and not cubins."""
    if not isinstance(device, CudaDevice) or not (assembler := _release("ptxas")):
        return ""
    driver, name = device.driver.version, device.target.name
    if not ptx.loads_cubins(driver, assembler):
        reason = f"it cannot load CUDA {assembler[0]}'s cubins"
    elif ptxas.nearest_chip(name) != name:
        reason = f"ptxas does not know {name}"
    else:
        return ""
    return f"; the driver compiles PTX itself, as {reason}"


def _devices() -> Iterator[Finding]:
    devices = runtime.devices()
    if not devices:
        advice = (
            "Kernels run on the emulator. A GPU needs NVIDIA's driver for CUDA 12 or later, "
            "or ROCm 6 or later."
        )
        yield Finding("gpu", "absent", runtime.why_no_device(), advice)
        return
    forced = emulation.reason()
    advice = f"NumPy arrays go to the emulator, as {forced}." if forced else ""
    yield Finding("driver", "ok", f"for {devices[0].platform} {devices[0].driver_version}", advice)
    for device in devices:
        name, card = f"gpu {device.index}", f"{device.name}, {device.memory_bytes / 2**30:.0f} GiB"
        try:
            chip = device.target
        except WarploomError as error:
            yield Finding(name, "absent", card, f"{error.message}.")
        else:
            detail = f"{card}, {chip.name}, {chip.multiprocessors} multiprocessors"
            yield Finding(name, "ok", detail + _route(device))


def _cache() -> Finding:
    advice = "To keep compiled kernels, set WARPLOOM_CACHE_DIR to a directory that you can write."
    directory = cache_directory()
    if directory is None:
        return Finding("cache", "absent", "there is no home directory", advice)
    directory = directory.absolute()
    nearest = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not (os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir()):
        return Finding("cache", "absent", f"{directory} cannot be written", advice)
    return Finding("cache", "ok", str(directory))
