"""A checkpoint's own multi-token head drafts without a flag on a CPU, and costs no start and no capacity."""

import shutil

import pytest
from drafting import make_pair, make_target
from harness import Harness, random_tokens, request
from safetensors.torch import load_file, save_file

from radixlm.types import LogprobQuery, Sampling

SMALL = {"device": "cpu", "context_length": 512, "max_running_requests": 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_pair(tmp_path_factory.mktemp("own"), "NEXTN", "qwen3.5")[0]


def serve(folder, **settings):
    """The algorithm, the capacity, the accept length and the replies."""
    with Harness(folder, **SMALL | settings) as engine:
        sent = [request(i, random_tokens(i, 9), 40, Sampling(8.0, seed=i), logprobs=LogprobQuery()) for i in range(2)]
        replies, ready = [(reply.token_ids, reply.logprobs) for reply in engine.run(*sent)], engine.core.ready
        capacity = ready.num_pool_tokens, ready.chosen["max_running_requests"], ready.chosen["max_mamba_cache_size"]
        drafts = engine.core.scheduler.drafts
        return ready.chosen.get("speculative_algorithm"), capacity, drafts and drafts.stats.read()[0], replies


def test_it_drafts_by_default_and_changes_no_bit(folder):
    algorithm, capacity, accept_length, replies = serve(folder)
    assert serve(folder, disable_auto_speculation=True) == (None, capacity, None, replies)
    assert algorithm == "NEXTN" and accept_length > 1.1


@pytest.mark.parametrize(("share", "expected"), [(2, "NEXTN"), (1 / 3, None)])
def test_it_takes_no_memory_from_the_kv_cache(folder, monkeypatch, share, expected):
    monkeypatch.setattr("radixlm.worker.own_head.MAX_MEMORY_SHARE", share)  # its keys are as large as the model's
    monkeypatch.setattr("radixlm.worker.startup.measure_memory", lambda device: (16 << 20, 1 << 30))
    (algorithm, ours, *_), (_, theirs, *_) = (
        serve(folder, max_running_requests=64, disable_auto_speculation=is_off) for is_off in (False, True)
    )
    assert algorithm == expected and ours[0] >= theirs[0] and ours[1:] == theirs[1:]
    assert theirs[0] < theirs[1] * 512  # so memory is what limits the pool


@pytest.mark.parametrize("settings", [{"enable_hierarchical_cache": True}, {"disable_adaptive_speculation": True}])
def test_some_flags_leave_it_off(folder, settings):
    assert serve(folder, **settings)[0] is None


def test_a_checkpoint_whose_head_is_missing_or_damaged_still_serves(folder, tmp_path):
    assert serve(make_target(tmp_path / "headless", "qwen3.5"))[0] is None
    path = shutil.copytree(folder, tmp_path / "damaged") / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"mtp.fc.weight": tensors["mtp.fc.weight"][:8].clone()}, path)
    algorithm, *_, replies = serve(path.parent)
    assert algorithm is None and replies == serve(folder)[-1]
