"""Assembly as data: line maps, clean-up, liveness, data flow and diffs, and compiling for them.

A reader for each dialect gives a `Listing`, and every analysis works on that alone.
"""

from __future__ import annotations

from warploom.listing.amdgcn import read_amdgcn
from warploom.listing.cuda import translate
from warploom.listing.diagnostics import Diagnostic
from warploom.listing.flow import live_registers
from warploom.listing.model import Line, Listing
from warploom.listing.options import Options
from warploom.listing.ptx import read_ptx
from warploom.listing.ptx_cleanup import ParameterNames
from warploom.listing.sass import read_sass
from warploom.listing.stages import read_stage

__all__ = ["Diagnostic", "Line", "Listing", "Options", "live_registers", "read", "translate"]


def read(
    stage: str, text: str, clean: bool = True, parameters: ParameterNames | None = None
) -> Listing:
    """The text of `ptx`, `sass`, `amdgcn` or a stage of IR. `parameters` names those of PTX."""
    if stage == "ptx":
        return read_ptx(text, clean, parameters)
    return {"sass": read_sass, "amdgcn": read_amdgcn}.get(stage, read_stage)(text, clean)
