"""Products of float64 get the matrix instruction where the chip has many float64 units."""

import numpy as np
import pytest

import warploom as wl
from warploom.ir import ops
from warploom.passes.analysis.banks import shared_accesses

from ..codegen.test_mlir import needs_mlir
from .harness import DEFAULT, Case, normal, stages

ORDERS = ["CC", "CF", "FC", "FF"]
SHAPES = {"sm_80": "m8n8k4", "sm_90a": "m16n8k8"}
LARGE = DEFAULT.tile(m=128, n=128, k=16).warps(8)
TOLERANCE = 1e-14
"""No narrower float on the way would pass."""


@wl.kernel
def product(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor):
    for m, n in wl.parallel(*c.shape):
        acc = wl.zeros((m, n), wl.float64)
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k)
        c[m, n] = acc


@wl.kernel
def batched(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor):
    for i, m, n in wl.parallel(*c.shape):
        k = wl.whole(a.shape[2])
        c[i, m, n] = wl.dot(a[i, m, k] + 1, b[i, k, n], k)


@wl.kernel
def chained(q: wl.Tensor, keys: wl.Tensor, v: wl.Tensor, out: wl.Tensor):
    for m in wl.parallel(q.shape[0]):
        d, e = wl.whole(q.shape[1]), wl.whole(v.shape[1])
        acc = wl.zeros((m, e), wl.float64)
        for n in wl.serial(keys.shape[0]):
            scores = wl.dot(q[m, d], keys[n, d], d)
            acc += wl.dot(scores * scores, v[n, e], n)
        out[m, e] = acc


def matrices(orders, m, n, k, schedule=DEFAULT):
    a, b = (
        normal(*shape, dtype=np.float64).copy(order)
        for shape, order in zip([(m, k), (k, n)], orders, strict=True)
    )
    return Case(product, (a, b, np.zeros((m, n))), {2: a @ b}, (schedule,), TOLERANCE)


def batches():
    a, b = normal(3, 20, 12, dtype=np.float64), normal(3, 12, 30, dtype=np.float64)
    return Case(batched, (a, b, np.zeros((3, 20, 30))), {2: (a + 1) @ b}, tolerance=TOLERANCE)


def chain():
    q, keys, v = (normal(*shape, dtype=np.float64) for shape in [(70, 32), (90, 32), (90, 24)])
    arguments, schedule = (q, keys, v, np.zeros((70, 24))), DEFAULT.tile(m=64, n=32).warps(4)
    return Case(chained, arguments, {3: (q @ keys.T) ** 2 @ v}, (schedule,), TOLERANCE)


CASES = {
    **{orders: lambda orders=orders: matrices(orders, 34, 50, 38) for orders in ORDERS},
    "odd": lambda: matrices("CC", 33, 17, 21),
    "large tiles": lambda: matrices("CC", 130, 70, 36, LARGE),
    "split": lambda: matrices("CF", 16, 16, 200, DEFAULT.split(k=4)),
    "batches": batches,
    "chain": chain,
}


def lowered(case, target):
    (schedule,) = case.schedules
    return stages(case.kernel, *case.arguments, schedule=schedule, target=target)


@pytest.mark.parametrize(
    ("name", "target", "via"),
    [
        *((name, "sm_90a", "llvm") for name in ("FF", "large tiles", "split", "batches", "chain")),
        ("FC", "sm_80", "llvm"),
        pytest.param("odd", "sm_80", "mlir", marks=needs_mlir),
    ],
)
@pytest.mark.sampled
def test_results(name, target, via):
    case = CASES[name]()
    kernel = case.kernel.with_schedule(*case.schedules)
    built = kernel.compile(*case.arguments, target=target, via=via)
    assert f"mma.sync.aligned.{SHAPES[target]}.row.col.f64.f64.f64.f64" in built.stages["ptx"]
    assert not built.resources.spill_bytes
    case.check(lambda arguments: built.emulate(*arguments))


@pytest.mark.parametrize("orders", ORDERS)
@pytest.mark.sampled
def test_fragments_are_read_without_bank_conflicts(orders):
    program = lowered(matrices(orders, 128, 128, 64, LARGE), "sm_90a")["lower-to-threads"]
    assert {access.ways for access in shared_accesses(program, 32)} == {1}


def test_the_default_loop_neither_spills_nor_copies_its_fragments():
    square = wl.spec((4096, 4096), wl.float64)
    built = product.compile(square, square, square, target="sm_90a")
    sass = built.stages["sass"]
    multiplying = sass[sass.index("DMMA") : sass.rindex("DMMA")]
    assert not built.resources.spill_bytes
    assert multiplying.count("MOV") < multiplying.count("DMMA") // 4


def test_a_result_feeds_the_next_dot_from_registers():
    program = lowered(chain(), "sm_90a")["promote-shared"]
    assert [bool(dot.a.axes) for dot in program.body.find(ops.Dot)] == [False, True]
    assert not program.body.find(ops.Read)


def test_chips_with_few_float64_units_keep_multiply_adds():
    (dot,) = lowered(CASES["CC"](), "sm_89")["infer-layouts"].body.find(ops.Dot)
    assert not dot.instruction


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_the_gpu(name):
    case = CASES[name]()
    case.check(lambda arguments: case.kernel.with_schedule(*case.schedules)(*arguments))
