"""Data-parallel attention gives what one process does, from pools that each hold only a dp_rank's share."""

import json
import runpy
from contextlib import contextmanager
from pathlib import Path

import pooled
import pytest
import torch
from adapting import assert_matches, generate, make_adapter
from drafting import make_pair
from families import list_cases
from harness import ALL_LOGPROBS, Harness, random_tokens, request
from ranks import assert_alike, other_ranks
from seeing import Oracle, noise
from tiny import load_oracle, make_checkpoint, oracle_logprobs

from radixlm import Engine
from radixlm.config import ServerArgs, resolve
from radixlm.errors import RequestError, StartupError
from radixlm.model_runner.model_runner import ModelRunner
from radixlm.types import Abort, DescribeTree, Flush, LogprobQuery, Sampling

slow = pytest.mark.slow
CASES = list_cases()
SETTINGS = {"dtype": "float32", "device": "cpu", "chunked_prefill_size": 16, "page_size": 4, "max_total_tokens": 512}
SETTINGS |= {"max_running_requests": 8}
SMALL_POOL = {"max_total_tokens": 64, "schedule_conservativeness": 0}
DP_ATTENTION = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}
PROMPT = random_tokens(0, 20)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    CASES["deepseek-v3"](folder := tmp_path_factory.mktemp("deepseek"))
    return folder


@contextmanager
def start(folder, kind=Harness, **options):
    with other_ranks(folder, **SETTINGS | DP_ATTENTION | options) as settings, kind(folder, **settings) as engine:
        yield engine


def open_engine(folder, **settings):
    return Engine(model_path=folder, **settings)


def ask(engine):
    """Two documents, then more questions about them than a small pool holds, with sampling and penalties."""
    documents = [random_tokens(seed, 21) for seed in range(2)]
    replies = engine.run(*(request(i, each, 2, logprobs=ALL_LOGPROBS) for i, each in enumerate(documents)))
    samplings = [Sampling(0), Sampling(0, repetition_penalty=1.3), Sampling(1.5, top_k=50, seed=3)]
    prompts = [documents[i % 2] + random_tokens(i, 1 + i) for i in range(6)]
    asked = [request(i, prompt, 16, samplings[i % 3], logprobs=LogprobQuery()) for i, prompt in enumerate(prompts)]
    return replies + engine.run(*asked)


def compare(folder, ranks, **options):
    with Harness(folder, **SETTINGS | options) as engine:
        expected = ask(engine)
    with ranks as engine:
        replies = ask(engine)
        assert engine.status().num_used_tokens == 0
    print(f"largest difference of a logprob: {assert_alike(replies, expected):.1e}")
    assert any(reply.num_cached_tokens for reply in replies) and any(reply.num_retractions for reply in replies)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("deepseek-v3", {"ep_size": 2, "moe_dense_tp_size": 1}),
        ("deepseek-v2", {"tp_size": 4}),  # groups that divide the heads, and have biases
        pytest.param("deepseek-v2-lite", {"tp_size": 4, "ep_size": 2, "attention_backend": "torch_native"}, marks=slow),
        pytest.param("deepseek-v3", {"pp_size": 2}, marks=slow),
        pytest.param("qwen3.5-text", {}, marks=slow),  # recurrent layers
        pytest.param("qwen4-exp", {"tp_size": 4}, marks=slow),  # a recurrent state outside the mixer
        pytest.param("gemma2", {}, marks=slow),  # windows, and norms after the branches
        pytest.param("olmo2", {"tp_size": 4}, marks=slow),  # norms that span a group's heads
    ],
    ids=str,
)
def test_same_results_with_hits_and_retractions(case, layout, tmp_path):
    CASES[case](tmp_path)
    compare(tmp_path, start(tmp_path, **SMALL_POOL, **layout))


