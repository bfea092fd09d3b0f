"""The Triton kernels that Gated DeltaNet and Mamba-2 share: chunks for long spans, and pending tokens in decoding."""

import pytest
import torch
from machine_code import compile_safely

from radixlm.kernels import Kernels
from radixlm.kernels.gated_delta import DeltaHeads, DeltaWeights, GatedDeltaOps
from radixlm.kernels.mamba import MambaHeads, MambaOps, MambaWeights
from radixlm.kernels.operands import KVView, Layout, Norm
from radixlm.model_runner.recurrent_states import schedule_states
from radixlm.plan import StateMoves

HAS_GPU = torch.cuda.is_available()
SMALL = [DeltaHeads(1, 2, 48, 32, 4), MambaHeads(4, 2, 16, 48)]
PUBLISHED = [DeltaHeads(16, 32, 128, 128, 4), MambaHeads(64, 8, 64, 128), DeltaHeads(16, 48, 128, 128, 4)]
PUBLISHED += [MambaHeads(128, 8, 80, 128), MambaHeads(32, 1, 64, 256)]
HEADS = SMALL + PUBLISHED if HAS_GPU else SMALL


class Layer:
    def __init__(self, kernels, heads):
        self.kernels, self.heads, device = kernels, heads, kernels.device
        torch.manual_seed(0)
        taps, bias = (0.4 * torch.randn(*n, heads.num_channels).to(device) for n in ([4], []))
        gains, count = 1 + 0.2 * torch.randn(heads.num_outputs).to(device), heads.input_sizes[-1]
        rates, biases, skips = (torch.linspace(*ends, count).to(device) for ends in ((2, -2), (-8, 1), (-1, 1)))
        if isinstance(heads, DeltaHeads):
            self.ops, norm = kernels.ops(GatedDeltaOps), Norm(gains[: heads.value_dim], 1e-6)
            self.weights, size = [DeltaWeights(2 * taps, rates.exp(), biases, norm)], self.ops.count_state_floats(heads)
        else:
            self.ops, norm = kernels.ops(MambaOps), Norm(gains.view(heads.num_groups, -1), 1e-5)
            self.weights = [MambaWeights(taps, bias, rates, biases, skips), norm]
            size = self.ops.count_state_floats(heads, len(taps))
        self.pool = torch.full((7, size), torch.nan, device=device)

    def __call__(self, x, spans, restores=None, saves=None, widths=None):
        """Spans are (slot, start, length). States 3 to 6 are snapshots."""
        slots, starts, lengths = torch.tensor(spans, dtype=torch.int32).numpy().T
        moves, device = StateMoves(restores or {}, saves or {}), self.kernels.device
        layout = Layout(slots, starts, lengths, lengths.cumsum() - lengths, [], None, state_moves=moves)
        work = {name: torch.tensor(array, device=device) for name, array in schedule_states(layout).items()}
        x, rest = x.to(device, self.kernels.dtype), (self.heads, *self.weights, KVView(self.pool, None, work))
        if widths:
            return self.ops.mix_pieces([piece.contiguous() for piece in x.split(widths, dim=1)], *rest)
        return self.ops.mix(x, *rest)


def make_layers(kernels, heads):
    return Layer(kernels, heads), Layer(Kernels(kernels.device, torch.float32), heads)


def make_rows(heads, spans):
    return torch.randn(sum(length for *_, length in spans), sum(heads.input_sizes)).half()


def list_errors(layers, *step):
    got, expected = (layer(*step) for layer in layers)
    return (got - expected).norm(dim=1) / expected.norm(dim=1)


# Snapshots come within the convolution's reach of a span's start, inside a chunk, and at a span's end.
CHUNKED_STEPS = [
    ([(0, 0, 33), (1, 0, 140), (2, 0, 3)], {}, {1: [(2, 3), (70, 4), (140, 5)]}),
    ([(0, 2, 32), (1, 70, 1), (2, 140, 1)], {0: 3, 1: 4, 2: 5}, {}),
    ([(0, 34, 1), (1, 71, 1), (2, 141, 1)], {}, {}),
    ([(0, 35, 1), (1, 72, 600 if HAS_GPU else 64), (2, 142, 1)], {}, {1: [(80, 6)]}),
    ([(0, 80, 1), (1, 9000, 1)], {0: 6}, {}),
]


