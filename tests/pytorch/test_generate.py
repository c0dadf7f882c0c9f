"""The example that generates text, against Hugging Face's own models with random weights."""

from importlib import import_module
from pathlib import Path

import pytest

import warploom as wl

torch = pytest.importorskip("torch", reason="needs PyTorch")
transformers = pytest.importorskip("transformers", reason="needs Transformers")

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
TINY = {
    "vocab_size": 48,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "rope_parameters": LLAMA_3_ROPE,
}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    module = import_module("generate")
    if not torch.cuda.is_available():  # The emulator's time goes by tiles.
        few_tiles = module.step.schedule.tile(r=128, o=32, u=64, j=32, v=64)
        monkeypatch.setattr(module, "step", module.step.with_schedule(few_tiles))
    return module


def config_of(kind="llama", **changes):
    config = transformers.AutoConfig.for_model(kind, **TINY)
    config.update(changes)
    return config


@torch.no_grad()
def model_of(config, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for weight in model.parameters():
        # As they start, the norms' weights are all 1, biases are 0 and attention is almost even.
        weight.add_(
            torch.randn_like(weight) * (weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.2)
        )
    return model


@torch.no_grad()
def stock_logits(model, tokens):
    return model(torch.tensor([tokens], device=model.device)).logits[0]


def test_it_has_the_stock_models_logits_and_draws_from_them(example, device):
    model = model_of(config_of("qwen2"), device)  # It is a Llama with biases.
    text = example.Text(model, 5, device)
    text.keys.fill_(torch.nan), text.values.fill_(torch.nan)
    tokens = [3, 40, *text.extend([3, 40], 1)]
    tokens += [7, *text.extend([7], 1, temperature=30.0, seed=5)]
    assert text.tokens.tolist() == tokens
    logits = stock_logits(model, tokens)
    torch.testing.assert_close(text.logits, logits[3], atol=5e-5, rtol=1e-4)
    assert tokens[2] == logits[1].argmax()
    uniform = torch.tensor(import_module("dropout").uniform(5, 4 * 48)[3 * 48 :], device=device)
    assert tokens[4] == (logits[3] / 30 - (-uniform.log()).log()).argmax() != logits[3].argmax()
    with pytest.raises(wl.ArgumentError, match="the cache is full: it holds 5 of its 5 tokens"):
        text.extend([], 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "width", "hidden", "heads", "kv_heads", "size", "vocabulary"),
    [("llama", 2048, 8192, 32, 8, 64, 128256), ("qwen2", 1536, 8960, 12, 2, 128, 151936)],
)
def test_a_long_text_at_a_real_models_sizes(
    kind, width, hidden, heads, kv_heads, size, vocabulary, example, cuda
):
    sizes = {"hidden_size": width, "intermediate_size": hidden, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}
    model = model_of(config_of(kind, **sizes), cuda, torch.bfloat16)
    text, found = example.Text(model, 1100, cuda), {}
    for prompt, count in ([9], 1), ([], 2), (range(700), 1), ([], 395):
        text.extend(prompt, count, temperature=0.7)
        found[text.length - 2] = text.logits.clone()
    expected = stock_logits(model.float(), text.tokens.tolist())
    for position, logits in found.items():
        assert (logits - expected[position]).norm() < 0.02 * expected[position].norm()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], 1), "first prompt must have a token"),
        (([48], 1), "tokens are 0 to 47, and not 48"),
        (([-1], 1), "tokens are 0 to 47, and not -1"),
        (([1], 0), "at least 1 token"),
        (([1], 1, -1.0), "temperature must be 0 or more"),
        (([1], 1, torch.nan), "temperature must be 0 or more"),
        (([1, 2], 4), "no room for 6 more"),
    ],
)
def test_a_bad_request_is_refused_and_changes_nothing(arguments, message, example):
    text = example.Text(model_of(config_of()), 5, "cpu")
    with pytest.raises(wl.ArgumentError, match=message):
        text.extend(*arguments)
    assert text.length == 0


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gemma", {}, "model_type is 'gemma', and must be 'llama' or"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic"}}, "rope_type"),
        ("llama", {"num_key_value_heads": 4}, "must divide"),
        ("llama", {"max_position_embeddings": 99}, "1 to 99 tokens.*max_position.*not 100"),
        ("mistral", {"sliding_window": 64}, "1 to 64 tokens.*sliding_window"),
    ],
)
def test_a_model_that_the_kernel_is_not_is_refused(kind, changes, message, example):
    example.check_config(config_of("mistral"), 100)
    with pytest.raises(wl.ArgumentError, match=message):
        example.check_config(config_of(kind, **changes), 100)


def test_the_command_continues_a_checkpoints_text_up_to_its_end(example, tmp_path, capsys):
    tokenizers = import_module("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(48)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    model, tokens = model_of(config_of()), [3, 40]
    for _ in range(3):
        tokens.append(int(stock_logits(model, tokens)[-1].argmax()))
    model.generation_config.eos_token_id = [tokens[-1]]
    model.save_pretrained(tmp_path)
    options = "--prompt=w3 w40", "--tokens=3", "--temperature=0", "--dtype=float32"
    assert example.main([str(tmp_path), *options]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"w{tokens[2]} w{tokens[3]}\n"
    assert "tokens a second" in printed.err


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config=9b", "--config must be 1b, tiny or a file, and not '9b'"),
        ("--prompt=hello", "--prompt must be numbers"),
        ("--tokens=9000", "max_position_embeddings, and not 9,001"),
    ],
)
def test_the_command_reports_bad_input(argument, message, example, capsys):
    assert example.main([argument]) == 1
    assert message in capsys.readouterr().err
