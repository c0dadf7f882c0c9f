"""How each peer does a case's work."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from warploom.bench import cuda_peer
from warploom.bench.cases import Case
from warploom.bench.workloads import Call, in_pytorch
from warploom.errors import ToolError

Variants = dict[str, Call]
"""The ways in which a peer can be set up, by description. The fastest one competes."""

_INDUCTOR = {"compile_threads": 1, "autotune_local_cache": False}
"""No pool of processes runs beside the timings, and no choice made on a busy GPU is kept."""


_ON_ROCM = {
    "cublas": "rocblas",
    "cuda-naive": "hip-naive",
    "cuda-vectorised": "hip-vectorised",
    "cudnn": "",
}


def label(peer: str) -> str:
    """What a peer is called with this PyTorch's kind of GPU, or nothing if it has no like there."""
    return _ON_ROCM.get(peer, peer) if torch.version.hip else peer


def variants(peer: str, case: Case) -> Variants:
    """Raises ImportError or ToolError if the peer is not installed."""
    if peer == "triton":
        if not find_spec("triton"):
            raise ToolError("Triton is not installed: run `pip install triton`")
        from warploom.bench import triton_peer

        return triton_peer.variants(case)
    if peer in ("cuda-naive", "cuda-vectorised"):
        return {"": cuda_peer.call_for(case, vectorised=peer == "cuda-vectorised")}
    if peer == "cublas":
        if torch.version.hip:
            # On ROCm this name means rocBLAS. Some chips would otherwise get hipBLASLt.
            torch.backends.cuda.preferred_blas_library("cublas")
        return {"": lambda a, b, out: torch.mm(a, b, out=out)}
    if peer == "cudnn":
        return {"": _attention(SDPBackend.CUDNN_ATTENTION, case.has("causal"))}
    if peer == "flash-attention-2":
        return {"": _attention(SDPBackend.FLASH_ATTENTION, case.has("causal"))}
    if peer == "pytorch" and case.kernel == "vecadd":
        return {"": lambda a, b, out: torch.add(a, b, out=out)}
    function = in_pytorch(case)
    if peer == "torch.compile":
        # Without this, a function that has met too many shapes is no longer compiled.
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False, fullgraph=True, options=_INDUCTOR)
    return {"": lambda *tensors: function(*tensors[:-1])}


def _attention(backend: SDPBackend, causal: bool) -> Call:
    def call(q: Any, k: Any, v: Any, out: Any) -> Any:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    return call
