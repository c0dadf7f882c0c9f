"""What every test shares: a disk cache of its own, and skipping where there is no GPU."""

from collections.abc import Iterator

import pytest


@pytest.fixture(scope="session", autouse=True)
def _private_disk_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path_factory.mktemp("warploom-cache")))
        yield


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if not marked:
        return
    from warploom import runtime

    if not runtime.devices():
        for item in marked:
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {runtime.why_no_device()}"))
