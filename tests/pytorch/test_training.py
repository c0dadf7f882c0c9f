"""Derived gradients of direct calls, the library and operators, in each way that PyTorch runs."""

import gc
import weakref
from contextlib import contextmanager
from functools import partial, wraps
from typing import NamedTuple

import pytest

import warploom as wl
from warploom import kernels
from warploom.jit import emulation
from warploom.jit.rows import stackable

torch = pytest.importorskip("torch", reason="needs PyTorch")

from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn import functional  # noqa: E402

from warploom.pytorch import custom_op  # noqa: E402

assert_close = partial(torch.testing.assert_close, atol=2e-4, rtol=2e-4)


@wl.kernel
def scale(x: wl.Tensor, w: wl.Tensor, y: wl.Tensor, a: float = 1.0) -> None:
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        y[m, n] = a * x[m, n] * w[n]


@wl.kernel
def accumulate(x: wl.Tensor, y: wl.Tensor, a: float, finish: wl.Const = wl.sin) -> None:
    for i in wl.parallel(x.shape[0]):
        y[i] = y[i] + a * finish(x[i])


@wl.kernel
def halve(x: wl.Tensor, y: wl.Tensor) -> None:
    for i in wl.grid(x.shape[0]):
        value = x[i]
        while value > 1:
            value = value / 2
        y[i] = value


LIKE_X = {"y": lambda x: torch.empty_like(x)}
scaled = custom_op("training::scaled", scale, outputs=LIKE_X)
scale_into = custom_op("training::scale_into", scale, mutates_args="y")
added = custom_op("training::added", accumulate, outputs={"y": lambda x: x.clone()})


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def backend(device):
    return "inductor" if device == "cuda" else "aot_eager"


def assert_same_gradients(ours, theirs, inputs):
    found, wanted = ours(*inputs), theirs(*inputs)
    pull = torch.randn_like(wanted)
    assert_close(found, wanted)
    assert_close(*(torch.autograd.grad(y, inputs, pull) for y in (found, wanted)))


def direct(x, w, a=2.0):
    y = torch.empty_like(x)
    scale(x, w, y, a)
    return y


def into_a_full_view(x, w):
    y = x.new_empty(x.numel())
    scale(x, w, y=y.view(x.shape), a=2.0)
    return y.view(x.shape)


def into_parts(x, w):
    y = x.cos()
    scale(x[:1], w, y[1:2], 2.0)
    accumulate(x[0], y[0], 3.0)
    return y


def true_parts(x, w):
    return torch.cat([x[:1].cos() + 3 * x[:1].sin(), 2 * x[:1] * w, x[2:].cos()])


def in_place(x, w):
    y = x.cos()
    scale(y, w, y, 2.0)
    return y


def added_to(x, w):
    y = w.cos()
    accumulate(x[0], y, 3.0, wl.exp)
    return y


def into_out(x, w):
    y = x.cos()
    assert kernels.rmsnorm(y, w, out=y) is y
    kernels.softmax(x[0], out=y[1])
    return y


def true_into_out(x, w):
    y = functional.rms_norm(x.cos(), w.shape, w, 1e-5)
    return torch.cat([y[:1], x[:1].softmax(1), y[2:]])


def mutating_operator(x, w):
    scale_into(x, w, y := torch.empty_like(x), 2.0)
    return y


def product(x, w):
    return 2 * x * w


WAYS = {
    "direct": (direct, product),
    "a full view": (into_a_full_view, product),
    "parts": (into_parts, true_parts),
    "in place": (in_place, lambda x, w: product(x.cos(), w)),
    "added to": (added_to, lambda x, w: w.cos() + 3 * x[0].exp()),
    "out=": (into_out, true_into_out),
    "operator": (lambda x, w: scaled(x, w, a=2.0), product),
    "mutating operator": (mutating_operator, product),
    "an output's first contents": (
        lambda x, w: added(w, 3.0) * x,
        lambda x, w: (w + 3 * w.sin()) * x,
    ),
}


def everything(x, w):
    return sum(ours(x, w) for ours, _ in WAYS.values())


def true_everything(x, w):
    return sum(theirs(x, w) for _, theirs in WAYS.values())


@pytest.mark.parametrize("way", WAYS)
def test_gradients_are_pytorchs(way, device):
    for _ in range(2 if device == "cuda" else 1):  # The second call is warm.
        assert_same_gradients(*WAYS[way], leaves(device, (3, 8), 8))


