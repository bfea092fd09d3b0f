"""What trainers ask of a rollout: routed experts, the kept tokens, entropy, stop_regex and logit processors."""

import base64
import re

import numpy as np
import pytest
import torch
from harness import random_tokens
from tiny import GLM_MOE, load_oracle, make_checkpoint, oracle_logprobs

from radixlm import Engine, EngineError, RequestError, StartupError
from radixlm.engine.frontend.outputs import encode_routed_experts

LAYERS, TOP_K = 3, GLM_MOE["num_experts_per_tok"]
SAMPLED = {"temperature": 0.8, "sampling_seed": 1, "max_new_tokens": 24, "ignore_eos": True}
PROCESSORS = ["fresh=transformers:NoRepeatNGramLogitsProcessor", "ban=transformers:NoBadWordsLogitsProcessor"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its first layer is dense, and the others have a shared expert."""
    return make_checkpoint(tmp_path_factory.mktemp("moe"), "glm4_moe", **GLM_MOE, num_hidden_layers=LAYERS)


@pytest.fixture(scope="module")
def oracle(folder):
    return load_oracle(folder)


@pytest.fixture(scope="module")
def engine(folder):
    sizes = {"max_total_tokens": 96, "page_size": 4, "chunked_prefill_size": 16, "schedule_conservativeness": 0}
    drafts = {"speculative_algorithm": "NGRAM", "disable_adaptive_speculation": True}
    features = {"enable_return_routed_experts": True, "logit_processors": PROCESSORS}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("radixlm.engine.core.startup._can_overlap", lambda device: True)
        with Engine(model_path=folder, dtype="float32", **sizes, **drafts, **features) as engine:
            yield engine


def decode(reply, key):
    return np.frombuffer(base64.b64decode(reply["meta_info"][key]), np.int32)


def route(oracle, tokens):
    """[position, layer, pick], by transformers."""
    picks = np.zeros((len(tokens), LAYERS, TOP_K), np.int32)
    hooks = [
        layer.mlp.experts.register_forward_pre_hook(lambda _, given, i=i: np.copyto(picks[:, i], given[1].numpy()))
        for i, layer in list(enumerate(oracle.model.layers))[1:]
    ]
    oracle_logprobs(oracle, tokens)
    for hook in hooks:
        hook.remove()
    return np.sort(picks)


def assert_routed(reply, prompt, oracle, start=0):
    ours = np.sort(decode(reply, "routed_experts").reshape(-1, LAYERS, TOP_K))
    assert ours.tolist() == route(oracle, prompt + reply["output_ids"])[start:-1].tolist()


def test_routed_experts_are_right_through_hits_retraction_and_drafts(engine, oracle):
    shared = random_tokens(0, 21)
    engine.generate(input_ids=shared, sampling_params={"max_new_tokens": 1})  # it does not ask for them
    prompts = [shared + random_tokens(seed, seed) for seed in range(5)]
    params = [SAMPLED | {"logit_bias": {"70": 5, "71": 5}, "sampling_seed": seed} for seed in range(5)]
    replies = engine.generate(input_ids=prompts, sampling_params=params, return_routed_experts=True)
    for reply, prompt in zip(replies, prompts, strict=True):
        assert_routed(reply, prompt, oracle)
    infos = [reply["meta_info"] for reply in replies]
    assert min(info["cached_tokens"] for info in infos) == 20 and any(info["num_retractions"] for info in infos)
    assert any(info["spec_accept_length"] > 1 for info in infos)


@pytest.mark.parametrize(
    ("params", "start"),
    [
        ({"max_new_tokens": 0}, 3),
        ({"max_new_tokens": 1}, 20),
        ({"max_new_tokens": 5}, -1),
        ({"regex": "[ab] and the rest"}, 18),  # which would end with a jump
        ({"temperature": 0, "logit_bias": {"70": 50}, "stop": "g" * 7}, 0),  # among accepted drafts
    ],
)
def test_routed_experts_cover_the_tokens_that_are_returned(engine, oracle, params, start):
    prompt, fields = random_tokens(1, 20), {"return_routed_experts": True, "routed_experts_start_len": start}
    *_, reply = engine.generate(input_ids=prompt, sampling_params=params, stream=True, **fields)
    assert reply["meta_info"]["finish_reason"]["type"] == ("length" if "max_new_tokens" in params else "stop")
    assert_routed(reply, prompt, oracle, 19 if start == -1 else start)


@pytest.mark.parametrize("filters", [{"top_p": 0.7}, {"top_k": 5, "top_p": 0.9}, {"min_p": 0.2}, {"temperature": 0}])
def test_kept_tokens_and_entropy(engine, oracle, filters):
    prompt, params = random_tokens(2, 9), SAMPLED | {"logit_bias": {"70": 5}} | filters
    asked = params | {"custom_params": {"return_top_p_token_ids": True}}
    reply, plain = engine.generate(input_ids=[prompt] * 2, sampling_params=[asked, params], return_entropy=True)
    assert reply["output_ids"] == plain["output_ids"] and "top_p_token_ids" not in plain["meta_info"]

    logits = oracle_logprobs(oracle, prompt + reply["output_ids"])[8:-1] + 5 * (torch.arange(258) == 70)
    probs, info = (logits / (params["temperature"] or 1)).softmax(-1), reply["meta_info"]
    assert info["output_token_entropy"] == pytest.approx(torch.special.entr(probs).sum(-1).tolist(), abs=1e-3)
    sets = np.split(decode(reply, "top_p_token_ids"), decode(reply, "top_p_token_offsets")[1:-1])
    for row, kept, (logprob, token, _) in zip(probs, sets, info["output_token_logprobs"], strict=True):
        ranked, ids = row.sort(descending=True)
        passes = (ranked.cumsum(0) - ranked < filters.get("top_p", 2)) & (ranked >= ranked[0] * filters.get("min_p", 0))
        expected = ids[passes][: filters.get("top_k", 258) if params["temperature"] else 1]
        assert kept.tolist() == sorted(expected.tolist())
        assert logprob == pytest.approx(float((row[token] / row[expected].sum()).log()), abs=1e-3)


@pytest.mark.parametrize("pattern", [r"[b-d]{2}a", r"\bc+ $", r"(?s)^a.{9}", "é+x"])
def test_stop_regex_ends_with_the_token_that_completes_a_match(engine, pattern):
    params = SAMPLED | {"regex": "a[a-d ]{14} cc bcaééx[a-d]{4}", "max_new_tokens": 40}
    whole = engine.generate("Hi", params)["text"]
    end = next(end for end in range(len(whole)) if re.search(pattern, whole[:end]))
    *_, reply = engine.generate("Hi", params | {"stop_regex": ["zz", pattern], "stop": "ééxz"}, stream=True)
    assert (reply["text"], reply["meta_info"]["finish_reason"]) == (whole[:end], {"type": "stop", "matched": pattern})
    assert len(reply["output_ids"]) == len(whole[:end].encode())


def test_a_logit_processor_changes_only_the_request_that_chose_it(engine):
    prompt, params = [5, 6, 7], {"temperature": 0, "max_new_tokens": 12, "logit_bias": {"70": 50, "6": 40}}
    chosen = params | {"custom_params": {"fresh": {"ngram_size": 1}}}
    fresh, plain = engine.generate(input_ids=[prompt] * 2, sampling_params=[chosen, params])
    assert plain["output_ids"] == [70] * 12 and fresh["output_ids"][0] == 70
    assert len(set(prompt + fresh["output_ids"])) == 15

    with pytest.raises(EngineError):  # this class checks its ids only when it first sees logits
        engine.generate("Hi", {"custom_params": {"ban": {"bad_words_ids": [[9999]]}}})
    assert engine.generate(input_ids=prompt, sampling_params=params)["output_ids"] == [70] * 12


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"sampling_params": {"custom_params": {"os:system": {}}}}, "choose from fresh, ban"),
        ({"sampling_params": {"custom_params": {"fresh": 3}}}, "an object of arguments"),
        ({"sampling_params": {"custom_params": {"fresh": {"ngram_size": -1}}}}, "refused its arguments"),
        ({"sampling_params": {"stop_regex": "(?=a)"}}, "stop_regex: is not in RE2's syntax"),
        ({"sampling_params": {"stop_regex": "(.{30}){30}"}}, "stop_regex: is too large"),
        ({"return_routed_experts": True, "routed_experts_start_len": 3}, "the prompt's 2 tokens"),
    ],
)
def test_bad_fields_are_refused(engine, fields, message):
    with pytest.raises(RequestError, match=message):
        engine.generate("Hi", **fields)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"enable_return_routed_experts": True}, "needs a mixture of experts"),
        ({"logit_processors": "json.loads"}, "name=module:class"),
        ({"logit_processors": "a=json:nothing"}, "cannot be imported"),
    ],
)
def test_bad_settings_stop_the_start(tiny_llama, settings, message):
    with pytest.raises(StartupError, match=message):
        Engine(model_path=tiny_llama, **settings)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 100, 101])
def test_experts_are_encoded_as_base64_of_int32(count):
    values = np.random.default_rng(count).integers(1 << 15, size=count, dtype=np.int16)
    assert base64.b64decode(encode_routed_experts(values.tobytes())) == values.astype("<i4").tobytes()
