"""Lets the tests import the examples, as a script beside them can."""

from pathlib import Path

import pytest


@pytest.fixture
def examples(monkeypatch):
    directory = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(directory)
    return directory
