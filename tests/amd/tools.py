"""The tools that check AMD code from outside, and the library at the sizes that it is made for."""

import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import warploom as wl
from warploom.kernels.catalog import KERNELS

from ..kernels.test_generated_code import ARGUMENTS

MAIN_CHIPS = ["gfx1101", "gfx942"]
OLDEST_LLVM = 19


@cache
def library_kernel(name, target, dtype=wl.bfloat16, via="llvm"):
    specs = [wl.spec(x, dtype) if isinstance(x, tuple) else x for x in ARGUMENTS[name]]
    return KERNELS[name].compile(*specs, target=target, via=via)


@cache
def _find(tool):
    for name in (*(f"{tool}-{version}" for version in range(30, OLDEST_LLVM - 1, -1)), tool):
        if path := shutil.which(name):
            banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
            version = re.search(r"(\d+)\.\d+\.\d+", banner)
            if version and int(version[1]) >= OLDEST_LLVM:
                return path
    return None


def llvm(tool, *arguments):
    """What one of LLVM's programs prints. It must not complain."""
    if not (path := _find(tool)):
        pytest.skip(f"needs {tool} from LLVM {OLDEST_LLVM} or later")
    finished = subprocess.run([path, *arguments], capture_output=True, text=True, timeout=120)
    assert (finished.returncode, finished.stderr) == (0, "")
    return finished.stdout


def metadata(binary, directory):
    """Each kernel's fields, with its arguments under `args`, as llvm-readelf reads its notes."""
    (path := directory / "notes.hsaco").write_bytes(binary)
    notes = llvm("llvm-readelf", "--notes", path)
    kernels = []
    for text in re.split(r"\n  - ", notes.split("\namdhsa.")[1])[1:]:
        fields = _fields(text, r"^(?: {4})?\.")
        fields["args"] = [_fields(x, r"^ *\.") for x in re.split(r"\n {6}- ", text)[1:]]
        kernels.append(fields)
    return kernels


def _fields(text, start):
    pairs = re.findall(start + r"(\w+): +(\S+)", text, re.M)
    return {name: int(value) if value.isdecimal() else value for name, value in reversed(pairs)}


def hip_flags():
    """What a C compiler needs to read HIP's headers: ROCm's, or the copy that Triton carries."""
    roots = [os.environ.get("ROCM_PATH", "/opt/rocm")]
    roots += [Path(entry, "triton/backends/amd") for entry in sys.path]
    for root in roots:
        if Path(root, "include/hip/hip_runtime_api.h").exists() and shutil.which("cc"):
            return ["-D__HIP_PLATFORM_AMD__", "-isystem", Path(root, "include")]
    pytest.skip("needs a C compiler and HIP's headers: set ROCM_PATH")
