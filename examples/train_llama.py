"""Train Hugging Face's Llama on Warploom's forward kernels. No backward kernel is written.

`use_warploom(model)` replaces the norms, RoPE, attention, SwiGLU, and the last linear layer with
its loss. The parameters stay as they are, so the model is saved and loaded as before.
"""

import argparse
import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import MethodType
from typing import Any

import llama_kernels as kernels
import torch
from llama_kernels import IGNORED
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.lr_scheduler import LambdaLR
from transformers import AutoConfig, AutoTokenizer, LlamaConfig, LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutputWithPast

import warploom as wl
from warploom.pytorch import custom_op

SIZES = {
    "1b": {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "tiny": {
        "vocab_size": 100,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
}
"""The first are those of Llama 3.2 1B."""
WARM_UP_STEPS = 10
GREATEST_NORM = 1.0
"""Longer gradients are clipped to it."""


# The operators. Given no `backward`, each derives its own.


def like(x: Tensor) -> Tensor:
    """With the same strides, so that joining the heads after attention takes no copy."""
    return torch.empty_like(x)


rmsnorm = custom_op("llama::rmsnorm", kernels.rmsnorm, outputs={"y": like})
rope = custom_op(
    "llama::rope", kernels.rope, outputs={"q_out": lambda q: like(q), "k_out": lambda k: like(k)}
)
attention = custom_op("llama::attention", kernels.attention, outputs={"out": lambda q: like(q)})
swiglu = custom_op("llama::swiglu", kernels.swiglu, outputs={"y": lambda up: like(up)})
linear_cross_entropy = custom_op(
    "llama::linear_cross_entropy",
    kernels.linear_cross_entropy,
    outputs={"loss": lambda x: x.new_empty(x.shape[0], dtype=torch.float32)},
)


# The modules' new `forward` methods


def norm_forward(self: Any, x: Tensor) -> Tensor:
    return rmsnorm(x.flatten(0, -2), self.weight, self.variance_epsilon).view(x.shape)


def mlp_forward(self: Any, x: Tensor) -> Tensor:
    rows = x.flatten(0, -2)
    return self.down_proj(swiglu(self.gate_proj(rows), self.up_proj(rows))).view(x.shape)


def attention_forward(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
    past_key_values: Any = None,
    is_causal: bool | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """There is a mask only for padding, packed sequences and the like. It is then causal itself."""
    batch, length, _width = hidden_states.shape
    if self.training and self.attention_dropout:
        raise wl.ArgumentError(
            "the attention kernel has no dropout, so attention_dropout must be 0"
        )
    projections = self.q_proj, self.k_proj, self.v_proj
    q, k, v = (each(hidden_states).view(batch, length, -1, self.head_dim) for each in projections)
    q, k = rope(q, k, *(table.expand(batch, -1, -1) for table in position_embeddings))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if past_key_values is not None:
        k, v = past_key_values.update(k, v, self.layer_idx)
    visible = None
    if attention_mask is not None:
        if attention_mask.dtype != torch.bool or attention_mask.shape[1] != 1:
            raise wl.ArgumentError("a 4-D attention_mask must be of bools, and serve all the heads")
        visible = attention_mask[:, 0].expand(batch, length, -1)
    causal = visible is None and length > 1 and is_causal is not False
    mixed = attention(q, k, v, visible, self.scaling, causal)
    return self.o_proj(mixed.transpose(1, 2).flatten(2)), None


def token_losses(head: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    if type(head) is not nn.Linear or head.bias is not None:
        raise wl.ArgumentError("lm_head must be a plain Linear with no bias, to fuse with the loss")
    return linear_cross_entropy(x, head.weight, labels)


@functools.wraps(LlamaForCausalLM.forward)
def model_forward(self: Any, *inputs: Any, labels: Tensor | None = None, **options: Any) -> Any:
    if labels is None:
        return LlamaForCausalLM.forward(self, *inputs, **options)
    for name in ("logits_to_keep", "ignore_index"):
        if name in options:
            raise wl.ArgumentError(f"the fused loss takes no {name}")
    count, targets = options.pop("num_items_in_batch", None), options.pop("shift_labels", None)
    if targets is None:
        targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    as_tuple = options.pop("return_dict", None) is False
    found = self.model(*inputs, **options, return_dict=True)
    rows = found.last_hidden_state.flatten(0, 1)
    losses = token_losses(self.lm_head, rows, targets.flatten().to(rows.device))
    result = CausalLMOutputWithPast(
        loss=losses.sum() / ((targets != IGNORED).sum() if count is None else count),
        past_key_values=found.past_key_values,
        hidden_states=found.hidden_states,
    )
    return result.to_tuple() if as_tuple else result


def use_warploom(model: LlamaForCausalLM) -> LlamaForCausalLM:
    """Changes the model, and returns it. With `labels`, it then gives a loss and no logits."""
    if model.config.hidden_act != "silu":
        raise wl.ArgumentError(f"hidden_act must be 'silu', not {model.config.hidden_act!r}")
    model.set_attn_implementation("sdpa")  # For its form of masks.
    forwards: list[tuple[nn.Module, Any]] = [
        (model, model_forward),
        (model.model.norm, norm_forward),
    ]
    for layer in model.model.layers:
        forwards += [(layer.self_attn, attention_forward), (layer.mlp, mlp_forward)]
        forwards += [
            (x, norm_forward) for x in (layer.input_layernorm, layer.post_attention_layernorm)
        ]
    for module, forward in forwards:
        module.forward = MethodType(forward, module)
    return model


def compile_layers(model: LlamaForCausalLM) -> None:
    """torch.compile fuses the additions around the kernels, and spares the host most of its work.

    All layers share one graph. The mask stays outside it, so attention is told that it is causal.
    """
    for layer in model.model.layers:
        layer.compile(fullgraph=True, dynamic=False)


# Training


def random_model(config: str, device: str, dtype: torch.dtype) -> LlamaForCausalLM:
    """`config` is a name in SIZES, or the path of a config.json. The seed is fixed."""
    if config in SIZES:
        sizes = LlamaConfig(**SIZES[config], tie_word_embeddings=True, max_position_embeddings=8192)
    else:
        sizes = LlamaConfig.from_json_file(config)
    torch.manual_seed(0)
    with torch.device(device):
        return LlamaForCausalLM._from_config(sizes, dtype=dtype)


def pretrained_model(name: str, device: str, dtype: torch.dtype) -> LlamaForCausalLM:
    if (kind := AutoConfig.from_pretrained(name).model_type) != "llama":
        raise wl.ArgumentError(f"{name} is a model of the type {kind!r}, and not a Llama")
    return LlamaForCausalLM.from_pretrained(name, dtype=dtype).to(device)


def made_up_tokens(vocabulary: int, steps: int, batch: int, length: int) -> Tensor:
    """There is something to learn: low numbers are common, and each token comes twice."""
    draws = torch.rand(steps, batch, length, generator=torch.Generator().manual_seed(0))
    return (vocabulary**draws - 1).long().repeat_interleave(2, -1)[..., :length].contiguous()


def text_tokens(name: str, text: Path, steps: int, batch: int, length: int) -> Tensor:
    """Passages from random places."""
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name).encode(text.read_text("utf-8")))
    if len(tokens) < length:
        raise wl.ArgumentError(f"{text} has {len(tokens)} tokens, and --length is {length}")
    passages = tokens.unfold(0, length, 1)
    return passages[torch.randint(len(passages), (steps, batch))]


def share_of_rate(step: int, steps: int) -> float:
    """It rises for WARM_UP_STEPS, and then falls evenly."""
    return min((step + 1) / WARM_UP_STEPS, (steps - step) / max(steps - WARM_UP_STEPS, 1))


def train(model: nn.Module, batches: Tensor, rate: float) -> Iterator[Tensor]:
    """Takes a step of AdamW for each batch, and gives its loss."""
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95), fused=True)
    rates = LambdaLR(optimizer, lambda step: share_of_rate(step, len(batches)))
    for tokens in batches:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        with torch.autograd.set_multithreading_enabled(False):  # It takes less of the host's time.
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), GREATEST_NORM)
        optimizer.step()
        optimizer.zero_grad()
        rates.step()
        yield loss.detach()


