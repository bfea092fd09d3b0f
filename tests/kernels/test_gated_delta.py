"""The tuned kernels of the gated delta rule against the PyTorch reference, through a few steps of several sequences."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from radixlm.kernels import Kernels
from radixlm.kernels.gated_delta import DeltaHeads, DeltaWeights, GatedDeltaOps
from radixlm.kernels.operands import KVView, Layout, Norm
from radixlm.model_runner.cuda_graphs import as_single_rows
from radixlm.model_runner.recurrent_states import schedule_states
from radixlm.plan import StateMoves

CPU, HAS_GPU = torch.device("cpu"), torch.cuda.is_available()
ODD = DeltaHeads(num_keys=1, num_values=2, key_dim=48, value_dim=32, num_taps=4)
SIGMOID = DeltaHeads(1, 3, 16, 16, 2, gate="sigmoid")
PUBLISHED = [DeltaHeads(16, num_values, 128, 128, 4) for num_values in (16, 32, 48)]
LONG = 30 if HAS_GPU else 6  # too few rows for chunks, which round more
# Spans as (slot, start, length); restores; saves; the rows of the graph that the step runs in. States 3 to 6 are
# snapshots. Every state that is written is read later, some by spans shorter than the convolution.
STEPS = [
    ([(1, 0, LONG), (0, 0, 1)], {}, {1: [(2, 3), (LONG, 4)]}, None),
    ([(0, 1, 1), (1, LONG, 2), (2, 2, 3)], {2: 3}, {0: [(2, 5)], 1: [(LONG + 1, 6)]}, 8),
    ([(2, 5, 1), (0, 2, 1), (1, LONG + 2, 1)], {}, {}, 4),
    ([(0, LONG, 1), (1, 2, 2), (2, LONG + 1, 1)], {0: 4, 1: 5, 2: 6}, {}, None),
]


def make_weights(heads, device):
    torch.manual_seed(0)
    taps, biases = torch.randn(heads.num_taps, heads.num_channels), torch.linspace(-8, 1, heads.num_values)
    rates, gain = torch.linspace(8, 0.2, heads.num_values), 1 + 0.2 * torch.randn(heads.value_dim)
    return DeltaWeights(taps.to(device), rates.to(device), biases.to(device), Norm(gain.to(device), 1e-6))


def make_rows(heads, count):
    return torch.randn(count, sum(heads.input_sizes))


def mix(kernels, x, heads, weights, pool, spans, restores=None, saves=None, num_padded_rows=None):
    slots, starts, lengths = np.array(spans, np.int32).T
    moves = StateMoves(restores or {}, saves or {})
    layout = Layout(slots, starts, lengths, lengths.cumsum() - lengths, [], None, state_moves=moves)
    if num_padded_rows:
        layout = replace(as_single_rows(layout), num_padded_rows=num_padded_rows)
        x = torch.cat([x, x.new_full((num_padded_rows - len(x), x.shape[1]), torch.nan)])
    work = {name: torch.tensor(array, device=pool.device) for name, array in schedule_states(layout).items()}
    out = kernels.ops(GatedDeltaOps).mix(x.to(pool.device), heads, weights, KVView(pool, None, work))
    assert not out[lengths.sum() :].any()
    return out[: lengths.sum()].cpu()


def compare_with_reference(kernels, heads, dtype, tolerance):
    weights, reference_weights = make_weights(heads, kernels.device), make_weights(heads, CPU)
    reference, reference_pool = Kernels(CPU, torch.float32), torch.full((7, heads.num_state_floats), torch.nan)
    pool = torch.full((7, kernels.ops(GatedDeltaOps).count_state_floats(heads)), torch.nan, device=kernels.device)
    for spans, restores, saves, padded in STEPS:
        x = make_rows(heads, sum(length for *_, length in spans)).to(dtype)
        got = mix(kernels, x, heads, weights, pool, spans, restores, saves, padded if kernels.can_capture else None)
        expected = mix(reference, x.float(), heads, reference_weights, reference_pool, spans, restores, saves)
        torch.testing.assert_close(got.float(), expected, atol=tolerance, rtol=tolerance)

    x, gates = torch.randn(2, 3, 1100).to(dtype)
    got = x.to(kernels.device, copy=True)
    kernels.ops(GatedDeltaOps).gate(got, gates.to(kernels.device, copy=True))
    torch.testing.assert_close(got.cpu().float(), x.float() * gates.float().sigmoid(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("heads", [ODD, *PUBLISHED] if HAS_GPU else [ODD], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float16, 2e-3), (torch.bfloat16, 1e-2)])
def test_triton_matches_the_reference(make_triton, heads, dtype, tolerance):
    compare_with_reference(make_triton(dtype), heads, dtype, tolerance)


@pytest.mark.slow
def test_triton_gates_with_a_sigmoid(make_triton):
    compare_with_reference(make_triton(torch.float32), SIGMOID, torch.float32, 2e-4)


@pytest.mark.parametrize("heads", [ODD, SIGMOID, DeltaHeads(2, 6, 16, 48, 2), PUBLISHED[1]], ids=str)
def test_the_cpu_matches_the_reference(heads):
    from radixlm.kernels.cpu import CpuKernels

    compare_with_reference(CpuKernels(torch.float32, num_threads=3), heads, torch.float32, 2e-4)


def test_no_bit_on_the_cpu_depends_on_chunks_snapshots_batch_or_threads():
    from radixlm.kernels.cpu import CpuKernels

    alone, team = (CpuKernels(torch.float32, num_threads=count) for count in (1, 3))
    weights, x, pool = make_weights(ODD, CPU), make_rows(ODD, 20), torch.empty(4, ODD.num_state_floats)
    whole = mix(alone, x, ODD, weights, pool, [(0, 0, 20)], saves={0: [(9, 3)]})
    first = mix(team, torch.cat([x[9:10], x[:2]]), ODD, weights, pool, [(2, 9, 1), (1, 0, 2)], {2: 3})
    second = mix(team, torch.cat([x[2:9], x[10:]]), ODD, weights, pool, [(1, 2, 7), (2, 10, 10)])
    assert torch.equal(torch.cat([first[1:], second[:7], first[:1], second[7:]]), whole)
