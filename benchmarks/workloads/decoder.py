"""A Llama-style decoder with random weights, and its step in PyTorch: the reference and peer."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor


class Sizes(NamedTuple):
    batch: int
    layers: int
    width: int
    hidden: int
    kv_heads: int
    size: int
    vocabulary: int
    length: int

    @property
    def group(self) -> int:
        """The query heads that share each head of the cache."""
        return self.width // self.size // self.kv_heads


def random_tensor(device: str, *shape: int, scale: float | None = None) -> Tensor:
    """By default, a product with it keeps the other operand's scale."""
    values = torch.empty(*shape, device=device, dtype=torch.bfloat16)
    return values.normal_(0, scale or shape[-1] ** -0.5)


def layer_in_torch(
    x: Tensor,
    gain_a: Tensor,
    gain_b: Tensor,
    qkv_w: Tensor,
    out_w: Tensor,
    gate_w: Tensor,
    up_w: Tensor,
    down_w: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    (batch, width), (_, kv_heads, _, size) = x.shape, keys.shape
    qkv = F.linear(F.rms_norm(x, (width,), gain_a, 1e-5), qkv_w).view(batch, -1, size)
    q, keys[:, :, -1], values[:, :, -1] = qkv.split([width // size, kv_heads, kv_heads], 1)
    mixed = F.scaled_dot_product_attention(q[:, :, None], keys, values, enable_gqa=True)
    x = x + F.linear(mixed.reshape(batch, width), out_w)
    row = F.rms_norm(x, (width,), gain_b, 1e-5)
    return x + F.linear(F.silu(F.linear(row, gate_w)) * F.linear(row, up_w), down_w)


class Decoder:
    """A step writes the last position of the caches, so every step gives the same logits."""

    def __init__(self, device: str, sizes: Sizes) -> None:
        batch, layers, width, hidden, kv_heads, size, vocabulary, length = sizes
        self.tokens = random_tensor(device, batch, width, scale=1)
        self.gain = 1 + random_tensor(device, 2 * layers + 1, width, scale=0.1)
        qkv = width + 2 * kv_heads * size
        shapes = (qkv, width), (width, width), (hidden, width), (hidden, width), (width, hidden)
        self.matrices = [random_tensor(device, layers, *shape) for shape in shapes]
        self.head = random_tensor(device, vocabulary, width)
        self.keys, self.values = (
            random_tensor(device, layers, batch, kv_heads, length, size, scale=1) for _ in range(2)
        )
        self.weights = self.gain, *self.matrices, self.head
        self.bytes = sum(t.nbytes for t in (*self.weights, self.keys, self.values))
        self._caches = [(k.clone(), v.clone()) for k, v in zip(self.keys, self.values, strict=True)]

    def reference(self) -> Tensor:
        """In float32, to which one layer at a time is widened."""
        return self._step(layer_in_torch, Tensor.float)

    def peer(self) -> Tensor:
        """One compiled layer serves them all."""
        return self._step(self._compiled_layer, lambda tensor: tensor)

    @cached_property
    def _compiled_layer(self) -> Any:
        options = {"coordinate_descent_tuning": True}
        return torch.compile(layer_in_torch, dynamic=False, options=options)

    def _step(self, layer: Callable[..., Tensor], cast: Callable[[Tensor], Tensor]) -> Tensor:
        x, gain = cast(self.tokens), self.gain
        for i, caches in enumerate(self._caches):
            tensors = gain[2 * i], gain[2 * i + 1], *(w[i] for w in self.matrices), *caches
            x = layer(x, *map(cast, tensors))
        return F.linear(F.rms_norm(x, x.shape[1:], cast(gain[-1]), 1e-5), cast(self.head))


_IN_USE: WeakValueDictionary[tuple[str, Sizes], Decoder] = WeakValueDictionary()


def random_decoder(device: str, sizes: Sizes) -> Decoder:
    """A case's sets of data share one, since its weights alone overflow L2 many times."""
    key = str(device), sizes
    _IN_USE[key] = model = _IN_USE.get(key) or Decoder(device, sizes)
    return model
