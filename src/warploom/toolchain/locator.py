"""The one place that knows where tools are installed."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from warploom.errors import ToolError

PACKAGES = {
    "ptxas": "nvidia-cuda-nvcc",
    "nvcc": "nvidia-cuda-nvcc",
    "nvdisasm": "nvidia-cuda-nvdisasm",
    "cuobjdump": "nvidia-cuda-cuobjdump",
}
"""The pip package that provides each tool."""

WHEEL_DIRECTORY = "nvidia/cu13/bin"
SYSTEM_DIRECTORY = "/usr/local/cuda/bin"


@dataclass(frozen=True)
class Tool:
    """An executable that has been found."""

    name: str
    path: Path

    @property
    def version(self) -> str:
        """Such as `13.0.88`. The tool is asked once."""
        return _version(self, self.identity)

    @property
    def identity(self) -> str:
        """Text that changes when the executable does. It costs no process."""
        return file_identity(self.path)

    def run(
        self,
        *arguments: str | Path,
        timeout: float = 300.0,
        directory: Path | None = None,
        check: bool = True,
    ) -> subprocess.CompletedProcess[str]:
        """Run it in `directory` and capture its output. With `check`, failure is a `ToolError`."""
        try:
            finished = subprocess.run(
                [self.path, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=timeout,
                cwd=directory,
            )
        except subprocess.TimeoutExpired:
            raise ToolError(f"{self.name} did not finish within {timeout:g} s") from None
        except OSError as error:
            raise ToolError(f"cannot run {self.path}: {error.strerror}") from None
        if check and finished.returncode:
            output = (finished.stderr or finished.stdout).strip()
            raise ToolError(f"{self.name} failed with status {finished.returncode}:\n{output}")
        return finished


def find_tool(name: str) -> Tool:
    """The tool that `WARPLOOM_<NAME>` names, or else the first that is installed.

    NVIDIA's wheels come first, then `CUDA_HOME`, `PATH` and `/usr/local/cuda`.
    """
    variable = f"WARPLOOM_{re.sub('[^A-Z0-9]', '_', name.upper())}"
    if chosen := os.environ.get(variable):
        if not (found := shutil.which(chosen)):
            message = f"{variable} is {chosen!r}, which is not an executable"
            raise ToolError(message, hint=f"point it at {name}, or unset it")
        return Tool(name, Path(found).absolute())
    if found := shutil.which(name, path=os.pathsep.join(_directories())):
        return Tool(name, Path(found).absolute())
    install = f"run `pip install {PACKAGES[name]}`" if name in PACKAGES else "put it on PATH"
    raise ToolError(f"cannot find {name}", hint=f"{install}, or set {variable} to its path")


def file_identity(path: Path) -> str:
    """A file's real path, size and time of last change."""
    status = path.stat()
    return f"{path.resolve()}:{status.st_size}:{status.st_mtime_ns}"


def _directories() -> Iterator[str]:
    yield from (str(Path(entry, WHEEL_DIRECTORY)) for entry in sys.path if entry)
    if home := os.environ.get("CUDA_HOME"):
        yield str(Path(home, "bin"))
    yield from filter(None, os.get_exec_path())
    yield SYSTEM_DIRECTORY


@cache
def _version(tool: Tool, identity: str) -> str:
    banner = tool.run("--version", timeout=30).stdout
    found = re.search(r"\bV(\d+(?:\.\d+)+)", banner) or re.search(r"(\d+(?:\.\d+)+)", banner)
    return found[1] if found else "unknown"
