"""What all of Warploom's helper processes have in common."""

from __future__ import annotations

import os
import signal
import sys
import tempfile
from typing import IO

from warploom.files import no_scratch


def python_environment(**more: str) -> dict[str, str]:
    """The environment in which a new Python imports what this one does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))} | more


def open_log() -> IO[bytes]:
    """A nameless file for what a process prints."""
    try:
        return tempfile.TemporaryFile(buffering=0)
    except OSError as error:
        raise no_scratch(error) from None


def read_log(log: IO[bytes]) -> str:
    log.seek(0)
    return log.read().decode(errors="replace").strip()


def ending(status: int) -> str:
    """How a process ended, such as `Segmentation fault` or `status 3`."""
    return (status < 0 and signal.strsignal(-status)) or f"status {status}"
