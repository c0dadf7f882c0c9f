"""The library: ten functions whose kernels are written in the language alone.

Each takes NumPy, PyTorch, CuPy or DLPack arrays of float32, float16 or bfloat16 with any strides,
writes to `out` or to a new array of the input's framework, and returns that.
"""

from warploom.kernels.attention import attention
from warploom.kernels.cross_entropy import cross_entropy
from warploom.kernels.fused_gelu import fused_gelu
from warploom.kernels.gemm import gemm
from warploom.kernels.layernorm import layernorm
from warploom.kernels.paged_attention import paged_attention
from warploom.kernels.precompile import precompile
from warploom.kernels.rmsnorm import rmsnorm
from warploom.kernels.scan import scan
from warploom.kernels.softmax import softmax
from warploom.kernels.vecadd import vecadd

__all__ = [
    "attention",
    "cross_entropy",
    "fused_gelu",
    "gemm",
    "layernorm",
    "paged_attention",
    "precompile",
    "rmsnorm",
    "scan",
    "softmax",
    "vecadd",
]
