"""Each example against float64, on both matrix paths of the emulator and of the GPU."""

import inspect
from importlib import import_module

import ml_dtypes
import numpy as np
import pytest

import warploom as wl
from warploom import runtime
from warploom.cli.subject import load_subject
from warploom.cli.verification import verify_run
from warploom.kernels.accuracy import compare

pytestmark = pytest.mark.usefixtures("examples")

SHAPES = {
    # One that the tiles divide, and then ragged ones.
    "gemm_bias_gelu": ["m=128,n=128,k=128", "m=70,n=72,k=88", "m=33,n=17,k=51"],
    "rmsnorm_residual": ["m=8,n=1024", "m=5,n=777"],
    "cross_entropy": ["m=1,n=131072", "m=2,n=50257"],
    "grouped_query_attention": [
        "heads=2,kv_heads=1,length=128",
        "batch=2,heads=4,kv_heads=2,length=75,size=32,causal=1",
    ],
    "textbook_attention": ["heads=1,length=64", "batch=2,heads=1,length=75,size=32,causal=1"],
    "grouped_gemm": ["groups=3,m=200,n=64,k=128", "groups=4,m=90,n=37,k=45"],
    "int4_gemm": ["m=16,n=64,k=256", "m=67,n=40,k=75,group=32"],
    "mxfp4_gemm": ["m=3,n=64,k=256", "m=67,n=40,k=75"],
    "fp8_grouped_gemm": ["groups=3,m=150,n=136,k=272"],
    "rmsnorm_quantise": ["m=3,n=768", "m=2,n=777,block=777"],
    "stencil": ["m=16,n=256", "m=19,n=133"],
    "transpose": ["m=128,n=128", "m=67,n=131"],
    "histogram": ["n=4096", "n=3001,bins=7"],
    "two_pass_scan": ["n=8192", "n=13001"],
    "dropout": ["m=4,n=512", "m=5,n=77"],
    "sort_rows": ["m=3,n=77"],
    "top_k": ["m=1,n=5003,k=6"],
    "sample_tokens": ["m=9,n=200,k=12"],
    "welford": ["m=2,n=777"],
    "gated_recurrence": ["batch=1,time=75,channels=9"],
    "selective_scan": ["batch=2,channels=3,time=37,states=3"],
    "breadth_first_search": ["vertices=40,edges=90,source=3"],
}
LARGE_SHAPES = {
    # More tiles than a GPU has multiprocessors, so that blocks loop and run in clusters.
    "gemm_bias_gelu": "m=2040,n=2568,k=328",
    "rmsnorm_residual": "m=1001,n=4096",
    "cross_entropy": "m=67,n=128256",
    "grouped_query_attention": "batch=2,heads=12,kv_heads=3,length=777,size=128,causal=1",
    "textbook_attention": "batch=2,heads=5,length=1777,size=128,causal=1",
    "grouped_gemm": "groups=9,m=4099,n=1288,k=328",
    "int4_gemm": "m=1100,n=4104,k=640",
    "mxfp4_gemm": "m=1100,n=4104,k=640",
    "fp8_grouped_gemm": "groups=9,m=4099,n=1288,k=656",
    "rmsnorm_quantise": "m=1001,n=7168",
    "stencil": "m=1500,n=2052",
    "transpose": "m=1504,n=2056",
    "histogram": "n=3000001,bins=1000",
    "two_pass_scan": "n=20000003",
    "dropout": "m=1001,n=4100",
    "sort_rows": "m=1001,n=4096",
    "top_k": "m=32,n=262208",
    "sample_tokens": "m=33,n=128256",
    "welford": "m=1001,n=5000",
    "gated_recurrence": "batch=1,time=40003,channels=200",
    "selective_scan": "batch=3,channels=1000,time=777",
    "breadth_first_search": "vertices=1000003,edges=3000000,source=7",
}
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def kernel_of(name):
    return getattr(import_module(name), name)


