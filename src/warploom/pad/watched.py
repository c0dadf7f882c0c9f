"""The one file that the pad may write, and that another editor may change at any time."""

from __future__ import annotations

import hashlib
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from warploom import elf
from warploom.errors import ArgumentError
from warploom.files import encode_like, read_text, write_whole
from warploom.pad.request import MAX_SOURCE_BYTES, language_of


class Contents(NamedTuple):
    text: str
    cubin: bytes
    version: str
    """It changes when the contents do, and is empty for a file that does not exist."""


class WatchedFile:
    def __init__(self, path: Path) -> None:
        self.path, self.language = path.absolute(), language_of(path)

    def stamp(self) -> tuple[int, ...]:
        """Something cheap that changes whenever the file does."""
        with suppress(OSError):
            status = self.path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return ()

    def read(self) -> Contents:
        """A source file that does not exist yet is empty."""
        if self.language == "cubin":
            cubin = elf.read_bytes(self.path)
            return Contents("", cubin, hashlib.sha256(cubin).hexdigest())
        if not self.stamp():
            return Contents("", b"", "")
        text = read_text(self.path, MAX_SOURCE_BYTES)
        return Contents(text, b"", _version(text))

    def save(self, text: str, version: str) -> str | None:
        """Write over that version and no other. The answer is the new version, or None.

        The file keeps its encoding, its line ends and its permissions.
        """
        if self.language == "cubin":
            raise ArgumentError("a cubin cannot be saved from the pad")
        if self.read().version != version:
            return None
        if not version:
            write_whole(self.path, text.encode(errors="replace"))
            return _version(text)
        if not self.path.stat().st_mode & stat.S_IWUSR:
            raise ArgumentError(f"cannot write {self.path}: it is read-only")
        write_whole(self.path, encode_like(text, self.path.read_bytes()))
        return _version(text)


def _version(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
