"""Qwen4's n-gram table, its hashes, and its hidden states."""

import json

import pytest
import torch
from drafting import make_target
from harness import random_tokens
from safetensors.torch import load_file, save_file
from tiny import load_oracle, oracle_logprobs

from radixlm import Engine
from radixlm.errors import RequestError, StartupError

SETTINGS = {"device": "cpu", "max_total_tokens": 256, "max_running_requests": 2}
TABLE = "model.layers.0.ple.ple_embedding.ngram_embedding"
PROMPT = random_tokens(0, 30)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_target(tmp_path_factory.mktemp("qwen4"), "qwen4")


def assert_scores_match(engine, oracle):
    result = engine.generate(None, {"max_new_tokens": 1}, PROMPT, return_logprob=True, logprob_start_len=0)
    expected = oracle_logprobs(oracle, PROMPT)[torch.arange(len(PROMPT) - 1), PROMPT[1:]].tolist()
    assert [entry[0] for entry in result["meta_info"]["input_token_logprobs"][1:]] == pytest.approx(expected, abs=1e-4)


def test_an_fp8_table_stays_in_fp8(folder, tmp_path):
    """Its shards share one scale, as transformers saves them."""
    tensors, oracle, scale = load_file(folder / "model.safetensors"), load_oracle(folder), torch.tensor([0.004])
    codes = {name: (x / scale).to(torch.float8_e4m3fn) for name, x in tensors.items() if name.startswith(TABLE)}
    save_file(tensors | codes | {f"{TABLE}.weight_scale": scale}, tmp_path / "model.safetensors")
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_convert": ["ngram_embedding"]}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": scheme}
    (tmp_path / "config.json").write_text(json.dumps(config))
    oracle.get_submodule(TABLE).weight.data = torch.cat([codes[name].float() for name in sorted(codes)]) * scale

    with Engine(model_path=tmp_path, skip_tokenizer_init=True, dtype="float32", **SETTINGS) as engine:
        assert_scores_match(engine, oracle)
        model = engine._frontend._transport._core.worker.runner.model
        assert model.blocks[0].ngram_embedding.table.table.values.itemsize == 1
        with pytest.raises(RequestError, match="need tokens"):
            engine.generate(input_embeds=[[0.5] * 64])


def test_one_shard_of_the_table_can_be_updated(folder):
    oracle, shard = load_oracle(folder), load_file(folder / "model.safetensors")[name := f"{TABLE}.shard_1.weight"]
    oracle.get_submodule(TABLE).weight.data[len(shard) : 2 * len(shard)] *= -2
    with Engine(model_path=folder, **SETTINGS) as engine:
        assert engine.update_weights_from_tensor({name: -2 * shard})[0]
        assert_scores_match(engine, oracle)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ({"seed": 5}, "layer_multipliers differs from what the config gives"),
        ({"eos_token_id": -1}, "an eos_token_id in the vocabulary"),
        ({"split_ngram_parts": 0}, "split_ngram_parts must be positive"),
    ],
)
def test_a_config_that_does_not_fit_the_table_stops_the_start(folder, override, cause):
    with pytest.raises(StartupError, match=cause):
        Engine(model_path=folder, json_model_override_args=override, **SETTINGS)


def test_a_table_that_the_host_has_no_room_for_stops_the_start(folder, monkeypatch):
    monkeypatch.setattr("radixlm.layers.ngram_embedding.measure_host_memory", lambda: (1000, 1000))
    with pytest.raises(StartupError, match="the n-gram table needs"):
        Engine(model_path=folder, **SETTINGS)


def test_an_embedding_is_the_merged_streams_with_no_norm(folder):
    expected = load_oracle(folder).model(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    with Engine(model_path=folder, is_embedding=True, **SETTINGS) as engine:
        found = torch.tensor(engine.encode(input_ids=PROMPT)["embedding"])
    torch.testing.assert_close(found, expected / expected.norm(), atol=1e-5, rtol=0)
