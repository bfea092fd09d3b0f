"""transformers' layers over paged attention: when they are chosen, what they bear, and what is refused."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch
from families import generating
from harness import ALL_LOGPROBS, Harness, random_tokens, request
from safetensors.torch import load_file
from tiny import SHAPE, load_oracle, make_checkpoint, oracle_logprobs
from transformers import AutoConfig, AutoModelForImageTextToText

from radixlm.errors import StartupError

SETTINGS = {"attention_backend": "torch_native", "max_total_tokens": 256, "chunked_prefill_size": 16, "device": "cpu"}
FORCED = SETTINGS | {"model_impl": "transformers"}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
LATENT |= {"head_dim": 8, "num_key_value_heads": 4, "first_k_dense_replace": 2}
OWN_CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class Own(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        {}
"""


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def assert_like_transformers(folder, original=None, **settings):
    prompt = random_tokens(0, 30)
    scores, token_ids, _ = generating(original or folder)(prompt, 4)
    with Harness(folder, **settings) as engine:
        (reply,) = engine.run(request(0, prompt, 4, logprobs=ALL_LOGPROBS))
    assert [entry.value for entry in reply.prompt_logprobs] == pytest.approx(scores, abs=1e-4)
    assert reply.token_ids == token_ids


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("gemma2", {"sliding_window": 10, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
        ("gpt_oss", {"sliding_window": 10, "num_local_experts": 4, "num_experts_per_tok": 2}),
        ("deepseek_v3", LATENT),
    ],
)
def test_caps_sinks_and_narrow_values(tmp_path, family, fields):
    assert_like_transformers(make_checkpoint(tmp_path, family, **fields), **FORCED)


def test_the_text_part_of_a_composite_model(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "mistral3", text_config=SHAPE | {"model_type": "mistral"}, vision_config=vision | {"model_type": "pixtral"}
    )
    torch.manual_seed(0)
    (model := AutoModelForImageTextToText.from_config(config).eval()).save_pretrained(tmp_path)
    prompt = random_tokens(0, 20)
    with Harness(tmp_path, **FORCED) as engine:
        (reply,) = engine.run(request(0, prompt, 1, logprobs=ALL_LOGPROBS))
    expected = oracle_logprobs(model, prompt)[torch.arange(19), prompt[1:]].tolist()
    assert [entry.value for entry in reply.prompt_logprobs] == pytest.approx(expected, abs=1e-4)


def test_it_is_taken_with_a_notice_unless_ruled_out(tmp_path, caplog):
    caplog.set_level(logging.WARNING, "radixlm")  # an earlier engine may have raised it
    AutoConfig.for_model("granitemoe", output_router_logits=True, **SHAPE).save_pretrained(tmp_path)
    with Harness(tmp_path, load_format="dummy", dtype="bfloat16", **SETTINGS) as engine:
        assert len(engine.run(request(0, [1, 2]))[0].token_ids) == 8
    assert "no family for 'GraniteMoeForCausalLM'; trying transformers' layers" in caplog.text
    with pytest.raises(StartupError, match="'GraniteMoeForCausalLM' is not supported"):
        Harness(tmp_path, model_impl="sglang")


def test_vectors_in_and_out(tiny_llama):
    from radixlm import Engine

    model, prompt = load_oracle(tiny_llama).requires_grad_(False), torch.tensor([[3, 1, 4]])
    with Engine(model_path=str(tiny_llama), enable_return_hidden_states=True, **FORCED) as engine:
        reply = engine.generate(
            input_embeds=model.model.embed_tokens(prompt)[0].tolist(),
            sampling_params={"max_new_tokens": 1},
            return_hidden_states=True,
        )
    states = np.reshape(reply["meta_info"]["hidden_states"], (3, -1))
    assert states == pytest.approx(model.model(prompt).last_hidden_state[0].numpy(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("mamba", {}, "recurrent layers|linear_attention layers|mamba layers"),
        ("t5", {"architectures": ["T5ForConditionalGeneration"]}, "encoder-decoder"),
        ("bloom", {}, "does not use transformers' attention interface"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("electra", {"architectures": ["ElectraForMaskedLM"]}, "does not generate"),
        ("electra", {"is_decoder": False}, "neither causal nor|not causal"),
        ("doge", {}, "own attention mask"),
        ("roberta", {"is_decoder": True, "pad_token_id": 1}, "does not go by their position_ids"),
        ("nemotron_h", {"time_step_limit": [0.0, {"__float__": "Infinity"}]}, "layers"),
        ("phi", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "set --context-length 512"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, family, fields, message):
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | {"model_type": family} | fields))
    with pytest.raises(StartupError, match=message) as caught:
        Harness(tmp_path, load_format="dummy", **SETTINGS | {"model_impl": "transformers"})
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("", None),
        ("self.model.layers[1].mlp.register_forward_hook(lambda m, x, y: y + y.roll(1, 1))", "mixes tokens outside"),
        (
            "self.model.register_forward_pre_hook(lambda m, a, k: (a, k | {'position_ids': None}), with_kwargs=True)",
            "does not go by their position_ids",
        ),
        (
            "self.model.register_forward_pre_hook(lambda m, a, k: (a, k | {'position_bias': 1}), with_kwargs=True)",
            "unsupported argument position_bias",
        ),
    ],
)
def test_a_checkpoints_own_model_runs_only_when_trusted(tiny_llama, folder, monkeypatch, change, message):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "modules"))
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    edit_config(folder, model_type="own", architectures=["Own"], auto_map=auto_map)
    (folder / "own.py").write_text("raise SystemExit")
    with pytest.raises(StartupError, match="add --trust-remote-code"):
        Harness(folder)
    (folder / "own.py").write_text(OWN_CODE.format(change))
    if message is None:
        assert_like_transformers(folder, tiny_llama, trust_remote_code=True, **SETTINGS)
    else:
        with pytest.raises(StartupError, match=message):
            Harness(folder, trust_remote_code=True, **SETTINGS)


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({"num_hidden_layers": 3}, {}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 32}, {}, r"down_proj.weight has the shape \[64, 96\]"),
        ({"architectures": ["NovelForCausalLM"]}, {}, "neither radixlm nor transformers has .*Novel"),
        ({}, {"enable_deterministic_inference": True}, "inference does not work with transformers' layers"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, {}, "MXFP4 does not work with transformers' layers"),
        ({}, {"is_embedding": True}, "only generates"),
        ({"architectures": ["LlamaForSequenceClassification"]}, {}, "only generates"),
    ],
)
def test_bad_checkpoints_and_settings_get_their_cause(folder, fields, settings, message):
    edit_config(folder, **fields)
    with pytest.raises(StartupError, match=message):
        Harness(folder, **FORCED, **settings)


def test_float32_weights_are_counted_whole_on_a_cpu(folder, monkeypatch):
    size = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    monkeypatch.setattr("radixlm.worker.startup.measure_memory", lambda device: (size * 3 // 4, 1 << 34))
    with pytest.raises(StartupError, match="the weights need"):
        Harness(folder, **FORCED | {"attention_backend": None})


def test_no_code_comes_from_the_hub(tiny_llama, monkeypatch):
    asked = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *args, **_: asked.append(args), raising=False)
    with Harness(tiny_llama, **FORCED) as engine:
        assert len(engine.run(request(0, [1], 2))[0].token_ids) == 2
    assert not asked
