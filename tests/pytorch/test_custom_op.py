"""Kernels as operators: eager, compiled, differentiated and captured."""

import re
import runpy
from pathlib import Path

import pytest

import warploom as wl

torch = pytest.importorskip("torch", reason="needs PyTorch")

from torch.testing import assert_close  # noqa: E402

from warploom.pytorch import custom_op  # noqa: E402


@wl.kernel
def axpy_kernel(x: wl.Tensor, y: wl.Tensor, a: float = 1e-5) -> None:
    for i in wl.parallel(x.shape[0]):
        y[i] = a * x[i] + y[i]


@wl.kernel
def shift_kernel(
    x: wl.Tensor,
    y: wl.Tensor,
    by: int,
    factor: wl.Const = 2,
    negate: bool = False,
    finish: wl.Const = wl.abs,
) -> None:
    for i in wl.parallel(y.shape[0]):
        value = finish(x[i + by]) * factor
        y[i] = -value if negate else value


@wl.kernel
def rmsnorm_kernel(x: wl.Tensor, w: wl.Tensor, y: wl.Tensor, r: wl.Tensor, eps: float = 0.5):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        scale = wl.rsqrt(wl.sum(x[m, n] * x[m, n], n) / x.shape[1] + eps)
        r[m], y[m, n] = scale, x[m, n] * scale * w[n]


@wl.kernel
def rmsnorm_backward(
    grad_w: wl.Tensor,
    grad_x: wl.Tensor,
    grad_y: wl.Tensor,
    r: wl.Tensor,
    w: wl.Tensor,
    x: wl.Tensor,
) -> None:
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        unit, pull = x[m, n] * r[m], grad_y[m, n] * w[n]
        grad_x[m, n] = r[m] * (pull - unit * wl.sum(pull * unit, n) / x.shape[1])
        wl.atomic_add(grad_w, n, wl.sum(grad_y[m, n] * unit, m))


@wl.kernel
def scale_kernel(x: wl.Tensor, w: wl.Tensor, y: wl.Tensor, a: float) -> None:
    for i in wl.parallel(x.shape[0]):
        y[i] = a * x[i] * w[i]


@wl.kernel
def scale_backward(w: wl.Tensor, grad_y: wl.Tensor, grad_x: wl.Tensor, a: float) -> None:
    for i in wl.parallel(w.shape[0]):
        grad_x[i] = a * grad_y[i] * w[i]


@wl.kernel
def reverse_kernel(x: wl.Tensor, y: wl.Tensor, calls: wl.Tensor) -> None:
    copy = wl.temporary(x.shape, x.dtype)
    for i in wl.parallel(x.shape[0]):
        copy[i] = x[i] + 1
    for i in wl.parallel(x.shape[0]):
        y[i] = copy[x.shape[0] - 1 - i]
    for _ in wl.grid(1):
        calls[()] = calls[()] + 1


LIKE_X = {"y": lambda x: torch.empty_like(x)}

axpy = custom_op("tests::axpy", axpy_kernel, mutates_args="y")
shift = custom_op(
    "tests::shift", shift_kernel, outputs={"y": lambda by, x: x.new_empty(x.shape[0] - by)}
)
rmsnorm = custom_op(
    "tests::rmsnorm",
    rmsnorm_kernel,
    outputs=LIKE_X | {"r": lambda x: x.new_empty(x.shape[0])},
    backward=rmsnorm_backward,
)
scale = custom_op("tests::scale", scale_kernel, outputs=LIKE_X, backward=scale_backward)
reverse = custom_op("tests::reverse", reverse_kernel, outputs=LIKE_X, mutates_args=["calls"])


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(function, device, **options):
    """Inductor takes many seconds to start on a CPU, so one test alone uses it there."""
    backend = "inductor" if device == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, **{"backend": backend} | options)


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def true_rmsnorm(x, w):
    return torch.nn.functional.rms_norm(x, w.shape, w, 0.5)


def test_the_schema_follows_the_kernel():
    names = "axpy", "shift", "rmsnorm"
    assert [str(getattr(torch.ops.tests, name).default._schema) for name in names] == [
        "tests::axpy(Tensor x, Tensor(a1!) y, float a=1.0000000000000001e-05) -> ()",
        "tests::shift(Tensor x, SymInt by, Scalar factor=2, Scalar negate=False) -> Tensor",
        "tests::rmsnorm(Tensor x, Tensor w, float eps=0.5) -> (Tensor, Tensor)",
    ]


