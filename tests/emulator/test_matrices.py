"""Fragments, mma, ldmatrix and wgmma, against the PTX manual's tables written out in full."""

import numpy as np
import pytest

from warploom.ir import ops
from warploom.ir.dtypes import bfloat16, float16, float32, float64, int8, int32, uint8

from .sketch import Threads, aligned, permuted, registers

# Lane 0's elements. Lane l is l // 4 rows down and l % 4 runs of neighbours across.
RESULT = [(0, 0), (0, 1), (8, 0), (8, 1)]
A_K16 = [*RESULT, (0, 8), (0, 9), (8, 8), (8, 9)]
A_K32 = [(row, start + i) for start in (0, 16) for row in (0, 8) for i in range(4)]
SHAPES = [
    (float16, 8, RESULT, [0, 1]),
    (float16, 16, A_K16, [0, 1, 8, 9]),
    (bfloat16, 16, A_K16, [0, 1, 8, 9]),
    (float32, 8, [(0, 0), (8, 0), (0, 4), (8, 4)], [0, 4]),
    (int8, 32, A_K32, [0, 1, 2, 3, 16, 17, 18, 19]),
    (uint8, 32, A_K32, [0, 1, 2, 3, 16, 17, 18, 19]),
]


def fragments(matrix, first, run=2):
    """Each thread's elements, where each warp has 16 rows of its own."""
    return np.array(
        [
            [matrix[top + lane // 4 + row, lane % 4 * run + column] for row, column in first]
            for top in range(0, len(matrix), 16)
            for lane in range(32)
        ]
    )


def results(matrix):
    return fragments(matrix, [(r, n + c) for n in range(0, matrix.shape[1], 8) for r, c in RESULT])


@pytest.mark.parametrize(("dtype", "k", "a_first", "b_first"), SHAPES)
def test_mma(dtype, k, a_first, b_first):
    wide, run = float32 if dtype.is_float else int32, 4 // dtype.bytes
    a, b = aligned((16, k), dtype.numpy), aligned((8, k), dtype.numpy)
    c = aligned((16, 8), wide.numpy)
    a = a + dtype.numpy.type(120 * (dtype == uint8))
    expected = a.astype(float) @ b.astype(float).T + c
    if dtype == float32:
        a += 2**-12
    s = Threads()
    with s.kernel():
        left = s.given(fragments(a, a_first, run))
        right = s.given(fragments(b, [(0, row) for row in b_first], run))
        kept = s.keep(s.value(ops.Mma(k, left, right, s.given(results(c))), registers(wide, 4)))
    s.run()
    assert (kept == results(expected)).all()


@pytest.mark.parametrize(("m", "k"), [(8, 4), (16, 4), (16, 8), (16, 16)])
def test_mma_of_float64(m, k):
    a, b, c = (aligned(shape, np.float64) + 2**-20 for shape in [(m, k), (8, k), (m, 8)])
    a_first = [(row, column) for column in range(0, k, 4) for row in range(0, m, 8)]
    sums, s = RESULT[: m // 4], Threads()
    with s.kernel():
        left = s.given(fragments(a, a_first, 1))
        right = s.given(fragments(b, [(0, row) for row in range(0, k, 4)], 1))
        multiply = ops.Mma(k, left, right, s.given(fragments(c, sums)))
        kept = s.keep(s.value(multiply, registers(float64, len(sums))))
    s.run()
    assert (kept == fragments(a @ b.T + c, sums)).all()


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix_and_stmatrix(count, transpose):
    s, rows = Threads(), np.arange(256, dtype=np.float16).reshape(32, 8)
    with s.kernel():
        s.upload(rows)
        s.emit(ops.Barrier("warp"))
        backwards = s.shared(s.mul(s.sub(31, s.thread), 16))
        fragment = s.value(ops.LoadMatrix(backwards, transpose), registers(float16, 2 * count))
        loaded = s.keep(fragment)
        s.emit(ops.StoreMatrix(s.shared(s.add(s.mul(s.thread, 16), 512)), fragment, transpose))
        s.emit(ops.Barrier("warp"))
        stored = s.download(64 * count, float16, offset=512)
    s.run()
    matrices = rows[::-1].reshape(4, 8, 8)[:count]
    held = [fragments(m.T if transpose else m, RESULT[:2]) for m in matrices]
    assert (loaded == np.hstack(held)).all()
    assert (stored == matrices.ravel()).all()


def place(s, matrix, offset, swizzle, transposed):
    """Store a matrix of (m or n, k) in panels, and give the descriptor of each 16 along k."""
    stored, width = matrix.T if transposed else matrix, (swizzle or 16) // 2
    panels = np.stack(np.hsplit(stored, stored.shape[1] // width))
    s.upload(permuted(panels, swizzle), 128, offset)
    panel, eight_rows = panels[0].nbytes, 16 * width
    leading, stride = (eight_rows, panel) if transposed and not swizzle else (panel, eight_rows)
    starts = [
        2 * k * width if transposed else k // width * panel + k % width * 2
        for k in range(0, matrix.shape[1], 16)
    ]
    return [s.descriptor(offset + start, leading, stride, swizzle) for start in starts]


def finish(s, tile, pending=0):
    s.emit(ops.CommitGroup("matrix"))
    return s.value(ops.Await((tile,), pending), tile.type)


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize("a_from", ["k-major", "m-major", "registers"])
@pytest.mark.parametrize(("n", "transpose_b"), [(24, False), (128, True)])
def test_wgmma(swizzle, a_from, n, transpose_b):
    s, a, b = Threads(), aligned((64, 128), bfloat16.numpy), aligned((n, 128), bfloat16.numpy)
    with s.kernel(warps=4, shared_bytes=49152):
        if a_from == "registers":
            lefts = s.fence(*(s.given(fragments(part, A_K16)) for part in np.hsplit(a, 8)))
        else:
            lefts = place(s, a, 0, swizzle, a_from == "m-major")
        rights = place(s, b, 16384, swizzle, transpose_b)
        s.emit(ops.Fence("proxy"))
        s.emit(ops.Barrier())
        s.fence()
        total = None
        for left, right in zip(lefts, rights, strict=True):
            op = ops.Wgmma("bf16", left, right, total, a_from == "m-major", transpose_b)
            total = s.value(op, registers(float32, n // 2))
        kept = s.keep(finish(s, total), 128)
    s.run()
    assert (kept == results(a.astype(float) @ b.astype(float).T)).all()


class Multiplies(Threads):
    """Multiplies 64 x 16 ones by 16 x 8 ones."""

    def prepare(self, fence=True, barrier="block"):
        (self.ones,) = place(self, np.ones((64, 16), np.float16), 0, 32, False)
        if fence:
            self.emit(ops.Fence("proxy"))
        self.emit(ops.Barrier(barrier))

    def multiply(self, accumulator=None, a=None):
        op = ops.Wgmma("f16", a or self.ones, self.ones, accumulator)
        return self.value(op, registers(float32, 4))


@pytest.mark.parametrize(
    ("options", "message"), [({"fence": False}, "proxy fence"), ({"barrier": "warp"}, "race")]
)
def test_wgmma_must_see_its_operands(options, message):
    s = Multiplies()
    with s.kernel(warps=4):
        s.prepare(**options)
        s.fence()
        s.multiply()
    s.fault(message)


@pytest.mark.parametrize("unfenced", ["everything", "accumulator", "a"])
def test_wgmma_needs_fenced_registers(unfenced):
    s = Multiplies()
    with s.kernel(warps=4):
        s.prepare()
        tiles = {
            "accumulator": s.given(np.zeros((128, 4), np.float32)),
            "a": s.given(np.zeros((128, 8), np.float16)),
        }
        if unfenced == "everything":
            s.multiply()
        else:
            s.fence()
            s.multiply(**{unfenced: tiles[unfenced]})
    s.fault("not fenced")


@pytest.mark.parametrize("read", ["awaited", "original", "later", "uncommitted"])
def test_only_an_await_that_covers_a_result_makes_it_readable(read):
    s = Multiplies()
    with s.kernel(warps=4):
        s.prepare()
        s.fence()
        first = s.multiply()
        if read != "uncommitted":
            s.emit(ops.CommitGroup("matrix"))
        both = s.value(ops.Pick((first, s.multiply()), ((8, 1),)), registers(float32, 8))
        awaited = finish(s, s.fence(both)[0], pending=1)
        pick = ops.Pick((both if read == "original" else awaited,), (), 4 * (read == "later"))
        kept = s.keep(s.value(pick, registers(float32, 1)), 128)
    if read == "awaited":
        s.run()
        assert (kept == 16).all()
    else:
        assert f"the wgmma at {first.op.location}" in s.fault("still in flight").message
