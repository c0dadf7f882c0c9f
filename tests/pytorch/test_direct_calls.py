"""Kernels and library functions that are called with tensors, and not as operators."""

import gc
import os
import subprocess
import sys
import weakref

import pytest

import warploom as wl
from warploom import kernels
from warploom.jit import dispatch, plans, shortcuts
from warploom.jit.writes import writes_of
from warploom.kernels.catalog import KERNELS
from warploom.runtime import frameworks
from warploom.runtime.dynamo import untraced

torch = pytest.importorskip("torch", reason="needs PyTorch")

from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing._internal.two_tensor import TwoTensor  # noqa: E402

NO_DERIVATIVE = "a gradient reached what .* wrote, but it has no derivative"


@wl.kernel
def add(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor) -> None:
    for i in wl.parallel(a.shape[0]):
        c[i] = a[i] + b[i]


@wl.kernel
def split(x: wl.Tensor, whole: wl.Tensor, rest: wl.Tensor, scale: float) -> None:
    for i in wl.parallel(x.shape[0]):
        whole[i] = (x[i] * scale).astype(whole.dtype)
        rest[i] = rest[i] + x[i]


@wl.kernel
def underived(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor) -> None:
    for i in wl.parallel(a.shape[0]):
        factor = a[0] * b[0]
        while factor > 100:
            factor = factor / 2
        c[i] = a[i] * factor + b[i]


def library(a, b, c):
    kernels.vecadd(a, b, out=c)


