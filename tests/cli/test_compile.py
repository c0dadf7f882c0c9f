from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "targets", ["--target sm_80 sm_90a", "--target sm_80,sm_90a", "--target sm_80 --target sm_90a"]
)
def test_each_target_gets_its_files(warploom, targets: str) -> None:
    outcome = warploom("compile", "vecadd", *targets.split(), "--out", "my out")
    assert outcome.status == 0
    assert len(list(Path("my out").iterdir())) == 8
    for target in ("sm_80", "sm_90a"):
        stem = f"my out/vecadd.{target}"
        assert Path(f"{stem}.cubin").read_bytes().startswith(b"\x7fELF")
        assert f".target {target}" in Path(f"{stem}.ptx").read_text()
        assert "nvptx64" in Path(f"{stem}.ll").read_text()
        assert f"wrote {stem}.cubin" in outcome.out


def test_both_vendors_compile_at_once(warploom) -> None:
    outcome = warploom("compile", "vecadd", "--target", "sm_80", "gfx942", "--out", ".")
    assert Path("vecadd.sm_80.cubin").is_file()
    assert Path("vecadd.gfx942.hsaco").read_bytes().startswith(b"\x7fELF")
    assert "s_endpgm" in Path("vecadd.gfx942.s").read_text()
    assert "SGPRs" in outcome.out


def test_the_route_through_mlir_also_writes_the_module(warploom) -> None:
    pytest.importorskip("mlir", reason="needs the mlir extra")
    assert warploom("compile", "vecadd", "--via", "mlir", "--out", ".").status == 0
    assert "gpu.module" in Path("vecadd.sm_90a.mlir").read_text()


def test_the_emulator_needs_no_assembler(warploom, user_file, monkeypatch) -> None:
    monkeypatch.setenv("WARPLOOM_PTXAS", "no-such-program")
    assert warploom("run", user_file(), "--emulate").status == 0
    assert "WARPLOOM_PTXAS" in warploom("compile", user_file(), "--out", ".").err


def test_the_schedule_shows_in_the_resources(warploom, user_file) -> None:
    schedule = '{"version": 1, "warps": 2}'
    outcome = warploom("compile", user_file(), "--out", ".", "--schedule", schedule, "--json")
    (report,) = outcome.json["targets"]
    (launch,) = report["launches"]
    assert (report["target"], launch["threads"]) == ("sm_90a", 64)
    assert launch["registers"] > 0
    assert [Path(file).is_file() for file in report["files"]] == [True] * 4


def test_nothing_is_written_unless_every_target_compiles(warploom) -> None:
    schedule = '{"version": 1, "cluster": {"m": 2}}'
    options = "--target", "sm_90a,sm_75", "--schedule", schedule, "--dtype", "float16"
    outcome = warploom("compile", "gemm", *options, "--out", "made")
    assert outcome.status == 1
    assert "sm_75" in outcome.err
    assert not Path("made").exists()


def test_an_output_path_that_is_a_file_is_refused(warploom) -> None:
    Path("taken").touch()
    outcome = warploom("compile", "vecadd", "--out", "taken")
    assert outcome.status == 1
    assert "taken is not a directory" in outcome.err
