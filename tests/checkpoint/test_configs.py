"""Composite configs, RoPE by layer type, and configs that transformers does not know."""

import json

import pytest

from radixlm.checkpoint import fetch_files, open_checkpoint
from radixlm.checkpoint.custom_config import CustomConfig
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.models.baichuan import NormHead
from radixlm.models.registry import find_family, open_model

FULL = {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0}
SLIDING = {"rope_type": "default", "rope_theta": 70.0}
OLD = {"rope_theta": 900.0, "rope_local_base_freq": 70.0, "rope_scaling": {"type": "linear", "factor": 8.0}}
NEW = {"rope_parameters": {"full_attention": FULL, "sliding_attention": SLIDING}}
DIALECT = CustomConfig(
    "novel",
    defaults={"seq_length": 100, "rope_ratio": 1},
    renames={"seq_length": "max_position_embeddings", "num_layers": "num_hidden_layers"},
    derive=lambda fields: {"rope_theta": 10.0 * fields["rope_ratio"]},
)


def open_config(folder, fields, **overrides):
    (folder / "config.json").write_text(json.dumps(fields))
    args = ServerArgs(model_path=str(folder), json_model_override_args=json.dumps(overrides))
    return open_checkpoint(args, {"novel": DIALECT, "NovelModel": DIALECT})


@pytest.mark.parametrize("rope", [OLD, NEW])
@pytest.mark.parametrize(
    ("overrides", "full", "sliding"),
    [
        ({}, FULL, SLIDING),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 900.0}, SLIDING),
        ({"rope_parameters": {"sliding_attention": {"rope_theta": 5.0}}}, FULL, SLIDING | {"rope_theta": 5.0}),
    ],
)
def test_a_composite_config_with_rope_by_layer_type(tmp_path, rope, overrides, full, sliding):
    text = {"vocab_size": 300, "max_position_embeddings": 777, "eos_token_id": 7, "torch_dtype": "float16"}
    fields = {"model_type": "gemma3", "eos_token_id": [9, 300], "text_config": text | rope}
    checkpoint = open_config(tmp_path, fields, num_hidden_layers=3, **overrides)
    assert checkpoint.text_config.rope_parameters == {"full_attention": full, "sliding_attention": sliding}
    assert (checkpoint.context_length, checkpoint.eos_token_ids) == (777, [7, 9])
    assert checkpoint.text_config.num_hidden_layers == 3
    assert str(checkpoint.config.dtype) == "torch.float16"


def test_a_flat_config_that_transformers_makes_composite(tmp_path):
    fields = {"model_type": "qwen2_vl", "max_position_embeddings": 99, "rope_theta": 5.0}
    fields["rope_scaling"] = {"type": "mrope", "mrope_section": [16, 24, 24]}
    checkpoint = open_config(tmp_path, fields, rope_scaling={"type": "linear", "factor": 2.0})
    rope = checkpoint.text_config.rope_parameters
    assert (rope["rope_theta"], rope["mrope_section"], checkpoint.context_length) == (5.0, [16, 24, 24], 198)


@pytest.mark.parametrize("name", [{"model_type": "novel"}, {"architectures": ["NovelModel"]}])
def test_a_dialect_brings_defaults_and_spellings(tmp_path, name):
    checkpoint = open_config(tmp_path, name | {"num_layers": 5, "rope_ratio": 3, "vocab_size": 9}, num_hidden_layers=2)
    config = checkpoint.config
    assert (config.model_type, config.num_hidden_layers, checkpoint.context_length) == ("novel", 2, 100)
    assert config.rope_parameters == {"rope_type": "default", "rope_theta": 30.0}
    assert fetch_files(config, "modules.json") == tmp_path
    assert getattr(config, "hidden_size", None) is None
    with pytest.raises(StartupError, match="lacks hidden_size"):
        _ = config.hidden_size
    with pytest.raises(StartupError, match="seq_length must be like 100"):
        open_config(tmp_path, name | {"seq_length": "long"})


def build(folder, **fields):
    (folder / "config.json").write_text(json.dumps({"hidden_size": 64, "num_attention_heads": 4} | fields))
    checkpoint = open_model(ServerArgs(model_path=folder))
    return checkpoint, find_family(checkpoint.config).build(checkpoint.config)


def test_what_only_the_published_code_says(tmp_path):
    checkpoint, _ = build(tmp_path, architectures=["QWenLMHeadModel"], seq_length=2048, max_position_embeddings=8192)
    assert (checkpoint.context_length, checkpoint.eos_token_ids) == (2048, [])
    checkpoint, _ = build(tmp_path, architectures=["ChatGLMModel"], padded_vocab_size=65024, eos_token_id=2)
    assert checkpoint.eos_token_ids == [2, 64795, 64797]
    baichuan = {"architectures": ["BaichuanForCausalLM"], "max_position_embeddings": 99}
    for hidden_size, vocab_size in ((4096, 125696), (5120, 64000)):  # without the code, the sizes tell
        _, model = build(tmp_path, hidden_size=hidden_size, vocab_size=vocab_size, **baichuan)
        assert model.blocks[0].mixer.heads.alibi == (hidden_size == 5120)
        assert isinstance(model.head, NormHead) == (vocab_size == 125696)


@pytest.mark.parametrize(
    ("architecture", "fields", "message"),
    [
        ("ChatGLMModel", {"position_encoding_2d": True}, "the first ChatGLM"),
        ("ChatGLMModel", {}, "lacks 'padded_vocab_size'"),
        ("ChatGLMModel", {"padded_vocab_size": 9, "quantization_bit": 4}, "quantization_bit = 4"),
        ("QWenLMHeadModel", {"seq_length": 9, "visual": {"layers": 1}}, "visual = "),
        ("MiniCPMForCausalLM", {"num_experts": 8}, "num_experts = 8"),
        ("LlamaForCausalLM", {"model_type": "llama", "per_layer_config": {"1": {"mlp_bias": True}}}, "one mlp_bias"),
        ("NovelForCausalLM", {"model_type": "novel"}, "model_type 'novel' of the architecture 'NovelForCausalLM'"),
    ],
)
def test_variants_that_are_not_supported_are_named(tmp_path, architecture, fields, message):
    with pytest.raises(StartupError, match=message):
        build(tmp_path, architectures=[architecture], **fields)
