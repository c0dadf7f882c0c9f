"""Rows that do not start or end at multiples of 16 bytes still move as whole vectors."""

from __future__ import annotations

import numpy as np
import pytest

import warploom as wl
from tests.passes.harness import BF16, DEFAULT, chosen, integers, normal, traced, wide
from warploom import emulator, passes
from warploom.ir import ops, to_text
from warploom.ir.parser import parse
from warploom.ir.verifier import verify
from warploom.kernels.cross_entropy import cross_entropy_kernel
from warploom.kernels.softmax import softmax_kernel
from warploom.passes.schedule import prepare_operands
from warploom.targets import get_target

S = wl.Schedule()


def placed(array, offset=0, gap=0):
    """A copy that starts `offset` elements past an aligned address, with gaps between its rows."""
    *outer, length = array.shape
    size = int(np.prod(outer)) * (length + gap)
    space = np.full(size + 64, 77).astype(array.dtype)
    start = -space.ctypes.data % 16 // array.itemsize + offset
    view = space[start : start + size].reshape(*outer, length + gap)[..., :length]
    view[...] = array
    return view


def lowered(kernel, *arguments, schedule=DEFAULT, target="sm_90a"):
    """The thread-level program, and the tensors whose accesses are realigned."""
    program, context = traced(kernel, *arguments, schedule=schedule, target=target)
    found = set()

    def note(name, program):
        if name == "realign":
            accesses = (x for x in program.body.walk() if isinstance(x, ops.Load | ops.Store))
            found.update(x.tensor.hint for x in accesses if x.realigned)

    passes.run(program, context, after=note)
    verify(program, context.target)
    return program, found


def run(kernel, *arguments, schedule=DEFAULT, target="sm_90a"):
    """The emulator faults at an access that is misaligned, races or leaves a tensor's elements."""
    program, found = lowered(kernel, *arguments, schedule=schedule, target=target)
    emulator.run(program, arguments, lanes=get_target(target).lanes)
    return found


