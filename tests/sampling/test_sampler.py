"""Each sampling parameter has its documented effect, checked against transformers' logits."""

from collections import Counter

import pytest
import torch
from harness import Harness, request
from tiny import load_oracle, oracle_logprobs

from radixlm.types import Finish, LogprobQuery, Sampling, Stopping

PROMPT = [10, 20, 30]


@pytest.fixture(scope="module")
def engine(tiny_llama):
    with Harness(tiny_llama, dtype="float32") as harness:
        yield harness


@pytest.fixture(scope="module")
def oracle(tiny_llama):
    return load_oracle(tiny_llama)


@pytest.mark.parametrize("filters", [{}, {"top_k": 4}, {"top_p": 0.5}, {"min_p": 0.2}, {"top_k": 6, "top_p": 0.9}])
def test_samples_follow_the_filtered_distribution(engine, oracle, filters):
    probabilities, order = (oracle_logprobs(oracle, PROMPT)[-1] / 0.5).softmax(0).sort(descending=True)
    kept = (torch.arange(len(order)) < filters.get("top_k", 999)) & (
        probabilities >= filters.get("min_p", 0) * probabilities[0]
    )
    kept &= probabilities.cumsum(0) - probabilities < filters.get("top_p", 2)
    expected = dict(zip(order[kept].tolist(), (probabilities[kept] / probabilities[kept].sum()).tolist(), strict=True))

    replies = engine.run(*(request(seed, PROMPT, 1, Sampling(0.5, seed=seed, **filters)) for seed in range(1500)))
    counts = Counter(reply.token_ids[0] for reply in replies)
    assert counts.keys() <= expected.keys()
    for token_id, p in expected.items():
        assert abs(counts[token_id] - 1500 * p) < 4 * (1500 * p * (1 - p)) ** 0.5 + 3


def test_a_seed_fixes_the_output(engine):
    seeds = [7, 7, 8, 7 + (1 << 32), -7]
    outputs = [
        tuple(r.token_ids) for r in engine.run(*(request(i, PROMPT, 12, Sampling(seed=s)) for i, s in enumerate(seeds)))
    ]
    assert outputs[0] == outputs[1] and len(set(outputs)) == 4


def test_penalties_bias_and_temperature_shape_the_logprobs(engine, oracle):
    sampling = Sampling(
        0.4, frequency_penalty=0.3, presence_penalty=-1.5, repetition_penalty=1.2, logit_bias=((9, 3.0),)
    )
    (reply,) = engine.run(request(0, PROMPT, 20, sampling, logprobs=LogprobQuery(token_ids=tuple(range(258)))))
    assert len(set(reply.token_ids)) < 20, "no token repeats, so the frequency penalty went untested"
    with torch.no_grad():
        all_logits = oracle(torch.tensor([PROMPT + reply.token_ids[:-1]])).logits[0, len(PROMPT) - 1 :]
    for index, (logits, entry) in enumerate(zip(all_logits, reply.logprobs, strict=True)):
        for token_id, count in Counter(reply.token_ids[:index]).items():
            logits[token_id] *= 1 / 1.2 if logits[token_id] > 0 else 1.2
            logits[token_id] -= 0.3 * count - 1.5
        logits[9] += 3
        assert entry.chosen == pytest.approx((logits / 0.4).log_softmax(0).tolist(), abs=1e-3)


def test_stop_tokens_are_masked_until_the_minimum(engine):
    sampling = Sampling(0, logit_bias=((9, 100.0),))
    (reply,) = engine.run(request(0, PROMPT, sampling=sampling, stopping=Stopping(20, 6, frozenset([9]))))
    assert reply.token_ids.index(9) == 6 == len(reply.token_ids) - 1 and reply.finish == Finish("stop", 9)


@pytest.mark.parametrize("extreme", [{"temperature": 1e-6}, {"top_k": 1}, {"top_p": 1e-30}, {"min_p": 1.0}])
def test_extreme_values_are_greedy(engine, extreme):
    greedy, reply = engine.run(request(0, PROMPT), request(1, PROMPT, sampling=Sampling(**extreme)))
    assert reply.token_ids == greedy.token_ids


def test_extreme_adjustments_keep_the_distribution_finite(engine):
    sampling = Sampling(1e-6, repetition_penalty=1e-300, logit_bias=((1, 3e38), (2, -3e38)))
    (reply,) = engine.run(request(0, PROMPT, 4, sampling, logprobs=LogprobQuery(token_ids=(2,))))
    assert reply.token_ids == [1] * 4
    assert all(entry.value == 0 and -float("inf") < entry.chosen[0] < 0 for entry in reply.logprobs)
