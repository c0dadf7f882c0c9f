"""What the library's kernels compile to under their default schedules. No GPU is needed."""

import inspect

import pytest

import warploom as wl
from warploom.ir import ops
from warploom.kernels.catalog import KERNELS

from .checks import ON_EVERY_TARGET

NVIDIA = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_120"]
ROWS, HEADS = (16384, 4096), (4, 16, 4096, 128)
ARGUMENTS = {
    "vecadd": [(2**26,)] * 3,
    "fused_gelu": [(2**26,)] * 3,
    "softmax": [ROWS] * 2,
    "softmax_online": [(512, 2**20)] * 2,
    "layernorm": [ROWS, ROWS[1:], ROWS[1:], ROWS, 1e-5],
    "scan": [(2**26,), (2**26,)],
    "scan_rows": [ROWS] * 2,
    "gemm": [(4096, 4096)] * 3,
    "attention": [*[HEADS] * 4, 0.1, False],
}


def build(name, dtype=wl.bfloat16, target="sm_90a", arguments=None):
    specs = [wl.spec(x, dtype) if isinstance(x, tuple) else x for x in arguments or ARGUMENTS[name]]
    return KERNELS[name].compile(*specs, target=target)


def assert_clean(built):
    assert built.notices == ()
    assert [launch.spill_bytes for launch in built.launches if launch.spill_bytes] == []


@pytest.mark.parametrize("target", NVIDIA)
@pytest.mark.parametrize("name", ON_EVERY_TARGET)
@pytest.mark.sampled
def test_no_notices_and_no_spills_on_any_target(name, target):
    assert_clean(build(name, target=target))


@pytest.mark.parametrize("name", ON_EVERY_TARGET)
def test_no_notices_and_no_spills_in_float32(name):
    assert_clean(build(name, wl.float32))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("attention", [*[HEADS] * 4, 0.1, True]),
        ("attention", [*[(4, 16, 4096, 64)] * 4, 0.1, False]),
        ("softmax", [(2048, 131072)] * 2),
        ("layernorm", [(2048, 131072), (131072,), (131072,), (2048, 131072), 1e-5]),
    ],
    ids=["causal", "small-heads", "long-softmax", "long-layernorm"],
)
def test_no_notices_and_no_spills_at_other_shapes(name, arguments):
    assert_clean(build(name, arguments=arguments))


def test_fused_gelu_becomes_one_launch_with_no_temporary():
    built = build("fused_gelu")
    written, lowered = built.stages.program("tile-ir").body, built.stages.program("unroll").body
    assert (len(written.find(ops.Parallel)), len(written.find(ops.Temporary))) == (2, 1)
    assert (len(built.launches), len(lowered.find(ops.Temporary))) == (1, 0)


@pytest.mark.parametrize("name", ["gemm", "attention"])
def test_products_on_hopper_use_tma_wgmma_and_a_loader_role(name):
    ptx = build(name).stages["ptx"]
    for instruction in ("cp.async.bulk.tensor", "wgmma.mma_async", "setmaxnreg"):
        assert instruction in ptx


def test_gemm_on_ampere_uses_async_copies_and_tensor_cores():
    ptx = build("gemm", target="sm_80").stages["ptx"]
    for instruction in ("cp.async", "ldmatrix", "mma.sync"):
        assert instruction in ptx


def test_float32_gemm_stays_off_the_tensor_cores():
    ptx = build("gemm", wl.float32).stages["ptx"]
    assert "fma.rn.f32" in ptx
    assert "tf32" not in ptx


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_are_short_and_carry_no_schedule(name):
    assert len(inspect.getsourcelines(KERNELS[name].function)[0]) < 40
    assert KERNELS[name].schedule == wl.Schedule()


@pytest.mark.parametrize("size", [4096, 6144, 8192])
def test_a_large_float32_product_takes_large_tiles_and_is_not_split(size):
    built = KERNELS["gemm"].compile(*[wl.spec((size, size), "float32")] * 3, target="sm_90a")
    assert "f32[m:256, n:128]" in built.stages["tile"]
    assert len(built.launches) == 2  # The first transposes `a`.
    assert built.stages["tile"].count("temporary(") == 1
