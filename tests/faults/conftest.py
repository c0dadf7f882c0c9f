import pytest

from ..jit.conftest import steps  # noqa: F401
from ..runtime import stand_in


@pytest.fixture
def streams(driver, monkeypatch):
    return stand_in.install_frameworks(monkeypatch)
