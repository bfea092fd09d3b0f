"""The tuned kernels on a rank's pieces. With a GPU, two ranks share it."""

import pytest
import torch
from harness import ALL_LOGPROBS, Harness, random_tokens, request
from ranks import other_ranks
from tiny import load_oracle, make_checkpoint, oracle_logprobs
from torch import distributed

from radixlm.distributed.heartbeat import Heartbeat
from radixlm.distributed.process_group import Communicator
from radixlm.distributed.rendezvous import Rendezvous

HAS_GPU = torch.cuda.is_available()
# A dense layer, then experts. Every row takes them all, so that rounding breaks no tie. The KV head is replicated.
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_key_value_heads": 1, "vocab_size": 512}
SHAPE |= {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128, "mlp_only_layers": [0]}


@pytest.mark.slow
def test_two_ranks_on_one_device_match_transformers(tmp_path):
    oracle = load_oracle(make_checkpoint(tmp_path, "qwen3_moe", dtype=torch.float16, initializer_range=0.05, **SHAPE))
    options = {"tp_size": 2, "ep_size": 2, "device": "cuda:0" if HAS_GPU else "cpu", "dtype": "float16"}
    options |= {"max_total_tokens": 256, "max_running_requests": 2, "chunked_prefill_size": 14, "context_length": 64}
    prompts = [random_tokens(seed, count, 512) for seed, count in enumerate((37, 5))]
    with other_ranks(tmp_path, **options) as settings, Harness(tmp_path, **settings) as engine:
        replies = engine.run(*(request(i, prompt, 6, logprobs=ALL_LOGPROBS) for i, prompt in enumerate(prompts)))
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = prompt + reply.token_ids
        expected = oracle_logprobs(oracle, tokens)[torch.arange(len(tokens) - 1), tokens[1:]].tolist()
        assert [entry.value for entry in reply.prompt_logprobs + reply.logprobs] == pytest.approx(expected, abs=0.03)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_nccl_collectives_replay_in_a_graph(monkeypatch):
    """With the one rank that a card allows, which checks the calls and not the links."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    backend = Rendezvous(distributed.HashStore(), "127.0.0.1").open_nccl("alone", 0, 1)
    circle, x = Communicator(backend, Heartbeat(0, 10, print), is_nccl=True), torch.ones(4, 8, device="cuda")
    circle.all_reduce(x)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        y = 2 * x
        circle.all_reduce(y)
        circle.broadcast(y)
        (gathered,) = circle.gather(y)
    x.fill_(3)
    graph.replay()
    assert gathered.eq(6).all()
    del graph
    backend.abort()
