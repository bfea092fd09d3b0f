"""Gated DeltaNet in plain PyTorch: the gated delta rule, and the output gate of the same models' attention layers.

A sequence's state is float32. It holds a [key dim, value dim] matrix for each value head, then the last inputs of the
convolution, oldest first. Each backend chooses its own layout for a head's matrix.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from radixlm.kernels.operands import KVView, Norm
from radixlm.kernels.reference import Ops, rms_normalize

L2_EPS = 1e-6
PANEL = 16  # columns of a matrix that the tuned kernels keep together; it divides both dims


@dataclass(frozen=True)
class DeltaHeads:
    """The geometry of one layer. Consecutive value heads share a query and a key."""

    num_keys: int
    num_values: int
    key_dim: int
    value_dim: int
    num_taps: int  # the kernel size of the causal, depthwise convolution
    gate: Literal["silu", "sigmoid"] = "silu"  # of the outputs

    @property
    def num_channels(self) -> int:
        """Queries, keys and values: what is convolved."""
        return 2 * self.num_keys * self.key_dim + self.num_outputs

    @property
    def num_outputs(self) -> int:
        return self.num_values * self.value_dim

    @property
    def input_sizes(self) -> tuple[int, ...]:
        """The widths of q, k, v, the output gate z, and each value head's strength (beta) and step (a)."""
        return (self.num_keys * self.key_dim,) * 2 + (self.num_outputs,) * 2 + (self.num_values,) * 2

    @property
    def num_state_floats(self) -> int:
        return self.num_outputs * self.key_dim + (self.num_taps - 1) * self.num_channels


@dataclass(frozen=True)
class DeltaWeights:
    """All float32. At each token a head's matrix decays by exp(-rate * softplus(step + step_bias))."""

    taps: Tensor  # [tap, channel], oldest first
    rates: Tensor  # [value head]
    step_biases: Tensor  # [value head]
    norm: Norm  # of each value head's output


class GatedDeltaOps(Ops):
    def count_state_floats(self, heads: DeltaHeads) -> int:
        return heads.num_state_floats

    def mix(self, x: Tensor, heads: DeltaHeads, weights: DeltaWeights, states: KVView) -> Tensor:
        """Advance each span's state over its rows, and return what they read from it: [row, value head * dim].

        `DeltaHeads.input_sizes` describes a row of `x`, and `model_runner/recurrent_states.py` the work lists.
        """
        inputs, gates, strengths, steps = x.float().split(
            [heads.num_channels, heads.num_outputs, heads.num_values, heads.num_values], dim=1
        )
        decays = (-weights.rates * functional.softplus(steps + weights.step_biases)).exp()
        out = gates.new_zeros(len(x), heads.num_values, heads.value_dim)
        stops, size = states.work["stops"].tolist(), heads.num_outputs * heads.key_dim
        for first, source, first_stop, end_stop in states.work["spans"].tolist():
            state = states.pool[source].clone() if source >= 0 else states.pool.new_zeros(heads.num_state_floats)
            matrices, past = state[:size].view(heads.num_values, heads.key_dim, -1), state[size:]
            for end, target in stops[first_stop:end_stop]:
                for row in range(first, end):
                    window = torch.cat([past, inputs[row]])
                    past.copy_(window[heads.num_channels :])
                    channels = functional.silu((window.view_as(weights.taps) * weights.taps).sum(dim=0))
                    out[row] = _advance(matrices, channels, decays[row], strengths[row].sigmoid(), heads)
                states.pool[target], first = state, end
        gates = functional.silu(gates) if heads.gate == "silu" else gates.sigmoid()
        return (rms_normalize(out, weights.norm).flatten(1) * gates).to(x.dtype)

    def mix_pieces(self, pieces: list[Tensor], heads: DeltaHeads, weights: DeltaWeights, states: KVView) -> Tensor:
        """`mix` for the result of `Kernels.linear_pieces`."""
        return self.mix(pieces[0] if len(pieces) == 1 else self.kernels.concatenate(pieces), heads, weights, states)

    def gate(self, x: Tensor, gates: Tensor) -> None:
        """x *= sigmoid(gates)"""
        x.mul_(gates.float().sigmoid())


def _advance(matrices: Tensor, channels: Tensor, decays: Tensor, strengths: Tensor, heads: DeltaHeads) -> Tensor:
    """One token: decay, move what the key recalls towards the value, and read with the query."""
    both = channels[: -heads.num_outputs].view(2, heads.num_keys, heads.key_dim, 1)
    both = both * (both.square().sum(dim=2, keepdim=True) + L2_EPS).rsqrt()
    queries, keys = both.repeat_interleave(heads.num_values // heads.num_keys, dim=1)
    values = channels[-heads.num_outputs :].view(heads.num_values, heads.value_dim)
    matrices *= decays[:, None, None]
    errors = values - (matrices * keys).sum(dim=1)
    matrices += keys * (strengths[:, None] * errors)[:, None]
    read: Tensor = (matrices * queries).sum(dim=1) * heads.key_dim**-0.5
    return read
