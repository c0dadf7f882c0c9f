from collections import Counter

import pytest

from warploom import codegen, language, passes
from warploom.jit import emulation


@pytest.fixture
def emulated(monkeypatch):
    """Host arrays go to the emulator, whose notice has been given."""
    monkeypatch.setenv("WARPLOOM_EMULATE", "1")
    monkeypatch.setattr(emulation, "_announced", True)


@pytest.fixture
def steps(monkeypatch, tmp_path):
    """Counts of the compiler's steps, which start from an empty disk cache."""
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path / "cache"))
    counts = Counter()
    groups = {passes.CHOOSE: "choose", passes.LOWER: "lower"}

    def count(module, name, label):
        original = getattr(module, name)

        def counted(*args, **kwargs):
            counts[label(*args)] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(module, name, counted)

    count(language, "trace", lambda *_: "trace")
    count(passes, "run", lambda program, context, group=None, *_: groups.get(group, "other"))
    count(codegen, "build", lambda *_: "build")
    return counts
