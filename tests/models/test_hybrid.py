"""A model with recurrent layers in the engine: its snapshots change no result, and its memory is sized by the flags."""

import logging
import re

import pytest
import torch
from families import list_cases
from harness import Harness, random_tokens, request

from radixlm import Engine
from radixlm.config import ServerArgs, resolve
from radixlm.errors import StartupError
from radixlm.kernels.mamba import MambaOps
from radixlm.model_runner.sizing import WorkerSizes, fit_states
from radixlm.types import Flush, LogprobQuery, Stopping

SETTINGS = {"dtype": "float32", "max_running_requests": 4, "chunked_prefill_size": 32, "mamba_track_interval": 8}
MIB, TOLERANCE = 1 << 20, 1e-4 if torch.cuda.is_available() else 0


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return folder, list_cases()["qwen3.5-text"](folder)


@pytest.fixture(scope="module")
def uncached(checkpoint):
    with Harness(checkpoint[0], max_total_tokens=1024, disable_radix_cache=True, **SETTINGS) as engine:
        yield engine


def ask(rid, prompt, count=20, **fields):
    return request(rid, prompt, count, logprobs=LogprobQuery(), **fields)


def run_and_compare(engine, uncached, *requests):
    replies = engine.run(*requests)
    for sent, reply in zip(requests, replies, strict=True):
        (expected,) = uncached.run(sent)
        assert reply.token_ids == expected.token_ids and not expected.num_cached_tokens
        values = [entry.value for entry in expected.logprobs]
        assert [entry.value for entry in reply.logprobs] == pytest.approx(values, abs=TOLERANCE, rel=0)
    return replies


@pytest.mark.parametrize("page_size", [1, 16])
def test_a_conversation_resumes_from_snapshots(checkpoint, uncached, page_size):
    prompt = random_tokens(0, 56)
    (plain,) = uncached.run(ask(0, prompt, 30))
    # It stops where the step in flight writes a snapshot, which must not be the one that is kept.
    stop = Stopping(30, min_new_tokens=23, token_ids=frozenset(plain.token_ids[23:24]))
    with Harness(checkpoint[0], max_total_tokens=1024, page_size=page_size, **SETTINGS) as engine:
        first, twin = run_and_compare(engine, uncached, *(ask(i, prompt, stopping=stop) for i in range(2)))
        assert (first.finish.reason, len(first.token_ids), twin.num_cached_tokens) == ("stop", 24, 48)
        next_turn = prompt + first.token_ids + random_tokens(1, 9)
        assert run_and_compare(engine, uncached, ask(0, next_turn))[0].num_cached_tokens == 72 - 72 % page_size

        branches = [run_and_compare(engine, uncached, ask(0, prompt[:32] + random_tokens(i, 20)))[0] for i in (2, 3)]
        assert [reply.num_cached_tokens for reply in branches] == ([24, 24] if page_size == 1 else [16, 32])
        assert engine.ask(Flush(0)).success
        assert run_and_compare(engine, uncached, ask(0, prompt))[0].num_cached_tokens == 0


def test_retraction_and_scarce_snapshots_change_nothing(checkpoint, uncached):
    scarce = {"max_total_tokens": 160, "page_size": 2, "schedule_conservativeness": 0, "max_mamba_cache_size": 7}
    with Harness(checkpoint[0], **SETTINGS, **scarce) as engine:
        assert engine.core.ready.chosen["max_mamba_cache_size"] == 7
        requests = [ask(i, random_tokens(i % 2, 24) + random_tokens(i, 9), 40) for i in range(5)]
        replies = run_and_compare(engine, uncached, *requests)
    assert any(reply.num_retractions for reply in replies) and any(reply.num_cached_tokens for reply in replies)