def main(arguments: Sequence[str] | None = None) -> int:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("checkpoint", nargs="?", help="a name on Hugging Face's hub, or a folder")
    source.add_argument("--config", help="1b, tiny or a config.json, for random weights")
    parser.add_argument("--text", type=Path, help="a file to train on, in place of made-up tokens")
    parser.add_argument("--steps", type=int, default=50 if gpu else 20)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=4096 if gpu else 16)
    parser.add_argument("--rate", type=float, default=1e-4 if gpu else 3e-3, help="AdamW's peak")
    parser.add_argument("--eager", action="store_true", help="use no torch.compile on a GPU either")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    options = parser.parse_args(arguments)
    dtype = getattr(torch, options.dtype)
    shape, device = (options.steps, options.batch, options.length), "cuda" if gpu else "cpu"
    if min(shape) < 1 or options.length < 2:
        parser.error("--steps and --batch must be positive, and --length at least 2")
    if options.text and not options.checkpoint:
        parser.error("--text needs a checkpoint, for its tokenizer")
    try:
        if options.checkpoint:
            model = pretrained_model(options.checkpoint, device, dtype)
        else:
            model = random_model(options.config or ("1b" if gpu else "tiny"), device, dtype)
        if options.text:
            tokens = text_tokens(options.checkpoint, options.text, *shape)
        else:
            tokens = made_up_tokens(model.config.vocab_size, *shape)
        use_warploom(model)
        if gpu and not options.eager:
            compile_layers(model)
        for step, loss in enumerate(train(model, tokens.to(device), options.rate), 1):
            print(f"step {step:3}  loss {loss:.4f}", flush=True)
    except (wl.WarploomError, OSError, ValueError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