@pytest.fixture(
    params=[
        pytest.param(("emulator", "sm_90a"), id="emulator-sm_90a"),
        pytest.param(("emulator", "sm_80"), id="emulator-sm_80"),
        pytest.param(("gpu", None), id="gpu", marks=pytest.mark.gpu),
        pytest.param(("gpu", "sm_90"), id="gpu-sm_90", marks=pytest.mark.gpu),
    ]
)
def build(request):
    """Gives a kernel's compiled code, and the function that runs it."""
    machine, target = request.param
    if machine == "gpu" and target and runtime.get_device().target.name != "sm_90a":
        pytest.skip("on any other chip than Hopper, the default target already uses mma.sync")

    def compile_(kernel, arguments):
        built = kernel.compile(*arguments, target=target)
        assert built.binary
        return built, built.emulate if machine == "emulator" else built

    return compile_


def verify(examples, name, shape, dtype, build):
    """As `warploom run` does, with poisoned outputs."""
    subject = load_subject(f"{examples / name}.py:{name}", shape, dtype, None)
    verdicts = verify_run(subject, *build(subject.kernel, subject.arguments)).verdicts
    assert verdicts
    assert [verdict for verdict in verdicts if not verdict.passed or verdict.unwritten] == []


@pytest.mark.parametrize(("name", "shape"), [(x, shape) for x in SHAPES for shape in SHAPES[x]])
@pytest.mark.sampled
def test_matches_float64(examples, name, shape, build):
    dtype = "float32" if name in ("stencil", "two_pass_scan") else "bfloat16"
    verify(examples, name, shape, dtype, build)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", SHAPES)
def test_matches_float64_when_it_fills_the_gpu(examples, name, dtype):
    def build(kernel, arguments):
        return (kernel.compile(*arguments),) * 2

    verify(examples, name, LARGE_SHAPES[name], dtype, build)


def test_grouped_gemm_skips_empty_groups_and_rows_in_no_group(build):
    kernel = kernel_of("grouped_gemm")
    x, w, _, out = kernel.make_inputs(BFLOAT16, groups=4, m=200, n=64, k=128)
    x[:3], x[150:], w[1], out[...] = np.nan, np.nan, np.nan, 7
    arguments = x, w, np.array([3, 4, 4, 133, 150], np.int32), out
    wanted = kernel.compute_reference(*arguments)
    build(kernel, arguments)[1](*arguments)
    assert compare(out, wanted).passed
    assert (out[:3] == 7).all() and (out[150:] == 7).all()


def test_cross_entropy_takes_huge_and_masked_logits(build):
    kernel = kernel_of("cross_entropy")
    logits = np.full((2, 300), 1e4, np.float32)
    logits[1, 10:] = -np.inf
    arguments = logits, np.array([299, 0]), np.zeros(2, np.float32)
    build(kernel, arguments)[1](*arguments)
    assert compare(arguments[-1], np.log([300, 10])).passed


def test_histogram_counts_repeats_and_drops_values_without_a_bin(build):
    values = np.array([2] * 1000 + [-1, 0, 4, 2**31 - 1, -(2**31)], np.int32)
    arguments = values, np.full(4, 9, np.int32)
    build(kernel_of("histogram"), arguments)[1](*arguments)
    assert arguments[1].tolist() == [1, 0, 1000, 0]


@pytest.mark.parametrize("name", SHAPES)
def test_is_short_and_carries_no_schedule(name):
    assert len(inspect.getsourcelines(kernel_of(name).function)[0]) < 40
    assert kernel_of(name).schedule == wl.Schedule()


def test_every_example_is_tested_and_listed(examples):
    names = {path.stem for path in examples.glob("*.py") if ".inputs\n" in path.read_text()}
    assert names == set(SHAPES) == set(LARGE_SHAPES)
    readme = (examples / "README.md").read_text()
    assert [name for name in names if f"({name}.py)" not in readme] == []