@pytest.fixture(params=["emulated", "stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    """Where tensors are made. The stand-in takes CPU tensors for a GPU's, and computes nothing."""
    if request.param == "gpu":
        yield request.getfixturevalue("cuda")
        return
    if request.param == "stand-in":
        request.getfixturevalue("driver")
        on_host = frameworks._torch_view

        def on_gpu(tensor, name):
            monkeypatch.setitem(frameworks.KEY_READERS, type(tensor), frameworks._torch_key)
            return on_host(tensor, name)._replace(device=0, stream=0)

        monkeypatch.setattr(frameworks, "_torch_view", on_gpu)
        monkeypatch.setattr(frameworks, "_torch_stream", lambda device: int)
    plans.forget_all()
    yield "cpu"
    plans.forget_all()


@pytest.fixture
def ones(place):
    return lambda *shape, **options: torch.ones(shape or (4,), device=place, **options)


@pytest.fixture(params=[add, library], ids=["kernel", "library"])
def call(request, ones):
    """`c = a + b`. Where there is a warm path, the next call takes it."""
    request.param(ones(), ones(), ones())
    return request.param


def test_a_write_gives_the_output_and_its_views_a_new_version(call, ones):
    a, memory = ones(), ones(8)
    for _ in range(2):
        before = memory._version
        call(a, a, memory[4:])
        assert (memory._version > before, a._version) == (True, 0)


def test_each_output_gets_a_new_version(ones):
    x, whole, rest = ones(), ones(), ones()
    for count in (1, 2):
        split(x, whole, rest, 2.0)
        assert (x._version, whole._version, rest._version) == (0, count, count)


def test_compiled_code_tells_of_its_writes_too():
    w, c = torch.ones(4, requires_grad=True), torch.ones(4)
    add.compile(w, w, c).emulate(w, w, c)
    assert c._version
    with pytest.raises(wl.ArgumentError, match=NO_DERIVATIVE):
        c.sum().backward()


def test_a_saved_tensor_that_is_overwritten_is_noticed(call, ones):
    w, x = ones(requires_grad=True), ones()
    loss = (w * x).sum()
    call(ones(), ones(), x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_are_written(device):
    with torch.inference_mode():
        a, c = torch.ones(2, 4, device=device)
        w = torch.nn.Parameter(a.clone())
        for _ in range(2):
            add(a, w, c)
    for _ in range(2):
        add(a, c, c)
    assert c.tolist() == [4] * 4
    w = torch.ones(4, device=device, requires_grad=True)
    assert kernels.vecadd(a, w).tolist() == [2] * 4
    with pytest.raises(wl.ArgumentError, match="writes to c, which is an inference tensor"):
        add(a, w, c)


OUTPUTS = {
    "plain": lambda ones: (c := ones(), c),
    "with history": lambda ones: (c := ones(requires_grad=True) * 2, c),
    "through its base": lambda ones: ((memory := ones(8))[4:], memory),
    "through an earlier view": lambda ones: (c := ones(), c[1:]),
    "from unbind": lambda ones: (c := ones(2, 4).unbind()[1], c),
}


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_gradient_goes_through_any_output(device, output):
    ones = lambda *shape, **options: torch.ones(shape or (4,), device=device, **options)  # noqa: E731
    for call in (add, library, add):
        x, (c, used) = ones(requires_grad=True), OUTPUTS[output](ones)
        call(x * 3, ones(), c)
        first = 0 if output == "through an earlier view" else 3
        assert torch.autograd.grad(used.sum(), x)[0].tolist() == [first, 3, 3, 3]


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_gradient_through_a_kernel_with_no_derivative_raises(ones, output):
    x, (c, used) = ones(requires_grad=True), OUTPUTS[output](ones)
    hidden = x * 3
    underived(hidden, ones(), c)
    for source in (x, hidden):
        with pytest.raises(wl.ArgumentError, match=NO_DERIVATIVE):
            torch.autograd.grad(used.sum() + hidden.sum(), source, retain_graph=True)


@pytest.mark.parametrize("call", [add, library])
def test_the_history_of_what_is_overwritten_gives_no_gradient(call):
    x = torch.ones(4, requires_grad=True)
    whole, part = x * 2, x * 2
    call(torch.ones(4), torch.ones(4), whole)
    call(torch.ones(2), torch.ones(2), part[:2])
    assert torch.autograd.grad((whole + part + x).sum(), x)[0].tolist() == [1, 1, 3, 3]


def test_a_later_write_hides_no_earlier_one():
    x, w = torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=True)
    rows, total = torch.ones(2, 4), torch.ones(4)
    for source, row in ((x, 0), (w, 1)):
        split(source, rows[row], total, 2.0)
        underived(source, source, torch.ones(4))
    gradients = torch.autograd.grad(rows.sum() + 5 * total.sum(), (x, w))
    assert [gradient.tolist() for gradient in gradients] == [[7] * 4] * 2
    for source, row in ((x, 0), (w, 1)):
        underived(source, source, rows[row])
    with pytest.raises(wl.ArgumentError, match=NO_DERIVATIVE):
        torch.autograd.grad(rows.sum() + x.sum(), x)


def test_two_outputs_that_are_one_tensor_have_no_derivative():
    x, both = torch.ones(4, requires_grad=True), torch.zeros(4)
    split(x, both, both, 2.0)
    assert both.tolist() == [3] * 4
    with pytest.raises(wl.ArgumentError, match="two of its outputs are the same tensor"):
        both.sum().backward()


@pytest.mark.parametrize("call", [add, library, underived])
def test_gradients_that_pass_a_call_by_are_right(call, ones):
    x, c, counts = ones(requires_grad=True), ones(), ones(dtype=torch.int32)
    call(x, x, c)
    split(x, counts, ones(), 1.0)
    assert (c.requires_grad, counts.requires_grad) == (True, False)
    call(ones(), ones(), c)  # Nothing of x is left in it.
    with torch.no_grad():
        call(x, x, c)
    (3 * x + c).sum().backward()
    assert x.grad.tolist() == [3] * 4


def test_a_forward_pass_with_weights_runs(device):
    norm, x = torch.nn.LayerNorm(8, device=device), torch.randn(2, 3, 8, device=device)
    outputs = torch.empty(2, 2, 3, 8, device=device).unbind()
    for out in (None, None, *outputs):
        torch.testing.assert_close(kernels.layernorm(x, norm.weight, norm.bias, out=out), norm(x))
    q, k = (torch.ones(8, device=device) * norm.weight).chunk(2)
    add(q, q, q)
    add(k, q, k)
    result = kernels.vecadd(q, k)
    assert result.tolist() == [5] * 4
    result.sum().backward()
    assert norm.weight.grad.tolist() == [4] * 4 + [1] * 4


@pytest.mark.parametrize("call", [add, library, underived])
def test_a_buffer_that_is_used_again_keeps_no_earlier_graph(call, ones):
    w, c, x = ones(requires_grad=True), ones(), ones()
    saved = weakref.ref(x)
    call(w * x, w, c)
    del x
    assert saved() is not None
    call(w * 2, w, c.relu_())
    gc.collect()
    assert saved() is None


def test_calls_with_no_derivative_build_no_chain():
    w, c = torch.ones(4, requires_grad=True), torch.ones(4)
    underived(c, w, c)
    node = c.grad_fn
    underived(c, w, c)
    assert c.grad_fn is node


def test_only_a_tensor_whose_every_element_is_stored_counts_as_replaced():
    @wl.kernel
    def stores(
        x: wl.Tensor,
        rows: wl.Tensor,
        sums: wl.Tensor,
        shifted: wl.Tensor,
        masked: wl.Tensor,
        diagonal: wl.Tensor,
        sometimes: wl.Tensor,
        tail: wl.Tensor,
        flag: int,
    ) -> None:
        n = wl.whole(x.shape[1])
        for m in wl.parallel(x.shape[0]):
            rows[m, n] = x[m, n]
            sums[m, n] = sums[m, n] + x[m, n]
            shifted[m, n + 1] = x[m, n]
            wl.store(masked, (m, n), x[m, n], where=x[m, n] > 0)
            diagonal[m, m] = x[m, 0]
            if flag > 0:
                sometimes[m, n] = x[m, n]
        for m in wl.parallel(x.shape[0] - 1):
            tail[m, n] = x[m, n]

    writes = writes_of(stores.trace(*torch.ones(8, 4, 4), 1)[0])
    assert (writes.written, writes.replaced) == ((1, 2, 3, 4, 5, 6, 7), (1,))
    assert writes_of(KERNELS["gemm"].trace(*torch.ones(3, 4, 4))[0]).replaced == (2,)


@pytest.mark.parametrize("part", [lambda w: w, lambda w: w[:]], ids=["itself", "a view"])
def test_a_leaf_is_written_only_under_no_grad(call, ones, part):
    w = ones(requires_grad=True)
    with pytest.raises(wl.ArgumentError, match="a leaf that requires grad"):
        call(ones(), ones(), part(w))
    assert (w.tolist(), w._version) == ([1] * 4, 0)
    with torch.no_grad():
        call(w, ones(), part(w))
    assert w.is_leaf and w._version


def test_a_tangent_is_refused(call, ones):
    with forward_ad.dual_level():
        call(ones(), ones(), ones())
        for place in (1, 2):
            tensors = [ones() for _ in range(3)]
            tensors[place] = forward_ad.make_dual(ones(), ones())
            with pytest.raises(wl.ArgumentError, match="no forward-mode derivative"):
                call(*tensors)


def test_a_function_with_derivatives_of_its_own_may_call_kernels(device):
    class Double(torch.autograd.Function):
        forward = backward = jvp = staticmethod(lambda ctx, x: kernels.vecadd(x, x))

    x = torch.ones(4, device=device, requires_grad=True)
    assert torch.autograd.grad((Double.apply(x) * x).sum(), x)[0].tolist() == [4] * 4
    with forward_ad.dual_level():
        dual = Double.apply(forward_ad.make_dual(x.detach(), x.detach()))
        assert forward_ad.unpack_dual(dual).tangent.tolist() == [2] * 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_what_would_leave_the_kernel_out_is_refused(call, ones):
    c = ones()
    with pytest.raises(wl.ArgumentError, match=r"a is being traced by torch\.jit\.trace"):
        torch.jit.trace(lambda x: call(x, x, c) or c + x, ones())
    with pytest.raises(wl.ArgumentError, match="a is being traced by make_fx"):
        make_fx(lambda x: add(x, wl.spec(4, "float32"), c))(ones())
    assert c.tolist() == [1] * 4


@pytest.mark.parametrize("gradient", [False, True])
def test_a_tracer_sees_a_call_that_is_warm(call, ones, gradient):
    x, c = ones(requires_grad=gradient), ones()
    call(x, x, ones())
    graph = make_fx(lambda x, c: call(x, x, c) or c)(x, c).graph
    assert torch.ops.warploom.launch.default in [node.target for node in graph.nodes]


def test_a_mode_that_only_watches_lets_a_call_run(call, ones):
    from torch.utils.flop_counter import FlopCounterMode

    a, c = ones(), ones()
    with FlopCounterMode(display=False), torch.device(a.device):
        call(a, a, c)
    assert c._version


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.to_sparse(), "is no dense tensor: it is torch.sparse_coo"),
        (lambda x: torch.nested.as_nested_tensor([x, x]), "is no dense tensor: it is nested"),
        (lambda x: x[None].to_sparse_csr(), "is no dense tensor: it is torch.sparse_csr"),
        (torch._neg_view, "is a lazily negated view"),
        (lambda x: TwoTensor(x, x), "is a TwoTensor"),
        (lambda x: torch.masked.masked_tensor(x, x > 0), "is a MaskedTensor"),
    ],
)
def test_a_tensor_that_is_more_than_its_memory_is_refused(call, ones, change, message):
    with pytest.raises(wl.ArgumentError, match=f"b {message}"):
        call(ones(), change(ones()), ones())


