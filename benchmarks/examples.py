"""The kernels of `examples/`: each one's data on the device, its answer and its peers."""

import math
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._higher_order_ops.associative_scan import associative_scan
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import warploom as wl
from benchmarks.harness import Call, Case, Work
from benchmarks.workloads.training import dropout_kernel
from warploom import kernels

sys.path.append(str(Path(__file__).parents[1] / "examples"))

COMPILE = "torch.compile"
FP8 = torch.float8_e4m3fn
SEED = 1234
UNCAPTURABLE = {"bincount"}
Results: TypeAlias = Tensor | tuple[Tensor, ...]


class Problem(NamedTuple):
    """One set of data, and the ways to work on it."""

    arguments: tuple[Any, ...]
    """The kernel's."""
    outputs: Results
    """Those of the arguments that it writes."""
    answer: Callable[[], Results]
    """In float64, or exact for integers."""
    peers: dict[str, Callable[[], Results]]
    operations: int = 0
    """Those of its matrix products, of which causal attention counts half."""
    unchecked_peers: bool = False
    """Some peers draw other random numbers, and so hand back the answer in place of a result."""


class UnpoisonedWork(Work):
    poisoned = False


class Data:
    """Makes tensors on one device."""

    def __init__(self, device: str, dtype: str) -> None:
        self.device, self.dtype = device, getattr(torch, dtype)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def integers(self, stop: int, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randint(stop, shape, dtype=dtype, device=self.device)

    def distinct(self, rows: int, length: int) -> Tensor:
        """Shuffled normal quantiles. With no ties, all peers find the same positions."""
        ranks = torch.rand(rows, length, device=self.device).argsort()
        quantiles: Tensor = torch.special.ndtri((ranks.double() + 0.5) / length)
        return quantiles.to(self.dtype)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)


@cache
def _compiled(function: Callable[..., Results]) -> Callable[..., Results]:
    compiled: Callable[..., Results] = torch.compile(function, dynamic=False, fullgraph=True)
    return compiled


def _in_pytorch(function: Callable[..., Results], *inputs: Any) -> dict[str, Callable[[], Results]]:
    """The two peers that one function gives."""
    return {"pytorch": partial(function, *inputs), COMPILE: lambda: _compiled(function)(*inputs)}


def _in_float64(function: Callable[..., Results], *inputs: Any) -> Callable[[], Results]:
    def widened(x: Any) -> Any:
        return x.double() if isinstance(x, Tensor) and x.is_floating_point() else x

    return lambda: function(*map(widened, inputs))