def test_every_kind_of_parameter_arrives(device):
    x = torch.randn(40, device=device)[::2]
    assert_close(shift(x, 3), 2 * x[3:].abs())
    assert_close(torch.ops.tests.shift(x, negate=True, factor=0.5, by=1), -0.5 * x[1:].abs())
    assert shift(x, 20).shape == (0,)


def test_a_constant_keeps_its_type_and_a_default_its_value(device):
    @wl.kernel
    def describe(y: wl.Tensor, c: wl.Const = 1, low: float = -wl.inf, step: float = -2) -> None:
        for _ in wl.grid(1):
            y[0], y[1], y[2] = (bool, int, float).index(type(c)), low, step

    operator = custom_op("tests::describe", describe, mutates_args="y")
    y = torch.zeros(3, device=device)
    for kind, constant in enumerate([True, 1, 1.0]):
        operator(y, constant, 7)
        assert y.tolist() == [kind, 7, -2]


@pytest.mark.parametrize("name", ["axpy", "shift", "rmsnorm", "reverse"])
def test_opcheck_passes(name, device):
    x, y = torch.randn(2, 24, device=device)
    arguments = {
        "axpy": (x.clone(), y.clone(), 3.0),
        "shift": (x, 2, 3, True),
        "rmsnorm": leaves(device, (3, 16), 16),
        "reverse": (x.clone(), torch.zeros((), device=device)),
    }
    outcomes = torch.library.opcheck(globals()[name], tuple(arguments[name]))
    assert set(outcomes.values()) == {"SUCCESS"}


def test_mutation_keeps_its_place_in_a_compiled_graph(device):
    def step(x, y):
        before = y * 1
        axpy(x, y[:10], 2.0)
        return before, y + 1

    x, y = torch.randn(10, device=device), torch.randn(20, device=device)
    old, new = y.clone(), torch.cat([y[:10] + 2 * x, y[10:]])
    assert_close((*compiled(step, device)(x, y), y), (old, new + 1, new))


