"""Generate text from a Llama, a Mistral or a Qwen2, at one launch a token.

The kernel, in `llama_step.py`, draws each token and leaves it on the GPU for the next launch. So
the host queues all the launches at once, and reads the text when they have ended.
"""

import argparse
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from llama_step import UNKNOWN, llama_step
from torch import Tensor
from train_llama import SIZES
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import warploom as wl

step = llama_step.with_schedule(wl.Schedule().persistent())

SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("llama", "mistral", "qwen2"),
    "hidden_act": ("silu",),
    "attention_bias": (False, None),
    "mlp_bias": (False, None),
    "quantization_config": (None,),
    "rope_type": ("default", "llama3", "linear", "yarn"),  # The others change as the text grows.
}


def check_config(config: Any, capacity: int) -> None:
    """Raises unless the kernel computes this model, for texts of up to `capacity` tokens."""
    settings = config.to_dict() | (getattr(config, "rope_parameters", None) or {})
    for name, allowed in SUPPORTED.items():
        if (value := settings.get(name)) not in allowed:
            choices = " or ".join(map(repr, allowed))
            raise wl.ArgumentError(f"the config's {name} is {value!r}, and must be {choices}")
    if config.num_attention_heads % config.num_key_value_heads:
        raise wl.ArgumentError("the config's num_key_value_heads must divide num_attention_heads")
    for name in ("max_position_embeddings", "sliding_window"):
        if not 0 < capacity <= (limit := settings.get(name) or math.inf):
            raise wl.ArgumentError(
                f"a text must have from 1 to {limit:,} tokens, which is the config's {name}, "
                f"and not {capacity:,}"
            )


def weights_of(model: Any, capacity: int, device: str) -> dict[str, Tensor | None]:
    """The kernel's constant tensors, by the names of its parameters."""
    body = model.model

    def stacked(*names: str) -> Tensor:
        parts = [layer.get_parameter(name).detach() for layer in body.layers for name in names]
        return torch.cat(parts).unflatten(0, (len(body.layers), -1)).to(device)

    positions = torch.arange(capacity, device=model.device)[None]
    cos, sin = (table[0].to(device) for table in body.rotary_emb(positions.float(), positions))
    qkv = [f"self_attn.{letter}_proj" for letter in "qkv"]
    has_bias = body.layers[0].self_attn.q_proj.bias is not None
    embedding, head = body.embed_tokens.weight, model.lm_head.weight
    on_device = {tensor: tensor.detach().to(device) for tensor in {embedding, head}}  # May be tied.
    return {
        "embedding": on_device[embedding],
        "cos": cos,
        "sin": sin,
        "attention_gain": stacked("input_layernorm.weight"),
        "qkv_w": stacked(*(f"{name}.weight" for name in qkv)),
        "qkv_bias": stacked(*(f"{name}.bias" for name in qkv)) if has_bias else None,
        "out_w": stacked("self_attn.o_proj.weight"),
        "mlp_gain": stacked("post_attention_layernorm.weight"),
        "gate_w": stacked("mlp.gate_proj.weight"),
        "up_w": stacked("mlp.up_proj.weight"),
        "down_w": stacked("mlp.down_proj.weight"),
        "head_gain": body.norm.weight.detach().to(device),
        "head_w": on_device[head],
    }


