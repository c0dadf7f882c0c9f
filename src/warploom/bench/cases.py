"""What is measured: the kernels' shapes, the work in each, and who else does that work."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod
from typing import Literal

from warploom.errors import ArgumentError
from warploom.ir.dtypes import DTYPES
from warploom.kernels.arguments import FLOATS

_SIZES = {
    "vecadd": ("n",),
    "fused_gelu": ("n",),
    "softmax": ("m", "n"),
    "layernorm": ("m", "n"),
    "scan": ("n",),
    "gemm": ("m", "n", "k"),
    "attention": ("batch", "heads", "length", "size"),
    "triad": ("n",),
    "fma": ("n", "steps"),
    "tensor_core": ("m", "n", "k", "steps"),
}
CEILINGS = ("triad", "fma", "tensor_core")
"""Not of the library: each measures the most that one part of the chip can do."""
LIBRARY = tuple(kernel for kernel in _SIZES if kernel not in CEILINGS)
_SWITCHES = {"gemm": ("transposed_b",), "attention": ("causal",)}

_CUDA = ("cuda-naive", "cuda-vectorised")
_GENERAL = ("pytorch", "torch.compile", "triton", *_CUDA)
_PEERS_OF = {
    "gemm": ("cublas", "triton", *_CUDA),
    "attention": ("flash-attention-2", "cudnn", "triton"),
    **dict.fromkeys(CEILINGS, ()),
}
LARGEST_CUDA_GEMM = 1024**3
"""Beyond this m * n * k, the CUDA C++ references would take most of a run's time."""
_OPERATIONS_AN_ELEMENT = {"triad": 2, "fused_gelu": 6, "softmax": 5, "layernorm": 7}
"""Where it is not 1. A function such as `exp` counts as one."""
PEERS = ("cublas", "cudnn", "flash-attention-2", *_GENERAL)


@dataclass(frozen=True)
class Case:
    """One library kernel at one shape and dtype."""

    kernel: str
    dtype: str
    sizes: tuple[tuple[str, int], ...]
    clock: Literal["device", "host"] = "device"
    """Whether to time the work on the GPU, or what one warm call costs the host."""

    @staticmethod
    def of(kernel: str, dtype: str, **sizes: int) -> Case:
        """The sizes have the names that `--shape` takes for that kernel."""
        _expect_among("kernel", [kernel], _SIZES)
        _expect_among("dtype", [dtype], FLOATS)
        switches = _SWITCHES.get(kernel, ())
        _expect_among(f"size of {kernel}", sizes, _SIZES[kernel] + switches)
        for name in _SIZES[kernel]:
            if sizes.get(name, 0) < 1:
                raise ArgumentError(f"{kernel} needs a positive size {name}")
        chosen = [(name, sizes[name]) for name in _SIZES[kernel]]
        chosen += [(name, 1) for name in switches if sizes.get(name)]
        return Case(kernel, dtype, tuple(chosen))

    def __str__(self) -> str:
        host = " (host time)" * (self.clock == "host")
        return f"{self.kernel} {self.shape} {self.dtype}{host}"

    @property
    def shape(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.sizes)

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(size for name, size in self.sizes if name in _SIZES[self.kernel])

    def has(self, switch: str) -> bool:
        return (switch, 1) in self.sizes

    @property
    def peers(self) -> tuple[str, ...]:
        names = _PEERS_OF.get(self.kernel, _GENERAL)
        left_out = ["torch.compile", *_CUDA] if self.clock == "host" else []
        if self.has("transposed_b") or self.operations > 2 * LARGEST_CUDA_GEMM:
            left_out += _CUDA
        return tuple(name for name in names if name not in left_out)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Those of the inputs, and then the output's."""
        extents = self.extents
        if self.kernel in ("gemm", "tensor_core"):
            m, n, k = extents[:3]
            return (m, k), (k, n), (m, n)
        if self.kernel == "fma":
            return (extents[:1],) * 2
        if self.kernel == "layernorm":
            return extents, extents[1:], extents[1:], extents
        return (extents,) * {"softmax": 2, "scan": 2, "attention": 4}.get(self.kernel, 3)

    @property
    def bytes(self) -> int:
        """Each input read once and the output written once."""
        return sum(map(prod, self.shapes)) * DTYPES[self.dtype].bytes

    @property
    def operations(self) -> int:
        """Those by which its speed is told: none if memory bounds it, and half if it is causal."""
        if self.kernel == "attention":
            length = self.extents[2]
            return (2 if self.has("causal") else 4) * length * prod(self.extents)
        return 2 * prod(self.extents) if self.kernel in ("gemm", "fma", "tensor_core") else 0

    @property
    def arithmetic(self) -> int:
        """Its operations on floats, which place it on a roofline."""
        return self.operations or _OPERATIONS_AN_ELEMENT.get(self.kernel, 1) * prod(self.extents)

    def rate(self, seconds: float) -> tuple[float, str]:
        """The speed of a call that takes so long, and its unit."""
        if self.clock == "host":
            return 1 / seconds, "calls/s"
        if self.operations:
            return self.operations / seconds / 1e12, "TFLOP/s"
        return self.bytes / seconds / 1e9, "GB/s"


