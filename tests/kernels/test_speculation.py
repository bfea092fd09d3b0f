"""Speculation on the CUDA path: every step replays graphs, and start-up has met every kernel that it needs."""

import contextlib
from dataclasses import replace

import pytest
import torch
from drafting import make_pair
from harness import Harness, random_tokens, request

from radixlm.runner import startup
from radixlm.runner.forward import Forward
from radixlm.speculative import startup as speculation
from radixlm.speculative.verifier import Verifier
from radixlm.types import LogprobQuery, Sampling

SMALL = {"max_total_tokens": 256, "context_length": 48, "max_running_requests": 2, "chunked_prefill_size": 8}
ALWAYS = {"disable_adaptive_speculation": True, "speculative_num_steps": 2}


def stand_in_for_graphs(monkeypatch):
    """A graph that replays by running its kernels again, on the tensors that it was captured with."""
    compute, calls = Forward.compute, []

    def record(*args):
        calls[:] = [args, compute(*args)]
        return calls[1]

    class Graph:
        def capture_begin(self, **options):
            pass

        def capture_end(self):
            self.args, self.hidden = calls

        def replay(self):
            self.hidden.copy_(compute(*self.args))

    monkeypatch.setattr(Forward, "compute", record)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    for name in ("graph_pool_handle", "Stream", "synchronize", "stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: contextlib.nullcontext())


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
            run(self, kernel, grid, *args, **constants)

    stand_in_for_graphs(monkeypatch)
    monkeypatch.setattr(launch, "__call__", checked)
    monkeypatch.setattr(launch, "prepare", launch.collect)
    monkeypatch.setattr(startup, "choose_kernels", lambda *_: kernels)
    monkeypatch.setattr(startup, "choose_sizes", lambda *args: replace(choose_sizes(*args), graph_sizes=[1, 2]))
    monkeypatch.setattr(speculation, "_can_overlap", lambda kernels: True)
    return state


def make_requests(turn):
    query = LogprobQuery(num_top=1)
    return [
        request(f"{turn}{i}", random_tokens(0, 3) * (i + 1), 5 + 2 * i, Sampling(9.0, seed=i), logprobs=query)
        for i in range(2)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "name"), [("NGRAM", "qwen3.5"), ("STANDALONE", "llama"), ("EAGLE3", "deep"), ("NEXTN", "deepseek")]
)
def test_drafts_are_made_and_verified_in_graphs(tmp_path, make_triton, monkeypatch, caplog, algorithm, name):
    folder, drafter = make_pair(tmp_path, algorithm, name)
    with Harness(folder, device="cpu", dtype="float32", **SMALL) as engine:
        expected = engine.run(*make_requests("plain"))
    state = {} if torch.cuda.is_available() else interpret(monkeypatch, make_triton(torch.float16))
    forward = Verifier.forward

    def forward_in_graphs(self, plan):
        with monkeypatch.context() as patch:
            if plan.drafts and all(len(draft.owed) <= 1 for draft in plan.drafts):  # or it is reading a prompt
                patch.delattr(Forward, "__call__")
            return forward(self, plan)

    with Harness(folder, dtype="float16", page_size=16, **SMALL, **ALWAYS, **drafter) as engine:
        state["is_started"] = True
        monkeypatch.setattr(Verifier, "forward", forward_in_graphs)
        for turn in range(2 if algorithm == "NGRAM" else 1):  # it quotes the first turn
            replies = engine.run(*make_requests(turn))
        assert engine.status().accept_lengths[0] > 1.1
    assert "start-up should have done" not in caplog.text
    for reply, alone in zip(replies, expected, strict=True):
        assert reply.token_ids == alone.token_ids
        assert [at.value for at in reply.logprobs] == pytest.approx([at.value for at in alone.logprobs], abs=0.02)
