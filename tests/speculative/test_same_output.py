"""Whatever the drafter and the load, a seeded reply is the same as without speculation, and the pages add up.

It runs on the GPU if there is one. There results depend on the batch by rounding, so logprobs get a tolerance.
"""

import random

import pytest
import torch
from drafting import make_pair
from harness import GREEDY, Harness, random_tokens, request

from radixlm.speculative.verifier import DraftVerifier
from radixlm.types import Abort, LogprobQuery, Sampling, Stopping
from radixlm.worker.worker import Worker

IS_EXACT = not torch.cuda.is_available()
SMALL = {"dtype": "float32", "context_length": 160, "max_running_requests": 8, "disable_auto_speculation": True}
QUICK = [("NGRAM", "llama"), ("NGRAM", "qwen3.5"), ("STANDALONE", "mistral"), ("EAGLE", "gemma2"), ("EAGLE3", "deep")]
SLOW = [("NGRAM", "gemma2"), ("STANDALONE", "qwen3.5"), ("NEXTN", "deepseek"), ("NEXTN", "qwen3-next")]
SLOW += [("DFLASH", "qwen3.5"), ("assistant", "gemma4")]


def make_requests():
    """Under high temperatures the noise decides, so even a random drafter is often right."""
    rng, stem = random.Random(0), random_tokens(0, 15) * 4
    samplings = [
        GREEDY,
        Sampling(4.0, top_p=0.95, seed=1),
        Sampling(3.0, top_k=200, min_p=0.02, seed=2, frequency_penalty=0.5, repetition_penalty=1.3),
        Sampling(0, presence_penalty=0.3, logit_bias=((3, 2.0),)),
        Sampling(8.0, seed=3),
    ]
    return [
        request(
            index,
            stem[: rng.choice([0, 20, 37, 60])] + random_tokens(index + 1, rng.randint(1, 12)),
            sampling=samplings[index % 5],
            stopping=Stopping(rng.randint(2, 70), rng.choice([0, 20]), frozenset(range(3, 9))),
            logprobs=rng.choice([None, LogprobQuery(rng.choice([None, None, 0]), num_top=2, token_ids=(5,))]),
            stream_interval=rng.choice([0, 1, 3]),
            hidden_states="last" if index == 7 else None,
        )
        for index in range(12)
    ]


@pytest.fixture(
    scope="module", params=[*QUICK, *(pytest.param(pair, marks=pytest.mark.slow) for pair in SLOW)], ids="-".join
)
def pair(request, tmp_path_factory):
    """A checkpoint, its drafter's settings, and its replies with every feature off."""
    folder, drafter = make_pair(tmp_path_factory.mktemp("pair"), *request.param)
    with Harness(folder, **SMALL, disable_radix_cache=True) as engine:
        return folder, drafter, engine.run(*make_requests())


@pytest.mark.parametrize("seed", range(3))
def test_replies_do_not_depend_on_drafts(pair, seed, monkeypatch):
    (folder, drafter, expected), rng = pair, random.Random(seed)
    monkeypatch.setattr("radixlm.engine.core.startup._can_overlap", lambda device: True)
    settings = {
        "page_size": [16, 1, 2][seed % 3],
        "chunked_prefill_size": [512, 7, 16][seed % 3],
        "max_total_tokens": 192 if seed % 2 == 0 else 4096,
        "schedule_conservativeness": 0.0,
        "mamba_track_interval": 4,
        "disable_overlap_schedule": seed % 3 == 2,
        "disable_adaptive_speculation": seed % 3 != 2,
        "speculative_num_steps": rng.choice([2, 4, 5]),
    }
    with Harness(folder, **SMALL, **drafter, **settings) as engine:
        replies = engine.run_among_victims(make_requests, rng, num_victims=4, abort_chance=0.2)
        status, cache = engine.status(), engine.core.scheduler.caches[0]

    assert (status.num_running, status.num_waiting, status.num_used_tokens) == (0, 0, 0)
    assert all(pool.num_available == pool.num_pages for pool in cache.pools) and not cache.tree.locked
    assert status.accept_lengths[0] > 1.01
    assert any(reply.num_cached_tokens for _, reply in replies)
    assert any(reply.num_retractions for _, reply in replies) == (seed % 2 == 0)
    for sent, reply in replies:
        if not sent.rid.startswith("victim"):
            alone = expected[int(sent.rid)]
            assert (reply.token_ids, reply.finish) == (alone.token_ids, alone.finish)
            ours, theirs = (r.prompt_logprobs + r.logprobs for r in (reply, alone))
            assert [entry.value for entry in ours] == pytest.approx([entry.value for entry in theirs], abs=1e-3)
            assert ours == theirs or not IS_EXACT


def test_pages_add_up_when_a_third_of_a_crowd_is_aborted(tiny_llama, monkeypatch):
    monkeypatch.setattr("radixlm.engine.core.startup._can_overlap", lambda device: True)
    drafter = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": tiny_llama}
    settings = {"page_size": 16, "max_total_tokens": 384, "chunked_prefill_size": 24, "schedule_conservativeness": 0.0}
    rng, penalized = random.Random(0), Sampling(0, presence_penalty=2)  # which the drafter does not know of
    requests = [
        request(i, random_tokens(i % 9, rng.randint(1, 60)), rng.randint(8, 40), penalized, stream_interval=1)
        for i in range(200)
    ]
    victims = {sent.rid for sent in rng.sample(requests, 67)}
    with Harness(tiny_llama, **SMALL, **drafter, **settings, disable_adaptive_speculation=True) as engine:

        def abort_some(output):  # itself while it decodes, or a later one that waits or is part of the way in
            rids = (output.rid, str(int(output.rid) + rng.randint(1, 12)))
            engine.core.send([Abort(rid) for rid in rids if rid in victims and rng.random() < 0.5])

        engine.on_output = abort_some
        replies = dict(zip((sent.rid for sent in requests), engine.run(*requests), strict=True))
        status, cache = engine.status(), engine.core.scheduler.caches[0]
        assert not engine.core.scheduler.sequences
    aborted = {rid for rid, reply in replies.items() if reply.finish.reason == "abort"}
    assert aborted <= victims and {bool(replies[rid].token_ids) for rid in aborted} == {False, True}
    assert all(pool.num_available == pool.num_pages for pool in cache.pools) and not cache.tree.locked
    assert status.num_used_tokens == 0 and status.accept_lengths[0] > 1


