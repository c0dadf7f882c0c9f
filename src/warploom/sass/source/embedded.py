"""The lines of a `!Cubin` block: a whole cubin, compressed, in base 64."""

from __future__ import annotations

import base64
import re
import zlib

from warploom import elf
from warploom.sass.errors import Refusal


def encode(cubin: bytes) -> list[str]:
    """The URL alphabet has no `/`, which would start comments."""
    return re.findall(".{1,100}", base64.urlsafe_b64encode(zlib.compress(cubin, 1)).decode())


def decode(text: str) -> bytes:
    stream = zlib.decompressobj()
    try:
        cubin = stream.decompress(base64.urlsafe_b64decode(text), elf.MAX_BYTES)
    except (ValueError, zlib.error):
        cubin = b""
    if not cubin or not stream.eof:
        problem = f"the !Cubin block is damaged, or exceeds {elf.MAX_BYTES:,} bytes"
        raise Refusal(problem, "disassemble the cubin again")
    return cubin
