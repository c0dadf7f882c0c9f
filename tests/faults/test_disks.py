"""Writers that are killed, disks that are full or read-only, and a cache that many share."""

import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import warploom as wl
from warploom import files
from warploom.files import cache_directory
from warploom.jit import disk
from warploom.jit.tuning.store import Entry, Record, Trial
from warploom.toolchain import find_tool

from ..jit import examples
from ..jit.test_disk import build
from ..runtime.stand_in import aligned
from .forks import FORK, PATIENCE, Fork

ROOT = Path(__file__).parents[2]
SCHEDULES = [examples.FIXED.tile(i=size) for size in (128, 256, 512)]


def killed_while_writing(work):
    """The system ends the process when the file that it is writing reaches 100 bytes."""
    write_whole = files.write_whole

    def limited(*arguments):
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        write_whole(*arguments)

    def run():
        files.write_whole = limited
        work()

    assert Fork(run).result() == -signal.SIGXFSZ


def test_a_kill_during_a_cache_write_leaves_a_draft_that_is_swept_up_later(steps):
    killed_while_writing(build)
    (draft,) = cache_directory().iterdir()
    assert draft.stat().st_size == 100
    assert build().binary == build().binary
    assert (steps["build"], draft.exists()) == (1, True)
    os.utime(draft, (0, time.time() - disk.DRAFT_SECONDS - 1))
    build(schedule=SCHEDULES[0])
    assert not draft.exists()


def test_a_kill_during_a_tuning_write_keeps_the_last_record(steps):
    variant, call = wl.kernel(examples.add).trace(*(aligned(512) for _ in "abc"))
    entry = Entry(variant, call.sizes, wl.Schedule(), "A card")
    record = Record("", winner=Trial(examples.FIXED, "ok", 1e-6, 2.0))
    entry.save(record)
    killed_while_writing(lambda: entry.save(Record("", [record.winner])))
    assert entry.load() == record


@pytest.mark.parametrize("limit", ["TOTAL_BYTES", "MOST_ENTRIES"])
def test_the_entry_that_was_used_longest_ago_is_evicted(steps, monkeypatch, limit):
    first, second, third = SCHEDULES
    for age, schedule in ((200, first), (100, second)):
        before = set(cache_directory().glob("*"))
        build(schedule=schedule)
        entry, link = sorted(set(cache_directory().glob("*")) - before, key=lambda x: x.suffix)
        os.utime(entry, (0, time.time() - age - 1))
        os.utime(link, (0, time.time() - age))
    (foreign := cache_directory() / "mine.kernel").touch()
    os.utime(foreign, (0, 0))
    monkeypatch.setattr(disk, limit, 4 if limit == "MOST_ENTRIES" else 2.5 * entry.stat().st_size)
    for schedule in (first, third, first, third):
        build(schedule=schedule)
    assert (steps["build"], entry.exists(), foreign.exists()) == (3, False, True)


def test_eight_processes_fill_and_evict_one_cache(steps, monkeypatch):
    expected = [build(schedule=schedule).binary for schedule in SCHEDULES]
    shutil.rmtree(cache_directory())
    monkeypatch.setattr(disk, "MOST_ENTRIES", 2)
    together = FORK.Barrier(8)

    def work():
        together.wait(PATIENCE)
        return [build(schedule=schedule).binary for schedule in SCHEDULES * 2]

    assert [fork.result() for fork in [Fork(work) for _ in range(8)]] == [expected * 2] * 8
    left = [disk.load(path.stem) for path in cache_directory().glob("*.kernel")]
    assert 1 <= len(left) <= 2 and all(binary.image in expected for _, binary in left)


def test_a_cubin_that_is_cut_short_is_neither_used_nor_cached(steps, monkeypatch, tmp_path):
    ptxas, real = tmp_path / "ptxas", shlex.quote(str(find_tool("ptxas").path))
    ptxas.write_text(f'#!/bin/sh\ntrap "" XFSZ\nulimit -f 2\nexec {real} "$@"\n')
    ptxas.chmod(0o755)
    monkeypatch.setenv("WARPLOOM_PTXAS", str(ptxas))
    with pytest.raises(wl.ToolError, match="ptxas wrote a damaged cubin"):
        build()
    assert not cache_directory().exists()


def on_a_mount(options: str, variable: str, directory: Path, *arguments: str):
    """Run Python with a variable that names a tiny file system, whose limits bind root too."""
    mount = 'mount -t tmpfs -o "$0" tiny "$1" && shift && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, options, str(directory)]
    if not shutil.which("unshare") or subprocess.run([*command, "true"], timeout=60).returncode:
        pytest.skip("it needs a mount namespace")
    environment = {
        name: value for name, value in os.environ.items() if not name.endswith(("_HOME", "_DIR"))
    }
    paths = os.pathsep.join(str(x) for x in (Path(wl.__file__).parents[1], ROOT))
    environment |= {"HOME": str(directory), variable: str(directory), "PYTHONPATH": paths}
    return subprocess.run(
        [*command, sys.executable, *arguments],
        env=environment,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


COMPILE_AND_TUNE = """
import os, numpy as np, warploom as wl
from warploom.jit.tuning import search
from tests.jit import examples
from tests.tuning.stand_ins import EmulatedRunner

search.ProblemRunner, arrays = EmulatedRunner, np.zeros((3, 512), np.float32)
add = wl.kernel(examples.add)
print(add.compile(*arrays, target="sm_90a").binary[:4])
print([name for _, _, names in os.walk(os.environ["HOME"]) for name in names])
if not os.statvfs(os.environ["HOME"]).f_flag & os.ST_RDONLY:
    open(os.path.expanduser("~/filler"), "w").write(".")
try:
    add.tune(*arrays)
except wl.WarploomError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("options", "cause"), [("size=4k", "no space left"), ("ro", "read-only file system")]
)
def test_a_home_that_cannot_be_written_stops_only_tuning(tmp_path, options, cause):
    finished = on_a_mount(options, "HOME", tmp_path, "-c", COMPILE_AND_TUNE)
    assert finished.returncode == 0, finished.stderr
    magic, litter, error, hint = finished.stdout.splitlines()
    assert (magic, litter) == (r"b'\x7fELF'", "[]")
    assert error.startswith(f"cannot write {tmp_path}") and cause in error
    assert "WARPLOOM_TUNING_DIR" in hint


@pytest.mark.parametrize("size", ["4k", "16k"])
def test_a_full_temporary_directory_is_named(tmp_path, size):
    """The PTX does not fit, or only the cubin does not."""
    command = "-m", "warploom", "compile", "gemm", "--dtype", "bfloat16", "--out", str(tmp_path)
    finished = on_a_mount(f"size={size}", "TMPDIR", tmp_path, *command)
    assert finished.returncode == 1
    assert finished.stderr.startswith(f"error: cannot keep temporary files in {tmp_path}: no space")
