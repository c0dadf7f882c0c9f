"""The suites, and the work that each case counts."""

import pytest

from warploom import bench, kernels
from warploom.bench import Case
from warploom.errors import ArgumentError


def test_the_full_suite_has_every_kernel_and_the_other_suites():
    cases = bench.select("kernels")
    workloads = {"paged_attention", "rmsnorm", "cross_entropy"}  # benchmarks/ times these.
    assert {case.kernel for case in cases} == set(kernels.__all__) - workloads - {"precompile"}
    assert {*bench.select("headline"), *bench.select("host")} < set(cases)
    assert len(cases) == len(set(cases))


def test_selection_by_kernel():
    assert [str(case) for case in bench.select("headline", ["gemm"])] == [
        "gemm m=4096,n=4096,k=4096 bfloat16",
        "gemm m=8192,n=8192,k=8192 bfloat16",
    ]


def test_rates_count_bytes_once_and_half_of_causal_attention():
    heads = {"batch": 1, "heads": 2, "length": 1000, "size": 100}
    assert Case.of("vecadd", "float32", n=1000).rate(1e-6) == (pytest.approx(12), "GB/s")
    assert Case.of("layernorm", "float16", m=3, n=10).bytes == 2 * (30 + 10 + 10 + 30)
    assert Case.of("gemm", "float32", m=10, n=20, k=50).rate(1e-9) == (pytest.approx(20), "TFLOP/s")
    assert Case.of("attention", "bfloat16", **heads).operations == 8e8
    assert Case.of("attention", "bfloat16", **heads, causal=1).operations == 4e8


@pytest.mark.parametrize(
    ("kernel", "dtype", "sizes", "message"),
    [
        ("conv", "float32", {"n": 1}, "unknown kernel 'conv'"),
        ("scan", "int8", {"n": 1}, "unknown dtype 'int8'"),
        ("scan", "float32", {"n": 1, "k": 2}, "unknown size of scan 'k'"),
        ("softmax", "float32", {"m": 4}, "positive size n"),
    ],
)
def test_bad_cases_are_refused(kernel, dtype, sizes, message):
    with pytest.raises(ArgumentError, match=message):
        Case.of(kernel, dtype, **sizes)
