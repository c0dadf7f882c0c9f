"""Checks one step of `examples/generate.py` on a real checkpoint, against Transformers in float32.

    python tools/check_checkpoint.py HuggingFaceTB/SmolLM2-135M-Instruct

Transformers fills the cache with all of a prompt but its last token, and the kernel takes the step
that reads it. That is on the GPU, or else on the emulator, where a small model takes minutes.
"""

import argparse
import sys
import time
from copy import deepcopy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import generate

TOLERANCE = 0.005
"""On the greatest error, over the range of the logits. The kernel's cache is bfloat16."""
EMULATED_TILES = dict.fromkeys("roujv", 128)
"""The emulator's time goes by tiles, and the default makes one for each multiprocessor."""


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a name on Hugging Face's hub, or a folder")
    parser.add_argument("--prompt", default="Berlin is in Germany, and Paris is in")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.checkpoint)
    model = AutoModelForCausalLM.from_pretrained(options.checkpoint, dtype=torch.bfloat16)
    *known, last = tokenizer.encode(options.prompt)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = generate.Text(model, len(known) + 2, device)
    if device == "cpu":
        generate.step = generate.step.with_schedule(generate.step.schedule.tile(**EMULATED_TILES))

    found = deepcopy(model).float()(torch.tensor([[*known, last]]))
    for number, layer in enumerate(found.past_key_values.layers):
        text.keys[number, :, : len(known)] = layer.keys[0, :, :-1]
        text.values[number, :, : len(known)] = layer.values[0, :, :-1]
    text.length = len(known) + 1
    text.tokens[: text.length] = torch.tensor([*known, last])

    start = time.perf_counter()
    (drawn,) = text.extend([], 1)
    expected = found.logits[0, -1]
    error, span = (text.logits.cpu() - expected).abs().max(), expected.max() - expected.min()
    print(f"the step took {time.perf_counter() - start:.0f} s")
    ours, theirs = tokenizer.decode(drawn), tokenizer.decode(expected.argmax())
    print(f"it drew {ours!r}, and Transformers {theirs!r}")
    print(f"the greatest error is {error:.4f}, in logits that span {span:.1f}")
    return 0 if error <= TOLERANCE * span and ours == theirs else 1


if __name__ == "__main__":
    sys.exit(main())