def test_one_compiled_graph_trains_at_every_size(device):
    counter = CompileCounterWithBackend(backend(device))
    run = torch.compile(everything, fullgraph=True, dynamic=True, backend=counter)
    for rows in (5, 7):
        assert_same_gradients(run, true_everything, leaves(device, (rows, 8), 8))
    assert counter.frame_count == 1


def test_a_compiled_graph_writes_views_of_an_input_wherever_that_starts(device):
    def step(x, w, y):
        accumulate(x[0], y[1], 3.0)
        scale_into(x[:1], w, y[2:], 2.0)
        return kernels.vecadd(x[0], w, out=y[0])

    run = torch.compile(step, fullgraph=True, backend="inductor")
    (x, w), memory = torch.randn(2, 3, 8, device=device), torch.randn(12, 8, device=device)
    for start in (3, 0, 6):
        wanted, y = memory.clone(), memory[start : start + 3]
        rows = x[0] + w[0], y[1] + 3 * x[0].sin(), 2 * x[0] * w[0]
        wanted[start : start + 3] = torch.stack(rows)
        assert_close((run(x, w[0], y), memory), (rows[0], wanted))


@pytest.mark.parametrize("gradient", [False, True])
def test_a_kernel_that_only_asserts_stays_in_a_graph(device, gradient):
    @wl.kernel
    def check(x: wl.Tensor) -> None:
        for i in wl.parallel(x.shape[0]):
            assert x[i] > 0, "not positive"

    run = torch.compile(lambda x: check(x) or x * 2, fullgraph=True, backend=backend(device))
    x = torch.ones(3, device=device, requires_grad=gradient)
    assert run(x + 1).tolist() == [4] * 3
    with pytest.raises(wl.RunError, match="not positive"):
        run(x - 1)


class Line(NamedTuple):
    slope: int
    finish: object


def test_a_compiled_graph_follows_a_constant():
    @wl.kernel
    def along(x: wl.Tensor, y: wl.Tensor, line: wl.Const) -> None:
        for i in wl.parallel(x.shape[0]):
            y[i] = line.slope * line.finish(x[i])

    run = torch.compile(lambda *given: along(*given), fullgraph=True, backend="eager")
    for line, wanted in ((Line(2, wl.abs), 8), (Line(3, wl.abs), 12), (Line(3, wl.sqrt), 6)):
        run(torch.full((3,), 4.0), y := torch.empty(3), line)
        assert y.tolist() == [wanted] * 3


def test_dynamo_knows_that_an_output_has_gained_a_history():
    class Blocked(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: gradient * 0)

    def model(x, w):
        outputs = direct(x, w), mutating_operator(x, w), kernels.softmax(x, out=torch.empty_like(x))
        return sum(Blocked.apply(y) for y in outputs) * x.detach() + x

    x, w = leaves("cpu", (3, 8), 8)
    torch.compile(model, fullgraph=True, backend="aot_eager")(x, w).sum().backward()
    assert (x.grad == 1).all()


def test_a_library_function_is_compiled_alone_or_in_a_wrapper():
    @wraps(kernels.softmax)
    def sharp(x):
        return kernels.softmax(x * 2)

    x = torch.randn(3, 8)
    for function, factor in ((kernels.softmax, 1), (lambda x: sharp(x), 2)):
        result = torch.compile(function, fullgraph=True, backend="eager")(x)
        assert_close(result, (x * factor).softmax(1))


@pytest.mark.parametrize("gradient", [False, True])
def test_a_float_that_changes_makes_no_new_graph(device, gradient):
    def step(x, w, a):
        return direct(x, w, a) + scaled(x, w, a) + kernels.rmsnorm(x, w, a)

    counter = CompileCounterWithBackend(backend(device))
    run = torch.compile(step, fullgraph=True, backend=counter)
    x, w = (each.requires_grad_(gradient) for each in leaves(device, (3, 8), 8))
    for a in (0.5, 0.25, 3.0, 0.125):
        found, wanted = run(x, w, a), 2 * a * x * w + functional.rms_norm(x, w.shape, w, a)
        assert_close(found, wanted)
        if gradient:
            assert_close(*(torch.autograd.grad(y.sum(), (x, w)) for y in (found, wanted)))
    assert (
        counter.frame_count == 2
    )  # As for PyTorch's own operators, it first takes it as constant.


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.w = function, torch.nn.Parameter(torch.randn(8))

    def forward(self, x):
        return self.function(x, self.w)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_has_dynamic_sizes_and_gradients(strict):
    def function(x, w):
        return direct(x, w) + kernels.rmsnorm(x, w) + scaled(x, w)

    def true_function(x, w):
        return 3 * x * w + functional.rms_norm(x, w.shape, w, 1e-5)

    sizes = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(
        Model(function), (torch.randn(5, 8),), dynamic_shapes=sizes, strict=strict
    )
    assert torch.ops.training.scaled.default in [node.target for node in program.graph.nodes]
    module, (x,) = program.module(), leaves("cpu", (3, 8))
    assert_same_gradients(lambda x, w: module(x), true_function, (x, module.w))
    with torch.no_grad():
        assert_close(program.run_decompositions().module()(x), true_function(x, module.w))


