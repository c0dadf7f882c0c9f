"""What all tests share: a disk cache of their own, skipping without a GPU, a stand-in driver."""

import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import pytest

from warploom import runtime
from warploom.runtime import discovery, libcuda

from .runtime import stand_in


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--update-golden", action="store_true", help="rewrite the golden IR files")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if marked and not runtime.devices():
        for item in marked:
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {runtime.why_no_device()}"))


@pytest.fixture(scope="session", autouse=True)
def _private_disk_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path_factory.mktemp("warploom-cache")))
        yield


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
        patch.delenv("WARPLOOM_EMULATE", raising=False)
        yield loaded
    loaded.close()