def _expect_among(what: str, names: Iterable[str], known: Iterable[str]) -> None:
    for name in names:
        if name not in known:
            raise ArgumentError(f"unknown {what} {name!r}", hint=f"use one of {', '.join(known)}")


def check_peers(names: Iterable[str]) -> None:
    _expect_among("peer", names, PEERS)


def _cube(size: int, dtype: str = "bfloat16", transposed_b: int = 0) -> Case:
    return Case.of("gemm", dtype, m=size, n=size, k=size, transposed_b=transposed_b)


def _attention(batch: int, heads: int, length: int, size: int, causal: int = 0) -> Case:
    sizes = {"batch": batch, "heads": heads, "length": length, "size": size, "causal": causal}
    return Case.of("attention", "bfloat16", **sizes)


_BOTH = ("float32", "bfloat16")
_FLAT = ("vecadd", "fused_gelu")
_ROWS = ("softmax", "layernorm")
_CUBES = (512, 1024, 2048, 4096, 8192)

_HEADLINE = [
    *(Case.of(kernel, dtype, n=2**26) for kernel in _FLAT for dtype in _BOTH),
    *(Case.of(kernel, dtype, m=16384, n=4096) for kernel in _ROWS for dtype in _BOTH),
    _cube(4096),
    _cube(8192),
    _attention(4, 16, 4096, 128),
]
_HOST = [replace(case, clock="host") for case in (Case.of("vecadd", "float32", n=4096), _cube(256))]
_OTHERS = [
    *(Case.of(kernel, "float32", n=2**22) for kernel in _FLAT),
    *(Case.of(kernel, "float32", m=4096, n=1024) for kernel in _ROWS),
    *(Case.of(kernel, dtype, m=4096, n=16384) for kernel in _ROWS for dtype in _BOTH),
    *(Case.of(kernel, "bfloat16", m=2048, n=131072) for kernel in _ROWS),
    *(Case.of("scan", "float32", n=n) for n in (1_000_000, 2**26)),
    *(_cube(size, dtype) for dtype in _BOTH for size in _CUBES),
    *(_cube(size, transposed_b=1) for size in (2048, 4096, 8192)),
    _cube(4000),
    Case.of("gemm", "bfloat16", m=16, n=8192, k=8192),
    Case.of("gemm", "bfloat16", m=128, n=4096, k=14336),
    *(_attention(4, 16, 4096, size, causal) for size in (64, 128) for causal in (0, 1)),
    _attention(2, 8, 1024, 64),
    *(_attention(16, 16, 1024, size, causal) for size in (64, 128) for causal in (0, 1)),
    *(_attention(1, 16, 16384, size, causal) for size in (64, 128) for causal in (0, 1)),
]


def _place(case: Case) -> tuple[object, ...]:
    return list(_SIZES).index(case.kernel), case.dtype, case.bytes, case.shape


def _ceilings(multiprocessors: int) -> list[Case]:
    """The sizes keep every multiprocessor equally busy."""
    return [
        Case.of("triad", "float32", n=2**27),
        Case.of("fma", "float32", n=multiprocessors * 2**17, steps=1024),
        Case.of("tensor_core", "bfloat16", m=multiprocessors * 128, n=256, k=128, steps=256),
    ]


_KERNELS = [*sorted({*_HEADLINE, *_OTHERS}, key=_place), *_HOST]
_TYPICAL_MULTIPROCESSORS = 132

SUITES = {
    "roofline": _ceilings(_TYPICAL_MULTIPROCESSORS),
    "kernels": _KERNELS,
    "all": _ceilings(_TYPICAL_MULTIPROCESSORS) + _KERNELS,
    "headline": _HEADLINE,
    "host": _HOST,
}


def fitted(case: Case, multiprocessors: int) -> Case:
    """A suite's case as it suits one card. Only the ceilings differ from card to card."""
    return next((x for x in _ceilings(multiprocessors) if x.kernel == case.kernel), case)


def select(suite: str = "kernels", kernels: Iterable[str] = ()) -> list[Case]:
    """The cases of a suite, or only those of some kernels."""
    kernels = list(kernels)
    _expect_among("suite", [suite], SUITES)
    present = dict.fromkeys(case.kernel for case in SUITES[suite])
    _expect_among(f"kernel of the {suite} suite", kernels, present)
    return [case for case in SUITES[suite] if case.kernel in kernels or not kernels]