def test_the_reference_kernels_match_transformers(checkpoint):
    folder, oracle = checkpoint
    prompt = random_tokens(0, 40)
    _, token_ids, logprobs = oracle(prompt, 6)
    with Harness(folder, max_total_tokens=256, attention_backend="torch_native", **SETTINGS) as engine:
        for reply in (replies := engine.run(ask(0, prompt, 6), ask(1, prompt, 6))):
            assert reply.token_ids == token_ids
            assert [entry.value for entry in reply.logprobs] == pytest.approx(logprobs.amax(1).tolist(), abs=1e-4)
    assert replies[1].num_cached_tokens == 32


@pytest.mark.parametrize("case", ["nemotron-3", "lfm2"])
def test_a_layer_without_tuned_kernels_runs_through_its_specification(case, tmp_path, monkeypatch):
    monkeypatch.setattr("radixlm.kernels.reference.find_spec", lambda module: not module.endswith(".mamba"))
    prompt = random_tokens(0, 40)
    _, token_ids, logprobs = list_cases()[case](tmp_path)(prompt, 6)
    with Harness(tmp_path, max_total_tokens=256, **SETTINGS) as engine:
        kernels = engine.core.worker.runner.kernels
        assert kernels.backend and type(kernels.ops(MambaOps)) is MambaOps
        for reply in (replies := engine.run(ask(0, prompt, 6), ask(1, prompt, 6))):
            assert reply.token_ids == token_ids
            assert [entry.value for entry in reply.logprobs] == pytest.approx(logprobs.amax(1).tolist(), abs=1e-4)
    assert replies[1].num_cached_tokens == 32


def test_jumps_change_nothing(checkpoint):
    pattern, texts = r"([a-z]{3} and then some more ){4}[a-z]{9}", []
    for jumps in (True, False):
        with Engine(
            model_path=checkpoint[0], max_total_tokens=512, disable_jump_forward=not jumps, **SETTINGS
        ) as engine:
            texts.append(engine.generate("Begin:", {"regex": pattern, "temperature": 0})["text"])
    assert texts[0] == texts[1] and re.fullmatch(pattern, texts[0])


@pytest.mark.parametrize(
    ("flags", "num_slots", "num_states"),
    [
        ({}, 157, 473),
        ({"mamba_full_memory_ratio": 0.25}, 66, 199),
        ({"max_mamba_cache_size": 30}, 10, 30),
        ({"max_mamba_cache_size": 1}, 1, 1),
        ({"max_running_requests": 8}, 8, 88),
        ({"max_running_requests": 450}, 450, 600),
        ({"max_running_requests": 40, "max_mamba_cache_size": 40}, 30, 40),
        ({"disable_radix_cache": True}, 473, 473),
    ],
)
def test_states_and_slots_are_sized_together(flags, num_slots, num_states, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("radixlm"), "propagate", True)
    args = ServerArgs(model_path="m", **flags)
    with caplog.at_level(logging.WARNING, "radixlm"):
        sizes = fit_states(
            args, WorkerSizes(4096, 16, args.max_running_requests or 1024, 512, [1, 512]), 72 * MIB, 72_000 * MIB
        )
    assert (sizes.num_slots, sizes.num_states, sizes.graph_sizes[-1]) == (num_slots, num_states, num_slots)
    assert ("raise --max-mamba-cache-size" in caplog.text) == (num_slots < flags.get("max_running_requests", 0))


def test_what_cannot_work_is_refused(checkpoint):
    with pytest.raises(StartupError, match="lower --max-mamba-cache-size"):
        Harness(checkpoint[0], max_mamba_cache_size=2**31 - 1)
    with pytest.raises(StartupError, match="keep a full_attention layer"):
        Harness(checkpoint[0], json_model_override_args={"layer_types": ["linear_attention"] * 3})


def test_flags_of_sglangs_own_kernels_get_a_notice():
    _, (notice,) = resolve({"model": "m", "mamba_ssm_dtype": "bfloat16"})
    assert "--mamba-ssm-dtype bfloat16 has no effect" in notice and "float32" in notice
    _, notices = resolve({"model": "m", "mamba_ssm_dtype": "float32", "mamba_scheduler_strategy": "extra_buffer"})
    assert notices == ["--mamba-scheduler-strategy has no effect in radixlm"]
