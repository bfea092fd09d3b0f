"""Every family and RoPE scaling against transformers, on tiny random checkpoints."""

import pytest
import torch
from harness import ALL_LOGPROBS, Harness, random_tokens, request
from tiny import load_oracle, make_checkpoint, oracle_logprobs


def rope(kind, longest=512, **parameters):
    return {
        "max_position_embeddings": longest,
        "rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters},
    }


LONGROPE = {"short_factor": [1 + i / 8 for i in range(8)], "long_factor": [2.0 + i for i in range(8)], "factor": 16.0}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CASES = {
    "llama": ("llama", {}),
    "llama-biased-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-odd-shapes": (
        "llama",
        {"hidden_size": 60, "num_attention_heads": 6, "head_dim": 20, "intermediate_size": 70},
    ),
    "llama-sharded-bf16": ("llama", {"max_shard_size": "40KB", "dtype": torch.bfloat16}),
    "rope-linear": ("llama", rope("linear", factor=4.0)),
    "rope-dynamic": ("llama", rope("dynamic", 32, factor=4.0)),
    "rope-yarn": ("llama", rope("yarn", factor=16.0, original_max_position_embeddings=32)),
    "rope-longrope": ("llama", rope("longrope", original_max_position_embeddings=32, **LONGROPE)),
    "rope-llama3": ("llama", rope("llama3", original_max_position_embeddings=32, **LLAMA3)),
    "mistral": ("mistral", {"sliding_window": 11}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma2": (
        "gemma2",
        {
            "num_hidden_layers": 4,
            "sliding_window": 10,
            "query_pre_attn_scalar": 24,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
            "tie_word_embeddings": False,
        },
    ),
}


def generate_with_transformers(folder, prompt, count):
    model = load_oracle(folder)  # a fresh one: dynamic RoPE remembers the longest sequence it has seen
    scores = oracle_logprobs(model, prompt)[torch.arange(len(prompt) - 1), prompt[1:]]
    out = model.generate(
        torch.tensor([prompt]),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return scores.tolist(), out.sequences[0, len(prompt) :].tolist(), torch.cat(out.logits).log_softmax(-1)


@pytest.mark.parametrize("case", CASES)
def test_matches_transformers(case, tmp_path):
    family, overrides = CASES[case]
    folder = make_checkpoint(tmp_path, family, **overrides)
    long = random_tokens(0, 50)
    # The short prompt crosses the RoPE switch at 32 while decoding, and is a cached prefix of the long one.
    with Harness(folder, dtype="float32", chunked_prefill_size=16, page_size=4, max_total_tokens=1024) as engine:
        for prompt in (long[:25], long):
            scores, token_ids, logprobs = generate_with_transformers(folder, prompt, 14)
            (cached,) = engine.run(request(0, prompt, 14))
            (reply,) = engine.run(request(0, prompt, 14, logprobs=ALL_LOGPROBS))

            assert reply.token_ids == cached.token_ids == token_ids
            assert [entry.token_id for entry in reply.prompt_logprobs] == prompt[1:]
            assert [entry.value for entry in reply.prompt_logprobs] == pytest.approx(scores, abs=1e-4)
            for entry, expected in zip(reply.logprobs, logprobs, strict=True):
                assert entry.top[0] == (entry.value, entry.token_id)
                assert [value for value, _ in entry.top] == pytest.approx(expected.topk(3).values.tolist(), abs=1e-4)
                assert entry.chosen == pytest.approx(expected[[5, 9]].tolist(), abs=1e-4)
