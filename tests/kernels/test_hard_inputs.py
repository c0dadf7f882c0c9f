"""Inputs that other kernel compilers got wrong."""

import numpy as np
import pytest

import warploom as wl
from warploom import kernels
from warploom.errors import ArgumentError, LimitError
from warploom.kernels.accuracy import compare
from warploom.kernels.catalog import KERNELS
from warploom.kernels.samples import normal
from warploom.kernels.softmax import LONGEST_WHOLE_ROW

from .checks import BFLOAT16, check, input_shapes

ROW_KERNELS = ["vecadd", "fused_gelu", "softmax", "layernorm", "scan"]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3_300_000_000,), (3, 1_100_000_001)], ids=["flat", "sliced"])
def test_more_elements_than_32_bits_can_count(shape):
    torch = pytest.importorskip("torch")
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free device memory")
    a, b = (torch.randint(-50, 50, shape, dtype=torch.int8, device="cuda") for _ in range(2))
    if len(shape) > 1:
        a, b = a[:, 1:], b[:, 1:]
    out = kernels.vecadd(a, b, out=torch.full_like(a, 127))
    for parts in zip(*(x.chunk(8, dim=-1) for x in (a, b, out)), strict=True):
        assert torch.equal(parts[0] + parts[1], parts[2])


@pytest.mark.parametrize("size", [1, 257, 4097])
@pytest.mark.parametrize("name", ROW_KERNELS)
def test_awkward_sizes(name, size, anywhere):
    check(name, *normal(np.float16, *input_shapes(name, 3, size)))


@pytest.mark.parametrize("sizes", [(1, 1, 1), (257, 33, 65), (1, 257, 8), (3, 5, 4097)], ids=str)
def test_gemm_of_awkward_sizes_and_odd_widths(sizes, on_each_matrix_path):
    check("gemm", *normal(np.float16, *input_shapes("gemm", *sizes)))


@pytest.mark.parametrize(("queries", "keys", "size"), [(1, 257, 64), (257, 1, 64), (5, 9, 1)])
def test_attention_of_awkward_sizes(queries, keys, size, on_each_matrix_path):
    check("attention", *normal(np.float16, *input_shapes("attention", 1, 1, queries, keys, size)))


def offset(array):
    buffer = np.full(array.size + 2, np.nan, array.dtype)
    buffer[1:-1] = array.ravel()
    return buffer[1:-1].reshape(array.shape)


def transposed(array):
    return np.ascontiguousarray(array.T).T


def stepped(array):
    wide = np.full((*array.shape[:-1], 2 * array.shape[-1]), np.nan, array.dtype)
    wide[..., ::2] = array
    return wide[..., ::2]


def broadcast(array):
    return np.broadcast_to(array[..., :1, :] if array.ndim > 1 else array[:1], array.shape)


VIEWS = [offset, transposed, stepped, broadcast]


def check_through(view, name, *sizes):
    """Inputs and output are such views, and the memory around the output's elements stays NaN."""
    inputs = [view(x) for x in normal(np.float16, *input_shapes(name, *sizes))]
    shape = (*inputs[0].shape[:-1], inputs[-1].shape[-1])
    out = np.full(shape, np.nan, np.float16)
    out = check(name, *inputs, out=out if view is broadcast else view(out))
    memory = out if out.base is None else out.base
    assert np.count_nonzero(~np.isnan(memory)) == out.size


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ROW_KERNELS)
def test_views(name, view, anywhere):
    check_through(view, name, 16, 64)


@pytest.mark.parametrize("view", VIEWS)
def test_gemm_of_views(view, on_each_matrix_path):
    check_through(view, "gemm", 64, 48, 80)


@pytest.mark.parametrize("view", VIEWS)
def test_attention_of_views(view, anywhere):
    check_through(view, "attention", 1, 2, 40, 48, 32)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*ROW_KERNELS, "gemm"])
def test_views_are_not_copied(name):
    torch = pytest.importorskip("torch")
    x, out = torch.randn(512, 1024, device="cuda")[:, ::2], torch.empty(512, 512, device="cuda")
    inputs = {"softmax": [x], "scan": [x], "layernorm": [x, x[0], x[1]]}.get(name, [x, x.T])
    torch.cuda.reset_peak_memory_stats()
    getattr(kernels, name)(*inputs, out=out)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    on_host = [tensor.cpu().numpy() for tensor in inputs]
    assert compare(out.cpu().numpy(), check(name, *on_host)).passed


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16], ids=["float32", "bfloat16"])
def test_a_product_over_nothing_is_zeros(dtype, on_each_matrix_path):
    assert not check("gemm", *normal(dtype, (128, 0), (0, 128))).any()


