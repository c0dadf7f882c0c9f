"""Reading text files in any common encoding, running them, and writing files whole."""

from __future__ import annotations

import codecs
import linecache
import os
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from warploom.errors import ArgumentError

MAX_TEXT_BYTES = 32 * 2**20


def read_text(path: str | os.PathLike[str], limit: int = MAX_TEXT_BYTES) -> str:
    """A file's text with `\\n` line ends. It may be UTF-8, UTF-16, UTF-32 or Latin-1."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot read {path}: {_reason(error)}") from None
    if len(data) > limit:
        raise ArgumentError(f"{path} is larger than the limit of {limit:,} bytes")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8":
            problem = f"{path} is not valid {error.encoding} at byte {error.start}"
            raise ArgumentError(problem) from None
        text = data.decode("latin-1")
    if "\0" in text:
        raise ArgumentError(f"{path} holds binary data, not text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_whole(path: str | os.PathLike[str], data: bytes | str) -> None:
    """Write a file, and its directories, so that a reader sees all of it or what was there before.

    Text is written as UTF-8.
    """
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{os.urandom(8).hex()}.part"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(data.encode(errors="surrogateescape") if isinstance(data, str) else data)
        draft.replace(target)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {_reason(error)}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def _encoding(data: bytes) -> str:
    """What the byte-order mark says. Without one, UTF-16 shows by the zeros in ASCII letters."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if data.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    zeros = [byte == 0 for byte in data[:4]]
    if zeros == [False, True, False, True]:
        return "utf-16-le"
    return "utf-16-be" if zeros == [True, False, True, False] else "utf-8"


def _reason(error: Exception) -> str:
    if isinstance(error, FileExistsError):
        return f"{error.filename} is not a directory"
    return (getattr(error, "strerror", None) or str(error)).lower()


def run_as_module(name: str, file: str, text: str) -> ModuleType:
    """Run Python text as the module `name`, as if it were in `file`."""
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = file
    # The language and the error messages read source from here, whatever is on disk.
    lines = [f"{line}\n" for line in text.split("\n")]
    linecache.cache[file] = (len(text), None, lines, file)
    exec(compile(text, file, "exec", dont_inherit=True), vars(module))
    return module
