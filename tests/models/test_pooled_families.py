"""Every model that pools against transformers, on tiny random checkpoints, with the tuned kernels at hand."""

import pytest
import torch
from harness import random_tokens
from pooled import CASES, PAD

from radixlm import Engine

SETTINGS = {"chunked_prefill_size": 16, "page_size": 4, "max_total_tokens": 256, "max_running_requests": 4}


@pytest.mark.parametrize("name", CASES)
def test_matches_transformers(name, tmp_path):
    case, uses_cache = CASES[name]
    oracle = case(tmp_path)
    long = random_tokens(0, 64)  # the whole context, and four chunks
    padded = [9, PAD, 7, 8, PAD, PAD]  # RoBERTa's positions skip these, and a decoder's head reads the 8
    prompts = [long[:41], long, [5], padded, *(random_tokens(seed, seed) for seed in (2, 3, 5, 17, 33))]
    settings = {"context_length": 64, "is_embedding": name.endswith("CausalLM"), "skip_tokenizer_init": True}

    with Engine(model_path=tmp_path, dtype="float32", **SETTINGS, **settings) as engine:
        alone = [engine.encode(input_ids=prompt) for prompt in prompts[:3]]
        together = engine.encode(input_ids=prompts)

    errors = []
    for prompt, result in zip(prompts[:3] + prompts, alone + together, strict=True):
        ours, expected = torch.tensor(result["embedding"]), oracle(prompt)
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
        errors.append((ours - expected).abs().max())
    print(f"{name}: largest error {max(errors):.1e}")
    assert [result["meta_info"]["cached_tokens"] for result in alone[:2]] == [0, 40 if uses_cache else 0]
