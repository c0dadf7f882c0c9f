"""Kernels unlike the library's: right when small, and compiled well at their real sizes."""

import numpy as np
import pytest

import warploom as wl
from warploom.ir import ops

from .cases import attention_gradients
from .harness import BF16, Case, normal, wide

T = wl.Tensor


@wl.kernel
def normed_product(x: T, gain: T, w: T, y: T):
    for m, n in wl.parallel(*y.shape):
        total, squares = wl.zeros((m, n)), wl.zeros(m)
        for k in wl.serial(x.shape[1]):
            squares += wl.sum(x[m, k].astype(wl.float32) ** 2, k)
            total += wl.dot(x[m, k] * gain[k], w[k, n], k)
        y[m, n] = total * wl.rsqrt(squares)


@wl.kernel
def swiglu(x: T, u: T, v: T, y: T):
    for m, n in wl.parallel(*y.shape):
        gate, value = wl.zeros((m, n)), wl.zeros((m, n))
        for k in wl.serial(x.shape[1]):
            gate += wl.dot(x[m, k], u[k, n], k)
            value += wl.dot(x[m, k], v[k, n], k)
        y[m, n] = gate / (1 + wl.exp(-gate)) * value


@wl.kernel
def linear_attention(q: T, k: T, v: T, y: T):
    d, e, i, j = wl.whole(q.shape[2]), wl.whole(v.shape[2]), wl.whole(64), wl.whole(64)
    for head in wl.grid(q.shape[0]):
        state = wl.zeros((d, e))
        for start in range(0, q.shape[1], 64):
            query, key, value = q[head, start + i, d], k[head, start + j, d], v[head, start + j, e]
            near = wl.where(j <= i, wl.dot(query, key, d), 0).astype(q.dtype)
            y[head, start + i, e] = wl.dot(near, value, j) + wl.dot(query, state.astype(q.dtype), d)
            state += wl.dot(key, value, j)


@wl.kernel
def min_plus(a: T, b: T, c: T):
    for m, n in wl.parallel(*c.shape):
        least = wl.full((m, n), wl.inf, wl.float32)
        for k in wl.serial(a.shape[1]):
            least = wl.minimum(least, wl.min(a[m, k] + b[k, n], k))
        c[m, n] = least


def small_cases():
    x, (u, v), gain = normal(70, 136, dtype=BF16), normal(2, 136, 72, dtype=BF16), BF16.type(2)
    y, gate = np.zeros((70, 72), BF16), wide(x) @ wide(u)
    normed = 2 * gate / np.linalg.norm(wide(x), axis=1, keepdims=True)
    yield Case(normed_product, (x, np.full(136, gain), u, y), {3: normed}, tolerance=1e-2)
    gated = gate / (1 + np.exp(-gate)) * (wide(x) @ wide(v))
    yield Case(swiglu, (x, u, v, y), {3: gated}, tolerance=1e-2)
    q, k, v = inputs = normal(3, 2, 136, 64, dtype=BF16)
    right = np.tril(wide(q) @ wide(k).swapaxes(1, 2)) @ wide(v)
    yield Case(linear_attention, (*inputs, np.zeros_like(q)), {3: right}, tolerance=1e-2)
    a, b = normal(40, 10), normal(10, 70)
    yield Case(min_plus, (a, b, np.zeros((40, 70), np.float32)), {2: (a[..., None] + b).min(1)})


each_case = pytest.mark.parametrize("case", [*small_cases()], ids=lambda x: x.kernel.__name__)


@each_case
def test_on_the_emulator(case):
    built = case.kernel.compile(*case.arguments, target="sm_90a")
    case.check(lambda arguments: built.emulate(*arguments))


@pytest.mark.gpu
@each_case
def test_on_the_gpu(case):
    case.check(lambda arguments: case.kernel(*arguments))


def at_size(kernel, *shapes, dtype="bfloat16"):
    built = kernel.compile(*(wl.spec(shape, dtype) for shape in shapes), target="sm_90a")
    assert (built.resources.spill_bytes, built.notices) == (0, ())
    return built


def test_row_sums_beside_a_product_stay_in_their_warps():
    built = at_size(normed_product, (8192, 4096), (4096,), (4096, 4096), (8192, 4096))
    assert "scratch" not in built.stages["promote-shared"]


def test_two_sums_leave_registers_for_a_division_without_branches():
    built = at_size(swiglu, (8192, 4096), *[(4096, 14336)] * 2, (8192, 14336))
    assert "div.rn" not in built.stages["ptx"]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_tiles_leave_room_for_what_follows_the_product(dtype):
    @wl.kernel
    def accumulate(a: T, b: T, c: T):
        for m, n in wl.parallel(*c.shape):
            total = wl.zeros((m, n), wl.int32)
            for k in wl.serial(a.shape[1]):
                total += wl.dot(a[m, k], b[n, k], k)
            c[m, n] += total

    operand, result = (wl.spec((4096, 4096), each) for each in ("int8", dtype))
    assert accumulate.compile(operand, operand, result, target="sm_90a").resources.spill_bytes == 0


def test_a_float32_quotient_is_still_rounded_exactly():
    assert "div.rn" in at_size(swiglu, *[(64, 64)] * 4, dtype="float32").stages["ptx"]


def test_a_chain_over_whole_axes_takes_one_warpgroup_and_converts_nothing():
    built = at_size(linear_attention, *[(256, 4096, 64)] * 4)
    assert built.resources.threads == 128 + 2 * 32  # A load role and a store role.
    assert 3 * built.resources.shared_bytes < built.target.shared_per_multiprocessor
    assert not built.stages.program("infer-layouts").body.find(ops.Convert)


def test_five_products_take_two_warpgroups():
    """Its tile of 128 by 128 spills a little, and still ran 13% faster than the next."""
    built = attention_gradients.compile(*[wl.spec((2**16, 64), "bfloat16")] * 7, target="sm_90a")
    assert (built.resources.threads, built.notices) == (384, ())
    assert built.resources.spill_bytes < 128


def test_work_on_all_pairs_passes_nothing_between_threads():
    built = at_size(min_plus, *[(4096, 4096)] * 3, dtype="float32")
    assert built.resources.shared_bytes == 0
    assert "shfl" not in built.stages["ptx"]
