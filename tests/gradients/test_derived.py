"""Each form of the language has the gradient that differences give, by the loops that it should."""

import numpy as np
import pytest

import warploom as wl
from warploom.ir import ops
from warploom.jit.gradients import training_pair
from warploom.kernels.attention import attention_kernel

from .differences import by_name, check, compiled, on_tiles
from .forms import FORMS, normal


@pytest.mark.parametrize("name", FORMS)
def test_a_gradient_agrees_with_central_differences(name):
    kernel, names, args = FORMS[name]
    check(kernel, names, *args)


@pytest.mark.parametrize(
    "name", ["layer_norm", "linear", "online_attention", "experts", "scatters", "time_steps"]
)
def test_so_does_a_deterministic_one_that_takes_statistics(name):
    kernel, names, args = FORMS[name]
    check(kernel, names, *args, saves=True, deterministic=True)


@pytest.mark.parametrize("name", ["layer_norm", "scans"])
def test_a_derived_kernel_goes_through_all_passes(name):
    kernel, names, args = FORMS[name]
    check(kernel, names, *args, run=compiled, saves=True)


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_a_gradient_is_right_on_the_gpu(name, deterministic):
    kernel, names, args = FORMS[name]
    check(kernel, names, *args, run=compiled, saves=not deterministic, deterministic=deterministic)


def derived(name, **options):
    kernel, names, args = FORMS[name]
    given, outputs = by_name(kernel, args), kernel.trace(*args)[0].outputs
    gradients = {f"grad_{x}": given[x].copy() for x in {*names, *outputs}}
    return kernel.grad(*names, **options).trace(*args, **gradients)[0].traced.program.body


@pytest.mark.parametrize("name", ["layer_norm", "online_attention", "scatters", "convolution"])
def test_a_deterministic_kernel_adds_no_floats_atomically(name):
    def dtypes(**options):
        return {op.tensor.dtype.kind for op in derived(name, **options).find(ops.Atomic)}

    assert dtypes() == {"float"}
    assert dtypes(deterministic=True) <= {"int"}


@pytest.mark.parametrize("name", ["packed_gate", "stencil"])
def test_loads_that_partition_a_tensor_or_slide_over_it_become_plain_stores(name):
    kinds = {type(op) for op in derived(name).find(ops.Access) if op.tensor.hint == "grad_x"}
    assert kinds == {ops.Store}


@pytest.mark.parametrize("deterministic, dots, atomics", [(False, 5, 1), (True, 7, 0)])
def test_attention_gets_flash_attentions_backward_pass(deterministic, dots, atomics):
    q = np.zeros((1, 2, 48, 16), np.float16)
    pair, args = (
        training_pair(attention_kernel, "qkv", deterministic),
        (q, q, q, q.copy(), 1.0, True),
    )
    shapes = [x.shape(by_name(attention_kernel, args)) for x in pair.saving(*args).statistics]
    assert shapes == [(1, 2, 48)] * 2
    saved = [np.zeros(shape, np.float32) for shape in shapes]
    body = pair.backward.trace(*args, *saved, None, None, *(q.copy() for _ in range(4)))[0]
    body = body.traced.program.body
    assert (len(body.find(ops.Dot)), len(body.find(ops.Atomic))) == (dots, atomics)
    assert not isinstance(body.find(ops.For)[0].start.op, ops.Constant)  # It skips hidden tiles.


@wl.kernel
def scaled(x: wl.Tensor, w: wl.Tensor, y: wl.Tensor) -> None:
    for m, n in wl.parallel(*x.shape):
        y[m, n] = x[m, n] * w[n]


def test_a_sum_over_the_batch_is_formed_in_float32():
    x, w = np.ones((3000, 8), np.float16), np.ones(8, np.float16)
    result = np.empty_like(w)
    scaled.grad("w")(x, w, x.copy(), x.copy(), result)
    assert (result == 3000).all()  # float16 stops counting at 2,048.


@wl.kernel
def clamped(x: wl.Tensor, y: wl.Tensor, z: wl.Tensor) -> None:
    for i in wl.parallel(x.shape[0]):
        y[i], z[i] = wl.clamp(x[i], 0, 1), wl.maximum(x[i], 1)


def test_kinks_are_as_in_pytorch():
    x, result = np.array([-1.0, 0.0, 1.0, 2.0]), np.empty(4)
    on_tiles(clamped.grad("x"), x, x + 0, x + 0, grad_y=np.ones(4), grad_x=result)
    assert result.tolist() == [0, 1, 1, 0]
    on_tiles(clamped.grad("x"), x, x + 0, x + 0, grad_z=np.ones(4), grad_x=result)
    assert result.tolist() == [0, 0, 0.5, 1]


@wl.kernel
def halving(x: wl.Tensor, y: wl.Tensor) -> None:
    for i in wl.grid(x.shape[0]):
        value = x[i]
        while value > 1:
            value /= 2
        y[i] = value


@wl.kernel
def squaring(x: wl.Tensor, y: wl.Tensor) -> None:
    for i in wl.parallel(x.shape[0]):
        y[i] = x[i] * y[i]


@pytest.mark.parametrize(
    "kernel, message, line",
    [(halving, "a while loop", "while"), (squaring, "old contents", "y[i]")],
)
def test_what_has_no_gradient_is_refused_at_its_line(kernel, message, line):
    with pytest.raises(wl.KernelError, match=message) as caught:
        kernel.grad("x")(*(normal(4) for _ in range(4)))
    assert line in caught.value.location.excerpt()


@wl.kernel
def looking_ahead(x: wl.Tensor, y: wl.Tensor) -> None:
    n = wl.whole(x.shape[0])
    for _ in wl.grid(1):
        y[n] = wl.where(y[n + 1] > 0, 2 * x[n], x[n])


def test_a_run_finds_a_value_that_was_overwritten():
    with pytest.raises(wl.RunError, match="old contents of y"):
        looking_ahead.grad("x")(*(normal(4) for _ in range(4)))


def test_a_ragged_scan_that_runs_past_its_output_is_an_error():
    kernel, _, (x, offsets, y, *others) = FORMS["ragged_recurrences"]
    with pytest.raises(wl.RunError, match="runs past it"):
        check(kernel, ["x"], x, offsets, y[:10], *others)


@wl.kernel
def capped(q: wl.Tensor, k: wl.Tensor, v: wl.Tensor, out: wl.Tensor) -> None:
    n, d, e = wl.whole(k.shape[1]), wl.whole(q.shape[2]), wl.whole(v.shape[2])
    for h, m in wl.parallel(q.shape[0], q.shape[1]):
        s = 30 * wl.tanh(wl.dot(q[h, m, d], k[h, n, d], d) / 300)
        p = wl.exp(s - wl.max(s, n))
        out[h, m, e] = wl.dot((p / wl.sum(p, n)).astype(v.dtype), v[h, n, e], n)


def test_a_crowded_chain_of_dots_keeps_two_warpgroups():
    heads = wl.spec((32, 4096, 128), wl.bfloat16)
    gradients = dict.fromkeys(["grad_out", "grad_q", "grad_k", "grad_v"], heads)
    built = capped.grad("q", "k", "v").compile(*[heads] * 4, **gradients, target="sm_90a")
    loops = built.stages.program("tile").body.find(ops.Parallel)
    assert [x.warps for x in loops if len(x.body.find(ops.Dot)) == 5] == [8]
