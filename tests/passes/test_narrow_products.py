"""Products of tf32 and of bytes, whose wgmma reads only operands that are contiguous in depth."""

import numpy as np
import pytest

import warploom as wl
from warploom import runtime

ORDERS = {"CC": "wgmma", "CF": "wgmma", "FF": "wgmma", "FC": "mma.sync"}
each_order = pytest.mark.parametrize("orders", ORDERS)
each_dtype = pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])


@wl.kernel
def product(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor):
    for m, n in wl.parallel(*c.shape):
        acc = wl.zeros((m, n), c.dtype)
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k, precision="tf32")
        c[m, n] = acc


def check(dtype, orders, m, n, k, run):
    """The integers are exact in tf32, and so are their sums in float32."""
    draw, least = np.random.default_rng(0).integers, 0 if dtype == "uint8" else -100
    a, b = (
        draw(least, least + 200, shape).astype(dtype, order)
        for shape, order in zip([(m, k), (k, n)], orders, strict=True)
    )
    c = np.zeros((m, n), dtype if dtype == "float32" else "int32")
    result = run(a, b, c)
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))
    return result


def emulator(target):
    def run(*arguments):
        built = product.with_schedule(wl.Schedule().tile(m=64, n=64)).compile(
            *arguments, target=target
        )
        built.emulate(*arguments)
        return built

    return run


@each_order
@each_dtype
def test_hopper_takes_wgmma_unless_neither_operand_suits_it(dtype, orders):
    built = check(dtype, orders, 80, 48, 144, emulator("sm_90a"))
    assert ORDERS[orders] in built.stages["ptx"]
    assert not built.notices


@each_dtype
def test_mma_gets_its_operands_by_ldmatrix(dtype):
    built = check(dtype, "CF", 80, 48, 144, emulator("sm_80"))
    assert "ldmatrix" in built.stages["ptx"]
    assert "ld.shared" not in built.stages["ptx"]


@pytest.mark.gpu
@each_order
@each_dtype
def test_on_the_gpu(dtype, orders):
    check(dtype, orders, 2064, 2320, 400, product)
    if runtime.get_device().target.name == "sm_90a":
        check(dtype, orders, 272, 144, 400, lambda *x: product.compile(*x, target="sm_90")(*x))
