"""Assembly as data: line maps, clean-up, liveness, data flow and diffs, and compiling for them.

A reader for each dialect gives a `Listing`, and every analysis works on that alone.
"""

from __future__ import annotations

from warploom.listing.amdgcn import read_amdgcn
from warploom.listing.cuda import assemble, translate
from warploom.listing.diagnostics import Diagnostic
from warploom.listing.diff import Row, compare, copied
from warploom.listing.flow import jumps, live_registers, relatives
from warploom.listing.help import explain
from warploom.listing.model import Line, Listing
from warploom.listing.options import Options
from warploom.listing.ptx import read_ptx
from warploom.listing.ptx_cleanup import ParameterNames
from warploom.listing.resources import Resources, read_resources
from warploom.listing.sass import read_sass
from warploom.listing.stages import read_stage
from warploom.listing.stripping import Stripped

__all__ = [
    "Diagnostic",
    "Line",
    "Listing",
    "Options",
    "Resources",
    "Row",
    "Stripped",
    "assemble",
    "compare",
    "copied",
    "explain",
    "jumps",
    "live_registers",
    "read",
    "read_resources",
    "relatives",
    "translate",
]


def read(
    stage: str, text: str, clean: bool = True, parameters: ParameterNames | None = None
) -> Listing:
    """The text of `ptx`, `sass`, `amdgcn` or a stage of IR. `parameters` names those of PTX."""
    if stage == "ptx":
        return read_ptx(text, clean, parameters)
    return {"sass": read_sass, "amdgcn": read_amdgcn}.get(stage, read_stage)(text, clean)
