"""What all tests share: a disk cache of their own, turns at the GPU, a stand-in driver."""

import fcntl
import gc
import os
import shutil
import sys
import zlib
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from warploom import runtime
from warploom.runtime import discovery, libcuda

from .runtime import stand_in

# Passes make many small objects, and collecting after each 700 took a fifteenth of the time.
gc.set_threshold(50_000, 5, 10)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--update-golden", action="store_true", help="rewrite the golden IR files")
    parser.addoption("--all", action="store_true", help="run every case of the `sampled` tests")


def _runs_alone(item: pytest.Item) -> bool:
    return any(marker.kwargs.get("alone") for marker in item.iter_markers("gpu"))


def _is_left_out(item: pytest.Item) -> bool:
    sampled = item.get_closest_marker("sampled") and not item.get_closest_marker("gpu")
    return bool(sampled) and zlib.crc32(item.name.encode()) % 2 == 1


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--all"):
        os.environ["WARPLOOM_ALL_STAGES"] = "1"
    # Each worker has one core, on which the further threads of a BLAS would only spin.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish() -> None:
    gc.freeze()  # No later collection need go through PyTorch's modules, or the tests themselves.


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=list(filter(_is_left_out, items)))
        items[:] = [item for item in items if not _is_left_out(item)]
    items.sort(key=_runs_alone)  # Last, so that the other workers need not wait for each.
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if marked and not runtime.devices():
        for item in marked:
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {runtime.why_no_device()}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """Workers share the GPU and the CPUs, except with a test that measures them or fills them."""
    if not hasattr(item.config, "workerinput") or item.get_closest_marker("skip"):
        return (yield)
    with Path(item.config.option.basetemp).with_name("machine.lock").open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if _runs_alone(item) else fcntl.LOCK_SH)
        try:
            return (yield)
        finally:
            if item.get_closest_marker("gpu"):
                _give_back_memory()
            fcntl.flock(lock, fcntl.LOCK_UN)  # A forked child may still have the file open.


def _give_back_memory() -> None:
    with suppress(RuntimeError):  # A test that left the context broken has failed already.
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
        if cupy := sys.modules.get("cupy"):
            cupy.get_default_memory_pool().free_all_blocks()


@pytest.fixture(scope="session", autouse=True)
def _private_disk_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path_factory.mktemp("warploom-cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def _spare_what_lasts() -> Iterator[None]:
    """Modules keep their compiled kernels, and going through all those would take seconds."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def _stand_in_library(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return stand_in.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def driver(
    _stand_in_library: Path,
    tmp_path_factory: pytest.TempPathFactory,
    monkeypatch: pytest.MonkeyPatch,
) -> Iterator[stand_in.Driver]:
    """Two Hopper GPUs behind a fresh copy of the stand-in, in place of any real driver."""
    path = Path(shutil.copy(_stand_in_library, tmp_path_factory.mktemp("driver")))
    loaded = stand_in.Driver(path)
    with monkeypatch.context() as patch:
        patch.setattr(libcuda, "LIBRARY", str(path))
        patch.setattr(discovery, "_search", cache(discovery._search.__wrapped__))
        # An earlier test may have started a framework on the real GPUs, which are other ones.
        if torch := sys.modules.get("torch"):
            patch.setattr(torch.cuda, "is_initialized", lambda: False)
        patch.delitem(sys.modules, "cupy", raising=False)
        patch.delenv("WARPLOOM_EMULATE", raising=False)
        patch.delenv(libcuda.VERSION_VARIABLE, raising=False)
        yield loaded
    loaded.close()