def _linear_gelu(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(torch.addmm(bias, a, b))


def gemm_bias_gelu_problem(data: Data, m: int, n: int, k: int) -> Problem:
    inputs = a, b, bias = data.normal(m, k), data.normal(k, n) / math.sqrt(k), data.normal(n)
    out, peers = data.empty(m, n), _in_pytorch(_linear_gelu, *inputs)
    peers["cublaslt (tanh GELU)"] = lambda: torch._addmm_activation(bias, a, b, use_gelu=True)
    return Problem((*inputs, out), out, _in_float64(_linear_gelu, *inputs), peers, 2 * m * n * k)


def _add_and_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Results:
    summed = x + residual
    return summed, functional.rms_norm(summed, weight.shape, weight, eps)


def rmsnorm_residual_problem(data: Data, m: int, n: int) -> Problem:
    inputs, eps = (data.normal(m, n), data.normal(m, n), data.normal(n)), 1e-5
    outputs = data.empty(m, n), data.empty(m, n)
    answer = _in_float64(_add_and_norm, *inputs, eps)
    peers = _in_pytorch(_add_and_norm, *inputs, eps)
    return Problem((*inputs, *outputs, eps), outputs, answer, peers)


def _losses(logits: Tensor, labels: Tensor, dtype: torch.dtype) -> Tensor:
    return functional.cross_entropy(logits.to(dtype), labels, reduction="none")


def cross_entropy_problem(data: Data, m: int, n: int) -> Problem:
    inputs = data.normal(m, n), data.integers(n, m, dtype=torch.int64)
    loss = data.empty(m, dtype=torch.float32)
    # The operator is spared a float32 copy of the logits, and so rounds its losses.
    peers = _in_pytorch(_losses, *inputs, torch.float32)
    peers["pytorch"] = partial(_losses, *inputs, data.dtype)
    return Problem((*inputs, loss), loss, partial(_losses, *inputs, torch.float64), peers)


def _attention_by_heads(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """The scores of all heads at once would fill the device."""
    out, group = torch.empty_like(q), q.shape[1] // k.shape[1]
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
    for b in range(q.shape[0]):
        for h in range(q.shape[1]):
            scores = q[b, h] / math.sqrt(q.shape[3]) @ k[b, h // group].T
            if causal:
                scores.masked_fill_(hidden, -math.inf)
            out[b, h] = scores.softmax(-1) @ v[b, h // group]
    return out


def grouped_query_attention_problem(
    data: Data, batch: int, heads: int, kv_heads: int, length: int, size: int, causal: int
) -> Problem:
    q, k, v = (data.normal(batch, count, length, size) for count in (heads, kv_heads, kv_heads))
    out = torch.empty_like(q)

    def sdpa(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            attend = functional.scaled_dot_product_attention
            return attend(q, k, v, is_causal=bool(causal), enable_gqa=True)

    def flex() -> Tensor:
        from torch.nn.attention.flex_attention import flex_attention

        mask = _causal_mask(length, data.device) if causal else None
        return _compiled(flex_attention)(q, k, v, block_mask=mask, enable_gqa=True)

    peers: dict[str, Callable[[], Results]] = {
        "cudnn": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
        "flash-attention-2": partial(sdpa, SDPBackend.FLASH_ATTENTION),
        COMPILE: flex,
    }
    arguments = q, k, v, out, 1 / math.sqrt(size), bool(causal)
    answer = _in_float64(_attention_by_heads, q, k, v, causal)
    return Problem(arguments, out, answer, peers, (2 if causal else 4) * length * q.numel())


def textbook_attention_problem(
    data: Data, batch: int, heads: int, length: int, size: int, causal: int
) -> Problem:
    problem = grouped_query_attention_problem(data, batch, heads, heads, length, size, causal)
    q, k, v, out, _, is_causal = problem.arguments
    peers: dict[str, Callable[[], Results]] = {
        "library": partial(kernels.attention, q, k, v, is_causal, out=torch.empty_like(out)),
        "cudnn": problem.peers["cudnn"],
    }
    return problem._replace(arguments=(q, k, v, out, is_causal), peers=peers)


@cache
def _causal_mask(length: int, device: str) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    return create_block_mask(lambda b, h, m, n: n <= m, None, None, length, length, device)


def _loop_of_mm(x: Tensor, w: Tensor, offsets: list[int]) -> Tensor:
    out = x.new_empty(x.shape[0], w.shape[2])
    for g, (start, stop) in enumerate(pairwise(offsets)):
        torch.mm(x[start:stop], w[g], out=out[start:stop])
    return out


def _grouped_mm(x: Tensor, w: Tensor, stops: Tensor) -> Tensor:
    return torch._grouped_mm(x, w, stops)


def grouped_gemm_problem(data: Data, groups: int, m: int, n: int, k: int) -> Problem:
    x, w, out = data.normal(m, k), data.normal(groups, k, n), data.empty(m, n).zero_()
    on_host = [0, *sorted(data.integers(m + 1, groups - 1, dtype=torch.int32).tolist()), m]
    offsets = torch.tensor(on_host, dtype=torch.int32, device=data.device)
    peers = _in_pytorch(_grouped_mm, x, w, offsets[1:].clone())
    peers["mm loop (host offsets)"] = partial(_loop_of_mm, x, w, on_host)
    answer = _in_float64(_loop_of_mm, x, w, on_host)
    return Problem((x, w, offsets, out), out, answer, peers, 2 * m * n * k)


def _dequantise_and_mm(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    q = torch.stack([packed & 15, packed >> 4], -1).view(len(packed), len(scales), -1)
    return x @ ((q.to(x.dtype) - 8) * scales.T[:, :, None]).flatten(1).T


def int4_gemm_problem(data: Data, m: int, n: int, k: int, group: int) -> Problem:
    packed = data.integers(256, n, k // 2, dtype=torch.uint8)
    inputs = x, _, scales = data.normal(m, k), packed, data.normal(k // group, n)
    out = data.empty(m, n)

    @cache
    def repacked() -> tuple[Tensor, int, Tensor]:
        """Done once, before timing. PyTorch has the first weight in the high bits."""
        weights = torch._convert_weight_to_int4pack(packed << 4 | packed >> 4, 8)
        return weights, group, torch.stack([scales, torch.zeros_like(scales)], -1)

    peers = _in_pytorch(_dequantise_and_mm, *inputs)
    peers["pytorch"] = lambda: torch._weight_int4pack_mm(x, *repacked())
    answer = _in_float64(_dequantise_and_mm, *inputs)
    return Problem((*inputs, out, group), out, answer, peers, 2 * m * n * k)


def _widen_mxfp4_and_mm(x: Tensor, packed: Tensor, exponents: Tensor) -> Tensor:
    q = torch.stack([packed & 15, packed >> 4], -1).view(*exponents.shape, -1)
    size = (q & 7).to(x.dtype)
    size = torch.where(size <= 4, size / 2, torch.where(size < 7, size - 2, 6))
    scales = (exponents.to(x.dtype) - 127).exp2()[..., None]
    return x @ (torch.where(q < 8, size, -size) * scales).flatten(1).T


def mxfp4_gemm_problem(data: Data, m: int, n: int, k: int) -> Problem:
    packed = data.integers(256, n, k // 2, dtype=torch.uint8)
    inputs = data.normal(m, k), packed, data.integers(6, n, k // 32, dtype=torch.uint8) + 122
    out, answer = data.empty(m, n), _in_float64(_widen_mxfp4_and_mm, *inputs)
    peers = _in_pytorch(_widen_mxfp4_and_mm, *inputs)
    return Problem((*inputs, out), out, answer, peers, 2 * m * n * k)


def fp8_grouped_gemm_problem(data: Data, groups: int, m: int, n: int, k: int) -> Problem:
    x, w = (data.normal(*shape).to(FP8) for shape in ((m, k), (groups, n, k)))
    x_scales = torch.rand(m, k // 128, device=data.device) + 0.5
    w_scales = torch.rand(groups, n // 128, k // 128, device=data.device) + 0.5
    on_host = [0, *sorted(data.integers(m + 1, groups - 1, dtype=torch.int32).tolist()), m]
    offsets, out = torch.tensor(on_host, dtype=torch.int32, device=data.device), data.empty(m, n)

    def scaled(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        squares = w_scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
        rows = x.float() * x_scales.repeat_interleave(128, 1)
        return rows.to(dtype), (w.float() * squares).to(dtype).mT

    def answer() -> Tensor:
        return _loop_of_mm(*scaled(torch.float64), on_host)

    widened, stops = cache(partial(scaled, data.dtype)), offsets[1:].clone()
    peers: dict[str, Callable[[], Results]] = {"pytorch": lambda: _grouped_mm(*widened(), stops)}
    return Problem((x, x_scales, w, w_scales, offsets, out), out, answer, peers, 2 * m * n * k)


def _norm_and_quantise(x: Tensor, weight: Tensor, block: int, dtype: torch.dtype) -> Results:
    rows = functional.rms_norm(_widened(x), weight.shape, _widened(weight), 1e-5)
    blocks = rows.view(len(x), -1, block)
    scales = blocks.abs().amax(2, keepdim=True).clamp_min(1e-4) / 448
    return (blocks / scales).view(x.shape).to(dtype), scales[..., 0]


def rmsnorm_quantise_problem(data: Data, m: int, n: int, block: int) -> Problem:
    inputs = data.normal(m, n), data.normal(n)
    outputs = data.empty(m, n, dtype=FP8), data.empty(m, n // block, dtype=torch.float32)
    answer = _in_float64(_norm_and_quantise, *inputs, block, torch.float64)
    peers = _in_pytorch(_norm_and_quantise, *inputs, block, FP8)
    return Problem((*inputs, *outputs, 1e-5), outputs, answer, peers)


def _heat_step(u: Tensor, rate: float) -> Tensor:
    padded = functional.pad(u, (1, 1, 1, 1))
    around = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
    return u + rate * (around - 4 * u)


def stencil_problem(data: Data, m: int, n: int) -> Problem:
    u, out, rate = data.normal(m, n), data.empty(m, n), 0.2
    answer, peers = _in_float64(_heat_step, u, rate), _in_pytorch(_heat_step, u, rate)
    return Problem((u, out, rate), out, answer, peers)


def _transposed(x: Tensor) -> Tensor:
    return x.T.contiguous()


def transpose_problem(data: Data, m: int, n: int) -> Problem:
    x, y = data.normal(m, n), data.empty(n, m)
    return Problem((x, y), y, _in_float64(_transposed, x), _in_pytorch(_transposed, x))


def _index_add(values: Tensor, bins: int) -> Tensor:
    return values.new_zeros(bins).index_add_(0, values, torch.ones_like(values))


def histogram_problem(data: Data, n: int, bins: int) -> Problem:
    values, counts = data.integers(bins, n, dtype=data.dtype), data.empty(bins)
    peers: dict[str, Callable[[], Results]] = {
        "histc": partial(torch.histc, values, bins, 0, bins),
        "bincount": partial(torch.bincount, values, minlength=bins),
        COMPILE: lambda: _compiled(_index_add)(values, bins),
    }
    return Problem((values, counts), counts, peers["bincount"], peers)


def _running_sum(x: Tensor) -> Tensor:
    return torch.cumsum(x, 0)


def two_pass_scan_problem(data: Data, n: int) -> Problem:
    x, y = data.normal(n), data.empty(n)
    return Problem((x, y), y, _in_float64(_running_sum, x), _in_pytorch(_running_sum, x))


@cache
def _uniform(count: int, device: str) -> Tensor:
    """`wl.random` of `SEED` and the indices from 0 on."""
    return torch.from_numpy(import_module("dropout").uniform(SEED, count)).float().to(device)


def dropout_problem(data: Data, m: int, n: int) -> Problem:
    # At this rate, a test of 24 random bits and one of all 32 keep the same elements.
    x, y, other, rate = data.normal(m, n), data.empty(m, n), data.empty(m, n), 0.125
    answer = x.float() * (_uniform(m * n, data.device).view(m, n) >= rate) / (1 - rate)
    rounded = answer.to(x.dtype)

    def unchecked(run: Callable[[], Results]) -> Tensor:
        run()
        return rounded

    def by_hand() -> Tensor:
        if not x.is_cuda:
            raise NotImplementedError("it needs a GPU")
        dropout_kernel(x.view(-1, 4), other.view(-1, 4), SEED, rate)
        return other

    peers: dict[str, Callable[[], Results]] = {
        name: partial(unchecked, run)
        for name, run in _in_pytorch(functional.dropout, x, rate).items()
    }
    arguments = x, torch.tensor([SEED], device=data.device), y, rate
    return Problem(arguments, y, answer.double, peers | {"philox by hand": by_hand}, 0, True)


def sort_rows_problem(data: Data, m: int, n: int) -> Problem:
    x, outputs = data.distinct(m, n), (data.empty(m, n), data.empty(m, n, dtype=torch.int64))
    return Problem((x, *outputs), outputs, _in_float64(torch.sort, x), {"pytorch": x.sort})


def top_k_problem(data: Data, m: int, n: int, k: int) -> Problem:
    x, outputs = data.distinct(m, n), (data.empty(m, k), data.empty(m, k, dtype=torch.int64))
    peers: dict[str, Callable[[], Results]] = {"pytorch": partial(x.topk, k)}
    return Problem((x, *outputs), outputs, _in_float64(torch.topk, x, k), peers)


def _sample(logits: Tensor, shares: Tensor, k: int, p: float, temperature: float) -> Tensor:
    top, candidates = logits.topk(k)
    running = (top / temperature).softmax(-1).cumsum(-1)
    kept = running.gather(1, (running < p).sum(-1, keepdim=True))
    return candidates.gather(1, (running < shares[:, None] * kept).sum(-1, keepdim=True))[:, 0]


def sample_tokens_problem(data: Data, m: int, n: int, k: int) -> Problem:
    logits, tokens, options = data.distinct(m, n), data.empty(m, dtype=torch.int64), (k, 0.9, 0.7)
    inputs = logits, _uniform(m, data.device), *options
    arguments = logits, torch.tensor([SEED], device=data.device), tokens, *options
    return Problem(arguments, tokens, _in_float64(_sample, *inputs), _in_pytorch(_sample, *inputs))


def _mean_and_variance(x: Tensor) -> Results:
    variance, mean = torch.var_mean(x, 1, correction=0)
    return mean, variance


def welford_problem(data: Data, m: int, n: int) -> Problem:
    x, outputs = data.normal(m, n) + 10, (data.empty(m), data.empty(m))
    answer, peers = _in_float64(_mean_and_variance, x), _in_pytorch(_mean_and_variance, x)
    return Problem((x, *outputs), outputs, answer, peers)


def _by_doubling(a: Tensor, h: Tensor, dimension: int) -> Tensor:
    """The recurrence `h = a*h + x`, in a number of steps that is the logarithm of its length."""
    a, h, reach = a.movedim(dimension, 0), h.movedim(dimension, 0), 1
    while reach < len(h):
        h = torch.cat([h[:reach], a[reach:] * h[:-reach] + h[reach:]])
        a, reach = torch.cat([a[:reach], a[reach:] * a[:-reach]]), 2 * reach
    return h.movedim(0, dimension)


def _by_associative_scan(a: Tensor, x: Tensor, dimension: int) -> Tensor:
    def then(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> Results:
        return first[0] * second[0], second[0] * first[1] + second[1]

    h: Tensor = associative_scan(then, (a, x), dimension)[1]
    return h


def _scan_peers(
    function: Callable[..., Results], *inputs: Tensor
) -> dict[str, Callable[[], Results]]:
    """`function` takes the way to scan first. Only the compiler has a scan with a combiner."""
    peers = _in_pytorch(function, _by_associative_scan, *inputs)
    return peers | {"pytorch": partial(function, _by_doubling, *inputs)}


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _gated(scan: Callable[..., Tensor], x: Tensor, g: Tensor) -> Tensor:
    return scan(_widened(g).exp(), _widened(x), 1).to(x.dtype)


def gated_recurrence_problem(data: Data, batch: int, time: int, channels: int) -> Problem:
    x, gate, h = (data.normal(batch, time, channels) for _ in range(3))
    g = functional.logsigmoid(gate + 2)
    return Problem((x, g, h), h, _in_float64(_gated, _by_doubling, x, g), _scan_peers(_gated, x, g))


def _selective(scan: Callable[..., Tensor], *inputs: Tensor) -> Results:
    """One sequence at a time, since these ways keep every state in memory."""
    u, delta, a, b, c, d = map(_widened, inputs)
    lasts, ys = [], []
    for x, step, into, out_of in zip(u, delta, b, c, strict=True):
        h = scan((step[:, None] * a[:, :, None]).exp(), (step * x)[:, None] * into, 2)
        lasts.append(h[:, :, -1].clone())
        ys.append((out_of * h).sum(1) + d[:, None] * x)
    return torch.stack(lasts), torch.stack(ys).to(inputs[0].dtype)


def selective_scan_problem(
    data: Data, batch: int, channels: int, time: int, states: int
) -> Problem:
    u, delta = data.normal(batch, channels, time), data.normal(batch, channels, time).abs() / 8
    a, d = -data.normal(channels, states).float().exp(), data.normal(channels).float()
    inputs = u, delta, a, data.normal(batch, states, time), data.normal(batch, states, time), d
    outputs = data.empty(batch, channels, states, dtype=torch.float32), torch.empty_like(u)
    answer = _in_float64(_selective, _by_doubling, *inputs)
    return Problem((*inputs, *outputs), outputs, answer, _scan_peers(_selective, *inputs))


def launch(kernel: wl.Kernel, problem: Problem) -> Results:
    kernel(*problem.arguments)
    return problem.outputs


def _case(name: str, make_problem: Callable[..., Problem], dtype: str, **sizes: int) -> Case:
    """The example in the file `name`.py. The sizes have the names that `--shape` takes."""
    kernel = getattr(import_module(name), name)
    variant = cache(kernel.with_schedule)  # All sets share its compiled code.

    def make(device: str, **sizes: int) -> Work:
        problem = make_problem(Data(device, dtype), **sizes)
        moved = sum(x.nbytes for x in problem.arguments if isinstance(x, Tensor))

        def scheduled(schedule: wl.Schedule) -> Call:
            return partial(launch, variant(schedule), problem)

        ours, peers = partial(launch, kernel, problem), problem.peers
        kind = UnpoisonedWork if problem.unchecked_peers else Work
        return kind(ours, problem.answer, peers, moved, problem.operations, scheduled, UNCAPTURABLE)

    return Case(name, dtype, sizes, make)


_linear = partial(_case, "gemm_bias_gelu", gemm_bias_gelu_problem, "bfloat16")
_attention = partial(_case, "grouped_query_attention", grouped_query_attention_problem, "bfloat16")
_textbook = partial(_case, "textbook_attention", textbook_attention_problem, "bfloat16")
_int4 = partial(_case, "int4_gemm", int4_gemm_problem, "bfloat16")
_mxfp4 = partial(_case, "mxfp4_gemm", mxfp4_gemm_problem, "bfloat16")
_quantise = partial(
    _case, "rmsnorm_quantise", rmsnorm_quantise_problem, "bfloat16", m=16384, n=4096
)
_sort = partial(_case, "sort_rows", sort_rows_problem, "float32")
_top_k = partial(_case, "top_k", top_k_problem, "float32", m=32, k=50)
_recurrence = partial(_case, "gated_recurrence", gated_recurrence_problem, "bfloat16")
_mamba = partial(_case, "selective_scan", selective_scan_problem, "bfloat16")

CASES = {
    "gemm_bias_gelu/768": _linear(m=16384, n=3072, k=768),
    "gemm_bias_gelu/1024": _linear(m=16384, n=4096, k=1024),
    "gemm_bias_gelu/2048": _linear(m=8192, n=8192, k=2048),
    "gemm_bias_gelu/4096": _linear(m=4096, n=8192, k=4096),
    "rmsnorm_residual": _case(
        "rmsnorm_residual", rmsnorm_residual_problem, "bfloat16", m=16384, n=4096
    ),
    "cross_entropy": _case("cross_entropy", cross_entropy_problem, "bfloat16", m=2048, n=131072),
    "grouped_query_attention/full": _attention(
        batch=2, heads=32, kv_heads=8, length=4096, size=128, causal=0
    ),
    "grouped_query_attention/causal": _attention(
        batch=2, heads=32, kv_heads=8, length=4096, size=128, causal=1
    ),
    **{
        f"textbook_attention/{length}x{size}{'_causal' * causal}": _textbook(
            batch=16384 // length, heads=16, length=length, size=size, causal=causal
        )
        for length, size, causal in product((1024, 4096, 16384), (64, 128), (0, 1))
    },
    "grouped_gemm": _case(
        "grouped_gemm", grouped_gemm_problem, "bfloat16", groups=16, m=16384, n=4096, k=2048
    ),
    "int4_gemm/decode": _int4(m=16, n=8192, k=8192, group=128),
    "int4_gemm/prefill": _int4(m=4096, n=8192, k=8192, group=128),
    "mxfp4_gemm/decode": _mxfp4(m=16, n=8192, k=8192),
    "mxfp4_gemm/prefill": _mxfp4(m=4096, n=8192, k=8192),
    "fp8_grouped_gemm": _case(
        "fp8_grouped_gemm", fp8_grouped_gemm_problem, "bfloat16", groups=16, m=16384, n=4096, k=2048
    ),
    "rmsnorm_quantise/token": _quantise(block=4096),
    "rmsnorm_quantise/block": _quantise(block=128),
    "stencil": _case("stencil", stencil_problem, "float32", m=8192, n=8192),
    "transpose": _case("transpose", transpose_problem, "bfloat16", m=8192, n=8192),
    "histogram": _case("histogram", histogram_problem, "int32", n=2**24, bins=256),
    "two_pass_scan": _case("two_pass_scan", two_pass_scan_problem, "float32", n=2**26),
    "dropout": _case("dropout", dropout_problem, "bfloat16", m=8192, n=4096),
    **{f"sort_rows/{n}": _sort(m=2**24 // n, n=n) for n in (256, 1024, 4096)},
    **{f"top_k/{n}": _top_k(n=n) for n in (131072, 262208)},
    "sample_tokens": _case("sample_tokens", sample_tokens_problem, "float32", m=32, n=131072, k=50),
    "welford": _case("welford", welford_problem, "float32", m=16384, n=4096),
    "gated_recurrence/wide": _recurrence(batch=8, time=2048, channels=2048),
    "gated_recurrence/long": _recurrence(batch=1, time=65536, channels=256),
    "selective_scan": _mamba(batch=8, channels=2048, time=2048, states=16),
}