def test_make_fx_sees_a_call():
    x, w = torch.randn(3, 8), torch.randn(8)
    graph = make_fx(lambda x, w: kernels.softmax(direct(x, w)))(x * 0, w * 0)
    assert_close(graph(x, w), product(x, w).softmax(1))


def true_attention(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)


LABELS = torch.tensor([1, -100, 7])
LIBRARY = {
    "vecadd": (kernels.vecadd, torch.add, [(3, 2, 4)] * 2),
    "fused_gelu": (kernels.fused_gelu, lambda a, b: functional.gelu(a + b), [8, 8]),
    "softmax": (kernels.softmax, lambda x: x.softmax(-1), [(2, 3, 8)]),
    "scan": (kernels.scan, lambda x: x.cumsum(-1), [8]),
    "layernorm": (
        kernels.layernorm,
        lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
        [(2, 3, 8), 8, 8],
    ),
    "cross_entropy": (
        lambda x: kernels.cross_entropy(x, LABELS.to(x.device)),
        lambda x: functional.cross_entropy(x, LABELS.to(x.device), reduction="none"),
        [(3, 8)],
    ),
    "gemm": (
        lambda a, b: kernels.gemm(a, b.T, out_dtype=torch.float32),
        lambda a, b: a @ b.T,
        [(3, 8), (5, 8)],
    ),
    "attention": (
        partial(kernels.attention, causal=True, scale=0.3),
        true_attention,
        [(1, 2, 5, 16)] * 3,
    ),
}


@pytest.mark.parametrize("name", LIBRARY)
def test_the_library_is_differentiable(name, device):
    ours, theirs, shapes = LIBRARY[name]
    for _ in range(2 if device == "cuda" else 1):
        assert_same_gradients(ours, theirs, leaves(device, *shapes))


def test_the_library_trains_in_one_dynamic_graph(device):
    names = LIBRARY if device == "cuda" else ("layernorm", "cross_entropy", "gemm", "attention")
    cases = [LIBRARY[name] for name in names]

    def model(side, inputs):
        return torch.cat([f[side](*x).flatten() for f, x in zip(cases, inputs)])  # noqa: B905

    inputs = [leaves(device, *shapes) for _, _, shapes in cases]
    run = torch.compile(partial(model, 0), fullgraph=True, dynamic=True, backend=backend(device))
    flat = [x for some in inputs for x in some]
    assert_same_gradients(lambda *_: run(inputs), lambda *_: model(1, inputs), flat)


@pytest.fixture
def launches(monkeypatch):
    """The names of the programs that the emulator runs."""
    names, emulate = [], emulation.emulate
    monkeypatch.setattr(
        emulation,
        "emulate",
        lambda program, *rest: names.append(program.name) or emulate(program, *rest),
    )
    return names


@pytest.mark.parametrize("name", ["softmax", "layernorm", "cross_entropy", "gemm", "attention"])
def test_torch_func_maps_and_differentiates_the_library(name):
    *functions, shapes = LIBRARY[name]
    first, *others = (x.detach() for x in leaves("cpu", *shapes))
    batch = torch.stack([first, first.flip(-1)], dim=1)
    places, dimensions = tuple(range(len(shapes))), (1, *[None] * len(others))

    def per_sample(function):
        gradient = torch.func.grad(lambda *x: function(*x).sin().sum(), places)
        return torch.func.vmap(gradient, dimensions)(batch, *others)

    def of_the_batch(function):
        mapped = torch.func.vmap(function, dimensions)
        return torch.func.grad(lambda *x: mapped(*x).sin().sum(), places)(batch, *others)

    for transform in (per_sample, of_the_batch):
        assert_close(*map(transform, functions))


