from pathlib import Path
from types import SimpleNamespace

from warploom import runtime
from warploom.targets import get_target


def findings(outcome) -> dict[str, dict[str, str]]:
    return {finding["name"]: finding for finding in outcome.json["findings"]}


def test_an_installation_is_healthy(warploom, monkeypatch, tmp_path: Path) -> None:
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path / "not made yet"))
    outcome = warploom("doctor", "--json")
    assert (outcome.status, outcome.json["healthy"]) == (0, True)
    assert findings(outcome)["ptxas"]["detail"].startswith("13.")
    assert findings(outcome)["cache"]["detail"] == str(tmp_path / "not made yet")


def test_a_missing_assembler_fails_with_advice(warploom, monkeypatch) -> None:
    monkeypatch.setenv("WARPLOOM_PTXAS", "nowhere")
    outcome = warploom("doctor")
    assert outcome.status == 1
    assert "To assemble PTX, point it at ptxas, or unset it." in outcome.out


def test_what_is_optional_does_not_fail(warploom, monkeypatch) -> None:
    Path("file").touch()
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", "file/cache")
    monkeypatch.setenv("WARPLOOM_NVDISASM", "nowhere")
    monkeypatch.setattr(runtime, "devices", tuple)
    outcome = warploom("doctor", "--json")
    assert outcome.status == 0
    assert {findings(outcome)[name]["status"] for name in ("cache", "nvdisasm", "gpu")} == {
        "absent"
    }


def test_a_gpu_is_described(warploom, monkeypatch) -> None:
    card = SimpleNamespace(
        index=0,
        name="H",
        memory_bytes=80 << 30,
        platform="CUDA",
        driver_version="13.0",
        target=get_target("sm_90a"),
    )
    monkeypatch.setattr(runtime, "devices", lambda: (card,))
    found = findings(warploom("doctor", "--json"))
    assert found["driver"]["detail"] == "for CUDA 13.0"
    assert found["gpu 0"]["detail"] == "H, 80 GiB, sm_90a, 132 multiprocessors"
