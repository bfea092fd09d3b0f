"""Whole models on a GPU, in bfloat16, against transformers in float32.

The allowance is the error that transformers' own bfloat16 makes, and a little for chance. RADIXLM_TEST_CHECKPOINTS may
name further checkpoint folders, separated by colons, to check in the same way.
"""

import os

import pytest
import torch
from harness import Harness, random_tokens, request
from tiny import make_checkpoint
from transformers import AutoModelForCausalLM

from radixlm.types import LogprobQuery

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SMALL = {"hidden_size": 512, "intermediate_size": 1024, "initializer_range": 0.05, "max_position_embeddings": 4096}
FAMILIES = {
    "llama": {"head_dim": 128, "attention_bias": True, "mlp_bias": True},
    "qwen3": {"head_dim": 64},
    "gemma2": {"head_dim": 256, "sliding_window": 300, "query_pre_attn_scalar": 256},
    # Every row takes every expert, or else the largest errors would be those of a tie that rounding broke.
    "qwen3_moe": {"head_dim": 128, "num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256},
    "deepseek_v2": {"head_dim": 64, "num_key_value_heads": 4, "q_lora_rank": None, "first_k_dense_replace": 2},
    "qwen3_5_text": {"head_dim": 256, "num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "nemotron_h": {"head_dim": 128, "hybrid_override_pattern": "ME*M-", "mamba_num_heads": 16, "n_groups": 2}
    | {
        "n_routed_experts": 2,
        "moe_intermediate_size": 192,
        "moe_shared_expert_intermediate_size": 384,
        "chunk_size": 32,
    },
    "lfm2": {"head_dim": 64, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
}
FOLDERS = [folder for folder in os.environ.get("RADIXLM_TEST_CHECKPOINTS", "").split(":") if folder]
PROBES = tuple(range(0, 256, 8))  # compared at every position


@torch.no_grad()
def score_with_transformers(folder, sequences):
    """In bfloat16, then in float32."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager").cuda()
    for _ in range(2):
        logits = (
            model(torch.tensor([tokens[:-1]]).cuda(), logits_to_keep=count).logits[0] for tokens, count in sequences
        )
        yield [row.float().log_softmax(-1)[:, PROBES].cpu() for row in logits]
        model.float()


@pytest.mark.parametrize("model", [*FAMILIES, *FOLDERS])
def test_error_is_within_that_of_transformers_bfloat16(model, tmp_path):
    folder = (
        make_checkpoint(tmp_path, model, dtype=torch.bfloat16, **SMALL, **FAMILIES[model])
        if model in FAMILIES
        else model
    )
    document, query = random_tokens(0, 700), LogprobQuery(token_ids=PROBES)
    scored = request(0, random_tokens(1, 900), 1, logprobs=LogprobQuery(prompt_start=0, token_ids=PROBES))
    runs = {
        "prompt": [scored],
        "alone": [request(0, random_tokens(2, 300), 40, logprobs=query)],
        "batch": [request(i, random_tokens(i, 20 + 7 * i), 4 + i % 20, logprobs=query) for i in range(3, 43)],
        "shared prefix": [request(i, document + random_tokens(i, i + 1), 12, logprobs=query) for i in range(10)],
    }
    sequences, ours, kinds = [], [], []
    with Harness(folder, max_total_tokens=32768, chunked_prefill_size=512, max_running_requests=64) as engine:
        for kind, requests in runs.items():
            for sent, reply in zip(requests, engine.run(*requests), strict=True):
                entries = reply.prompt_logprobs + reply.logprobs
                assert all(entry.value >= max(entry.chosen) for entry in reply.logprobs)
                sequences.append(([*sent.prompt, *reply.token_ids], len(entries)))
                ours.append(torch.tensor([entry.chosen for entry in entries]))
                kinds.append(kind)
    torch.cuda.empty_cache()

    theirs, exact = score_with_transformers(folder, sequences)
    for kind in runs:
        errors = [
            torch.cat([a - b for a, b, k in zip(scores, exact, kinds, strict=True) if k == kind]).abs()
            for scores in (ours, theirs)
        ]
        means, peaks = [e.mean().item() for e in errors], [e.max().item() for e in errors]
        print(f"{model}, {kind}: mean error {means[0]:.4f} ({means[1]:.4f}), largest {peaks[0]:.3f} ({peaks[1]:.3f})")
        assert means[0] <= 1.05 * means[1] and peaks[0] <= 1.5 * peaks[1]
