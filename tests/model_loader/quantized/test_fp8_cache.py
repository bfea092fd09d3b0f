"""The FP8 KV cache: its size, a checkpoint's scales, and layers whose keys are too large for it."""

import pytest
import torch
from harness import ALL_LOGPROBS, Harness, random_tokens, request
from safetensors.torch import load_file, save_file
from tiny import GEMMA4_E, enlarge_keys, make_checkpoint

from radixlm.errors import StartupError

PLAIN = {"device": "cpu", "max_total_tokens": 256, "attention_backend": "torch_native", "dtype": "float32"}
FP8 = {"kv_cache_dtype": "fp8_e4m3"}


def score(folder, **settings):
    """The logprobs of a prompt, and the cache's bytes."""
    with Harness(folder, **PLAIN | settings) as harness:
        (reply,) = harness.run(request(0, random_tokens(0, 24), 1, logprobs=ALL_LOGPROBS))
        values = [entry.value for entry in reply.prompt_logprobs]
        return torch.tensor(values), harness.core.ready.memory_bytes["kvcache"]


def edit(folder, change):
    tensors = load_file(path := folder / "model.safetensors")
    tensors = {name: x.clone() for name, x in tensors.items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def test_it_takes_a_byte_a_value(tiny_llama):
    (exact, before), (found, after) = score(tiny_llama), score(tiny_llama, **FP8)
    assert 0 < (found - exact).abs().mean() < 0.2 and after == before / 4


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"model_impl": "transformers"}, marks=pytest.mark.slow)], ids=str
)
def test_a_layer_with_large_keys_keeps_an_unquantized_cache(tmp_path, settings, monkeypatch):
    enlarge_keys(make_checkpoint(tmp_path, "qwen2"))
    (exact, before), (found, after) = score(tmp_path), score(tmp_path, **FP8, **settings)
    assert 0 < (found - exact).abs().mean() < 0.1 and after == before * (1 + 1 / 4) / 2
    monkeypatch.setattr("radixlm.model_loader.fp8_cache.MAX_KEY_STEP", torch.inf)
    assert (score(tmp_path, **FP8, **settings)[0] - exact).abs().mean() > 0.3


@pytest.mark.parametrize("spelling", ["{}_scale", "{0}_proj.{0}_scale"])
def test_a_checkpoints_scales_are_used(tmp_path, spelling):
    """Keys too small for FP8 and values too large, with scales that undo both. Powers of two change no rounding."""

    def stretch(tensors):
        for layer in "model.layers.0.self_attn.", "model.layers.1.self_attn.":
            for letter, factor in {"q": 2.0**12, "k": 2.0**-12, "v": 2.0**10, "o": 2.0**-10}.items():
                tensors[f"{layer}{letter}_proj.weight"] *= factor
                tensors |= {layer + spelling.format(letter): torch.tensor(factor)} if letter in "kv" else {}

    expected, _ = score(make_checkpoint(tmp_path), **FP8)
    edit(tmp_path, stretch)
    assert torch.equal(score(tmp_path, **FP8)[0], expected)


def test_a_layer_that_reads_anothers_cache_uses_its_scales(tmp_path):
    expected, _ = score(make_checkpoint(tmp_path, "gemma4_text", **GEMMA4_E), **FP8)
    scales = {f"model.layers.{i}.self_attn.{x}_scale": torch.tensor(0.25) for i in range(4) for x in "kv"}
    edit(tmp_path, lambda tensors: tensors.update(scales))
    assert 0 < (score(tmp_path, **FP8)[0] - expected).abs().mean() < 0.1  # only the smallest values round otherwise


def test_a_scale_that_is_not_positive_is_refused(tmp_path):
    edit(
        make_checkpoint(tmp_path), lambda tensors: tensors.update({"model.layers.1.self_attn.kv_scale": torch.zeros(1)})
    )
    with pytest.raises(StartupError, match=r"kv_scale is 0\.0"):
        score(tmp_path, **FP8)
