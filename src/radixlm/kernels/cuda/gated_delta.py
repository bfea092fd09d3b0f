"""`GatedDeltaOps` for CUDA. The delta rule's kernels, which Mamba-2 shares, are launched by `recurrent.py`."""

import triton
import triton.language as tl
from torch import Tensor

from radixlm.kernels.cuda import recurrent
from radixlm.kernels.cuda.common import ceil_div, release_next, wait_for_inputs
from radixlm.kernels.cuda.recurrent_geometry import Geometry
from radixlm.kernels.cuda.tiling import choose_carveout
from radixlm.kernels.gated_delta import DeltaHeads, DeltaWeights, GatedDeltaOps
from radixlm.kernels.operands import KVView


@triton.jit
def gate_outputs(x, gates, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    release_next(OVERLAP)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    wait_for_inputs(OVERLAP)
    y = tl.load(x + at, inside, other=0.0).to(tl.float32)
    tl.store(x + at, y * tl.sigmoid(tl.load(gates + at, inside, other=0.0).to(tl.float32)), inside)


class CudaGatedDeltaOps(GatedDeltaOps):
    def count_state_floats(self, heads: DeltaHeads) -> int:
        return self._describe(heads).num_state_floats

    def mix(self, x: Tensor, heads: DeltaHeads, weights: DeltaWeights, states: KVView) -> Tensor:
        return self._mix(x, x, heads, weights, states)

    def mix_pieces(self, pieces: list[Tensor], heads: DeltaHeads, weights: DeltaWeights, states: KVView) -> Tensor:
        if len(pieces) == 2 and pieces[1].shape[1] == 2 * heads.num_values:  # as in Qwen's FP8 files
            return self._mix(pieces[0], pieces[1], heads, weights, states)
        return super().mix_pieces(pieces, heads, weights, states)

    def _describe(self, heads: DeltaHeads, *, has_own_scalars: bool = False) -> Geometry:
        kernels, sizes = self.kernels, (heads.num_keys, heads.num_values, heads.key_dim, heads.value_dim)
        tile, defers = recurrent.choose_tile(kernels, heads.value_dim), not kernels.is_batch_invariant
        return Geometry(True, *sizes, tile, heads.num_taps, kernels.dtype.itemsize, defers, heads.gate, has_own_scalars)

    def _mix(self, x: Tensor, scalars: Tensor, heads: DeltaHeads, weights: DeltaWeights, states: KVView) -> Tensor:
        given = recurrent.RecurrentWeights(weights.taps, None, weights.rates, weights.step_biases, weights.norm.weight)
        shape = self._describe(heads, has_own_scalars=scalars is not x)
        return recurrent.mix(self.kernels, x, scalars, shape, given, weights.norm, states)

    def gate(self, x: Tensor, gates: Tensor) -> None:
        num_rows, width = x.shape
        grid = (num_rows, ceil_div(width, 1024))
        self.kernels.launch(gate_outputs, grid, x, gates, WIDTH=width, BLOCK=1024, carveout=choose_carveout(num_rows))
