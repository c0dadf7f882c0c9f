"""The disk cache, which has three kinds of file.

    KEY.kernel     a thread-level program and its binary, under the key of that program
    KEY.link       the key of that file, under the key of a program with its schedule chosen
    KEY.choices    what `precompile` chose for each class of sizes, under the key of a trace

A file is a line with the format's name and version, a line with the SHA-256 of its key and the
rest, and then JSON. Writers rename whole files into place, so processes need no locks, and any
file that is not exactly right counts as absent.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import re
import time
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, Literal

import warploom
from warploom import codegen, files
from warploom.errors import WarploomError
from warploom.ir import Program
from warploom.ir.parser import parse
from warploom.jit.choices import Choices
from warploom.schedule import Schedule
from warploom.targets import Target
from warploom.targets.ptx import Cubin

HEADER = b"warploom-cache 3"
MOST_BYTES = 64 << 20
"""Larger entries are neither written nor read."""
TOTAL_BYTES, MOST_ENTRIES = 1 << 30, 16384
"""Beyond either, the entries that were used longest ago are deleted."""
DRAFT_SECONDS = 3600
"""A draft of this age was left by a writer that was killed."""

_Kind = Literal["kernel", "link", "choices"]
_ENTRY = re.compile(r"[0-9a-f]{64}\.(kernel|link|choices)")
_COMPILER_PACKAGES = ("ir", "targets", "passes", "codegen", "elf")


@cache
def _source_fingerprint() -> str:
    root, digest = Path(warploom.__file__).parent, hashlib.sha256()
    for package in _COMPILER_PACKAGES:
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _digest(*parts: str) -> str:
    return hashlib.sha256(json.dumps([*parts, _source_fingerprint()]).encode()).hexdigest()


def key_for(text: str, target: Target, via: codegen.Route = "llvm") -> str:
    """The key of a program, as text at any stage after its schedule is chosen."""
    return _digest(text, repr(target), via, codegen.fingerprint(target, via))


def key_of_choices(traced: str, schedule: Schedule, target: Target) -> str:
    """No tool has a part in it, so emulation can do without them."""
    return _digest(traced, schedule.to_json(), repr(target))


def load(key: str) -> tuple[Program, codegen.Binary] | None:
    """The final program and its binary, if a sound entry has them."""
    if (entry := _read(key, "kernel")) is None:
        return None
    try:
        kernels = tuple(codegen.Resources(**kernel) for kernel in entry["kernels"])
        image, notices = base64.b64decode(entry["image"]), tuple(entry["notices"])
        if "ptx" in entry["stages"]:
            image = Cubin.assembled(image, entry["stages"]["ptx"], entry["stand_in"])
        binary = codegen.Binary(dict(entry["stages"]), image, kernels, notices)
        return parse(entry["program"], str(_path(key, "kernel"))), binary
    except (ValueError, KeyError, TypeError, WarploomError):
        return None


def store(key: str, program: str, binary: codegen.Binary) -> None:
    entry = {
        "program": program,
        "stages": binary.stages,
        "image": base64.b64encode(binary.image).decode(),
        "stand_in": isinstance(binary.image, Cubin) and binary.image.stand_in,
        "kernels": [asdict(kernel) for kernel in binary.kernels],
        "notices": binary.notices,
    }
    _write(key, "kernel", entry)


def holds(key: str) -> bool:
    """Whether the binary under a key is there, and is sound."""
    return _read(key, "kernel") is not None


def follow(key: str) -> str | None:
    """The key of the binary that a link leads to."""
    found = _read(key, "link")
    return found if isinstance(found, str) else None


def link(key: str, binary_key: str) -> None:
    """Make a key lead to a binary, unless the directory has refused that."""
    if (path := _path(binary_key, "kernel")) and os.path.isfile(path):  # noqa: PTH113 (it never raises)
        _write(key, "link", binary_key)


def load_choices(key: str) -> Choices:
    return Choices.from_json(_read(key, "choices") or {})


def store_choices(key: str, choices: Choices) -> bool:
    return _write(key, "choices", choices.to_json())


def _path(key: str, kind: _Kind) -> Path | None:
    root = files.cache_directory()
    return root and root / f"{key}.{kind}"


def _sealed(key: str, body: bytes) -> bytes:
    checksum = hashlib.sha256(key.encode() + body).hexdigest()
    return b"\n".join([HEADER, checksum.encode(), body])


def _read(key: str, kind: _Kind) -> Any:
    """What a sound file holds, or else None."""
    path = _path(key, kind)
    try:
        if path is None or not path.is_file() or path.stat().st_size > MOST_BYTES:
            return None
        data = path.read_bytes()
        body = data.split(b"\n", 2)[-1]
        if data != _sealed(key, body):
            return None
        with suppress(OSError):
            os.utime(path)  # It is now the last to be evicted.
        return json.loads(body)
    except (OSError, ValueError):
        return None


def _write(key: str, kind: _Kind, document: object) -> bool:
    """Write a file, and say whether the directory allowed it."""
    path, data, written = _path(key, kind), _sealed(key, json.dumps(document).encode()), False
    if path and len(data) <= MOST_BYTES:
        with suppress(WarploomError):
            files.write_whole(path, data)
            written = True
        if kind != "link":  # It is tiny, and as a rule follows its binary.
            with suppress(OSError):
                _evict(path.parent)
    return written


def _evict(root: Path) -> None:
    """It touches only files of its own naming, and other processes may be deleting them too."""
    entries = []
    for file in list(os.scandir(root)):
        with suppress(OSError):
            status = file.stat()
            if _ENTRY.fullmatch(file.name):
                entries.append((status.st_mtime_ns, status.st_size, file.name))
            elif files.DRAFT.fullmatch(file.name) and time.time() > status.st_mtime + DRAFT_SECONDS:
                (root / file.name).unlink()
    total = 0
    for count, (_, size, name) in enumerate(sorted(entries, reverse=True), 1):
        total += size
        if total > TOTAL_BYTES or count > MOST_ENTRIES:
            with suppress(OSError):
                (root / name).unlink()