def test_weights_stay_on_the_warm_path(call, ones, request, monkeypatch):
    if request.node.callspec.params["place"] == "emulated":
        pytest.skip("host arrays have no warm path")
    w = torch.nn.Parameter(ones())
    for _ in range(2):
        call(ones(), w, c := ones())
        c.backward(ones())
        with torch.no_grad():
            call(ones(), w, ones())
        monkeypatch.setattr(dispatch, "follower", None)
        monkeypatch.setattr(shortcuts, "follower", None)


COMPILED = """
import warnings
warnings.simplefilter("ignore")
import sys
import numpy
from warploom import kernels, runtime
from warploom.kernels import catalog
assert 'torch' not in sys.modules
import torch
from torch._dynamo import symbolic_convert
traced, run = set(), symbolic_convert.InstructionTranslatorBase.run
def noted(self):
    traced.add(self.f_code.co_filename)
    return run(self)
symbolic_convert.InstructionTranslatorBase.run = noted

kernel = catalog.KERNELS["vecadd"]
def whole(x):
    kernel(x, kernels.softmax(x), y := torch.empty(4))
    return y
print(torch.compile(whole, backend="eager", fullgraph=True)(torch.ones(4)).tolist())
traced.clear()

def broken(y):
    z = runtime.empty_like(y, (4,), "float32")
    kernel(y, numpy.ones(4, "float32"), z)
    kernel.with_schedule(kernel.schedule_for(y, y, z)).compile(y, z, z).emulate(y, z, z)
    return z * 4 + len(runtime.devices()) * 0
print(torch.compile(broken, backend="eager")(torch.ones(4)).tolist())
print(sorted(file.rpartition("/")[2] for file in traced if "/warploom/" in file))

import warploom.pytorch
print(torch.export.load("library.pt2").module()(torch.eye(8)).sum().item())
try:
    torch.export.load("local.pt2").module()(torch.eye(8))
except warploom.ArgumentError as error:
    print(error.message)
"""