class Text:
    """A text that a Transformers model continues, and its cache, for up to `capacity` tokens."""

    def __init__(self, model: Any, capacity: int, device: str) -> None:
        config = model.config
        check_config(config, capacity)
        self.length, self.capacity, self.eps = 0, capacity, config.rms_norm_eps
        self.weights = weights_of(model, capacity, device)
        self.tokens = torch.empty(capacity, dtype=torch.int64, device=device)
        self.logits = torch.empty(config.vocab_size, dtype=torch.float32, device=device)
        """Those from which the last token was drawn."""
        size = model.model.layers[0].self_attn.head_dim
        cache = config.num_hidden_layers, config.num_key_value_heads, capacity, size
        self.keys, self.values = (self.logits.new_empty(cache, dtype=model.dtype) for _ in range(2))

    def extend(
        self, prompt: Sequence[int], count: int, temperature: float = 0.0, seed: int = 0
    ) -> list[int]:
        """Adds the prompt, and draws `count` tokens after it: at temperature 0, the likeliest."""
        self._check(prompt, count, temperature)
        first, end = max(self.length - 1, 0), self.length + len(prompt) + count
        self.tokens[self.length : end] = torch.tensor([*prompt, *[UNKNOWN] * count])
        state = self.tokens, self.tokens.new_tensor(first), self.keys, self.values, self.logits
        arguments: tuple[Any, ...] = *state, *self.weights.values(), self.eps, temperature, seed
        for _ in range(first, end - 1):
            step(*arguments)
        self.length = end
        drawn: list[int] = self.tokens[end - count : end].tolist()
        return drawn

    def _check(self, prompt: Sequence[int], count: int, temperature: float) -> None:
        if count < 1:
            raise wl.ArgumentError(f"at least 1 token must be drawn, and not {count}")
        if not 0 <= temperature < math.inf:
            raise wl.ArgumentError(f"the temperature must be 0 or more, and not {temperature}")
        if not self.length + len(prompt):
            raise wl.ArgumentError("the first prompt must have a token")
        for token in prompt:
            if token not in range(len(self.logits)):
                raise wl.ArgumentError(f"tokens are 0 to {len(self.logits) - 1}, and not {token!r}")
        if self.length + len(prompt) + count > self.capacity:
            raise wl.ArgumentError(
                f"the cache is full: it holds {self.length:,} of its {self.capacity:,} tokens, "
                f"which leaves no room for {len(prompt) + count:,} more"
            )


# The command

INPUT_ERRORS = wl.WarploomError, OSError, ValueError, StrictDataclassError, torch.OutOfMemoryError


def read_config(name: str) -> Any:
    """`name` is one of SIZES, or the path of a config.json."""
    if name in SIZES:
        return LlamaConfig(**SIZES[name], tie_word_embeddings=True, max_position_embeddings=8192)
    if not Path(name).is_file():
        raise wl.ArgumentError(f"--config must be {', '.join(SIZES)} or a file, and not {name!r}")
    return AutoConfig.from_pretrained(name)


def encode(tokenizer: Any, prompt: str) -> list[int]:
    """A chat model gets the prompt as a user's turn. With no tokenizer, it is tokens' numbers."""
    if tokenizer is None:
        if not all(word.isdecimal() for word in prompt.split()):
            raise wl.ArgumentError("with no checkpoint, --prompt must be numbers, such as '5 8 13'")
        return [int(word) for word in prompt.split()]
    if not tokenizer.chat_template:
        return list(tokenizer.encode(prompt))
    turn = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False))


def decode(tokenizer: Any, model: Any, tokens: list[int]) -> str:
    """The launches run on after a token that ends the text, and what they drew is dropped."""
    if tokenizer is None:
        return " ".join(map(str, tokens))
    stops = model.generation_config.eos_token_id
    stops = stops if isinstance(stops, list) else [stops]
    end = next((i for i, token in enumerate(tokens) if token in stops), None)
    return str(tokenizer.decode(tokens[:end]))


def generate(options: argparse.Namespace, device: str) -> None:
    checkpoint, dtype = options.checkpoint, getattr(torch, options.dtype)
    config = AutoConfig.from_pretrained(checkpoint) if checkpoint else read_config(options.config)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint) if checkpoint else None
    unprompted = "Write a poem about a loom." if checkpoint else "1"
    prompt = encode(tokenizer, unprompted if options.prompt is None else options.prompt)
    capacity = len(prompt) + options.tokens
    check_config(config, capacity)  # Before the weights are fetched.
    if checkpoint:
        model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
    else:
        torch.manual_seed(0)
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)

    text, sampling = Text(model, capacity, device), (options.temperature, options.seed)
    drawn = text.extend(prompt, 1, *sampling)  # This compiles, so it is not timed.
    start = time.perf_counter()
    drawn += text.extend([], options.tokens - 1, *sampling)
    seconds = (time.perf_counter() - start) / (options.tokens - 1)
    print(decode(tokenizer, model, drawn))
    print(f"{1 / seconds:,.1f} tokens a second, {1e6 * seconds:,.0f} us each", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("checkpoint", nargs="?", help="a name on Hugging Face's hub, or a folder")
    source.add_argument(
        "--config", default="1b" if gpu else "tiny", help="1b, tiny or a file, for random weights"
    )
    parser.add_argument("--prompt", help="text, or with random weights the numbers of tokens")
    parser.add_argument("--tokens", type=int, default=256 if gpu else 4, help="how many to draw")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    options = parser.parse_args(arguments)
    if options.tokens < 2:
        parser.error("--tokens must be at least 2, since the first is not timed")
    try:
        generate(options, "cuda" if gpu else "cpu")
    except INPUT_ERRORS as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
