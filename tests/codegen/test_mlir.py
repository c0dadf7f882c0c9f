"""The route through MLIR, for the whole library and both vendors."""

import re
from importlib.util import find_spec

import pytest

import warploom as wl
from warploom import codegen
from warploom.cli.subject import load_subject
from warploom.cli.verification import verify_run
from warploom.codegen import worker
from warploom.errors import ArgumentError, ToolError
from warploom.kernels.catalog import KERNELS

from ..amd.tools import library_kernel
from ..kernels.checks import ON_EVERY_TARGET

needs_mlir = pytest.mark.skipif(not find_spec("mlir"), reason="needs the mlir extra")

CASES = [(name, chip) for chip in ("sm_90a", "gfx942") for name in ON_EVERY_TARGET]
CASES += [("gemm", "sm_80"), ("gemm", "gfx1101"), ("scan", "gfx1101")]
COSTLY = r"\b(?:w?gmma\.mma|mma\.|cp\.async|ldmatrix|ex2|shfl|v_mfma|v_wmma|v_exp|s_barrier|bar\.)"
"""Instructions of which the two routes must have equally many."""


@needs_mlir
@pytest.mark.parametrize(("name", "chip"), CASES)
@pytest.mark.sampled
def test_the_library_compiles_to_the_same_work(name, chip):
    direct, built = (library_kernel(name, chip, via=via) for via in ("llvm", "mlir"))
    assert built.notices == ()
    for ours, theirs in zip(built.launches, direct.launches, strict=True):
        assert (ours.name, ours.threads, ours.shared_bytes) == (
            theirs.name,
            theirs.threads,
            theirs.shared_bytes,
        )
    stage = codegen.stage_names(built.target)[-1]
    texts = built.stages[stage], direct.stages[stage]
    for pattern in (
        COSTLY,
        r"\.param \.\w+(?: \d+ \.b8)?(?= )|\.reqntid \d+|\.(?:offset|size): +\d+",
    ):
        assert sorted(re.findall(pattern, texts[0])) == sorted(re.findall(pattern, texts[1]))


@pytest.mark.parametrize("chip", ["sm_80", "gfx942"])
def test_the_module_is_structured_and_in_upstream_dialects(chip):
    built = library_kernel("gemm", chip)
    text = codegen.to_mlir(built.stages.program("unroll"), built.target)
    dialects = set(re.findall(r"^ +(?:%.*? = )?(\w+)\.\w+", text, re.M))
    assert dialects - {"llvm", "rocdl", "nvvm"} == {"gpu", "scf", "arith", "vector", "memref"}
    assert "gpu.module" in text and "scf.for" in text


@needs_mlir
@pytest.mark.parametrize(
    ("chip", "dialect", "ending"),
    [("sm_90a", "nvvm", ["ptx", "sass"]), ("gfx942", "rocdl", ["amdgcn"])],
)
def test_each_conversion_is_a_stage_and_source_lines_come_through(chip, dialect, ending):
    stages = library_kernel("gemm", chip, via="mlir").stages
    wanted = ["mlir", "mlir-cf", f"mlir-{dialect}", "llvm", *ending]
    assert list(stages)[-len(wanted) :] == wanted
    assert "cf.cond_br" in stages["mlir-cf"] and "scf." not in stages["mlir-cf"]
    assert f"{dialect}.kernel" in stages[f"mlir-{dialect}"]

    def lines(text):
        return set(re.findall(r"\.loc\s+\d+ ([1-9]\d*)", text))

    assert lines(stages[ending[0]]) >= lines(library_kernel("gemm", chip).stages[ending[0]])


@needs_mlir
@pytest.mark.parametrize("via", ["llvm", "mlir"])
@pytest.mark.parametrize("name", ["vecadd", "layernorm", "softmax_online"])
def test_no_load_moves_before_the_wait_for_the_previous_kernel(name, via):
    before, after = (
        library_kernel(name, "sm_90a", via=via).stages["ptx"].split("griddepcontrol.wait")
    )
    assert "ld.global" not in before and "ld.global" in after
    assert "ld.global.nc" not in after, "ptxas may move such a load ahead of the wait"


@needs_mlir
def test_the_worker_reports_what_mlir_refuses_and_goes_on():
    with pytest.raises(ToolError, match=r"MLIR failed(?s:.*)nonsense"):
        worker.run_mlir("nonsense", [])
    assert "ModuleID" in worker.run_mlir("gpu.module @empty {}", [])[0]


def test_without_the_extra_only_the_binary_is_refused(monkeypatch):
    monkeypatch.setitem(worker._PACKAGES, "MLIR", ("no_such_package", worker._PACKAGES["MLIR"][1]))
    built = wl.kernel(KERNELS["vecadd"].function).compile(
        *[wl.spec((8,), "float32")] * 3, via="mlir"
    )
    with pytest.raises(ToolError, match=r"cannot find MLIR(?s:.*)warploom\[mlir\]"):
        _ = built.binary


def test_an_unknown_route_is_refused():
    with pytest.raises(ArgumentError, match="cannot compile via 'gcc'"):
        KERNELS["vecadd"].compile(*[wl.spec((8,), "float32")] * 3, via="gcc")


@needs_mlir
@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_the_library_is_right_on_the_gpu(name):
    subject = load_subject(name, "", "bfloat16", None)
    built = subject.kernel.compile(*subject.arguments, via="mlir")
    assert {x.passed for x in verify_run(subject, built, built).verdicts} == {True}
