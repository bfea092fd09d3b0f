"""The tuned convolution and selective scan against the PyTorch reference, through a few steps of several sequences."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from radixlm.kernels import Kernels
from radixlm.kernels.mamba import MambaHeads, MambaOps, MambaWeights
from radixlm.kernels.operands import KVView, Layout
from radixlm.model_runner.cuda_graphs import as_single_rows
from radixlm.model_runner.recurrent_states import schedule_states
from radixlm.plan import StateMoves

CPU, HAS_GPU = torch.device("cpu"), torch.cuda.is_available()
# Heads and taps. A short convolution has a number of channels in place of heads.
SMALL = {"mamba": (MambaHeads(4, 2, 16, 48), 4), "short_conv": (300, 3), "one_tap": (24, 1)}
PUBLISHED = {"nemotron_3": (MambaHeads(64, 8, 64, 128), 4), "nemotron_2": (MambaHeads(128, 8, 80, 128), 4)}
PUBLISHED |= {"nemotron_h": (MambaHeads(32, 1, 64, 256), 4), "lfm2": (2048, 3)}
LAYERS = SMALL | PUBLISHED
LONG = 150 if HAS_GPU else 37
# Spans as (slot, start, length); restores; saves; the rows of the graph that the step runs in. States 3 to 6 are
# snapshots. Every state that is written is read later, some by spans shorter than the convolution.
STEPS = [
    ([(1, 0, LONG), (0, 0, 1)], {}, {1: [(2, 3), (LONG, 4)]}, None),
    ([(0, 1, 1), (1, LONG, 2), (2, 2, 4)], {2: 3}, {0: [(2, 5)], 1: [(LONG + 1, 6)]}, 12),
    ([(2, 6, 1), (0, 2, 1), (1, LONG + 2, 1)], {}, {}, 4),
    ([(0, LONG, 1), (1, 2, 2), (2, LONG + 1, 1)], {0: 4, 1: 5, 2: 6}, {}, None),
    ([(0, LONG + 1, 1), (1, 4, 1)], {}, {}, None),
]


class Layer:
    def __init__(self, kernels, name):
        heads, num_taps = LAYERS[name]
        self.ops, self.heads = kernels.ops(MambaOps), heads if isinstance(heads, MambaHeads) else None
        num_channels = heads.num_channels if self.heads else heads
        self.width = sum(heads.input_sizes) if self.heads else 3 * num_channels
        num_floats = self.ops.count_state_floats(heads, num_taps) if self.heads else (num_taps - 1) * num_channels
        self.pool = torch.full((7, num_floats), torch.nan, device=kernels.device)
        torch.manual_seed(0)
        self.taps, self.bias = (0.4 * torch.randn(*n, num_channels).to(kernels.device) for n in ([num_taps], []))
        ranges = [(2, -2), (-8, 1), (-1, 1)] if self.heads else []
        self.weights = [torch.linspace(*ends, heads.count).to(kernels.device) for ends in ranges]

    def compute(self, x, work):
        states = KVView(self.pool, None, work)
        if self.heads:
            return self.ops.mix(x, self.heads, MambaWeights(self.taps, self.bias, *self.weights), None, states)
        return self.ops.convolve(x, self.taps, None, states)

    def __call__(self, x, spans, restores=None, saves=None, num_padded_rows=None):
        slots, starts, lengths = np.array(spans, np.int32).T
        moves = StateMoves(restores or {}, saves or {})
        layout = Layout(slots, starts, lengths, lengths.cumsum() - lengths, [], None, state_moves=moves)
        if num_padded_rows:
            layout = replace(as_single_rows(layout), num_padded_rows=num_padded_rows)
            x = torch.cat([x, x.new_full((num_padded_rows - len(x), x.shape[1]), torch.nan)])
        work = {name: torch.tensor(array, device=self.pool.device) for name, array in schedule_states(layout).items()}
        out = self.compute(x.to(self.pool.device), work)
        assert not out[lengths.sum() :].any()
        return out[: lengths.sum()].float().cpu()


def compare_with_reference(kernels, name, dtype, tolerance):
    tuned, reference = Layer(kernels, name), Layer(Kernels(kernels.device, torch.float32), name)
    for spans, restores, saves, padded in STEPS:
        x = torch.randn(sum(length for *_, length in spans), tuned.width).to(dtype)
        got = tuned(x, spans, restores, saves, padded if kernels.can_capture else None)
        expected = reference(x.float(), spans, restores, saves)
        assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


@pytest.mark.parametrize("name", LAYERS if HAS_GPU else SMALL)
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 2e-5), pytest.param(torch.float16, 3e-3, marks=pytest.mark.slow), (torch.bfloat16, 1e-2)],
)
def test_triton_matches_the_reference(make_triton, name, dtype, tolerance):
    compare_with_reference(make_triton(dtype), name, dtype, tolerance)


@pytest.mark.parametrize("name", [*SMALL, "nemotron_3"])
def test_the_cpu_matches_the_reference(name):
    from radixlm.kernels.cpu import CpuKernels

    compare_with_reference(CpuKernels(torch.float32, num_threads=3), name, torch.float32, 2e-5)


@pytest.mark.parametrize("name", ["mamba", "short_conv"])
def test_no_bit_on_the_cpu_depends_on_chunks_snapshots_batch_or_threads(name):
    from radixlm.kernels.cpu import CpuKernels

    alone, several = (Layer(CpuKernels(torch.float32, num_threads=count), name) for count in (1, 3))
    x, several.pool = torch.randn(20, alone.width), alone.pool
    whole = alone(x, [(0, 0, 20)], saves={0: [(9, 3)]})
    first = several(torch.cat([x[9:10], x[:2]]), [(2, 9, 1), (1, 0, 2)], {2: 3})
    second = several(torch.cat([x[2:9], x[10:]]), [(1, 2, 7), (2, 10, 10)])
    assert torch.equal(torch.cat([first[1:], second[:7], first[:1], second[7:]]), whole)