def test_one_graph_serves_every_size_and_int(device):
    def step(x, by):
        return shift(x, by, 3, True) + shift(x, x.shape[0] - 1)

    run = compiled(step, device, dynamic=True)
    for number, (size, by) in enumerate([(20, 3), (33, 5), (64, 2)]):
        x = torch.randn(size, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_close(run(x, by), 2 * x[-1].abs() - 3 * x[by:].abs())


def test_a_compiled_graph_follows_floats_and_constants(device):
    run = compiled(lambda x, a, c, flag: shift(scale(x, x, a), 0, c, flag), device, dynamic=True)
    x = torch.randn(9, device=device)
    for a, constant, flag in [(2.0, 3, False), (0.25, 4, False), (0.25, 1.5, True)]:
        assert_close(run(x, a, constant, flag), (-1 if flag else 1) * constant * a * x * x)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_gradients_are_pytorchs(mode, device):
    def loss(x, w):
        return rmsnorm(x, w)[0].sum()  # The gradient of a sum arrives with strides of 0.

    run = loss if mode == "eager" else compiled(loss, device, dynamic=True)
    for rows in (5, 70):
        x, w = leaves(device, (rows, 24), 24)
        wanted = torch.autograd.grad(true_rmsnorm(x, w).sum(), (x, w))
        assert_close(torch.autograd.grad(run(x, w), (x, w)), wanted, atol=1e-4, rtol=1e-4)


def test_inductor_compiles_forward_and_backward(device):
    x, w = leaves(device, 24, 24)
    run = compiled(lambda x, w: scale(scale(x, w, 2.0), w, 3.0), device, backend="inductor")
    y = run(x, w.detach())
    y.backward(w)
    assert_close((y, x.grad), (6 * x * w * w, 6 * w**3))


def test_only_what_the_backward_kernel_takes_is_saved():
    (x,), w, saved = leaves("cpu", 8), torch.randn(8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        scale(x, w, 2.0)
    assert [tensor.data_ptr() for tensor in saved] == [w.data_ptr()]


def test_no_gradient_is_silently_dropped():
    x, w = leaves("cpu", 8, 8)
    with pytest.raises(wl.ArgumentError, match="w needs a gradient, and scale_backward gives none"):
        scale(x, w, 2.0).sum().backward()
    with pytest.raises(wl.ArgumentError, match="no second derivative"):
        torch.autograd.grad(scale(x, w.detach(), 2.0).sum(), x, create_graph=True)
    assert [output.requires_grad for output in rmsnorm(x[None], w)] == [True, False]


def test_a_gradient_is_zeroed_only_if_the_backward_kernel_needs_that():
    x, w = leaves("cpu", (3, 8), 8)
    y, pull = rmsnorm(x, w)[0], torch.randn(3, 8)
    with torch.profiler.profile(record_shapes=True) as profile:
        torch.autograd.grad(y, (x, w), pull)
    assert [x.input_shapes for x in profile.events() if x.name == "aten::zero_"] == [[[8]]]


def test_torch_func_takes_a_backward_kernel():
    x, w = torch.randn(2, 3, 8), torch.randn(8)
    losses = lambda x, w: rmsnorm(x, w)[0].sin().sum(), lambda x, w: true_rmsnorm(x, w).sin().sum()
    assert_close(*(torch.func.vmap(torch.func.grad(f, (0, 1)), (0, None))(x, w) for f in losses))


def test_rules_that_the_user_registers_come_first():
    own = custom_op("tests::own", scale_kernel, outputs=LIKE_X)
    own.register_vmap(lambda info, dimensions, x, w, a: (x + 100, 0))
    assert torch.func.vmap(own, (0, 0, None))(*torch.ones(2, 1, 2), 2.0).tolist() == [[101] * 2]
    own.register_autograd(lambda ctx, gradient: (gradient * 7, None, None))
    (x,) = leaves("cpu", 2)
    assert torch.autograd.grad(own(x, torch.ones(2), 2.0).sum(), x)[0].tolist() == [7, 7]


def test_a_cached_graph_is_not_used_for_an_operator_whose_kernel_has_changed():
    def cache_key():
        return torch._inductor.config.save_config_portable()[
            "unsafe_marked_cacheable_functions"
        ].copy()

    keys = []
    for options in ({}, {"backward": scale_backward}):
        custom_op("tests::edited", scale_kernel, outputs=LIKE_X, **options)
        torch.compiler.reset()
        run = compiled(lambda x, w: torch.ops.tests.edited(x, w, 2.0), "cpu")
        run(*leaves("cpu", 4), torch.ones(4))
        keys.append(cache_key())
    assert keys[0] != keys[1]


def test_export_keeps_the_operator():
    class Model(torch.nn.Module):
        def forward(self, x):
            return shift(x, 2)

    program = torch.export.export(Model(), (torch.randn(8),))
    assert torch.ops.tests.shift.default in [node.target for node in program.graph.nodes]
    assert program.module()(-torch.ones(8)).tolist() == [2] * 6


def test_a_second_definition_replaces_the_first():
    x, y = torch.ones(4), torch.ones(4)
    custom_op("tests::again", axpy_kernel, mutates_args="y")(x, y, 2.0)
    custom_op("tests::again", axpy_kernel, outputs={"y": lambda x: torch.full_like(x, 5)})
    assert (y.tolist(), torch.ops.tests.again(x, 2.0).tolist()) == ([3] * 4, [7] * 4)


@wl.kernel
def stray(x: wl.Tensor, grad_y: wl.Tensor, dx: wl.Tensor) -> None: ...


@wl.kernel
def mistyped(a: wl.Tensor, grad_y: wl.Tensor, grad_x: wl.Tensor) -> None: ...


@wl.kernel
def greek(x: wl.Tensor, λ: float) -> None: ...


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "scale"}, "'scale' is no name for an operator"),
        ({"kernel": scale_kernel.function}, "expected a kernel, not a function"),
        ({"outputs": None}, "no outputs and mutates nothing"),
        ({"outputs": ["y"]}, "outputs must map names to functions"),
        ({"mutates_args": "a"}, "scale_kernel has no tensor 'a'\nhint: use one of x, w, y"),
        ({"mutates_args": "y"}, "y is named twice"),
        ({"outputs": dict.fromkeys("xwy", lambda: None)}, "no argument is a tensor"),
        ({"outputs": {"y": torch.empty_like}}, "y needs a function with named parameters"),
        ({"outputs": {"y": lambda z: z}}, "asks for z\nhint: give a function of any of x, w, a"),
        ({"outputs": {"y": lambda *x: x}}, "asks for *x"),
        ({"kernel": greek, "outputs": None, "mutates_args": "x"}, "only ASCII names, and not λ"),
        ({"mutates_args": "x", "backward": scale_backward}, "mutates cannot have a backward"),
        ({"backward": stray}, "nothing matches the parameter dx of stray"),
        ({"backward": mistyped}, "mistyped has a as tensor, but it is float"),
        ({"backward": scale_kernel}, "must take the gradients of an output and of an input"),
    ],
)
def test_a_wrong_definition_is_refused(changes, message):
    given = {"name": "tests::wrong", "kernel": scale_kernel, "outputs": LIKE_X} | changes
    with pytest.raises(wl.ArgumentError, match=re.escape(message)):
        custom_op(**given)
    assert not hasattr(torch.ops.tests, "wrong")


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"mutates_args": "x"}, "tests::liar: axpy_kernel writes to y, which is only to be read"),
        ({"outputs": {"y": lambda x: x[:]}}, "the function for y gave the memory of x"),
        ({"outputs": {"y": lambda x: x.shape}}, "the function for y gave a Size"),
        ({"outputs": {"y": lambda x: x.new_zeros(3)}}, "y.shape[0] is 3, but its axis i"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_written(roles, message):
    tensors = [torch.ones(4) for _ in range(1 if "outputs" in roles else 2)]
    operator = custom_op("tests::liar", axpy_kernel, **roles)
    for _ in range(2):
        with pytest.raises(wl.ArgumentError, match=re.escape(message)):
            operator(*tensors, 2.0)
    assert all(tensor.tolist() == [1] * 4 for tensor in tensors)


def test_the_manuals_example_runs(tmp_path):
    page = (Path(__file__).parents[2] / "docs/pytorch.md").read_text()
    script = tmp_path / "manual.py"
    script.write_text("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)))
    found = runpy.run_path(str(script))
    (x,), pull = leaves("cpu", (3, 20)), torch.randn(3, 20)
    ours, theirs = found["softmax"](x), x.softmax(1)
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, x, pull), torch.autograd.grad(theirs, x, pull))


