"""Speculation on the CUDA path: every step replays graphs, and start-up has met every kernel that it needs."""

from dataclasses import replace

import pytest
import torch
from drafting import make_pair
from harness import Harness, random_tokens, request

from radixlm.model_runner.model_runner import ModelRunner
from radixlm.types import LogprobQuery, Sampling
from radixlm.worker import startup
from radixlm.worker.worker import Worker

SMALL = {"max_total_tokens": 256, "context_length": 96, "max_running_requests": 2, "chunked_prefill_size": 80}
ALWAYS = {"disable_adaptive_speculation": True, "speculative_num_steps": 2}
LONG = pytest.mark.skipif(not torch.cuda.is_available(), reason="it takes half a minute in the interpreter")


def interpret(monkeypatch, kernels):
    """Make start-up treat the CPU as a GPU. Its kernels run only for requests, and must have been rehearsed by then."""
    launch, choose_sizes, state = type(kernels.launch), startup.choose_sizes, {"is_started": False}
    run, known = launch.__call__, set()

    def checked(self, kernel, grid, *args, overlap=True, **constants):
        key = kernel.__name__, tuple(getattr(arg, "dtype", type(arg)) for arg in args), tuple(constants.items())
        if self._wanted is not None:
            known.add(key)
            return
        assert key in known, key
        if state["is_started"] and 0 not in grid:
            state[kernel.__name__] = True
            run(self, kernel, grid, *args, **constants)

    monkeypatch.setattr(launch, "__call__", checked)
    monkeypatch.setattr(launch, "prepare", launch.collect)
    monkeypatch.setattr(startup, "choose_kernels", lambda *_: kernels)
    monkeypatch.setattr(startup, "choose_sizes", lambda *args: replace(choose_sizes(*args), graph_sizes=[1, 2]))
    monkeypatch.setattr("radixlm.engine.core.startup._can_overlap", lambda device: True)
    return state


def make_requests(turn, length):
    query = LogprobQuery(num_top=1)
    return [
        request(f"{turn}{i}", random_tokens(i, 3 if i else length), 6 - 2 * i, Sampling(9.0, seed=i), logprobs=query)
        for i in range(2)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "name"),
    [
        ("NGRAM", "shallow"),
        ("STANDALONE", "shallow"),
        ("NEXTN", "deepseek"),
        pytest.param("DFLASH", "llama", marks=LONG),
        pytest.param("assistant", "gemma4", marks=LONG),
        pytest.param("NEXTN", "qwen3.5", marks=LONG),
        pytest.param("EAGLE3", "deep", marks=LONG),
    ],
)
def test_drafts_are_made_and_verified_in_graphs(
    tmp_path, make_triton, graphs_anywhere, monkeypatch, caplog, algorithm, name
):
    folder, drafter = make_pair(tmp_path, algorithm, name)
    length = 66 if algorithm == "NGRAM" else 4  # a block of keys, which a span's rows then read together
    for name in ("MIN_SHARED_TOKENS", "MIN_SAVED_TOKENS"):
        monkeypatch.setattr(f"radixlm.kernels.cuda.attention_schedule.{name}", 64)
    with Harness(folder, device="cpu", dtype="float32", disable_auto_speculation=True, **SMALL) as engine:
        expected = engine.run(*make_requests("plain", length))
    state = {} if torch.cuda.is_available() else interpret(monkeypatch, make_triton(torch.float16))
    forward = Worker.forward

    def forward_in_graphs(self, plan):
        with monkeypatch.context() as patch:
            if plan.drafts and all(len(draft.catch_up) <= 1 for draft in plan.drafts):  # or it is reading a prompt
                patch.delattr(ModelRunner, "__call__")
            return forward(self, plan)

    with Harness(folder, dtype="float16", page_size=16, **SMALL, **ALWAYS, **drafter) as engine:
        state["is_started"] = True
        monkeypatch.setattr(Worker, "forward", forward_in_graphs)
        for turn in range(2 if algorithm == "NGRAM" else 1):  # it quotes the first turn
            replies = engine.run(*make_requests(turn, length))
        assert engine.status().accept_lengths[0] > 1.1
    assert ("shared" in state) == (algorithm == "NGRAM") or torch.cuda.is_available()
    assert "start-up should have done" not in caplog.text
    for reply, alone in zip(replies, expected, strict=True):
        assert reply.token_ids == alone.token_ids
        assert [at.value for at in reply.logprobs] == pytest.approx([at.value for at in alone.logprobs], abs=0.02)
