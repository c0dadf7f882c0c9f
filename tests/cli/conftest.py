import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from warploom.cli import main

DOUBLE = """\
import numpy as np

import warploom as wl


@wl.kernel
def double(x: wl.Tensor, y: wl.Tensor) -> None:
    for i in wl.parallel(x.shape[0]):
        y[i] = 2 * x[i]


@double.inputs
def inputs(dtype, n=300):
    return np.arange(n).astype(dtype), np.zeros(n, dtype)


@double.reference
def reference(x, y):
    return x + x
"""


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self) -> Any:
        return json.loads(self.out)


@pytest.fixture
def warploom(
    capsys: pytest.CaptureFixture[str], monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> Callable[..., Outcome]:
    """Runs the command in an empty directory. An exception that escapes it fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*arguments: object) -> Outcome:
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return Outcome(stop.value.code, *capsys.readouterr())

    return call


@pytest.fixture
def user_file(tmp_path: Path) -> Callable[..., str]:
    """Writes a user's kernel with some of its text replaced, and gives the `KERNEL` argument."""

    def write(changes: dict[str, str] | None = None, encoding: str = "utf-8") -> str:
        text = DOUBLE
        for old, new in (changes or {}).items():
            assert old in text
            text = text.replace(old, new)
        path = tmp_path / "my [bold] kernels" / "größe.py"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return f"{path}:double"

    return write
