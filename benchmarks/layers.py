"""The bfloat16 products of public models' linear layers, forward and both gradients.

The shapes are drawn. The cost model was fitted to all but those of `seed5`.
"""

from __future__ import annotations

import random
from typing import NamedTuple

import torch

from benchmarks.harness import Case, Work
from warploom import kernels

SEEDS, COUNT, MOST_TOKENS = 6, 150, 16384
MOST_ELEMENTS = 2**30
"""Of one matrix. Larger logits are computed in pieces."""


class Model(NamedTuple):
    width: int
    queries: int
    keys: int
    """The widths of all heads together."""
    hidden: int
    vocabulary: int
    gated: bool = True

    def layers(self) -> dict[str, tuple[int, int]]:
        """Each weight's outputs and inputs."""
        return {
            "qkv": (self.queries + 2 * self.keys, self.width),
            "out": (self.width, self.queries),
            "up": ((1 + self.gated) * self.hidden, self.width),
            "down": (self.width, self.hidden),
            "head": (self.vocabulary, self.width),
        }


MODELS = {
    "gpt2": Model(768, 768, 768, 3072, 50257, gated=False),
    "gpt2xl": Model(1600, 1600, 1600, 6400, 50257, gated=False),
    "bert_large": Model(1024, 1024, 1024, 4096, 30522, gated=False),
    "whisper_large": Model(1280, 1280, 1280, 5120, 51866, gated=False),
    "falcon_7b": Model(4544, 4544, 64, 18176, 65024, gated=False),
    "llama2_7b": Model(4096, 4096, 4096, 11008, 32000),
    "llama2_13b": Model(5120, 5120, 5120, 13824, 32000),
    "llama3_1b": Model(2048, 2048, 512, 8192, 128256),
    "llama3_8b": Model(4096, 4096, 1024, 14336, 128256),
    "llama3_70b": Model(8192, 8192, 1024, 28672, 128256),
    "qwen2_05b": Model(896, 896, 128, 4864, 151936),
    "qwen2_7b": Model(3584, 3584, 512, 18944, 152064),
    "gemma2_2b": Model(2304, 2048, 1024, 9216, 256000),
    "phi3_mini": Model(3072, 3072, 3072, 8192, 32064),
}
ORDERS = {
    "forward": {"transposed_a": 0, "transposed_b": 1},
    "input_gradient": {"transposed_a": 0, "transposed_b": 0},
    "weight_gradient": {"transposed_a": 1, "transposed_b": 0},
}


def product(device: str, m: int, n: int, k: int, transposed_a: int, transposed_b: int) -> Work:
    def matrix(rows: int, columns: int, transposed: int) -> torch.Tensor:
        if transposed:
            return matrix(columns, rows, 0).T
        return torch.randn(rows, columns, device=device, dtype=torch.bfloat16)

    a, b = matrix(m, k, transposed_a), matrix(k, n, transposed_b)
    ours, theirs = a.new_empty(m, n), a.new_empty(m, n)
    return Work(
        lambda: kernels.gemm(a, b, out=ours),
        lambda: (a.float() @ b.float()).to(a.dtype),
        {"cuBLAS": lambda: torch.mm(a, b, out=theirs)},
        bytes=a.nbytes + b.nbytes + ours.nbytes,
        flops=2 * m * n * k,
    )


def draw(seed: int) -> dict[str, Case]:
    """Token counts are spread evenly over the powers of two, and half of them lie between those."""
    rng, cases = random.Random(seed), dict[str, Case]()
    while len(cases) < COUNT:
        name, kind = rng.choice([*MODELS]), rng.choice([*ORDERS])
        layer, (outputs, inputs) = rng.choice([*MODELS[name].layers().items()])
        power = rng.uniform(0, MOST_TOKENS.bit_length() - 1)
        tokens = round(2 ** rng.choice((power, round(power))))
        m, n, k = {
            "forward": (tokens, outputs, inputs),
            "input_gradient": (tokens, inputs, outputs),
            "weight_gradient": (outputs, inputs, tokens),
        }[kind]
        if max(m * n, n * k, k * m) <= MOST_ELEMENTS:
            label = f"seed{seed}/{name}_{layer}_{kind}_{tokens}"
            sizes = {"m": m, "n": n, "k": k} | ORDERS[kind]
            cases[label] = Case(label, "bfloat16", sizes, product)
    return cases


CASES = {name: case for seed in range(SEEDS) for name, case in draw(seed).items()}
