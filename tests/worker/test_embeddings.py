"""Hidden states out and embeddings in, against transformers."""

import pytest
import torch
from harness import random_tokens
from tiny import load_oracle

from radixlm import Engine, RequestError

GREEDY = {"temperature": 0, "max_new_tokens": 20, "ignore_eos": True}
PROMPTS = [random_tokens(seed, 30) for seed in range(3)]


@pytest.fixture(scope="module")
def engine(tiny_llama):
    """So cramped that prompts are cut into chunks, and requests are retracted."""
    settings = {"chunked_prefill_size": 7, "max_total_tokens": 100, "schedule_conservativeness": 0}
    with Engine(
        model_path=tiny_llama, dtype="float32", page_size=1, enable_return_hidden_states=True, **settings
    ) as engine:
        yield engine


@pytest.fixture(scope="module")
def oracle(tiny_llama):
    return load_oracle(tiny_llama).requires_grad_(False)


def test_hidden_states_are_those_of_transformers(engine, oracle):
    fields = {"return_logprob": True, "logprob_start_len": [12, -1, 0]}
    params = [GREEDY, GREEDY, {**GREEDY, "regex": "[a-z] is a word"}]
    plain = engine.generate(input_ids=PROMPTS, sampling_params=params, **fields)
    results = engine.generate(input_ids=PROMPTS, sampling_params=params, return_hidden_states=True, **fields)
    lasts = engine.generate(input_ids=PROMPTS, sampling_params=params, return_hidden_states="last")
    assert any(result["meta_info"]["num_retractions"] for result in results)
    for prompt, result, last, without in zip(PROMPTS, results, lasts, plain, strict=True):
        expected = oracle.model(torch.tensor([prompt + result["output_ids"][:-1]])).last_hidden_state[0]
        matrix, *steps = result["meta_info"]["hidden_states"]
        assert len(matrix) == len(prompt)
        torch.testing.assert_close(torch.tensor(matrix + steps), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(torch.tensor(last["meta_info"]["hidden_states"]), expected[-1], atol=1e-4, rtol=0)
        assert result["meta_info"]["input_token_logprobs"] == without["meta_info"]["input_token_logprobs"]


def test_embeddings_give_what_their_tokens_do_and_share_no_cache(engine, oracle):
    expected = [result["output_ids"] for result in engine.generate(input_ids=PROMPTS, sampling_params=GREEDY)]
    embeddings = oracle.get_input_embeddings()(torch.tensor(PROMPTS))
    results = engine.generate(input_embeds=embeddings.tolist(), sampling_params=GREEDY)
    assert [result["output_ids"] for result in results] == expected
    assert any(result["meta_info"]["num_retractions"] for result in results)
    for _ in range(2):
        alone = engine.generate(input_embeds=embeddings[1], sampling_params=GREEDY)
    assert alone["output_ids"] == expected[1] and alone["meta_info"]["cached_tokens"] == 29


@pytest.mark.parametrize(
    "value",
    [[], [[]], [[1.0]], 5, "abc", {"a": 1}, [[float("nan")] * 64], [[1e9] * 64], [["1"] * 64], [[0] * 64] * 100],
)
def test_bad_embeddings_are_refused(engine, value):
    with pytest.raises(RequestError, match=r"^input_embeds"):
        engine.generate(input_embeds=value)
