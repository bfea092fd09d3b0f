"""What the runner does around a CUDA graph. Without a GPU, a stand-in replays by running the kernels again."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from families import list_cases
from harness import request

from radixlm.checkpoint import open_checkpoint
from radixlm.config import ServerArgs
from radixlm.distributed.teams import TeamSummed
from radixlm.kernels.operands import Layout
from radixlm.model_loader.loader import load_weights
from radixlm.model_runner.cuda_graphs import Graphs
from radixlm.model_runner.dp_attention import TeamForward
from radixlm.model_runner.kv_pools import form_groups
from radixlm.model_runner.model_runner import Forward
from radixlm.model_runner.recurrent_states import allocate_states, find_recurrent
from radixlm.model_runner.slot_tables import create_tables
from radixlm.model_runner.warmup import decode_layouts
from radixlm.models.registry import find_family
from radixlm.plan import StateMoves


def make_forward(folder, kernels):
    args = ServerArgs(model_path=str(folder))
    config = open_checkpoint(args).config
    family = find_family(config)
    model, tables = family.build(config), create_tables(4, 64, 1, 16, kernels.device)
    load_weights(model, family.find_names(config), kernels, args)
    forward = Forward(model, kernels, tables, form_groups(model), model.rope.frequencies(64, kernels.device))
    forward.allocate_pools([16], 16)
    forward.states = dict(zip(find_recurrent(model), allocate_states(model, 6, kernels.device), strict=True))
    return forward


def test_short_spans_replay_a_graph(tiny_llama, make_triton, graphs_anywhere, monkeypatch):
    forward = make_forward(tiny_llama, make_triton(torch.float32))
    tables = forward.tables
    tables.tokens.random_(256)
    tables.num_tokens[:], tables.pages[0] = 20, torch.arange(16).view(4, 4)
    graphs = Graphs(forward, decode_layouts([4], 1))
    forward(Layout(*np.array([[2], [0], [15], [0]], np.int32), [], None))
    step = Layout(*np.array([[0, 2], [0, 15], [1, 2], [0, 1]], np.int32), [], np.array([2, 0], np.int32))

    with monkeypatch.context() as patch:
        patch.delattr(Forward, "__call__")
        replayed = graphs(step)
    torch.testing.assert_close(replayed, forward(step), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_graph_restores_advances_and_saves_recurrent_states(tmp_path, make_triton, graphs_anywhere, monkeypatch):
    list_cases()["qwen3.5-text"](tmp_path)
    forward = make_forward(tmp_path, make_triton(torch.float32))
    tables = forward.tables
    tables.tokens[:], tables.num_tokens[:], tables.pages[0] = torch.arange(65), 20, torch.arange(4)
    graphs = Graphs(forward, decode_layouts([4], 1))

    def span(slot, start, length, restores, saves):
        columns = np.array([[slot], [start], [length], [0]], np.int32)
        return Layout(*columns, [], None, state_moves=StateMoves(restores, saves))

    expected = forward(span(0, 0, 6, {}, {0: [(2, 4)]}))
    monkeypatch.delattr(Forward, "__call__")
    steps = [span(1, 2, 3, {1: 4}, {1: [(4, 5)]}), span(1, 5, 1, {}, {}), span(2, 4, 1, {2: 5}, {})]
    replayed = torch.cat([graphs(step).clone() for step in steps])
    torch.testing.assert_close(replayed, expected[[2, 3, 4, 5, 4]], atol=1e-4, rtol=0)


def lay_out(*spans):
    slots, starts, lengths = np.array(spans, np.int32).T.copy()
    return Layout(slots, starts, lengths, lengths.cumsum(dtype=np.int32) - lengths, [], None)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["deepseek-v2-lite-biased", "llama-biased-tied"])
def test_one_graph_serves_whichever_rows_are_the_teams(case, tmp_path, make_triton, graphs_anywhere, monkeypatch):
    """Data-parallel attention. One team runs alone, so only its own rows come out right."""
    list_cases()[case](tmp_path)
    whole = make_forward(tmp_path, make_triton(torch.float32))
    tables = whole.tables
    tables.tokens[:], tables.num_tokens[:] = torch.arange(4 * 65).view(4, 65) % 256, 20
    tables.pages[0] = torch.arange(16).view(4, 4)
    expected = whole(lay_out((1, 0, 3), (3, 0, 1)))

    summed = []
    for block in whole.model.blocks:
        block.mixer = TeamSummed(block.mixer, SimpleNamespace(add_up=lambda y: summed.append(len(y))))
    forward = TeamForward(whole.model, whole.kernels, tables, whole.groups, whole.rope, team=1)
    forward.allocate_pools([16], 16)
    graphs = Graphs(forward, decode_layouts([4], 1))
    for slot in range(4):
        forward.admit(slot, request(slot, [0], replica=slot % 2))
    for pool in forward.pools[0]:
        pool.fill_(torch.nan)

    monkeypatch.delattr(Forward, "__call__")
    assert graphs(lay_out((0, 0, 2), (2, 0, 1))).isfinite().all()
    assert all(pool.isnan().all() for pool in forward.pools[0])
    first = graphs(lay_out((0, 2, 1), (1, 0, 2)))[1:].clone()
    second = graphs(lay_out((1, 2, 1), (2, 1, 1), (3, 0, 1), (0, 3, 1)))[[0, 2]]
    torch.testing.assert_close(torch.cat([first, second]), expected, atol=1e-4, rtol=0)

    graphs._graphs.clear()  # a rank without the graph must still add up as many rows as those that have it
    summed.clear()
    torch.testing.assert_close(graphs(lay_out((1, 0, 3))), expected[:3], atol=1e-4, rtol=0)
    assert summed == [4, 4]
