"""Published models at their real widths: cut to a few layers, saved by transformers, loaded and run.

This takes up to 8 GB and a minute for each model, so it runs only if RADIXLM_TEST_CONFIGS names a folder that has a
`<model>/config.json` for each. Some families' published sizes are transformers' defaults, and need no file.
"""

import json
import os
from pathlib import Path

import pytest
import torch
from harness import ALL_LOGPROBS, Harness, random_tokens, request
from tiny import oracle_logprobs, randomize_buffers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from radixlm.models.registry import list_families

FOLDER = os.environ.get("RADIXLM_TEST_CONFIGS")
pytestmark = pytest.mark.skipif(not FOLDER, reason="set RADIXLM_TEST_CONFIGS")

HAS_GPU = torch.cuda.is_available()
DEFAULTS = {
    "GLM-4.5-Air": {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True},
    "GLM-4.7-Flash": {"model_type": "glm4_moe_lite"},
    "Llama-4-Scout": {"model_type": "llama4_text", "no_rope_layer_interval": 2, "num_local_experts": 2},
    "Ministral-3-8B": {"model_type": "ministral3"},
    "gemma-4-with-per-layer-embeddings": {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention", "full_attention"],
        "num_kv_shared_layers": 2,
    },
}
PATHS = sorted(Path(FOLDER).glob("*/config.json")) if FOLDER else []
CONFIGS = DEFAULTS | {path.parent.name: json.loads(path.read_bytes()) for path in PATHS}
PROCESSORS = {"gemma4": {"max_soft_tokens": 280}, "qwen3_5": {"patch_size": 16}, "qwen3_5_moe": {"patch_size": 16}}
PROCESSORS |= {"kimi_k25": {"patch_size": 14}}
VOCABULARY = 4096
PROMPT = random_tokens(0, 300 if HAS_GPU else 12)


def cut(fields):
    """A layer of each kind, a few more experts than a token picks, a small vocabulary, and no quantization."""
    fields = json.loads(json.dumps(fields))
    text, kind = fields.get("text_config", fields), fields.pop("model_type")
    for part in fields, text:
        part.pop("quantization_config", None)
    text |= {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "num_hidden_layers": 2}
    if kinds := list(dict.fromkeys(text.get("layer_types") or ())):
        text["layer_types"] = kinds * (2 if text.get("num_kv_shared_layers") or len(kinds) == 1 else 1)
        text["num_hidden_layers"] = len(text["layer_types"])
    if pattern := text.get("hybrid_override_pattern"):
        text["hybrid_override_pattern"] = "".join(dict.fromkeys(pattern))
    if ratios := text.get("compress_ratios"):
        text |= {"compress_ratios": sorted(set(ratios)), "num_hidden_layers": len(set(ratios)), "num_hash_layers": 1}
    if kind == "qwen3_next":
        text["full_attention_interval"] = 2
    if kind.startswith("gemma4"):
        text["vocab_size_per_layer_input"] = VOCABULARY
    if vision := fields.get("vision_config"):
        vision |= {"depth": 1, "num_hidden_layers": 1, "_attn_implementation": "eager"}
    config = AutoConfig.for_model("deepseek_v3" if kind == "kimi_k2" else kind, **fields)
    text = config.get_text_config()
    for name in ("num_experts", "num_local_experts", "n_routed_experts"):
        if count := getattr(text, name, None):
            setattr(text, name, min(count, (getattr(text, "num_experts_per_tok", None) or text.top_k_experts) + 2))
    return config


@pytest.mark.parametrize("name", CONFIGS)
def test_loads_with_every_tensor_used_and_runs(name, tmp_path, caplog):
    if name not in DEFAULTS and CONFIGS[name]["architectures"][0] not in list_families():
        pytest.skip("it has no family")
    config = cut(CONFIGS[name])
    kind = AutoModelForImageTextToText if "vision_config" in CONFIGS[name] else AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device("cuda" if HAS_GPU else "cpu"):
        model = kind.from_config(config, dtype=torch.bfloat16, attn_implementation="eager").eval()
    randomize_buffers(model, {})  # hash tables begin as zeros
    model.save_pretrained(tmp_path)
    if processor := PROCESSORS.get(config.model_type):
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))

    def score(model):
        return oracle_logprobs(model, PROMPT)[torch.arange(len(PROMPT) - 1), PROMPT[1:]]

    theirs = score(model)
    # Without a GPU's memory, transformers' bfloat16 is the only oracle, and its error can only be guessed.
    exact = score(model.float()) if HAS_GPU else theirs
    allowance = 2 * (theirs - exact).abs().median() if HAS_GPU else 0.15
    del model

    sizes = {"context_length": 512, "max_total_tokens": 1024, "max_running_requests": 2, "chunked_prefill_size": 280}
    with Harness(tmp_path, **sizes, max_mamba_cache_size=8) as engine:
        (reply,) = engine.run(request(0, PROMPT, 3, logprobs=ALL_LOGPROBS))
    error = (torch.tensor([entry.value for entry in reply.prompt_logprobs]) - exact).abs().median()
    print(f"{name}: median error {error:.4f}, allowed {allowance:.4f}")
    assert error <= allowance and len(reply.token_ids) == 3
    assert "no layer for" not in caplog.text
    for path in tmp_path.glob("*.safetensors"):
        path.unlink()
