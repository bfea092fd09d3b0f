"""What the runner does around a CUDA graph. Without a GPU, a stand-in replays by running the kernels again."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from drafting import INDEXER, LATENT
from families import list_cases
from harness import request
from tiny import make_checkpoint

from radixlm.checkpoint import open_checkpoint
from radixlm.config import ServerArgs
from radixlm.distributed.dp_attention import DataParallelMixer
from radixlm.kernels import Kernels
from radixlm.kernels.operands import Layout
from radixlm.layers.double_sparsity import DoubleSparsity
from radixlm.model_loader.loader import load_weights
from radixlm.model_runner.cuda_graphs import CudaGraphs
from radixlm.model_runner.dummy_batches import decode_layouts
from radixlm.model_runner.kv_pools import group_layers
from radixlm.model_runner.model_runner import ModelRunner
from radixlm.model_runner.recurrent_states import allocate_states
from radixlm.model_runner.slot_tables import create_tables
from radixlm.models.registry import find_family
from radixlm.plan import Admission, StateMoves

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter takes too long")


def make_runner(folder, kernels, sparsity=None):
    args = ServerArgs(model_path=str(folder))
    config = open_checkpoint(args).config
    family = find_family(config)
    model = family.build(config)
    for block in model.blocks if sparsity else ():
        block.mixer.sparsity = sparsity
    tables = create_tables(4, 64, num_groups := len(group_layers(model)), 16, kernels.device)
    load_weights(model, family.find_names(config), kernels, args)
    runner = ModelRunner(model, kernels, tables, 64, states=allocate_states(model, kernels, 6))
    runner.allocate_pools([16] * num_groups, 16)
    return runner


def test_short_spans_replay_a_graph(tiny_llama, make_triton, graphs_anywhere, monkeypatch):
    runner = make_runner(tiny_llama, make_triton(torch.float32))
    tables = runner.tables
    tables.tokens.random_(256)
    tables.num_tokens[:], tables.pages[0] = 20, torch.arange(16).view(4, 4)
    graphs = CudaGraphs(runner, decode_layouts([4], 1))
    runner(Layout(*np.array([[2], [0], [15], [0]], np.int32), [], None))
    step = Layout(*np.array([[0, 2], [0, 15], [1, 2], [0, 1]], np.int32), [], np.array([2, 0], np.int32))

    with monkeypatch.context() as patch:
        patch.delattr(ModelRunner, "__call__")
        replayed = graphs(step)
    torch.testing.assert_close(replayed, runner(step), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_graph_restores_advances_and_saves_recurrent_states(tmp_path, make_triton, graphs_anywhere, monkeypatch):
    list_cases()["qwen3.5-text"](tmp_path)
    runner = make_runner(tmp_path, make_triton(torch.float32))
    tables = runner.tables
    tables.tokens[:], tables.num_tokens[:], tables.pages[0] = torch.arange(65), 20, torch.arange(4)
    graphs = CudaGraphs(runner, decode_layouts([4], 1))

    def span(slot, start, length, restores, saves):
        columns = np.array([[slot], [start], [length], [0]], np.int32)
        return Layout(*columns, [], None, state_moves=StateMoves(restores, saves))

    expected = runner(span(0, 0, 6, {}, {0: [(2, 4)]}))
    monkeypatch.delattr(ModelRunner, "__call__")
    steps = [span(1, 2, 3, {1: 4}, {1: [(4, 5)]}), span(1, 5, 1, {}, {}), span(2, 4, 1, {2: 5}, {})]
    replayed = torch.cat([graphs(step).clone() for step in steps])
    torch.testing.assert_close(replayed, expected[[2, 3, 4, 5, 4]], atol=1e-4, rtol=0)


def lay_out(*spans):
    slots, starts, lengths = np.array(spans, np.int32).T.copy()
    return Layout(slots, starts, lengths, lengths.cumsum(dtype=np.int32) - lengths, [], None)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["deepseek-v2-lite-biased", "llama-biased-tied"])
def test_one_graph_serves_whichever_rows_are_its_own(case, tmp_path, make_triton, graphs_anywhere, monkeypatch):
    """Data-parallel attention. One rank runs alone, so only its own rows come out right."""
    list_cases()[case](tmp_path)
    whole = make_runner(tmp_path, make_triton(torch.float32))
    tables = whole.tables
    tables.tokens[:], tables.num_tokens[:] = torch.arange(4 * 65).view(4, 65) % 256, 20
    tables.pages[0] = torch.arange(16).view(4, 4)
    expected = whole(lay_out((1, 0, 3), (3, 0, 1)))

    summed = []
    for block in whole.model.blocks:
        block.mixer = DataParallelMixer(block.mixer, SimpleNamespace(all_reduce=lambda y: summed.append(len(y))))
    runner = ModelRunner(whole.model, whole.kernels, tables, 64, dp_rank=1)
    runner.allocate_pools([16], 16)
    graphs = CudaGraphs(runner, decode_layouts([4], 1))
    for slot in range(4):
        runner.admit(Admission(slot, request(slot, [0]), None, slot % 2))
    for pool in runner.pools[0]:
        pool.fill_(torch.nan)

    monkeypatch.delattr(ModelRunner, "__call__")
    assert graphs(lay_out((0, 0, 2), (2, 0, 1))).isfinite().all()
    assert all(pool.isnan().all() for pool in runner.pools[0])
    first = graphs(lay_out((0, 2, 1), (1, 0, 2)))[1:].clone()
    second = graphs(lay_out((1, 2, 1), (2, 1, 1), (3, 0, 1), (0, 3, 1)))[[0, 2]]
    torch.testing.assert_close(torch.cat([first, second]), expected, atol=1e-4, rtol=0)

    graphs._graphs.clear()  # a rank without the graph must still add up as many rows as those that have it
    summed.clear()
    torch.testing.assert_close(graphs(lay_out((1, 0, 3))), expected[:3], atol=1e-4, rtol=0)
    assert summed == [4, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "gemma4-e",
        "gemma4-experts",
        "llama4-scout",
        *(pytest.param(name, marks=NEEDS_GPU) for name in ("qwen4-exp", "glm-5", "deepseek-v4")),
    ],
)
def test_a_graph_gives_what_the_reference_kernels_do(case, tmp_path, make_triton, graphs_anywhere):
    list_cases()[case](tmp_path)
    tuned, results = make_triton(torch.float32), []
    for kernels in tuned, Kernels(tuned.device, torch.float32):
        runner = make_runner(tmp_path, kernels)
        tables = runner.tables
        tables.tokens[:], tables.num_tokens[:], tables.pages[:] = torch.arange(65), 20, torch.arange(4)
        execute = CudaGraphs(runner, decode_layouts([4], 1)) if kernels is tuned else runner
        runner(replace(lay_out((0, 0, 13)), output_rows=np.array([12], np.int32)))
        results.append(execute(lay_out((0, 13, 3))))
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "deepseek_v32"])
def test_a_graph_serves_sparse_attention(family, tmp_path, make_triton, graphs_anywhere):
    """Llama has double sparsity, so its graph has rows of a prompt, of an output and of padding."""
    shape = {} if family == "llama" else LATENT | INDEXER | {"index_topk": 2}
    make_checkpoint(tmp_path, family, **shape, num_hidden_layers=1)
    sparsity = DoubleSparsity(torch.tensor([[0, 5], [3, 1]]).int(), 2, 0) if family == "llama" else None
    tuned, results = make_triton(torch.float32), []
    for kernels in tuned, Kernels(tuned.device, torch.float32):
        runner = make_runner(tmp_path, kernels, sparsity)
        tables = runner.tables
        tables.tokens[:], tables.num_tokens[:], tables.pages[:] = torch.arange(65), 20, torch.arange(16).view(4, 4)
        execute = CudaGraphs(runner, decode_layouts([4], 1)) if kernels is tuned else runner
        for slot in 1, 2:
            runner.admit(Admission(slot, request(slot, [0] * 4), None))
        runner(lay_out((1, 0, 3)))
        results.append(execute(lay_out((1, 3, 2), (2, 0, 1))))
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)
