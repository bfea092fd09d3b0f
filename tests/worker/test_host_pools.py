"""The host tier with real models, on a GPU if there is one."""

import pytest
import torch
from families import list_cases
from harness import Harness, random_tokens, request
from tiny import load_oracle

from radixlm import Engine
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.kv_cache import CacheGroup
from radixlm.plan import Copies, Copy
from radixlm.types import Flush, LogprobQuery
from radixlm.worker.host_pools import HostPools

CASES = list_cases()
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TIERED = {"enable_hierarchical_cache": True, "hicache_ratio": 8, "max_total_tokens": 160}
COMMON = {"dtype": "float32", "max_running_requests": 4, "chunked_prefill_size": 32}


def conversations(count=5, **fields):
    prompts = [random_tokens(seed, 70) for seed in range(count)]
    return [request(i, prompt, 6, logprobs=LogprobQuery(), **fields) for i, prompt in enumerate(prompts)]


def values(replies):
    return [entry.value for reply in replies for entry in reply.logprobs]


@pytest.mark.parametrize("shape", [(3, 2, 40, 2, 4, 8), (3, 2, 40, 1, 1, 3)])
def test_pages_come_back_from_the_host_as_they_went(shape, monkeypatch):
    pool = torch.randn(shape, device=DEVICE).bfloat16()
    pages, before = pool.movedim(2, 0), pool.movedim(2, 0).clone()
    monkeypatch.setattr("radixlm.worker.host_pools.BLOCK_BYTES", 7 * pages[0].nbytes)
    monkeypatch.setattr("radixlm.worker.host_pools.BUFFER_BYTES", 5 * pages[0].nbytes)
    pools = HostPools([[pages]], [CacheGroup(40)], [CacheGroup(50)])
    host, sources, targets = [*range(3, 20), 45, 30, 31], torch.randperm(20).tolist(), list(range(39, 19, -1))
    pools.launch(Copies(1, [Copy(0, False, host, sources)], 1))
    pool.zero_()
    pools.launch(Copies(2, [Copy(0, True, host, targets)], 2))
    assert torch.equal(pages[targets], before[sources]) and not pages[:20].any()
    assert pools.wait(2, 0) and pools.find_done() == 2 and not pools.wait(3, 0)


@pytest.mark.parametrize(
    ("case", "page_size"),
    [("llama", 16), *(pytest.param(*rest, marks=pytest.mark.slow) for rest in [("gemma2", 2), ("deepseek-v3", 4)])],
)
def test_restored_prefixes_give_the_same_output(case, page_size, tmp_path):
    CASES[case](tmp_path)
    with Harness(tmp_path, page_size=page_size, **TIERED, **COMMON) as engine:
        computed = [engine.run(one)[0] for one in conversations()]
        one_by_one = [engine.run(one)[0] for one in conversations()]
        together = engine.run(*conversations())
        salted = engine.run(*conversations(1, cache_salt="other"))
        assert engine.status().num_used_tokens == 0 and engine.ask(Flush(0)).success
        flushed = engine.run(*conversations(1))
    assert not any(reply.num_cached_tokens for reply in computed + salted + flushed)
    for replies in one_by_one, together:
        assert [reply.num_cached_tokens for reply in replies] == [69 - 69 % page_size] * 5
        assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in computed]
        assert values(replies) == pytest.approx(values(computed), abs=1e-3)


@pytest.mark.slow
def test_the_key_covers_the_adapter_and_the_weights(tiny_llama, tmp_path):
    pytest.importorskip("peft")
    from adapting import assert_matches, generate, make_adapter

    prompts = [random_tokens(seed, 70) for seed in range(4)]
    oracles = {seed: make_adapter(tiny_llama, tmp_path / str(seed), seed) for seed in (0, 1)}
    with Engine(model_path=str(tiny_llama), lora_paths=[f"x={tmp_path / '0'}"], **TIERED, **COMMON) as engine:

        def count_hits(oracle, **fields):
            """The device holds two of the prompts, so every hit is from the host."""
            results = [generate(engine, prompt, logprob_start_len=-1, **fields) for prompt in prompts]
            for result, prompt in zip(results, prompts, strict=True):
                assert_matches(result, prompt, oracle, 1e-3)
            return sum(result["meta_info"]["cached_tokens"] >= 64 for result in results)

        base = load_oracle(tiny_llama)
        assert [count_hits(base), *(count_hits(oracles[0], lora_path="x") for _ in range(2))] == [0, 0, 4]
        assert engine.unload_lora_adapter("x").success and engine.load_lora_adapter("x", str(tmp_path / "1")).success
        assert [count_hits(oracles[1], lora_path="x"), count_hits(base)] == [0, 4]
        name, weight = "model.layers.0.self_attn.k_proj.weight", base.model.layers[0].self_attn.k_proj.weight.data
        assert engine.update_weights_from_tensor([(name, weight.neg_())])[0]
        assert [count_hits(base), count_hits(base)] == [0, 4]


def test_a_copy_that_fails_is_made_before_its_pages_are_read(tiny_llama, monkeypatch):
    with Harness(tiny_llama, **TIERED, **COMMON) as engine:
        computed = [engine.run(one)[0] for one in conversations()]
        copy, failures = HostPools._copy, [MemoryError()]

        def fail_once(pools, wanted):
            if wanted.is_load and failures:
                raise failures.pop()
            copy(pools, wanted)

        monkeypatch.setattr(HostPools, "_copy", fail_once)
        (failed,), (again,) = engine.run(*conversations(1)), engine.run(*conversations(1))
    assert failed.finish.status_code == 500 and again.num_cached_tokens
    assert values([again]) == pytest.approx(values(computed[:1]), abs=1e-3)


def test_it_needs_the_prefix_cache():
    with pytest.raises(StartupError, match="--disable-radix-cache"):
        ServerArgs(model_path="any", enable_hierarchical_cache=True, disable_radix_cache=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "settings", "cause"),
    [
        ("qwen3-next", {"max_mamba_cache_size": 1}, "snapshots"),
        ("llama", {"hicache_size": 1e6}, "lower --hicache-size"),
        ("llama", {"hicache_ratio": 0.001}, "one page"),
    ],
)
def test_what_cannot_work_stops_the_start(case, settings, cause, tmp_path):
    CASES[case](tmp_path)
    with pytest.raises(StartupError, match=cause):
        Harness(tmp_path, **TIERED | settings, **COMMON)
