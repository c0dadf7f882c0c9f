"""What each kernel takes of the chip, from the metadata at the end of its assembly."""

from __future__ import annotations

import re

_FIELD = re.compile(r"^(?:  - |    )\.(\w+): +'?([^'\s]+)'?$", re.M)
"""A kernel's own fields. Those of its arguments are indented further."""


def read_usage(assembly: str) -> dict[str, dict[str, int]]:
    """The numbers in each kernel's metadata, such as `vgpr_count`, by its entry symbol."""
    listed = assembly.rpartition("amdhsa.kernels:")[2].partition("\namdhsa.")[0]
    kernels = [dict(_FIELD.findall(text)) for text in re.split(r"\n(?=  - )", listed)[1:]]
    return {
        fields["symbol"].removesuffix(".kd"): {
            name: int(text) for name, text in fields.items() if text.isdecimal()
        }
        for fields in kernels
    }
