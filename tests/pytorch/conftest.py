import pytest

from warploom.jit import emulation


@pytest.fixture(scope="session", autouse=True)
def _private_inductor_cache(tmp_path_factory):
    """Inductor's keys know an operator by its name alone, which an edited test would reuse."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(autouse=True)
def _cpu_tensors_are_emulated(monkeypatch):
    monkeypatch.setenv("WARPLOOM_EMULATE", "1")
    monkeypatch.setattr(emulation, "_announced", True)


@pytest.fixture
def cuda():
    if not pytest.importorskip("torch", reason="needs PyTorch").cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("cuda")