@pytest.mark.parametrize("way", ["direct", "parts", "out=", "operator", "mutating operator"])
def test_torch_func_maps_and_differentiates_kernels(way):
    x, w = torch.randn(2, 3, 8), torch.randn(8)
    gradients = (torch.func.grad(lambda x, w, f=f: f(x, w).sin().sum(), (0, 1)) for f in WAYS[way])
    assert_close(*(torch.func.vmap(each, (0, None))(x, w) for each in gradients))


def test_vmap_makes_one_launch_unless_rows_share_what_is_mapped(launches):
    x, w = torch.randn(4, 3, 8), torch.randn(4, 8)
    assert_close(torch.func.vmap(scaled, (0, None))(x, w[0]), x * w[0])
    assert len(launches) == 1
    assert_close(torch.func.vmap(scaled, (None, 0))(x[0], w), x[0] * w[:, None])
    assert len(launches) == 1 + 4
    assert torch.func.vmap(kernels.softmax)(x[:0]).shape == (0, 3, 8)
    jacobians = (torch.func.jacrev(f)(w[0]) for f in (kernels.softmax, lambda x: x.softmax(0)))
    assert_close(*jacobians)


ROWS = {
    "plain": (lambda x, z, m: x[m], {"x", "y"}),
    "two": (lambda x, z, m: x[m] + z[m], {"x", "y", "z"}),
    "shared": (lambda x, z, m: x[m] + z[0], {"x", "y"}),
    "its number": (lambda x, z, m: x[m] + wl.index(m), set()),
    "their count": (lambda x, z, m: x[m] / x.shape[0], set()),
    "a neighbour": (lambda x, z, m: x[m] + x[m + 1], set()),
    "the first": (lambda x, z, m: x[m] + x[0], set()),
    "a shifted other": (lambda x, z, m: x[m] + z[m + 1], set()),
    "a strided other": (lambda x, z, m: x[m] + z[2 * m], set()),
}


@pytest.mark.parametrize("case", ROWS)
def test_calls_are_joined_only_if_no_row_knows_of_another(case):
    @wl.kernel
    def rows(x: wl.Tensor, z: wl.Tensor, y: wl.Tensor, value: wl.Const) -> None:
        for m in wl.parallel(x.shape[0]):
            y[m] = value(x, z, m)

    value, names = ROWS[case]
    assert stackable(rows.trace(*torch.ones(3, 8), value)[0].traced) == names


def test_a_second_derivative_and_a_tangent_are_refused():
    x = torch.randn(8)
    once = torch.func.grad(lambda x: kernels.softmax(x)[0])
    with pytest.raises(wl.ArgumentError, match="softmax has no second derivative"):
        torch.func.grad(lambda x: once(x)[0])(x)
    with pytest.raises(wl.ArgumentError, match="softmax has no second derivative"):
        torch.autograd.grad(kernels.softmax(x.requires_grad_())[0], x, create_graph=True)
    with pytest.raises(wl.ArgumentError, match="softmax has no forward-mode derivative"):
        torch.func.jvp(kernels.softmax, (x,), (x,))


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_a_kernel_with_no_derivative_raises_only_when_a_gradient_reaches_it(mode, device):
    def model(x):
        halve(x, y := torch.empty_like(x))
        return x * 2, y

    run = (
        model if mode == "eager" else torch.compile(model, fullgraph=True, backend=backend(device))
    )
    x = torch.tensor([0.5, 6.0], device=device, requires_grad=True)
    doubled, halved = run(x)
    assert halved.tolist() == [0.5, 0.75]
    assert torch.autograd.grad(doubled.sum(), x)[0].tolist() == [2, 2]
    with pytest.raises(wl.ArgumentError, match=r"(?s)what halve wrote.*test_training.py.*while"):
        run(x)[1].sum().backward()


@contextmanager
def saved_tensors():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        yield saved


def test_only_what_the_backward_kernel_reads_is_kept():
    (x,), w = leaves("cpu", (3, 8)), torch.randn(8)
    with saved_tensors() as saved:
        y = scaled(hidden := x * 2, w)
    assert [tensor.data_ptr() for tensor in saved] == [w.data_ptr()]
    gc.disable()
    try:
        hidden, result = weakref.ref(hidden), weakref.ref(kernels.softmax(y[None]))
        assert (hidden(), result()) == (None, None)
    finally:
        gc.enable()


