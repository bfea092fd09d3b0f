"""On a CPU, a request's tokens and logprobs are the same to the bit, however it is scheduled."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import ALL_LOGPROBS, Harness, random_tokens, request
from tiny import make_checkpoint

from radixlm.types import LogprobQuery, Sampling

PREFIX = random_tokens(0, 150)
PROMPTS = [PREFIX + random_tokens(seed, 3 + 9 * seed) for seed in range(1, 7)] + [random_tokens(9, 20)]
OUTPUT_LOGPROBS = LogprobQuery(prompt_start=None, num_top=3, token_ids=(5, 9))
MODELS = {
    "llama": ("llama", {"dtype": torch.bfloat16, "hidden_size": 72}, {}),
    "gemma2": ("gemma2", {"sliding_window": 70, "attn_logit_softcapping": 2.0}, {}),
    "qwen3-int8": ("qwen3", {}, {"quantization": "int8"}),
    "qwen2-int4": ("qwen2", {}, {"quantization": "int4"}),
}


def requests(logprobs):
    samplings = [Sampling(temperature=seed % 2, top_p=0.9, seed=seed) for seed in range(len(PROMPTS))]
    return [request(i, PROMPTS[i], 30 + i, sampling, logprobs=logprobs) for i, sampling in enumerate(samplings)]


def outputs(replies):
    return [(reply.token_ids, reply.logprobs) for reply in replies]


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    """A way to start an engine, and its replies to each request alone, in one chunk and with no cache."""
    family, overrides, fixed = MODELS[request.param]
    folder = make_checkpoint(tmp_path_factory.mktemp(family), family, **overrides)

    def start(**settings):
        return Harness(folder, device="cpu", enable_deterministic_inference=True, **fixed, **settings)

    with start(disable_radix_cache=True) as engine:
        return start, [engine.run(one)[0] for one in requests(ALL_LOGPROBS)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"disable_shared_prefix_attention": True},
        {"chunked_prefill_size": 13, "enable_mixed_chunk": True, "page_size": 2},
        {"page_size": 16, "max_running_requests": 3, "disable_overlap_schedule": True},
    ],
)
def test_batch_mates_chunks_and_cache_hits(model, settings):
    start, alone = model
    with start(**settings) as engine:
        together = engine.run(*requests(ALL_LOGPROBS))
        cached = engine.run(*requests(OUTPUT_LOGPROBS))
    assert [reply.prompt_logprobs for reply in together] == [reply.prompt_logprobs for reply in alone]
    assert outputs(together) == outputs(cached) == outputs(alone)
    assert all(reply.num_cached_tokens >= 144 for reply in cached[:-1])


def test_retraction(model):
    start, alone = model
    with start(max_total_tokens=330, schedule_conservativeness=0) as engine:
        replies = engine.run(*requests(OUTPUT_LOGPROBS))
    assert any(reply.num_retractions for reply in replies)
    assert outputs(replies) == outputs(alone)


def test_two_engines_at_once(model):
    start, alone = model
    with start() as one, start() as other, ThreadPoolExecutor() as threads:
        for replies in threads.map(lambda engine: engine.run(*requests(OUTPUT_LOGPROBS)), (one, other)):
            assert outputs(replies) == outputs(alone)
