"""The library's own functions, at the shapes of real models instead of the benchmark's."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.workloads.cases import Work, case
from warploom import kernels

bf = torch.bfloat16


@case(
    small=dict(m=40, n=56, k=72),
    qkv_64=dict(m=64, n=6144, k=4096),
    up_777=dict(m=777, n=11008, k=4096),
    odd_k=dict(m=4096, n=4096, k=4095),
)
def library_gemm(device: str, m: int, n: int, k: int) -> Work:
    x, w = torch.randn(m, k, device=device, dtype=bf), torch.randn(n, k, device=device, dtype=bf)
    return Work(
        lambda: kernels.gemm(x, w.T),
        lambda: x.float() @ w.float().T,
        {"cuBLAS": lambda: x @ w.T},
        bytes=2 * (m * k + n * k + m * n),
        flops=2 * m * n * k,
    )


@case(
    small=dict(b=1, h=2, kv=2, q=20, n=20, d=16),
    vit=dict(b=64, h=12, kv=12, q=197, n=197, d=64),
    chunk=dict(b=1, h=32, kv=32, q=16, n=16384, d=128),
    grouped=dict(b=2, h=32, kv=8, q=4096, n=4096, d=128),
    decode=dict(b=1, h=32, kv=8, q=1, n=32768, d=128),
)
def library_attention(device: str, b: int, h: int, kv: int, q: int, n: int, d: int) -> Work:
    query, key, value = (
        torch.randn(b, rows, heads, d, device=device, dtype=bf).transpose(1, 2)
        for rows, heads in ((q, h), (n, kv), (n, kv))
    )
    attend = partial(F.scaled_dot_product_attention, enable_gqa=h != kv)

    def sdpa(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return attend(query, key, value)

    return Work(
        lambda: kernels.attention(query, key, value),
        lambda: attend(query.float(), key.float(), value.float()),
        {
            "cuDNN": lambda: sdpa(SDPBackend.CUDNN_ATTENTION),
            "flash2": lambda: sdpa(SDPBackend.FLASH_ATTENTION),
        },
        bytes=4 * (query.numel() + key.numel()),
        flops=4 * b * h * q * n * d,
    )


@case(small=dict(m=9, n=77), gpt2=dict(m=2048, n=50257), one_row=dict(m=1, n=128256))
def library_softmax(device: str, m: int, n: int) -> Work:
    x, compiled = (
        torch.randn(m, n, device=device, dtype=bf),
        torch.compile(lambda x: x.softmax(-1), dynamic=False),
    )
    return Work(
        lambda: kernels.softmax(x),
        lambda: x.float().softmax(-1),
        {"torch": lambda: x.softmax(-1), "compile": lambda: compiled(x)},
        bytes=4 * m * n,
    )


@case(small=dict(m=9, n=48), llama=dict(m=8192, n=5120))
def library_layernorm(device: str, m: int, n: int) -> Work:
    x, w, b = (torch.randn(*s, device=device, dtype=bf) for s in ((m, n), (n,), (n,)))
    compiled = torch.compile(lambda x, w, b: F.layer_norm(x, (n,), w, b), dynamic=False)
    return Work(
        lambda: kernels.layernorm(x, w, b),
        lambda: F.layer_norm(x.float(), (n,), w.float(), b.float()),
        {"torch": lambda: F.layer_norm(x, (n,), w, b), "compile": lambda: compiled(x, w, b)},
        bytes=4 * m * n,
    )


@case(small=dict(m=9, n=48), llama=dict(m=8192, n=5120))
def library_rmsnorm(device: str, m: int, n: int) -> Work:
    x, w = (torch.randn(*s, device=device, dtype=bf) for s in ((m, n), (n,)))
    compiled = torch.compile(lambda x, w: F.rms_norm(x, [n], w, 1e-5), dynamic=False)
    return Work(
        lambda: kernels.rmsnorm(x, w),
        lambda: F.rms_norm(x.float(), [n], w.float(), 1e-5),
        {"torch": lambda: F.rms_norm(x, [n], w, 1e-5), "compile": lambda: compiled(x, w)},
        bytes=4 * m * n,
    )


@case(small=dict(m=9, n=77), gpt2=dict(m=4096, n=50257), llama=dict(m=2048, n=128256))
def library_cross_entropy(device: str, m: int, n: int) -> Work:
    x, labels = torch.randn(m, n, device=device, dtype=bf), torch.randint(n, (m,), device=device)

    def losses(x: Tensor) -> Tensor:
        return F.cross_entropy(x, labels, reduction="none")

    compiled = torch.compile(lambda x: losses(x.float()), dynamic=False)
    return Work(
        lambda: kernels.cross_entropy(x, labels),
        lambda: losses(x.float()),
        {"torch": lambda: losses(x), "compile": lambda: compiled(x)},
        bytes=2 * m * n,
    )
