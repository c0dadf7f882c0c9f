"""The disk cache."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import warploom as wl
from warploom import codegen
from warploom.files import cache_directory
from warploom.jit import disk
from warploom.targets import get_target

from ..runtime.stand_in import aligned
from . import examples

HOPPER = get_target("sm_90a")


def build(size=512, schedule=examples.FIXED, target=HOPPER):
    """Compile a fresh kernel, as a new process would."""
    vector = wl.spec((size,), "float32")
    kernel = wl.kernel(examples.add).with_schedule(schedule)
    built = kernel.compile(vector, vector, vector, target=target)
    assert built.binary
    return built


def test_an_entry_spares_the_lowering_and_the_back_end(steps):
    first, second = build(), build(size=4096)
    assert (steps["lower"], steps["build"]) == (1, 1)
    assert (second.binary, second.launches) == (first.binary, first.launches)
    assert second.stages["ptx"] == first.stages["ptx"]
    a, c = aligned(32) + 1, aligned(32)
    second.emulate(a, a, c)
    np.testing.assert_array_equal(c, 2)


def test_whatever_changes_the_code_changes_the_key(steps, monkeypatch):
    build()
    build(schedule=examples.FIXED.tile(i=512))
    build(target="sm_80")
    build(target=replace(HOPPER, multiprocessors=114))
    monkeypatch.setattr(codegen, "fingerprint", lambda *_: "newer tools")
    build()
    monkeypatch.setattr(disk, "_source_fingerprint", lambda: "newer Warploom")
    build()
    assert steps["build"] == len(list(cache_directory().glob("*.kernel"))) == 6


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "one bit": lambda data: data[:-900] + bytes([data[-900] ^ 1]) + data[-899:],
    "another version": lambda data: data.replace(disk.HEADER, b"warploom-cache 0"),
    "another key's": lambda data: disk._sealed("0" * 64, data.split(b"\n", 2)[2]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt_and_replaced(steps, damage):
    sound = build()
    (entry,) = cache_directory().glob("*.kernel")
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert build().binary == build().binary == sound.binary
    assert steps["build"] == 2


def test_an_entry_beyond_the_size_limit_is_not_read(steps, monkeypatch):
    build()
    monkeypatch.setattr(disk, "MOST_BYTES", 100)
    build()
    assert steps["build"] == 2


def test_an_unwritable_directory_means_no_caching(steps):
    cache_directory().write_text("a file is in the way")
    assert build().binary == build().binary
    assert steps["build"] == 2


def test_the_directory_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("WARPLOOM_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "relative/and/so/ignored")
    assert cache_directory() == tmp_path / ".cache/warploom"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_directory() == tmp_path / "xdg/warploom"


PROCESS = """
import sys, examples, warploom as wl
vector = wl.spec((512,), "float32")
wl.kernel(examples.add).with_schedule(examples.FIXED).compile(*[vector] * 3, target="sm_90a").binary
heavy = {"llvmlite", "warploom.emulator", "warploom.passes.lower.lower_to_threads"}
print(*heavy & set(sys.modules))
"""


def start_process():
    path = os.pathsep.join([str(Path(__file__).parent), str(Path(wl.__file__).parents[1])])
    command, environment = [sys.executable, "-c", PROCESS], os.environ | {"PYTHONPATH": path}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def test_processes_share_one_entry_and_a_later_one_imports_nothing_heavy(steps):
    for process in [start_process() for _ in range(3)]:
        process.communicate(timeout=300)
        assert process.returncode == 0
    assert len(list(cache_directory().glob("*.kernel"))) == 1
    assert start_process().communicate(timeout=300)[0] == "\n"
    build()
    assert "build" not in steps