@pytest.mark.gpu
def test_a_cuda_graph_replays_on_new_data(cuda):
    x, calls = torch.zeros(5000, device=cuda), torch.zeros((), device=cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = scale(reverse(x, calls), x, 2.0)
    for replays in (1, 2, 3):
        x.normal_()
        graph.replay()
        assert_close(y, 2 * (x + 1).flip(0) * x)
        assert calls.item() == replays


@pytest.mark.gpu
def test_training_under_inductors_cuda_graphs(cuda):
    def loss(x, w):
        return rmsnorm(x.sin(), w)[0].square().sum()

    from torch._dynamo.utils import counters

    run, skips = (
        compiled(loss, cuda, mode="reduce-overhead"),
        counters["inductor"]["cudagraph_skips"],
    )
    for _ in range(4):  # It warms up, records, and replays.
        torch.compiler.cudagraph_mark_step_begin()
        x, w = leaves(cuda, (300, 256), 256)
        wanted = torch.autograd.grad(true_rmsnorm(x.sin(), w).square().sum(), (x, w))
        assert_close(torch.autograd.grad(run(x, w), (x, w)), wanted, atol=1e-3, rtol=1e-3)
    assert counters["inductor"]["cudagraph_skips"] == skips


@wl.kernel
def biased_kernel(x: wl.Tensor, y: wl.Tensor, bias: wl.Tensor | None = None) -> None:
    for i in wl.parallel(x.shape[0]):
        y[i] = 2 * x[i] if bias is None else 2 * x[i] + bias[i]


@wl.kernel
def biased_backward(grad_y: wl.Tensor, grad_x: wl.Tensor, grad_bias: wl.Tensor | None) -> None:
    for i in wl.parallel(grad_y.shape[0]):
        grad_x[i] = 2 * grad_y[i]
        if grad_bias is not None:
            grad_bias[i] = grad_y[i]


def test_an_optional_tensor_and_its_gradient(device):
    outputs = {"y": lambda x: torch.empty_like(x)}
    biased = custom_op("test::biased", biased_kernel, outputs=outputs, backward=biased_backward)
    x, bias = (torch.randn(9, device=device, requires_grad=True) for _ in range(2))
    assert_close(biased(x), 2 * x)
    assert_close(biased(x, bias), 2 * x + bias)
    (biased(x, None) + biased(x, bias=bias)).sum().backward()
    assert_close(x.grad, torch.full_like(x, 4))
    assert_close(bias.grad, torch.ones_like(x))