@pytest.mark.parametrize(
    ("heads", "keys"),
    [
        *((heads, "random") for heads in HEADS),
        pytest.param(PUBLISHED[0] if HAS_GPU else SMALL[0], "alike", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_long_spans_match_the_reference(make_triton, heads, keys):
    """Keys that are alike, and written at full strength, make the delta rule's triangular system hardest to solve.

    Each update then undoes the one before it, so an output carries the rounding errors of all the chunk's updates.
    """
    layers = make_layers(make_triton(torch.float16), heads)
    for index, (spans, *moves) in enumerate(CHUNKED_STEPS):
        x, num_bad = make_rows(heads, spans), 0 if index else 33
        if isinstance(heads, DeltaHeads):
            x[40:50, -1] = 2000  # the last head's decays round to zero
        if keys == "alike":
            _, k, _, _, strengths, _ = x.split(heads.input_sizes, dim=1)
            k[:], strengths[:] = k[0] + 0.02 * k, 8
        x[:num_bad] = torch.nan  # one request's must not reach another
        assert list_errors(layers, x, spans, *moves)[num_bad:].max() < (4e-3 if keys == "random" else 2e-2)


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_decoding_seldom_writes_a_state_whole_and_a_copy_of_it_goes_on_alike(make_triton, heads):
    tuned, _ = layers = make_layers(make_triton(torch.float32), heads)
    num_whole_writes = 0
    for position in range(13):
        spans, before = [(int(position > 4), position, 1)], tuned.pool.view(torch.int32).clone()
        x = make_rows(heads, spans)
        x[:, -1] += 2000 * (position == 2)
        assert list_errors(layers, x, spans).max() < 1e-4
        num_whole_writes += int((tuned.pool.view(torch.int32) != before).sum() > before.shape[1] / 4)
        if position == 4:  # as the host tier, disaggregation and a rejected draft move it
            for layer in layers:
                layer.pool[1] = layer.pool[0]
    assert num_whole_writes == 2
    for spans, *moves in ([(1, 13, 2), (0, 5, 1)], {}, {0: [(6, 3)]}), ([(2, 6, 1), (1, 15, 1)], {2: 3}, {}):
        assert list_errors(layers, make_rows(heads, spans), spans, *moves).max() < 1e-4


def test_the_inputs_of_the_delta_rule_may_come_in_pieces(make_triton):
    heads, spans = PUBLISHED[0] if HAS_GPU else SMALL[0], [(0, 0, 2), (1, 0, 33)]
    layer, x = Layer(make_triton(torch.float16), heads), make_rows(heads, spans)
    for last in 2 * heads.num_values, heads.num_values:  # only the first is read in place
        torch.testing.assert_close(layer(x, spans, widths=[x.shape[1] - last, last]), layer(x, spans))


def test_a_changed_layout_changes_the_key_of_tritons_cache(monkeypatch):
    pytest.importorskip("triton")
    from radixlm.kernels.cuda import recurrent_geometry

    shape = recurrent_geometry.Geometry(True, 1, 2, 48, 32, 32, 4, 2, True)
    before = str(shape)
    monkeypatch.setattr(recurrent_geometry, "LINE", 64)
    assert str(shape) != before


def compile_for(capability, shared_kib, dtype, all_heads):
    from radixlm.kernels.cuda import CudaKernels
    from radixlm.kernels.cuda.launcher import Gpu, Launcher

    launcher = Launcher(Gpu(capability, 100, shared_kib << 10), torch.device("meta"))
    kernels, spans = CudaKernels(torch.device("meta"), dtype, launcher), [(0, 0, 200)]
    wanted = launcher.collect(lambda: [Layer(kernels, heads)(make_rows(heads, spans), spans) for heads in all_heads])
    assert any(key.name == "scan_chunks" for key in wanted) == (capability >= 80 and dtype.itemsize == 2)
    for key, kernel in wanted.items():
        compile_safely(launcher, key, kernel)


@pytest.mark.slow
def test_triton_compiles_for_every_gpu(run_as_script):
    run_as_script()


if __name__ == "__main__":
    compile_for(90, 227, torch.bfloat16, PUBLISHED[:2] + PUBLISHED[-1:])
    compile_for(89, 99, torch.float16, PUBLISHED[:2] + PUBLISHED[-1:])
    compile_for(100, 227, torch.bfloat16, PUBLISHED[:2])
    compile_for(120, 99, torch.bfloat16, PUBLISHED[:2])
    compile_for(75, 64, torch.float16, PUBLISHED[:2])
