"""The example's Llama against Hugging Face's own, with tiny random weights."""

from importlib import import_module
from pathlib import Path

import pytest

import warploom as wl

torch = pytest.importorskip("torch", reason="needs PyTorch")
pytest.importorskip("transformers", reason="needs Transformers")

pytestmark = pytest.mark.filterwarnings("ignore:kernels run on the")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    module = import_module("train_llama")
    monkeypatch.setitem(module.SIZES["tiny"], "num_hidden_layers", 1)
    return module


@pytest.fixture
def models(example, device):
    """The stock model, and the same on Warploom's kernels."""
    pair = [example.random_model("tiny", device, torch.float32) for _ in range(2)]
    with torch.no_grad():
        for stock, ours in zip(*(model.parameters() for model in pair), strict=True):
            # As they start, the norms' weights are all 1 and attention is almost even.
            ours.copy_(stock.add_(torch.randn_like(stock) / 8))
    return pair[0], example.use_warploom(pair[1])


@pytest.fixture
def tokens(device):
    return torch.randint(100, (2, 9), generator=torch.Generator().manual_seed(0)).to(device)


def plain(tokens):
    return {"labels": tokens}


def padded(tokens):
    mask = torch.ones_like(tokens)
    mask[0, :3] = mask[1, -2:] = 0
    return {"labels": tokens.where(mask == 1, -100), "attention_mask": mask}


@pytest.mark.parametrize("inputs", [plain, padded])
def test_the_loss_and_every_gradient_are_the_stock_models(inputs, models, tokens):
    found = []
    for model in models:
        loss = model(tokens, **inputs(tokens)).loss
        loss.backward()
        found.append({"loss": loss} | {name: x.grad for name, x in model.named_parameters()})
    torch.testing.assert_close(*found, atol=2e-5, rtol=1e-4)


@torch.no_grad()
def test_packed_sequences_do_not_see_each_other(models, tokens):
    positions = torch.arange(9, device=tokens.device).expand(2, 9) % 5
    options = {"position_ids": positions, "use_cache": False, "num_items_in_batch": 7}
    torch.testing.assert_close(*(model(tokens, labels=tokens, **options).loss for model in models))


@torch.no_grad()
def test_without_labels_it_gives_logits_and_keeps_a_cache(models, tokens):
    stock, ours = models
    cache = ours(tokens[:, :-1]).past_key_values
    last = ours(tokens[:, -1:], past_key_values=cache).logits
    torch.testing.assert_close(last, stock(tokens).logits[:, -1:], atol=2e-5, rtol=1e-4)


def test_what_the_kernels_lack_is_refused_by_name(example, models, tokens):
    _, model = models
    with pytest.raises(wl.ArgumentError, match="attention_mask must be of bools"):
        model(tokens, attention_mask=torch.zeros(2, 1, 9, 9, device=tokens.device))
    with pytest.raises(wl.ArgumentError, match="logits_to_keep"):
        model(tokens, labels=tokens, logits_to_keep=1)
    model.train().model.layers[0].self_attn.attention_dropout = 0.1
    with pytest.raises(wl.ArgumentError, match="attention_dropout"):
        model(tokens)
    model.config.hidden_act = "gelu"
    with pytest.raises(wl.ArgumentError, match="hidden_act"):
        example.use_warploom(model)


def test_the_command_takes_the_stock_models_steps(example, capsys):
    sizes = "--config=tiny", "--steps=2", "--batch=2", "--length=9", "--eager"
    assert example.main([*sizes, "--rate=0.3", "--dtype=float32"]) == 0
    printed = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]

    def stock_losses(rate):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model = example.random_model("tiny", device, torch.float32)
        batches = example.made_up_tokens(100, 2, 2, 9).to(device)
        return pytest.approx([float(x) for x in example.train(model, batches, rate)], abs=2e-3)

    assert printed == stock_losses(0.3)
    assert printed != stock_losses(0.0)
