"""Changes to Hugging Face's Llama. A *way* to train it is some of their names, joined by `+`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from warploom import kernels
from warploom.pytorch import custom_op

sys.path.append(str(Path(__file__).parents[2] / "examples"))
example: Any = import_module("train_llama")

CHUNKS = 4
add_rmsnorm = custom_op(
    "llama::add_rmsnorm",
    import_module("rmsnorm_residual").rmsnorm_residual,
    outputs={"summed": example.like, "normed": example.like},
)


def compile_head(model: Any) -> None:
    """The last norm, and the last linear layer together with the loss."""

    def losses(head: Any, x: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(head(x).float(), labels, reduction="none")

    model.model.norm.compile(fullgraph=True, dynamic=False)
    model.forward = MethodType(example.model_forward, model)
    example.token_losses = torch.compile(losses, fullgraph=True, dynamic=False)


def store_logits(model: Any) -> None:
    example.token_losses = lambda head, x, labels: kernels.cross_entropy(head(x), labels)


def chunk_tokens(model: Any) -> None:
    whole = example.token_losses

    def losses(head: Any, x: Tensor, labels: Tensor) -> Tensor:
        chunks = zip(x.chunk(CHUNKS), labels.chunk(CHUNKS), strict=True)
        return torch.cat([whole(head, *chunk) for chunk in chunks])

    example.token_losses = losses


def add_in_norm(model: Any) -> None:
    def forward(self: Any, hidden_states: Tensor, **options: Any) -> Tensor:
        mixed, _ = self.self_attn(self.input_layernorm(hidden_states), **options)
        norm, rows = self.post_attention_layernorm, hidden_states.flatten(0, 1)
        rows, normed = add_rmsnorm(mixed.flatten(0, 1), rows, norm.weight, norm.variance_epsilon)
        return (rows + self.mlp(normed)).view(hidden_states.shape)

    for layer in model.model.layers:
        layer.forward = MethodType(forward, layer)


def recompute_swiglu(model: Any) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        def down(gate: Tensor, up: Tensor) -> Any:
            return self.down_proj(example.swiglu(gate, up))

        rows = x.flatten(0, -2)
        halves = self.gate_proj(rows), self.up_proj(rows)
        y: Tensor = checkpoint(down, *halves, use_reentrant=False, preserve_rng_state=False)
        return y.view(x.shape)

    for layer in model.model.layers:
        layer.mlp.forward = MethodType(forward, layer.mlp)


def replace_linear_layers(model: Any) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        y: Tensor = kernels.gemm(x.flatten(0, -2), self.weight.T)
        return y.unflatten(0, x.shape[:-1])

    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and module.bias is None:
            module.forward = MethodType(forward, module)


CHANGES: dict[str, Callable[[Any], object]] = {
    "eager": lambda model: None,
    "compile": lambda model: model.compile(dynamic=False),
    "layers": example.compile_layers,
    "head": compile_head,
    "warploom": example.use_warploom,
    "logits": store_logits,
    "chunks": chunk_tokens,
    "recompute": recompute_swiglu,
    "residual": add_in_norm,
    "linear": replace_linear_layers,
}
"""Some change the example's module, so a process takes only one way."""
