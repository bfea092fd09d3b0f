"""The whole loop on a tiny model: what must not change a reply, and what a fault may harm."""

import random

import pytest
from harness import GREEDY, Harness, random_tokens, request
from tiny import load_oracle, make_checkpoint, oracle_logprobs

from radixlm.types import Flush, LogprobQuery, Sampling, Stopping
from radixlm.worker import worker
from radixlm.worker.worker import Worker

ALONE = {"disable_radix_cache": True, "disable_overlap_schedule": True, "max_running_requests": 1}


def make_requests():
    rng, stem = random.Random(0), random_tokens(0, 60)
    samplings = [
        GREEDY,
        Sampling(0.8, top_p=0.9, seed=1),
        Sampling(1.2, top_k=20, min_p=0.02, seed=2, frequency_penalty=0.5, repetition_penalty=1.3),
        Sampling(0, presence_penalty=2, logit_bias=((3, 4.0),)),
    ]
    return [
        request(
            index,
            stem[: rng.choice([0, 20, 37, 60])] + random_tokens(index + 1, rng.randint(1, 12)),
            sampling=samplings[index % 4],
            stopping=Stopping(rng.randint(12, 40), 5, frozenset(range(3, 9))),
            logprobs=LogprobQuery(rng.choice([None, None, 0]), num_top=2),
            stream_interval=rng.choice([0, 1, 3]),
        )
        for index in range(14)
    ]


@pytest.fixture(scope="module", params=["llama", "gemma2"])
def model(request, tmp_path_factory):
    """A checkpoint, and its replies with every feature off."""
    overrides = {"sliding_window": 12, "tie_word_embeddings": False} if request.param == "gemma2" else {}
    folder = make_checkpoint(tmp_path_factory.mktemp("model"), request.param, **overrides)
    with Harness(folder, dtype="float32", **ALONE) as engine:
        return folder, engine.run(*make_requests())


@pytest.mark.parametrize("seed", range(6))
def test_replies_do_not_depend_on_how_they_were_scheduled(model, seed):
    (folder, expected), rng = model, random.Random(seed)
    is_cramped = seed % 2 == 0
    settings = {
        "page_size": [1, 2, 16][seed % 3],
        "chunked_prefill_size": rng.choice([5, 16, 512]),
        "max_total_tokens": 160 if is_cramped else 4096,
        "schedule_conservativeness": 0.0,
        "disable_overlap_schedule": seed == 4,
        "enable_mixed_chunk": rng.random() < 0.5,
        "schedule_policy": rng.choice(["fcfs", "lpm"]),
    }
    with Harness(folder, dtype="float32", **settings) as engine:
        replies = engine.run_among_victims(make_requests, rng, num_victims=5, abort_chance=0.3)
        status = engine.status()

    assert (status.num_running, status.num_waiting, status.num_used_tokens) == (0, 0, 0)
    assert any(reply.num_cached_tokens for _, reply in replies)
    assert any(reply.num_retractions for _, reply in replies) == is_cramped
    assert any(reply.finish.reason == "abort" for _, reply in replies)
    for sent, reply in replies:
        if not sent.rid.startswith("victim"):
            alone = expected[int(sent.rid)]
            assert (reply.token_ids, reply.finish) == (alone.token_ids, alone.finish)
            values = [[entry.value for entry in r.prompt_logprobs + r.logprobs] for r in (reply, alone)]
            assert values[0] == pytest.approx(values[1], abs=1e-4)


def test_a_failed_step_ends_only_its_own_requests(tiny_llama, monkeypatch):
    with Harness(tiny_llama, max_running_requests=1) as engine:
        (expected,) = engine.run(request(0, [1, 2, 3]))
        forward, calls = Worker.forward, iter(range(100))
        monkeypatch.setattr(Worker, "forward", lambda *args: 1 / 0 if next(calls) == 2 else forward(*args))
        failed, waiting = engine.run(request(0, [4, 5]), request(1, [1, 2, 3]))
        assert (failed.finish.reason, failed.finish.status_code) == ("abort", 500)
        assert waiting.token_ids == expected.token_ids
        assert engine.status().num_used_tokens == 0


def test_long_prompts_are_scored_a_slice_at_a_time(tiny_llama, monkeypatch):
    heights, readout = [], worker.Readout
    monkeypatch.setattr(worker, "count_slice_rows", lambda *_: 50)
    monkeypatch.setattr(worker, "Readout", lambda logits, *rest: heights.append(len(logits)) or readout(logits, *rest))
    prompts, oracle = [random_tokens(seed, 510) for seed in range(4)], load_oracle(tiny_llama)
    with Harness(tiny_llama, dtype="float32", chunked_prefill_size=2048) as engine:
        replies = engine.run(*(request(i, prompt, 1, logprobs=LogprobQuery(0)) for i, prompt in enumerate(prompts)))
    assert max(heights) == 50
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = oracle_logprobs(oracle, prompt)[range(509), prompt[1:]].tolist()
        assert [entry.value for entry in reply.prompt_logprobs] == pytest.approx(expected, abs=1e-3)


def test_flush_and_salt_prevent_hits(tiny_llama):
    prompt = random_tokens(0, 33)
    with Harness(tiny_llama, page_size=2) as engine:
        hits = [engine.run(request(0, prompt, 0, cache_salt=salt))[0].num_cached_tokens for salt in ("", "", "a", "a")]
        assert hits == [0, 32, 0, 32]
        assert engine.ask(Flush(0)).success and engine.status().num_cached_tokens == 0
        assert engine.run(request(0, prompt))[0].num_cached_tokens == 0


def test_a_request_as_large_as_the_pool_finishes(tiny_llama):
    with Harness(tiny_llama, max_total_tokens=64, page_size=16) as engine:
        replies = engine.run(*(request(i, random_tokens(i, 40), 24) for i in range(3)))
        assert engine.core.ready.max_length == 64
    assert [len(reply.token_ids) for reply in replies] == [24] * 3
