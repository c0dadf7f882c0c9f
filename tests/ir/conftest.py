from pathlib import Path

import pytest


@pytest.fixture(params=["staged_gemm", "thread_loop"])
def sample(request: pytest.FixtureRequest) -> str:
    """Printer output that between them uses every part of the format."""
    return (Path(__file__).parent / f"{request.param}.ir").read_text(encoding="utf-8")