def test_a_process_that_imports_pytorch_last_compiles_and_loads_graphs(tmp_path):
    other = KERNELS["softmax"].with_schedule(wl.Schedule())
    functions = {
        "library.pt2": lambda _, x: kernels.gemm(x, x, a_scale=2.0),
        "local.pt2": lambda _, x: other(x, y := torch.empty_like(x)) or y,
    }
    for name, forward in functions.items():
        model = type("Model", (torch.nn.Module,), {"forward": forward})()
        torch.export.save(torch.export.export(model, (torch.eye(8),)), tmp_path / name)
    code = f"import sys; sys.path[:] = {[*map(os.path.abspath, sys.path)]!r}\n{COMPILED}"
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=tmp_path)
    wanted = [[1.25] * 4, [12.0] * 4, ["compiling.py", "dispatch.py"], 16.0]
    absent = (
        "a graph needs warploom.kernels.softmax:softmax_kernel, which this process does not have"
    )
    assert result.stdout.splitlines() == [*map(str, wanted), absent], result.stderr


def test_torch_compile_traces_nothing_of_ours_if_pytorch_is_imported_first():
    graphs = []
    run = torch.compile(lambda x: entry(x), backend=lambda graph, _: graphs.append(graph) or graph)
    below = lambda x: x * 2  # noqa: E731
    entry = untraced(lambda x: below(x + 1))
    assert (run(torch.ones(2)).tolist(), graphs) == ([4, 4], [])


@wl.kernel
def reversed_through_a_temporary(x: wl.Tensor, y: wl.Tensor):
    kept = wl.temporary(x.shape, x.dtype)
    for i in wl.parallel(x.shape[0]):
        kept[i] = x[i]
    for i in wl.parallel(x.shape[0]):
        y[i] = kept[x.shape[0] - 1 - i]


@pytest.mark.gpu
def test_temporaries_come_from_pytorchs_allocator(cuda):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.randn(1 << 20, device=cuda)
        y, held = torch.empty_like(x), torch.cuda.memory_allocated()
        for _ in range(2):
            torch.cuda.reset_peak_memory_stats()
            reversed_through_a_temporary(x, y)
            assert torch.cuda.max_memory_allocated() > held >= torch.cuda.memory_allocated()
        assert torch.equal(y, x.flip(0))
