"""Every family gives on several ranks what it gives on one."""

import pooled
import pytest
import torch
from families import list_cases
from harness import ALL_LOGPROBS, Harness, random_tokens, request
from ranks import assert_alike, other_ranks

from radixlm import Engine
from radixlm.types import LogprobQuery, Sampling

CASES = {name: case for name, case in list_cases().items() if not name.startswith("transformers")}
# Between them and `test_other_layouts`, these have every kind of block.
QUICK = {"llama-odd-shapes", "gpt2", "phi3", "command-r-plus", "stablelm-12b", "internlm2", "baichuan-13b", "dbrx"}
QUICK |= {"deepseek-v2-lite", "deepseek-v2-lite-biased", "qwen3.5-moe", "granite-4-h", "lfm2"}
SETTINGS = {"dtype": "float32", "chunked_prefill_size": 16, "page_size": 4, "max_total_tokens": 512}
SETTINGS |= {"max_running_requests": 4, "device": "cpu"}


def ask(engine):
    """Chunks, a prefix from the cache, prompt logprobs, and sampling."""
    long = random_tokens(0, 37)
    replies = engine.run(request(0, long[:20], 3, logprobs=ALL_LOGPROBS))
    sampled = request(2, random_tokens(1, 7), 4, Sampling(1.5, top_k=50, seed=3), logprobs=LogprobQuery())
    return replies + engine.run(request(1, long, 4, logprobs=LogprobQuery()), sampled)


def compare(case, folder, **layout):
    CASES[case](folder)
    with Harness(folder, **SETTINGS) as engine:
        expected, whole = ask(engine), engine.core.ready.memory_bytes
    with other_ranks(folder, **SETTINGS, **layout) as settings, Harness(folder, **settings) as engine:
        assert_alike(ask(engine), expected)
        assert engine.core.ready.memory_bytes["weight"] < whole["weight"]


@pytest.mark.parametrize(
    "case", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_two_ranks(case, tmp_path):
    compare(case, tmp_path, tp_size=2)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("llama-biased-tied", {"tp_size": 4}),  # more ranks than KV heads
        ("olmo2", {"tp_size": 3}),  # and shares that differ
        ("qwen3-next", {"tp_size": 3}),
        pytest.param("qwen4-exp", {"tp_size": 3, "pp_size": 2}, marks=pytest.mark.slow),
        ("nemotron-3", {"tp_size": 3}),  # one group of Mamba heads on one rank, and the other on two
        ("gemma2", {"pp_size": 2}),  # each stage lacks one of the cache groups
        ("qwen3.5", {"pp_size": 3}),  # and two stages lack any
        ("gemma4-e", {"pp_size": 2, "tp_size": 2}),  # the layers that share a cache must stay together
        ("deepseek-v3", {"pp_size": 2, "tp_size": 2, "ep_size": 2}),
        pytest.param("glm-5", {"pp_size": 2}, marks=pytest.mark.slow),  # a stage begins at a layer with an indexer
        pytest.param("deepseek-v4", {"tp_size": 3}, marks=pytest.mark.slow),  # two ranks divide a group of heads
        ("deepseek-v2", {"tp_size": 2, "ep_size": 2, "moe_dense_tp_size": 1}),
        ("gpt-oss", {"tp_size": 4, "ep_size": 2}),
        ("qwen2-moe", {"tp_size": 3, "ep_size": 3}),
        ("mixtral", {"tp_size": 2, "ep_size": 2, "attention_backend": "torch_native"}),
    ],
    ids=str,
)
def test_other_layouts(case, layout, tmp_path, caplog):
    compare(case, tmp_path, **layout)
    assert "no layer for" not in caplog.text


@pytest.mark.parametrize("flag", ["tp_size", pytest.param("pp_size", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["BertModel", "LlamaForCausalLM"])
def test_models_that_pool(name, flag, tmp_path):
    oracle, prompts = pooled.CASES[name][0](tmp_path), [random_tokens(0, 41), [5]]
    options = SETTINGS | {"is_embedding": name.endswith("CausalLM"), "skip_tokenizer_init": True, flag: 2}
    with other_ranks(tmp_path, **options) as settings, Engine(model_path=tmp_path, **settings) as engine:
        for prompt, result in zip(prompts, engine.encode(input_ids=prompts), strict=True):
            torch.testing.assert_close(torch.tensor(result["embedding"]), oracle(prompt), atol=1e-4, rtol=1e-4)
