"""A request whose logits are not finite fails alone, and leaves nothing in the cache."""

import pytest
import safetensors.torch
import torch
from harness import ALL_LOGPROBS, Harness, random_tokens, request
from tiny import make_checkpoint

from radixlm.types import Sampling

POISON = 255
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        ("llama", {}, {"enable_hierarchical_cache": True, "max_total_tokens": 512}),
        ("qwen3_moe", EXPERTS, {"speculative_algorithm": "NGRAM"}),
    ],
)
def test_only_the_request_that_overflows_fails(tmp_path, family, shape, settings):
    path = make_checkpoint(tmp_path, family, **shape) / "model.safetensors"
    tensors = safetensors.torch.load_file(path)
    tensors["model.embed_tokens.weight"][POISON] = torch.inf
    safetensors.torch.save_file(tensors, path)
    clean = random_tokens(0, 70, POISON)
    poisoned = [*clean[:20], POISON, *clean[20:]]
    penalized = Sampling(temperature=0.8, repetition_penalty=1.2)

    with Harness(tmp_path, chunked_prefill_size=32, page_size=4, **settings) as harness:
        failed = harness.run(
            request("greedy", poisoned),
            request("penalized", poisoned, sampling=penalized),
            request("scored", poisoned, 0, logprobs=ALL_LOGPROBS),
        )
        assert all(r.finish.status_code == 500 and "not finite" in r.finish.message and not r.token_ids for r in failed)
        assert harness.status().num_cached_tokens == 0
        (alone,) = harness.run(request("alone", clean, 4, cache_salt="other"))
        assert alone.finish.reason == "length"
        bad, good = harness.run(request("bad", poisoned), request("good", clean, 4))
        assert bad.finish.status_code == 500 and good.token_ids == alone.token_ids
