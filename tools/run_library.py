"""Run every library kernel on ragged and aligned shapes, for a sanitizer to watch.

    export PYTORCH_NO_CUDA_MEMORY_CACHING=1
    compute-sanitizer --error-exitcode 1 python tools/run_library.py

Without PyTorch's cache, each tensor is an allocation of its own, so a stray access shows.
"""

import torch

from warploom import kernels


def run(dtype: torch.dtype) -> None:
    def new(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device="cuda")

    for size in (4097, 100_000):
        kernels.vecadd(new(size), new(size))
        kernels.fused_gelu(new(size), new(size))
        kernels.scan(new(size))
    for rows, length in ((33, 257), (5, 4096), (140, 40_000), (2, 300_001)):
        kernels.softmax(new(rows, length))
        kernels.layernorm(new(rows, length), new(length), new(length))
        kernels.rmsnorm(new(rows, length), new(length))
        kernels.cross_entropy(new(rows, length), torch.randint(length, (rows,), device="cuda"))
    for m, n, k in ((257, 129, 65), (2200, 2056, 136), (16, 264, 4096), (64, 64, 65_536)):
        kernels.gemm(new(m, k), new(k, n))
    for heads, length, size, causal in ((2, 300, 64, True), (70, 260, 128, False)):
        kernels.attention(*(new(1, heads, length, size) for _ in "qkv"), causal)
        k, v = new(1, heads // 2, 3000, size), new(1, heads // 2, 3000, size)
        kernels.attention(new(1, heads, length, size), k, v, causal, window=100)
        kernels.attention(new(1, heads, 1, size), k, v)
    table = torch.randperm(600, device="cuda").view(3, 200)
    lengths = torch.tensor([3200, 0, 77], device="cuda")
    kernels.paged_attention(new(3, 8, 64), new(600, 16, 2, 64), new(600, 16, 2, 64), table, lengths)
    torch.cuda.synchronize()


if __name__ == "__main__":
    for each in (torch.bfloat16, torch.float32):
        run(each)
    print("ran the library")