def test_attention_over_no_keys_is_zeros(on_each_matrix_path):
    inputs = normal(BFLOAT16, *input_shapes("attention", 1, 2, 10, 0, 64))
    assert not check("attention", *inputs).any()


@pytest.mark.parametrize(
    "case",
    [
        *((name, *sizes) for name in ROW_KERNELS for sizes in ((0, 8), (8, 0))),
        ("scan", 0, 10_000),
        ("gemm", 0, 8, 8),
        ("gemm", 8, 0, 8),
        ("attention", 0, 1, 8, 8, 16),
        ("attention", 1, 1, 0, 8, 16),
        ("attention", 1, 1, 8, 8, 0),
    ],
    ids=str,
)
def test_empty_tensors(case, anywhere):
    assert check(case[0], *normal(np.float16, *input_shapes(*case))).size == 0


def test_float32_gemm_keeps_every_bit_of_its_inputs(on_each_matrix_path):
    (a,) = normal(np.float32, (64, 64))
    assert np.array_equal(kernels.gemm(a, np.eye(64, dtype=np.float32)), a)


@pytest.mark.parametrize("length", [1000, 40_000, LONGEST_WHOLE_ROW + 8])
def test_softmax_of_one_entry_among_minus_infinities(length, anywhere):
    x, rows, columns = np.full((2, length), -np.inf, np.float32), [0, 1], [0, length - 1]
    x[rows, columns] = [3.7, -80.3]
    wanted = np.zeros_like(x)
    wanted[rows, columns] = 1
    assert np.array_equal(kernels.softmax(x), wanted)


@wl.kernel
def product_and_sums(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor, sum_first: wl.Const) -> None:
    for m, n in wl.parallel(a.shape[0], b.shape[1]):
        acc, total = wl.zeros((m, n), wl.float32), wl.zeros((m,), wl.float32)
        for k in wl.serial(a.shape[1]):
            tile = a[m, k]
            if sum_first:
                total += wl.sum(tile, k)
            acc += wl.dot(tile, b[k, n], k)
            if not sum_first:
                total += wl.sum(tile, k)
        c[m, n] = acc + total


@pytest.mark.parametrize("sum_first", [False, True])
def test_one_tile_feeds_a_dot_and_a_sum_in_either_order(sum_first, on_each_matrix_path):
    generator = np.random.default_rng(0)
    a, b = generator.integers(-4, 5, (128, 640)), generator.integers(-4, 5, (640, 64))
    c = np.full((128, 64), np.nan, np.float32)
    product_and_sums(a.astype(BFLOAT16), b.astype(BFLOAT16), c, sum_first)
    assert np.array_equal(c, a @ b + a.sum(axis=1, keepdims=True))


def test_mismatched_shapes_name_the_argument_before_anything_runs(anywhere):
    a, b = normal(np.float32, (8, 16), (17, 8))
    c = np.full((8, 8), 5, np.float32)
    with pytest.raises(ArgumentError, match=r"\bb\b.*17"):
        KERNELS["gemm"](a, b, c)
    assert (c == 5).all()


@pytest.mark.gpu
def test_mixed_devices_name_the_argument():
    torch = pytest.importorskip("torch")
    with pytest.raises(ArgumentError, match="b is on the host"):
        kernels.vecadd(torch.ones(8, device="cuda"), torch.ones(8))


def test_a_read_only_output_is_refused(anywhere):
    a, b, c = normal(np.float32, (8,), (8,), (8,))
    c.flags.writeable = False
    with pytest.raises(ArgumentError, match=r"\bc\b.*read-only"):
        kernels.vecadd(a, b, out=c)


def test_a_tile_too_large_for_the_chip_names_the_limit():
    huge = KERNELS["gemm"].with_schedule(wl.Schedule().tile(m=128, n=128, k=512).stages(4))
    with pytest.raises(LimitError, match="shared memory"):
        huge.compile(*[wl.spec((4096, 4096), wl.bfloat16)] * 3, target="sm_90a")