@slow
@pytest.mark.parametrize("tp_size", [2, 4])
def test_real_processes(tp_size, deepseek, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    layout = DP_ATTENTION | {"tp_size": tp_size, "ep_size": 2, "rank_timeout": 60}
    compare(deepseek, Harness(deepseek, **SETTINGS | SMALL_POOL | layout))


def test_each_rank_holds_only_its_groups_latents(deepseek, monkeypatch):
    ranks, allocate = {}, ModelRunner.allocate_pools

    def allocate_marked(runner, *sizes):
        allocate(runner, *sizes)
        if runner._dp_rows:
            ranks[runner._dp_rows._dp_rank] = runner.pools[0].fill_(torch.nan)

    monkeypatch.setattr(ModelRunner, "allocate_pools", allocate_marked)
    with Harness(deepseek, **SETTINGS | SMALL_POOL) as engine:
        single = engine.core.ready
    with start(deepseek, **SMALL_POOL) as engine:
        ready = engine.core.ready
        assert (ready.num_pool_tokens, ready.max_length) == (2 * single.num_pool_tokens, single.max_length) == (128, 64)
        assert [sum(pool.nbytes for pool in pools) for pools in ranks.values()] == [single.memory_bytes["kvcache"]] * 2

        asked = [request(dp_rank, random_tokens(dp_rank, count), 1) for dp_rank, count in enumerate((60, 44))]
        engine.run(*asked)
        written = {dp_rank: [int(pool[..., 0].isfinite().sum()) for pool in pools] for dp_rank, pools in ranks.items()}
        assert written == {0: [60, 60], 1: [44, 44]}
        surveyed = engine.ask(DescribeTree(0))
        assert surveyed.status.num_cached_tokens == sum(branch.num_tokens for branch in surveyed.branches) == 104
        assert [reply.num_cached_tokens for reply in engine.run(*asked)] == [56, 40]

        engine.on_output = lambda output: engine.core.send([Abort(output.rid)])
        replies = engine.run(*(request(seed, random_tokens(seed, 9), 50, stream_interval=1) for seed in (5, 6)))
        assert [reply.finish.reason for reply in replies] == ["abort"] * 2
        assert engine.ask(Flush(0)).success
        status = engine.status()
        assert status.num_cached_tokens == status.num_used_tokens == 0


def test_two_groups_on_one_device_match_transformers(tmp_path):
    """With a GPU, they share it. Every row takes all experts, so that rounding breaks no tie."""
    shape = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_key_value_heads": 4, "q_lora_rank": 64}
    shape |= {"first_k_dense_replace": 1, "n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
    oracle = load_oracle(make_checkpoint(tmp_path, "deepseek_v2", initializer_range=0.04, **shape))
    options = {"device": "cuda:0", "dtype": "float16"} if torch.cuda.is_available() else {}
    options |= {
        "page_size": 16,
        "max_running_requests": 4,
        "chunked_prefill_size": 12,
        "context_length": 64,
        "ep_size": 2,
    }
    prompts = [random_tokens(seed, count) for seed, count in enumerate((37, 5, 18))]
    with start(tmp_path, **options) as engine:
        replies = engine.run(*(request(i, prompt, 6, logprobs=ALL_LOGPROBS) for i, prompt in enumerate(prompts)))
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = prompt + reply.token_ids
        expected = oracle_logprobs(oracle, tokens)[torch.arange(len(tokens) - 1), tokens[1:]].tolist()
        assert [entry.value for entry in reply.prompt_logprobs + reply.logprobs] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    ("algorithm", "target"),
    [("NEXTN", "deepseek"), pytest.param("NGRAM", "deepseek", marks=slow), pytest.param("EAGLE3", "deep", marks=slow)],
)
def test_speculation(algorithm, target, tmp_path):
    """It drafts as well as one process does, so no group has overwritten another's keys in the drafter's pool."""
    folder, drafter = make_pair(tmp_path, algorithm, target)
    samplings = [Sampling(8.0, seed=seed) for seed in range(3)] + [Sampling(0, logit_bias=((3, 9.0),))]
    prompts = [random_tokens(seed, 2) * 4 for seed in range(4)]
    asked = [request(i, prompts[i], 24, each, logprobs=LogprobQuery()) for i, each in enumerate(samplings)]
    options = drafter | {"disable_adaptive_speculation": True, "chunked_prefill_size": 64}
    with Harness(folder, **SETTINGS | options) as engine:
        expected, (length, _) = engine.run(*asked), engine.status().accept_lengths
    with start(folder, **options) as engine:
        assert_alike(engine.run(*asked), expected)
        assert engine.status().accept_lengths[0] == length > 1
    with start(folder, **options | SMALL_POOL | {"max_total_tokens": 40}) as engine:
        assert_alike(engine.run(*asked), expected)


def test_grammars_adapters_and_updates(tiny_llama, tmp_path):
    adapted, updated = make_adapter(tiny_llama, tmp_path / "a"), make_checkpoint(tmp_path / "b", initializer_range=0.1)
    schema = {"type": "object", "properties": {"long_name": {"enum": ["a", "bc"]}}, "required": ["long_name"]}
    params = {"temperature": 0, "max_new_tokens": 40, "json_schema": json.dumps(schema)}
    prompts = [random_tokens(seed, 20) for seed in range(4)]
    with open_engine(tiny_llama, **SETTINGS) as engine:
        expected = [result["output_ids"] for result in engine.generate(input_ids=prompts, sampling_params=params)]
    with start(tiny_llama, open_engine, lora_paths={"a": str(tmp_path / "a")}) as engine:
        assert [each["output_ids"] for each in engine.generate(input_ids=prompts, sampling_params=params)] == expected
        results, base = generate(engine, prompts, lora_path=["a", None, None, "a"]), load_oracle(tiny_llama)
        for result, prompt, oracle in zip(results, prompts, (adapted, base, base, adapted), strict=True):
            assert_matches(result, prompt, oracle)

        assert engine.update_weights_from_disk(updated)[0]
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        for dp_rank in range(2):
            result = generate(engine, PROMPT, data_parallel_rank=dp_rank)
            assert_matches(result, PROMPT, load_oracle(updated))
            assert result["meta_info"]["cached_tokens"] == 0
        with pytest.raises(RequestError, match="less than --dp-size"):
            generate(engine, PROMPT, data_parallel_rank=2)
        assert engine.get_server_info()["max_total_num_tokens"] == 2 * SETTINGS["max_total_tokens"]


@slow
def test_quantization(tmp_path):
    runpy.run_path(Path(__file__).parents[1] / "model_loader/quantized/test_models.py")["quantize_checkpoint"](
        tmp_path, "latent"
    )
    compare(tmp_path, start(tmp_path, **SMALL_POOL))


@slow
def test_pictures(tmp_path):
    oracle = Oracle(tmp_path, "qwen3_vl")
    text, params = f"{oracle.case.image}What?", {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
    pictures = [noise(seed, 60, 34) for seed in (1, 2)]
    with start(tmp_path, open_engine) as engine:
        results = engine.generate([text] * 2, params, image_data=pictures, return_logprob=True)
    for picture, result in zip(pictures, results, strict=True):
        tokens, logprobs = oracle.generate(oracle.process(text, [picture]), 4)
        assert result["output_ids"] == tokens
        assert [e[0] for e in result["meta_info"]["output_token_logprobs"]] == pytest.approx(logprobs, abs=2e-3)


@slow
def test_pooling(tmp_path):
    oracle, prompts = pooled.CASES["BertModel"][0](tmp_path), [random_tokens(0, 9), [5], [6, 7]]
    with start(tmp_path, open_engine, skip_tokenizer_init=True) as engine:
        for prompt, result in zip(prompts, engine.encode(input_ids=prompts), strict=True):
            torch.testing.assert_close(torch.tensor(result["embedding"]), oracle(prompt), atol=1e-4, rtol=1e-4)


def test_flags():
    def count(**options):
        args = ServerArgs(model_path="any", **options)
        return args.num_replicas, args.attention_dp_size, args.num_ranks

    assert count(tp_size=8, dp_size=4) == (4, 1, 8)
    assert count(tp_size=8, dp_size=4, enable_dp_attention=True, nnodes=2, dist_init_addr="first:1") == (1, 4, 8)
    args, notices = resolve({"model_path": "any", "tp": 2, "enable_dp_attention": True})
    assert args.attention_dp_size == 1 and notices == ["--enable-dp-attention has no effect without --dp-size"]
    with pytest.raises(StartupError, match="--dp-size 3 must divide --tp-size"):
        count(**DP_ATTENTION | {"dp_size": 3})
