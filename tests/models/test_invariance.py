"""On a CPU, every family gives a request the same bits whatever its batch mates, chunks, cache hits and retractions."""

import random

import pytest
from families import list_cases
from harness import ALL_LOGPROBS, Harness, random_tokens, request

from radixlm.types import LogprobQuery, Sampling

CASES = {
    name: case for name, case in list_cases().items() if not name.startswith("transformers")
}  # those refuse the flag


def make_requests(logprobs):
    """Short ones cross RoPE's switch at 32 while decoding, and long ones a block of 64 keys."""
    prompts = [random_tokens(0, 20 + 17 * (i % 3)) + random_tokens(i + 1, 1 + 2 * i) for i in range(5)]
    samplings = [Sampling(temperature=i % 2, top_p=0.9, frequency_penalty=0.1 * (i % 3), seed=i) for i in range(5)]
    return [request(i, prompts[i], 24, samplings[i], logprobs=logprobs) for i in range(5)]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_same_bits_under_any_schedule(case, tmp_path):
    CASES[case](tmp_path)
    rng = random.Random(case)
    fixed = {"device": "cpu", "enable_deterministic_inference": True, "max_running_requests": 16}
    with Harness(tmp_path, disable_radix_cache=True, max_total_tokens=256, **fixed) as engine:
        alone = [engine.run(one)[0] for one in make_requests(ALL_LOGPROBS)]

    crowded = {"max_total_tokens": 128, "schedule_conservativeness": 0, "page_size": rng.choice([1, 2, 4])}
    chunks = {"chunked_prefill_size": rng.randrange(5, 30), "enable_mixed_chunk": rng.random() < 0.5}
    with Harness(tmp_path, **crowded, **chunks, **fixed) as engine:
        mates = [request(f"mate {i}", random_tokens(i + 9, 2), 30) for i in range(11)]  # older, so they are kept
        scored = engine.run(*mates, *make_requests(ALL_LOGPROBS))[len(mates) :]
        cached = engine.run(*make_requests(LogprobQuery(num_top=3, token_ids=ALL_LOGPROBS.token_ids)))
    assert [reply.prompt_logprobs for reply in scored] == [reply.prompt_logprobs for reply in alone]
    for replies in scored, cached:
        assert [reply.logprobs for reply in replies] == [reply.logprobs for reply in alone]
    assert any(reply.num_cached_tokens for reply in cached)
    assert any(reply.num_retractions for reply in scored + cached)
