"""The causal convolution and the selective scan of Mamba-2, in plain PyTorch. LFM2 uses the convolution alone.

A sequence's state is float32. It holds the scan's [head dim, state dim] matrix for each head, then the last inputs of
the convolution, oldest first. Each backend chooses its own layout for a head's matrix. The work lists are described in
`model_runner/recurrent_states.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from radixlm.kernels.operands import KVView, Norm
from radixlm.kernels.reference import Ops

DIM_MULTIPLE = 16  # the tuned kernels need both of a head's dims to be multiples of it


@dataclass(frozen=True)
class MambaHeads:
    """The geometry of one layer. Consecutive heads form a group, and share B and C."""

    count: int
    num_groups: int
    dim: int
    state_dim: int

    @property
    def num_outputs(self) -> int:
        return self.count * self.dim

    @property
    def num_channels(self) -> int:
        """x, B and C: what is convolved."""
        return self.num_outputs + 2 * self.num_groups * self.state_dim

    @property
    def input_sizes(self) -> tuple[int, ...]:
        """The widths of x, B, C, the output gate z, and the time steps dt."""
        return self.num_outputs, *(self.num_groups * self.state_dim,) * 2, self.num_outputs, self.count


class MambaWeights(NamedTuple):
    """All float32. At each token a head's matrix decays by exp(-exp(log_rate) * softplus(dt + step_bias))."""

    taps: Tensor  # [tap, channel], oldest first
    bias: Tensor | None  # [channel]; the rest are [head]
    log_rates: Tensor  # A_log
    step_biases: Tensor
    skips: Tensor  # D


class MambaOps(Ops):
    def count_state_floats(self, heads: MambaHeads, num_taps: int) -> int:
        return heads.num_outputs * heads.state_dim + (num_taps - 1) * heads.num_channels

    def mix(self, x: Tensor, heads: MambaHeads, weights: MambaWeights, norm: Norm | None, states: KVView) -> Tensor:
        """Mamba-2 between its projections: the convolution, the scan, the gate, and any norm of each group."""
        y = self._scan(x, self._convolve(x, weights.taps, weights.bias, states, is_gated=False), heads, weights, states)
        return self.kernels.normalize(y, norm) if norm else y

    def convolve(self, x: Tensor, taps: Tensor, bias: Tensor | None, states: KVView) -> Tensor:
        """LFM2's gated convolution."""
        return self._convolve(x, taps, bias, states, is_gated=True)

    def _convolve(self, x: Tensor, taps: Tensor, bias: Tensor | None, states: KVView, *, is_gated: bool) -> Tensor:
        """A causal, depthwise convolution, by float32 `taps` [tap, channel] with the oldest first: [row, channel].

        The result is silu(conv(u)) for the first channels u of `x`. If `is_gated`, a row of `x` is (b, c, u), and the
        result is c * conv(b * u).
        """
        num_taps, num_channels = taps.shape
        inputs, *rest = x.float().split(num_channels, dim=1)
        inputs = inputs * rest[1] if is_gated else inputs
        out, first_float = torch.zeros_like(inputs), states.pool.shape[1] - (num_taps - 1) * num_channels
        for row, past in _walk_rows(states, slice(first_float, None)):
            window = torch.cat([past, inputs[row]])
            past.copy_(window[num_channels:])
            out[row] = (window.view_as(taps) * taps).sum(dim=0) + (0 if bias is None else bias)
        return (out * rest[0] if is_gated else functional.silu(out)).to(x.dtype)

    def _scan(self, x: Tensor, convolved: Tensor, heads: MambaHeads, weights: MambaWeights, states: KVView) -> Tensor:
        """Advance each span's matrices over its rows. Returns what they read, times silu(z): [row, head * dim].

        `MambaHeads.input_sizes` describes a row of `x`. Its first three parts are taken from `convolved` instead.
        """
        *_, gates, steps = x.float().split(list(heads.input_sizes), dim=1)
        values, *shared = convolved.float().split(list(heads.input_sizes[:3]), dim=1)
        values, group_size = values.unflatten(1, (heads.count, heads.dim)), heads.count // heads.num_groups
        b, c = (part.unflatten(1, (heads.num_groups, 1, -1)).repeat_interleave(group_size, dim=1) for part in shared)
        steps = functional.softplus(steps + weights.step_biases)
        decays, out = (-weights.log_rates.exp() * steps).exp(), torch.zeros_like(values)
        for row, state in _walk_rows(states, slice(heads.num_outputs * heads.state_dim)):
            matrices = state.view(heads.count, heads.dim, heads.state_dim)
            matrices *= decays[row, :, None, None]
            matrices += (steps[row, :, None] * values[row])[..., None] * b[row]
            out[row] = (matrices * c[row]).sum(dim=2) + weights.skips[:, None] * values[row]
        return (out.flatten(1) * functional.silu(gates)).to(x.dtype)


def _walk_rows(states: KVView, floats: slice) -> Iterator[tuple[int, Tensor]]:
    """Each row in order, with these floats of its sequence's state to update in place. They are saved at each stop."""
    pool, stops = states.pool[:, floats], states.work["stops"].tolist()  # waits for the device
    for first, source, first_stop, end_stop in states.work["spans"].tolist():
        state = pool[source].clone() if source >= 0 else torch.zeros_like(pool[0])
        for end, target in stops[first_stop:end_stop]:
            yield from ((row, state) for row in range(first, end))
            pool[target], first = state, end
