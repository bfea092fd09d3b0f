"""What the dense families refuse, what they do with given embeddings, and the published GPT-2."""

import re

import pytest
import torch
from harness import random_tokens
from tiny import SHAPE, load_oracle, make_checkpoint, oracle_logprobs
from transformers import AutoConfig, AutoTokenizer

from radixlm import Engine
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.models.registry import list_families, open_model

GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
SETTINGS = {"dtype": "float32", "max_total_tokens": 1024, "max_running_requests": 2}


def build(model_type, **fields):
    family = next(family for family in list_families().values() if family.model_type == model_type)
    return family.build(AutoConfig.for_model(model_type, **(SHAPE | fields)))


@pytest.mark.parametrize(
    ("model_type", "option", "value"),
    [
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("granite", "logits_scaling", 0.0),
        ("llama", "partial_rotary_factor", 0.5),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(model_type, option, value):
    with pytest.raises(StartupError, match=option):
        build(model_type, **{option: value})


@pytest.mark.parametrize(("option", "value"), [("is_causal", False), ("use_bidirectional_attention", True)])
def test_a_two_way_decoder_does_not_generate(tiny_llama, option, value):
    with pytest.raises(StartupError, match=f"{option} asks for .* add --is-embedding"):
        Engine(model_path=tiny_llama, json_model_override_args={option: value}, **SETTINGS)


def test_the_first_command_r_has_its_whole_context(tmp_path):
    AutoConfig.for_model("cohere", max_position_embeddings=8192, model_max_length=131072).save_pretrained(tmp_path)
    assert open_model(ServerArgs(model_path=tmp_path)).context_length == 131072


def test_the_context_cannot_outgrow_learned_positions():
    with pytest.raises(StartupError, match="only 512 positions"):
        build("gpt2").rope.frequencies(513, torch.device("cpu"))


@pytest.mark.parametrize(
    ("family", "fields"), [("gpt2", {}), ("granite", {"embedding_multiplier": 3.0, "residual_multiplier": 0.3})]
)
def test_given_embeddings_get_positions_and_multipliers(tmp_path, family, fields):
    oracle = load_oracle(make_checkpoint(tmp_path, family, **fields)).requires_grad_(False)
    embeddings = oracle.get_input_embeddings()(torch.tensor(random_tokens(0, 9)))
    with Engine(model_path=tmp_path, enable_return_hidden_states=True, **SETTINGS) as engine:
        params = GREEDY | {"max_new_tokens": 1}
        result = engine.generate(input_embeds=embeddings, sampling_params=params, return_hidden_states=True)
    expected = oracle.base_model(inputs_embeds=embeddings[None]).last_hidden_state[0]
    torch.testing.assert_close(torch.tensor(result["meta_info"]["hidden_states"][0]), expected, atol=1e-4, rtol=0)


def test_phi3_recomputes_a_sequence_that_outgrows_its_short_frequencies(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    oracle = load_oracle(make_checkpoint(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=32))
    prompts = [random_tokens(0, length) for length in (28, 32, 33, 28, 20)]
    with Engine(model_path=tmp_path, chunked_prefill_size=16, **SETTINGS) as engine:
        results = engine.generate(input_ids=prompts, sampling_params=GREEDY, return_logprob=True)
    assert [result["meta_info"]["num_retractions"] for result in results] == [1, 1, 0, 1, 0]
    for tokens, result in zip(prompts, results, strict=True):
        for value, token_id, _ in result["meta_info"]["output_token_logprobs"]:
            assert value == pytest.approx(oracle_logprobs(oracle, tokens)[-1, token_id].item(), abs=1e-4)
            tokens.append(token_id)


@pytest.mark.slow
def test_the_published_gpt2():
    model = "openai-community/gpt2"
    prompts = ["Alan Turing theorized that computers would one day become", "The quick brown fox. " * 203]
    with Engine(model_path=model, chunked_prefill_size=256, **SETTINGS | {"max_total_tokens": 2048}) as engine:
        results = engine.generate(prompts, GREEDY, return_logprob=True, logprob_start_len=0)
        digits = engine.generate("The year is", {"regex": " [0-9]{4}", "top_p": 0.9})  # the vocabulary is odd
    assert re.fullmatch(" [0-9]{4}", digits["text"])

    oracle, tokenizer = load_oracle(model), AutoTokenizer.from_pretrained(model)
    for prompt, result in zip(prompts, results, strict=True):
        tokens, meta = tokenizer(prompt).input_ids + result["output_ids"], result["meta_info"]
        logprobs = oracle_logprobs(oracle, tokens[:-1])
        assert result["output_ids"] == logprobs[-8:].argmax(dim=1).tolist()
        ours = [entry[0] for entry in meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]]
        assert ours == pytest.approx(logprobs[torch.arange(len(logprobs)), tokens[1:]].tolist(), abs=1e-3)
    assert len(tokens) == 1024  # every learned position but the last