def test_a_next_turn_resumes_from_a_state_that_saw_no_rejected_draft(tmp_path, monkeypatch):
    folder, drafter = make_pair(tmp_path, "NEXTN", "qwen3.5")
    monkeypatch.setattr("radixlm.engine.core.startup._can_overlap", lambda device: True)
    firsts, runs = [request(i, random_tokens(i, 3), 24 + i, Sampling(3.0, seed=i)) for i in range(8)], []
    for more in ({"disable_radix_cache": True}, drafter | {"disable_adaptive_speculation": True}):
        with Harness(folder, **SMALL, page_size=2, mamba_track_interval=4, **more) as engine:
            pairs = zip(firsts, engine.run(*firsts), strict=True)
            turns = [request(r.rid, [*r.prompt, *reply.token_ids], 1, logprobs=LogprobQuery()) for r, reply in pairs]
            runs.append(engine.run(*turns))
    ours, theirs = ([reply.logprobs[0].value for reply in run] for run in runs)
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert sum(reply.num_cached_tokens > 12 for reply in runs[1]) >= 4


def test_a_hybrid_drafts_for_a_whole_batch(tmp_path, monkeypatch):
    """Each draft needs a saved state, and there are as many as a step has rows for."""
    folder, drafter = make_pair(tmp_path, "DFLASH", "qwen3.5")
    counts, forward, runs = [], Worker.forward, []

    def record(self, plan):
        counts.append(sum(draft.num_tokens for draft in plan.drafts))
        return forward(self, plan)

    for settings in {}, drafter | {"disable_adaptive_speculation": True, "speculative_dflash_block_size": 8}:
        with Harness(folder, device="cpu", **SMALL, **settings) as engine, monkeypatch.context() as patch:
            patch.setattr(Worker, "forward", record)
            sent = [
                request(i, random_tokens(i, 5), 16, Sampling(8.0, seed=i), logprobs=LogprobQuery()) for i in range(4)
            ]
            runs.append([(reply.token_ids, reply.logprobs) for reply in engine.run(*sent)])
    assert runs[0] == runs[1] and max(counts) == 4 * 7


@pytest.mark.skipif(not IS_EXACT, reason="only a CPU drafts beside a chunk")
def test_drafts_beside_prefill_chunks_change_no_bit(pair, monkeypatch):
    (folder, drafter, expected), plans, forward = pair, [], Worker.forward
    monkeypatch.setattr(Worker, "forward", lambda self, plan: plans.append(plan) or forward(self, plan))
    settings = {"chunked_prefill_size": 12, "enable_mixed_chunk": True, "disable_adaptive_speculation": True}
    with Harness(folder, **SMALL, **drafter, **settings) as engine:
        repeating = request("repeating", [70], 150, Sampling(0, logit_bias=((70, 50.0),)))  # for NGRAM to draft
        repeated, *replies = engine.run(repeating, *make_requests())
    ours, theirs = ([(r.token_ids, r.prompt_logprobs, r.logprobs) for r in run] for run in (replies, expected))
    assert ours == theirs and repeated.token_ids == [70] * 150
    beside = [span for plan in plans if plan.drafts for span in plan.spans[plan.drafts[-1].span + 1 :]]
    assert {min(span.num_logits, 2) for span in beside if span.length > 1} == {0, 1, 2}  # unfinished, last, scored


def test_a_failed_step_with_drafts_ends_only_its_own_requests(tiny_llama, monkeypatch):
    drafter = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": tiny_llama}
    settings = SMALL | {"max_running_requests": 1, "disable_adaptive_speculation": True}
    monkeypatch.setattr("radixlm.engine.core.startup._can_overlap", lambda device: True)
    with Harness(tiny_llama, **settings, **drafter) as engine:
        (expected,) = engine.run(request(0, [1, 2, 3], 20))
        verify, calls = DraftVerifier.verify, iter(range(100))
        monkeypatch.setattr(DraftVerifier, "verify", lambda *args: 1 / 0 if next(calls) == 1 else verify(*args))
        failed, waiting = engine.run(request(0, [4, 5], 20), request(1, [1, 2, 3], 20))
        assert (failed.finish.status_code, waiting.token_ids) == (500, expected.token_ids)
        assert engine.status().num_used_tokens == 0


@pytest.mark.skipif(IS_EXACT, reason="a CPU is always deterministic")
@pytest.mark.parametrize(("algorithm", "name"), [("NGRAM", "llama"), ("EAGLE3", "deep"), ("DFLASH", "llama")])
def test_in_deterministic_mode_a_gpu_gives_the_same_bits(tmp_path, algorithm, name):
    folder, drafter = make_pair(tmp_path, algorithm, name)
    settings, runs = SMALL | {"dtype": "bfloat16", "enable_deterministic_inference": True}, []
    for more in ({}, drafter | {"disable_adaptive_speculation": True}):
        with Harness(folder, **settings, **more) as engine:
            runs.append([(r.token_ids, r.logprobs) for _ in range(2) for r in engine.run(*make_requests())])
            status = engine.status()
    assert runs[0] == runs[1] and status.accept_lengths[0] > 1.03
