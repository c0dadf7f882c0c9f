"""The library's kernels by the names that the command line knows them by."""

from __future__ import annotations

from warploom.jit import Kernel
from warploom.kernels.attention import attention_kernel
from warploom.kernels.cross_entropy import cross_entropy_kernel
from warploom.kernels.fused_gelu import fused_gelu_kernel
from warploom.kernels.gemm import gemm_kernel
from warploom.kernels.layernorm import layernorm_kernel
from warploom.kernels.paged_attention import paged_attention_kernel
from warploom.kernels.rmsnorm import rmsnorm_kernel
from warploom.kernels.scan import scan_kernel, scan_rows_kernel
from warploom.kernels.softmax import softmax_kernel, softmax_online_kernel
from warploom.kernels.vecadd import vecadd_kernel

KERNELS: dict[str, Kernel] = {
    "vecadd": vecadd_kernel,
    "gemm": gemm_kernel,
    "softmax": softmax_kernel,
    "softmax_online": softmax_online_kernel,
    "layernorm": layernorm_kernel,
    "scan": scan_kernel,
    "scan_rows": scan_rows_kernel,
    "fused_gelu": fused_gelu_kernel,
    "attention": attention_kernel,
    "paged_attention": paged_attention_kernel,
    "rmsnorm": rmsnorm_kernel,
    "cross_entropy": cross_entropy_kernel,
}
