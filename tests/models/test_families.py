"""Every family against its oracle, on tiny random checkpoints, with the tuned kernels of the device at hand."""

import pytest
from families import list_cases
from harness import ALL_LOGPROBS, Harness, random_tokens, request

from radixlm.types import LogprobQuery

CASES = list_cases()
COUNT = 14
SETTINGS = {"chunked_prefill_size": 16, "page_size": 4, "max_total_tokens": 1024, "max_running_requests": 4}


def assert_generated(reply, token_ids, logprobs):
    assert reply.token_ids == token_ids
    for entry, expected in zip(reply.logprobs, logprobs, strict=True):
        assert entry.top[0] == (entry.value, entry.token_id)
        assert [value for value, _ in entry.top] == pytest.approx(expected.topk(3).values.tolist(), abs=1e-4)
        assert entry.chosen == pytest.approx(expected[[5, 9]].tolist(), abs=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_matches_its_oracle(case, tmp_path):
    oracle = CASES[case](tmp_path)
    long = random_tokens(0, 50)
    prompts = [long[:25], long]  # the short one crosses RoPE's switch at 32 while decoding
    expected = [oracle(prompt, COUNT) for prompt in prompts]
    query = LogprobQuery(num_top=3, token_ids=ALL_LOGPROBS.token_ids)

    with Harness(tmp_path, dtype="float32", **SETTINGS) as engine:
        for prompt, (scores, *generated) in zip(prompts, expected, strict=True):  # alone, in chunks
            (reply,) = engine.run(request(0, prompt, COUNT, logprobs=ALL_LOGPROBS))
            assert [entry.token_id for entry in reply.prompt_logprobs] == prompt[1:]
            assert [entry.value for entry in reply.prompt_logprobs] == pytest.approx(scores, abs=1e-4)
            assert_generated(reply, *generated)

        batch = [request(index, prompt, COUNT, logprobs=query) for index, prompt in enumerate(prompts)]
        *replies, _ = engine.run(*batch, request("other", random_tokens(1, 7), COUNT))  # together, from the cache
        for reply, (_, *generated) in zip(replies, expected, strict=True):
            assert reply.num_cached_tokens >= 16
            assert_generated(reply, *generated)
