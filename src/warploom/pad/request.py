"""What is to be compiled, and what comes of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from warploom.errors import ArgumentError
from warploom.files import reason
from warploom.listing import Diagnostic, Options, cuda, ptxas
from warploom.listing.resources import Resources

MAX_SOURCE_BYTES = 4 * 2**20
MAX_CUBIN_BYTES = 16 * 2**20
"""For what the page holds. A file that is named on the command line may be of any size."""
ALL_KERNELS = "*"

LANGUAGES = {
    **dict.fromkeys([".cu", ".cuh", ".cpp", ".cc", ".h", ".hpp"], "cuda"),
    ".py": "python",
    ".ptx": "ptx",
    ".sass": "sass",
    **dict.fromkeys([".cubin", ".fatbin", ".o", ".a", ".so"], "cubin"),
}
"""`cubin` stands for any compiled file."""
_SNIFFED_BYTES = 4096


@dataclass(frozen=True)
class Request:
    language: str
    source: str = ""
    cubin: bytes = b""
    """A compiled file that has no path, or the original of a listing that is being edited."""
    path: Path | None = None
    """Where the source belongs, so that it finds the headers and modules beside it."""
    options: Options = field(default_factory=Options)
    kernel: str = ""
    """For Python and compiled files, whose kernels are taken one at a time."""
    sizes: tuple[tuple[str, int], ...] = ()
    dtype: str = "float32"
    schedule: str = ""
    through_mlir: bool = False
    origin: Request | None = None
    """For edited SASS, the Python kernel whose arguments and launch it shares."""
    chip: str = ""
    """For PTX and compiled files, which name their own chips: the one that was asked for."""
    located: tuple[tuple[str, str], ...] = ()
    """Sources that the user gave, each after the name that line information has for it, if any."""
    as_source: bool = False
    """Whether PTX is linked to its own lines, even if the file that it names is at hand."""
    grad: tuple[str, ...] = ()
    """For Python, the tensors whose backward kernel stands in for the kernel itself."""

    def __post_init__(self) -> None:
        if self.language not in LANGUAGES.values():
            raise ArgumentError(f"unknown language {self.language[:60]!r}")
        if len(self.source) > MAX_SOURCE_BYTES:
            raise ArgumentError(f"the source is over the limit of {MAX_SOURCE_BYTES:,} characters")
        if len(self.cubin) > MAX_CUBIN_BYTES:
            raise ArgumentError(f"the cubin is over the limit of {MAX_CUBIN_BYTES:,} bytes")
        if "\0" in self.source:
            line = self.source.count("\n", 0, self.source.index("\0")) + 1
            raise ArgumentError(f"line {line} of the source has a null character")

    @property
    def file(self) -> str:
        """What line information and diagnostics call the source."""
        if self.language == "python":
            return str(self.path.absolute()) if self.path else "/pad/source.py"
        return {"ptx": ptxas.PTX, "sass": "source.sass"}.get(self.language, cuda.SOURCE)


class NamedSource(NamedTuple):
    """The file that line information names."""

    name: str
    text: str | None
    """None if it was not found, or may not be read."""


@dataclass
class Translation:
    """What a front end makes of a request. After an error it has no stages."""

    compiler: str = ""
    diagnostics: list[Diagnostic] = field(default_factory=list)
    stages: list[str] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)
    """Those of the stages that cost nothing more."""
    kernels: list[str] = field(default_factory=list)
    """Those of a Python file, or of one chip of a compiled file."""
    kernel: str = ""
    symbol: str = ""
    """That kernel's, in a compiled file."""
    chips: list[str] = field(default_factory=list)
    chip: str = ""
    is_packed: bool = False
    """Whether the code came out of a fat binary."""
    named: NamedSource | None = None
    passes: list[str] = field(default_factory=list)
    """The stages that are Warploom's IR: as traced, and after each pass."""
    sizes: dict[str, int] = field(default_factory=dict)
    launches: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By symbol, the threads and the dynamic shared memory of a Python kernel's blocks."""
    assembly: Assembly | None = None
    """Where ptxas has no part: for an AMD target, and for SASS."""
    source_lines: dict[str, list[int]] = field(default_factory=dict)
    """By symbol, the line of a SASS source that each instruction is on."""


@dataclass
class Assembly:
    """After an error it has no cubin."""

    cubin: bytes = b""
    target: str = ""
    resources: list[Resources] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)


class Explanation(NamedTuple):
    """What the compiler did with a Python kernel."""

    remarks: list[tuple[int, str, str]]
    """Each one's line, topic and text. The line is 0 for code from another file."""
    passes: dict[str, tuple[int, int]]
    """The lines that each added to the IR, and removed from it."""


def language_of(path: Path, data: bytes | None = None) -> str:
    """By its suffix. Programs have none, so whatever else is not text counts as compiled."""
    if path.suffix.lower() in LANGUAGES:
        return LANGUAGES[path.suffix.lower()]
    if data is None:
        try:
            with path.open("rb") as file:
                data = file.read(_SNIFFED_BYTES)
        except (OSError, ValueError) as error:
            raise ArgumentError(f"cannot read {path}: {reason(error)}") from None
    if b"\0" in data[:_SNIFFED_BYTES]:
        return "cubin"
    hint = f"it must be a program or a library, or end in one of {', '.join(LANGUAGES)}"
    raise ArgumentError(f"cannot tell what language {path} is in", hint=hint)
