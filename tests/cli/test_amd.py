"""The tools on AMD targets and through MLIR."""

import json
from pathlib import Path

import pytest

GEMM = "gemm", "--dtype", "float16", "--shape", "m=64,n=64,k=64"


def test_explore_writes_the_amdgcn_the_code_object_and_amds_resources(warploom) -> None:
    assert warploom("explore", *GEMM, "--target", "gfx942", "--out", ".").status == 0
    assert "v_mfma" in next(Path().glob("*-amdgcn.s")).read_text()
    assert Path("kernel.hsaco").read_bytes().startswith(b"\x7fELF")
    resources = json.loads(Path("resources.json").read_text())
    (launch,) = resources["launches"]
    assert resources["warp_width"] == 64
    assert min(launch["registers"], launch["scalar_registers"], launch["shared_bytes"]) > 0
    assert "VGPRs" in Path("index.md").read_text()


def test_explore_writes_mlirs_stages(warploom) -> None:
    pytest.importorskip("mlir", reason="needs the mlir extra")
    assert (
        warploom("explore", "vecadd", "--target", "gfx1101", "--via", "mlir", "--out", ".").status
        == 0
    )
    names = sorted(path.name for path in Path().glob("*.mlir"))
    assert [name[3:] for name in names] == ["mlir.mlir", "mlir-cf.mlir", "mlir-rocdl.mlir"]


def test_occupancy_counts_scalar_registers(warploom) -> None:
    (kernel,) = warploom("occupancy", *GEMM, "--target", "gfx942", "--json").json["kernels"]
    assert kernel["limits"]["scalar registers"] == 800 // kernel["scalar_registers"]