def small(*shape, dtype=BF16, seed=0):
    """Small integers, so that sums are exact in every dtype."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


@wl.kernel
def add(x: wl.Tensor, y: wl.Tensor, out: wl.Tensor):
    for m, n in wl.parallel(*out.shape):
        out[m, n] = x[m, n] + y[m, n]


@pytest.mark.parametrize(
    ("dtype", "length", "tile", "target"),
    [
        (BF16, 1029, (1, 512), "sm_90a"),
        (BF16, 7, (8, 64), "sm_90a"),
        (np.int8, 275, (8, 128), "sm_80"),
        (np.float16, 133, (16, 64), "gfx942"),
    ],
    ids=["a warp to a row", "rows shorter than a vector", "bytes", "64 lanes"],
)
def test_each_tensor_has_shifts_of_its_own(dtype, length, tile, target):
    x, y, out = (
        placed(small(17, length, dtype=dtype, seed=offset), offset, gap)
        for offset, gap in ((0, 0), (3, 2), (5, 4))
    )
    schedule = S.tile(m=tile[0], n=tile[1]).warps(1)
    assert run(add, x, y, out, schedule=schedule, target=target) == {"x", "y", "out"}
    np.testing.assert_array_equal(out, x + y)


@pytest.mark.parametrize("dtypes", [(np.int8, np.float32), (np.float32, np.int8)])
def test_bytes_beside_float32_move_a_word_at_a_time(dtypes):
    x, y = (placed(small(9, 1031, dtype=dtypes[0], seed=n), n, n + 1) for n in (1, 3))
    out = placed(small(9, 1031, dtype=dtypes[1]), 2, 0)
    assert run(add, x, y, out, schedule=S.tile(m=1, n=1024).warps(1)) == {"x", "y", "out"}
    np.testing.assert_array_equal(out, x + y)


def test_an_update_in_place_touches_no_other_warps_elements():
    x, y = placed(small(9, 1100), 1, 1), placed(small(9, 1100, dtype=np.float32), 1)
    expected = wide(x) + y
    assert run(add, x, y, x, schedule=S.tile(m=1, n=1024).warps(2)) == {"x", "y", "out"}
    np.testing.assert_array_equal(wide(x), expected)


@wl.kernel
def band(x: wl.Tensor, out: wl.Tensor, by: int, stop: int):
    for m, n in wl.parallel(*out.shape):
        value = wl.load(x, (m, n + by), fill=9)
        wl.store(out, (m, n), value, where=(wl.index(n) > 5 * wl.index(m)) & (wl.index(n) < stop))


def test_masks_cut_vectors_at_either_end():
    x, out = placed(small(12, 151)), placed(small(12, 151, seed=1), 2)
    program, realigned = lowered(band, x, out, 0, 0, schedule=S.tile(m=8, n=128).warps(1))
    assert realigned == {"x", "out"}
    m, n = np.ogrid[:12, :151]
    for by, stop in (-13, 2**63 - 1), (21, 140), (2**62, 29), (3, -(2**63)):
        moved = np.where((n + by >= 0) & (n + by < 151), x[m, np.clip(n + by, 0, 150)], 9)
        expected = np.where((n > 5 * m) & (n < stop), wide(moved), wide(out))
        emulator.run(program, [x, out, by, stop])
        np.testing.assert_array_equal(wide(out), expected)


@wl.kernel
def chosen_columns(x: wl.Tensor, keep: wl.Tensor, out: wl.Tensor):
    for m, n in wl.parallel(*out.shape):
        wl.store(out, (m, n), x[m, n], where=keep[n] > 0)


def test_a_mask_from_memory_is_said_to_prevent_it():
    specs = wl.spec((8, 512), BF16), wl.spec(512, BF16), wl.spec((8, 512), BF16, (513, 1))
    remarks = chosen_columns.compile(*specs, target="sm_90a").remarks
    assert "out: not realigned, as its mask is no interval along n" in [x.text for x in remarks]


def test_aligned_rows_that_are_tiled_are_left_alone():
    padded = wl.spec((64, 4097), BF16, (4104, 1))
    assert lowered(add, padded, padded, padded)[1] == set()


def test_a_softmax_over_a_cluster():
    x, y = placed(normal(9, 2039, dtype=BF16), 1), placed(small(9, 2039))
    x[3] -= 100  # A position past the end would then be the maximum, if it counted.
    assert run(softmax_kernel, x, y, schedule=S.tile(m=1).cluster(n=2).warps(2)) == {"x", "y"}
    weights = np.exp(wide(x) - wide(x).max(1, keepdims=True))
    np.testing.assert_allclose(wide(y), weights / weights.sum(1, keepdims=True), 2**-7)


@wl.kernel
def scaled_rows(table: wl.Tensor, ids: wl.Tensor, weight: wl.Tensor, out: wl.Tensor):
    n = wl.whole(table.shape[1])
    for m in wl.parallel(out.shape[0]):
        out[m, n] = table[ids[m], n] * weight[n]


def test_gathered_rows_and_an_aligned_vector_of_odd_length():
    table, weight, out = (placed(small(*shape)) for shape in ((20, 251), (251,), (9, 251)))
    ids = integers(20, 9)
    found = run(scaled_rows, table, ids, weight, out, schedule=S.tile(m=4).warps(1))
    assert found == {"table", "weight", "out"}
    np.testing.assert_array_equal(out, table[ids] * weight)


@wl.kernel
def residual(a: wl.Tensor, b: wl.Tensor, r: wl.Tensor, c: wl.Tensor):
    for m, n in wl.parallel(*c.shape):
        acc = wl.zeros((m, n), wl.float32)
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[n, k], k)
        c[m, n] = (acc + r[m, n]).astype(c.dtype)


@pytest.mark.parametrize(
    ("dtype", "target"), [(BF16, "sm_90a"), (np.float32, "sm_80"), (np.int8, "sm_90a")]
)
def test_a_products_operand_and_epilogue(dtype, target):
    a, b = placed(small(70, 37), gap=3), placed(small(75, 37))
    r, c = (placed(small(70, 75, dtype=dtype), offset) for offset in (0, 3))
    schedule = S.tile(m=64, n=64, k=32).warps(4)
    assert run(residual, a, b, r, c, schedule=schedule, target=target) >= {"b", "r", "c"}
    exact = (wide(a) @ wide(b).T + wide(r)).clip(
        *((-128, 127) if dtype is np.int8 else (-1e9, 1e9))
    )
    np.testing.assert_array_equal(c, exact.astype(dtype))


def test_a_product_is_turned_so_that_its_result_can_be_realigned():
    a, b = wl.spec((1001, 64), BF16), wl.spec((512, 64), BF16)
    r, c = wl.spec((1001, 512), BF16), wl.spec((1001, 512), BF16, (1, 1001))
    (dot,) = chosen(residual, a, b, r, c).body.find(ops.Dot)
    assert "m" in dot.b.tile.sizes


def copied(kernel, *arguments):
    return {x.result.hint for x in chosen(kernel, *arguments).body.find(ops.Temporary)} - {"parts"}


@pytest.mark.parametrize(
    ("m", "k", "expected"),
    [(4096, 4095, {"a_copy", "b_copy"}), (64, 4095, {"a_copy"}), (4096, 4088, set())],
    ids=["both are reused", "the weights are read once", "aligned"],
)
def test_misaligned_operands_are_copied_if_they_are_reused(m, k, expected):
    shapes = (m, k), (4096, k), (m, 4096), (m, 4096)
    assert copied(residual, *(wl.spec(shape, BF16) for shape in shapes)) == expected


def test_a_product_of_aligned_copies(monkeypatch):
    monkeypatch.setattr(prepare_operands, "_LEAST_BYTES_TO_ALIGN", 0)
    a, b = placed(small(21, 130)).T, placed(small(130, 21), 1, 3)
    r, c = np.zeros((2, 130, 130), np.float32)
    assert copied(residual, a, b, r, c) == {"a_copy", "b_copy"}
    emulator.run(chosen(residual, a, b, r, c), [a, b, r, c])
    np.testing.assert_array_equal(c, wide(a) @ wide(b).T)


def test_the_default_schedule_moves_a_vocabulary_in_16_bytes():
    logits = wl.spec((2048, 50257), BF16)
    built = softmax_kernel.compile(logits, logits, target="sm_90a")
    vectors = 50257 // (8 * built.resources.threads * built.resources.cluster)
    assert built.stages["sass"].count("LDG.E.128") >= vectors > 1
    assert built.stages["sass"].count("STG.E.128") >= vectors
    assert not built.resources.spill_bytes
    text = built.stages["lower-to-threads"]
    assert to_text(parse(text)) == text


def test_long_rows_that_are_only_reduced_are_walked():
    def walks(rows, length):
        specs = wl.spec((rows, length), BF16), wl.spec(rows, "int64"), wl.spec(rows, "float32")
        return bool(chosen(cross_entropy_kernel, *specs, -100).body.find(ops.For))

    assert walks(4096, 50257) and walks(4096, 50256)
    assert not walks(64, 50257) and not walks(4096, 16384)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bfloat16", "int8", "float32"])
def test_slices_on_a_gpu(name):
    torch = pytest.importorskip("torch")
    spaces = torch.randint(-4, 5, (3, 1031, 2063), device="cuda").to(getattr(torch, name))
    for start, stop in (0, 2063), (1, 2062), (7, 1500):
        x, y, out = spaces[0, :, start:stop], spaces[1, :, -(stop - start) :], spaces[2].clone()
        expected = out.clone()
        expected[:, start:stop] = x + y
        add(x, y, out[:, start:stop])
        assert torch.equal(out, expected)


@pytest.mark.gpu
def test_gathered_rows_on_a_gpu():
    torch = pytest.importorskip("torch")
    for length in 77, 1001, 4099, 20001:
        table, weight = (
            torch.randint(-4, 5, shape, device="cuda").bfloat16()
            for shape in ((99, length), (length,))
        )
        ids = torch.randint(99, (1100,), device="cuda")
        scaled_rows(table, ids, weight, out := table.new_empty(1100, length))
        assert torch.equal(out, table[ids] * weight)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bfloat16", "float32"])
def test_odd_products_on_a_gpu(name):
    torch = pytest.importorskip("torch")
    for m, n, k in (1100, 3001, 1027), (9, 5001, 1027):
        a, b = (torch.randint(-2, 3, (rows, k), device="cuda").bfloat16() for rows in (m, n))
        r, c = torch.randint(-4, 5, (2, m, n + 2), device="cuda").to(getattr(torch, name))
        expected = c.clone()
        expected[:, 1:-1] = a.double() @ b.double().T + r[:, 2:]
        residual(a, b, r[:, 2:], c[:, 1:-1])
        assert torch.equal(c, expected)
