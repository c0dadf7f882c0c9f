"""What searches have found: one JSON file for each kernel, shape, dtype and device.

Files are renamed into place whole, so processes need no locks. A file that cannot be read counts
as absent, with a warning.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args
from weakref import WeakKeyDictionary

from warploom import files
from warploom.errors import ArgumentError, WarploomError
from warploom.ir import Program, to_text
from warploom.jit.choices import Sizes, sizes_from_json
from warploom.jit.compiler import Variant
from warploom.schedule import Schedule

FORMAT_VERSION = 1
MOST_BYTES = 8 << 20
_HASHED_HEADER = "warploom-ir 1"
"""A record's key has this line for the IR's own, so that it outlasts new versions of the IR."""
_DAMAGE = (ValueError, TypeError, KeyError, RecursionError)
Status = Literal["ok", "wrong", "refused", "crashed", "hung"]


class Trial(NamedTuple):
    """One candidate. Only one whose results were right has times."""

    schedule: Schedule
    status: Status
    seconds: float | None = None
    speedup: float | None = None
    """Over the kernel's own schedule, which was timed in turns with it."""
    note: str = ""

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"schedule": json.loads(self.schedule.to_json())}


@dataclass
class Record:
    """A search, finished or not."""

    compiler: str
    """A fingerprint. Trials under another compiler say nothing about this one."""
    trials: list[Trial] = field(default_factory=list)
    winner: Trial | None = None


def directory() -> Path | None:
    if chosen := os.environ.get("WARPLOOM_TUNING_DIR"):
        return Path(chosen)
    cache = files.cache_directory()
    return cache and cache / "tuned"


def folder_of(kernel: str) -> Path | None:
    root = directory()
    return root and root / re.sub(r"\W", "_", kernel)[:60]


def tuned_sizes(variant: Variant) -> list[Sizes]:
    """The sizes of all records that may be for this variant. `Entry` tells which of them are."""
    folder, found = folder_of(variant.traced.program.name), list[Sizes]()
    ranks = {name: kind.rank for name, kind in variant.types.items()}
    for path in sorted(folder.glob("*.json")) if folder and os.access(folder, os.R_OK) else ():
        with suppress(WarploomError, *_DAMAGE, AttributeError):  # `Entry.load` warns of it.
            sizes = sizes_from_json(json.loads(files.read_bytes(path, MOST_BYTES))["shapes"])
            if ranks == {name: len(x) for name, x in sizes.items() if isinstance(x, tuple)}:
                variant.rounded(sizes)
                found.append(sizes)
    return found


class Entry:
    """The file for one call on one card. `schedule` holds the choices that the search keeps."""

    def __init__(self, variant: Variant, sizes: Sizes, schedule: Schedule, device: str) -> None:
        self._key = {
            "kernel": variant.traced.program.name,
            "code": _fingerprint(variant.as_written(sizes)),
            "shapes": dict(sizes),
            "dtypes": {name: kind.dtype.name for name, kind in variant.types.items()},
            "device": device,
            "given": json.loads(schedule.to_json()),
        }
        folder = folder_of(variant.traced.program.name)
        self.path = folder and folder / f"{_digest(json.dumps(self._key))}.json"

    def load(self) -> Record | None:
        if not self.path or not os.path.isfile(self.path):  # noqa: PTH113 (it never raises)
            return None
        try:
            return _record(json.loads(files.read_bytes(self.path, MOST_BYTES)))
        except WarploomError as error:
            reason = error.message
        except _DAMAGE as error:
            reason = f"it is damaged ({type(error).__name__}: {str(error)[:100]})"
        warnings.warn(f"ignoring the tuning record {self.path}: {reason}", stacklevel=1)
        return None

    def save(self, record: Record) -> None:
        if not self.path:
            hint = "set WARPLOOM_TUNING_DIR"
            raise ArgumentError("there is no home directory to keep the results in", hint=hint)
        document = {
            "version": FORMAT_VERSION,
            **self._key,
            "compiler": record.compiler,
            "winner": record.winner and record.winner.to_json(),
            "trials": [trial.to_json() for trial in record.trials],
        }
        try:
            files.write_whole(self.path, json.dumps(document, indent=1) + "\n")
        except ArgumentError as error:
            hint = "make room, or set WARPLOOM_TUNING_DIR to a directory that you can write"
            raise ArgumentError(error.message, hint=hint) from None


def _record(document: Any) -> Record:
    if (version := document["version"]) != FORMAT_VERSION:
        raise ArgumentError(f"its version is {str(version)[:20]}, and not {FORMAT_VERSION}")
    winner = None if document["winner"] is None else _trial(document["winner"])
    return Record(document["compiler"], [_trial(item) for item in document["trials"]], winner)


def _trial(item: Any) -> Trial:
    trial = Trial(**{**item, "schedule": Schedule.from_json(json.dumps(item["schedule"]))})
    times = trial.seconds, trial.speedup
    if trial.status not in get_args(Status):
        raise ValueError("a trial has an unknown status")
    if trial.status == "ok" and not all(time and 1e-12 < time < 1e12 for time in times):
        raise ValueError("a trial has no time")
    if trial.status != "ok" and times != (None, None):
        raise ValueError("a trial that failed has a time")
    return trial


_fingerprints: WeakKeyDictionary[Program, str] = WeakKeyDictionary()


def _fingerprint(written: Program) -> str:
    """It changes with what the kernel computes, and not with where its source lies."""
    if written not in _fingerprints:
        _, _, program = to_text(written).partition("\n")
        _fingerprints[written] = _digest(f"{_HASHED_HEADER}\n{program}")
    return _fingerprints[written]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
