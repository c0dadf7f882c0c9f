"""What each vendor's back end starts from."""

from __future__ import annotations

import re
from types import ModuleType

from warploom.codegen import control, memory, threads, values
from warploom.codegen.emitter import Rule
from warploom.ir import Op


def all_rules(*own: ModuleType) -> dict[type[Op], Rule]:
    """The rules that every vendor shares, and the `RULES` of a vendor's own modules."""
    modules = values, control, memory, threads, *own
    return {kind: rule for module in modules for kind, rule in module.RULES.items()}


def plain_name(name: str) -> str:
    """A name in ASCII letters, digits and underscores."""
    return re.sub(r"[^A-Za-z0-9_]", lambda found: f"u{ord(found[0]):04x}", name)