def test_statistics_are_saved_only_for_a_gradient(monkeypatch):
    counts, emulate = [], emulation.emulate
    monkeypatch.setattr(
        emulation, "emulate", lambda *x: counts.append(len(x[1].views)) or emulate(*x)
    )
    q, k, v = leaves("cpu", *LIBRARY["attention"][2])
    kernels.attention(q, k, v, True)
    with torch.no_grad():
        kernels.attention(q, k, v, True)
    assert counts[0] > counts[1] == 4


def test_a_gradient_is_made_once_and_lies_as_its_tensor_does():
    (x, w), pull = leaves("cpu", (3, 8), (5, 8)), torch.randn(3, 5)
    y = kernels.gemm(x, w.T)
    with torch.profiler.profile() as profile:
        (gradient,) = torch.autograd.grad(y, w, pull)
    assert gradient.is_contiguous()
    assert {"aten::zero_", "aten::copy_"}.isdisjoint(event.name for event in profile.events())


def test_a_view_that_is_a_leaf_gets_its_gradient():
    x = torch.randn(48).view(2, 3, 8).requires_grad_()
    assert_same_gradients(*LIBRARY["softmax"][:2], [x])


def test_a_checkpoint_runs_the_kernels_again():
    run = partial(torch.utils.checkpoint.checkpoint, everything, use_reentrant=False)
    assert_same_gradients(run, true_everything, leaves("cpu", (3, 8), 8))


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_deterministic_algorithms_choose_the_backward_kernel(monkeypatch):
    from warploom.jit.pytorch import operator

    asked, pair = [], operator.training_pair
    monkeypatch.setattr(operator, "training_pair", lambda *x: asked.append(x[2]) or pair(*x))
    with deterministic():  # It also fills each empty tensor with NaN.
        assert_same_gradients(everything, true_everything, leaves("cpu", (3, 8), 8))
    assert asked and all(asked)


def block(x, w, b):
    """Its backward pass sums over rows, and over the tiles of keys."""
    heads = kernels.layernorm(x, w, b).view(2, -1, 2, 64).transpose(1, 2)
    return direct(kernels.attention(heads, heads, heads, True).transpose(1, 2).reshape(x.shape), w)


def true_block(x, w, b):
    heads = functional.layer_norm(x, w.shape, w, b).view(2, -1, 2, 64).transpose(1, 2)
    mixed = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return product(mixed.transpose(1, 2).reshape(x.shape), w)


def block_inputs(rows):
    return [x.detach().bfloat16().requires_grad_() for x in leaves("cuda", (rows, 128), 128, 128)]


def gradients_of(function, inputs):
    return torch.autograd.grad(function(*inputs).float().square().sum(), inputs)


def assert_block_gradients(found, inputs):
    wide = [x.detach().double().requires_grad_() for x in inputs]
    for ours, theirs in zip(found, gradients_of(true_block, wide), strict=True):
        assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_deterministic_gradients_repeat_bit_for_bit(cuda, mode):
    inputs, run = block_inputs(4096), block if mode == "eager" else torch.compile(block)
    with deterministic():
        first, *later = (gradients_of(run, inputs) for _ in range(6))
    assert all(torch.equal(*pair) for again in later for pair in zip(first, again, strict=True))
    assert_block_gradients(first, inputs)


@pytest.mark.gpu
def test_a_cuda_graph_replays_both_passes(cuda):
    inputs, graph, stream = block_inputs(4096), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradients_of(block, inputs)
    with torch.cuda.graph(graph, stream=stream):
        found = gradients_of(block, inputs)
    for _ in range(3):
        inputs[0].detach().normal_()
        graph.replay()
        assert_block_gradients(found, inputs)


@pytest.mark.gpu
def test_inductors_cuda_graphs_train_and_follow_a_float(cuda):
    from torch._dynamo.utils import counters

    skips = counters["inductor"]["cudagraph_skips"]
    run = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # It warms up, records, and replays.
        torch.compiler.cudagraph_mark_step_begin()
        inputs = block_inputs(4096)
        assert_block_gradients(gradients_of(run, inputs), inputs)
    assert counters["inductor"]["cudagraph_skips"] == skips

    step = torch.compile(lambda x, w, a: direct(x.cos(), w, a) + 1, mode="reduce-overhead")
    x, w = torch.randn(3, 8, device=cuda), torch.randn(8, device=cuda)
    for a in (1.5, 2.0, 3.0, 4.0, 5.0, 6.0):
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(step(x, w, a), a * x.cos() * w + 1)
