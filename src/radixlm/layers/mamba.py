"""Two recurrent layers around a causal convolution: Mamba-2, and LFM2's gated short convolution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.kernels.mamba import DIM_MULTIPLE, MambaHeads, MambaOps, MambaWeights
from radixlm.kernels.operands import Norm
from radixlm.layers.batch import Batch
from radixlm.layers.caches import Recurrent
from radixlm.layers.linear import Linear
from radixlm.layers.weights import Part, Weighted, WeightSource, unfuse


@dataclass(eq=False)
class ChannelWeights(Weighted):
    """A small tensor with some values for each channel or head. It is named by its tensor, not a module."""

    shape: tuple[int, ...]  # in the checkpoint, where the channel comes first
    kept: Sequence[int] | None = None  # the channels of this rank, if not all
    values: Tensor = field(init=False, repr=False)  # float32 [value, channel]

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        stored = source.read(str(parts[0]), self.shape).reshape(self.shape[0], -1)
        self.values = stored[list(self.kept or range(len(stored)))].T.to(kernels.device, torch.float32).contiguous()
        kernels.ops(MambaOps)  # so that no request waits for its kernels


@dataclass(eq=False)
class Convolution:
    """Causal and depthwise."""

    taps: ChannelWeights
    bias: ChannelWeights | None

    @classmethod
    def of(cls, num_channels: int, num_taps: int, *, bias: bool) -> Convolution:
        return cls(ChannelWeights((num_channels, 1, num_taps)), ChannelWeights((num_channels,)) if bias else None)

    @property
    def weights(self) -> tuple[Tensor, Tensor | None]:
        return self.taps.values, self.bias.values[0] if self.bias else None


@dataclass(eq=False)
class ShortConv:
    inputs: Linear  # the gates before and after the convolution, then its input
    conv: Convolution
    outputs: Linear

    @classmethod
    def of(cls, hidden: int, num_taps: int, *, bias: bool) -> ShortConv:
        conv = Convolution.of(hidden, num_taps, bias=bias)
        return cls(Linear(hidden, (hidden,) * 3, bias), conv, Linear(hidden, (hidden,), bias))

    @property
    def cache(self) -> Recurrent:
        num_channels, _, num_taps = self.conv.taps.shape
        return Recurrent(lambda _: (num_taps - 1) * len(self.conv.taps.kept or range(num_channels)))

    def __call__(self, x: Tensor, batch: Batch, layer: int, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        inputs = batch.kernels.linear(x, self.inputs.matrix, norm)
        mixed = batch.kernels.ops(MambaOps).convolve(inputs, *self.conv.weights, batch.caches[layer])
        return batch.kernels.linear(mixed, self.outputs.matrix, add_to=add_to)


@dataclass(eq=False)
class Mamba2:
    heads: MambaHeads
    inputs: Linear
    conv: Convolution
    log_rates: ChannelWeights  # see `MambaWeights` for these three
    step_biases: ChannelWeights
    skips: ChannelWeights
    gain: ChannelWeights  # of the RMS norm over each group's outputs
    eps: float
    outputs: Linear

    @classmethod
    def of(cls, hidden: int, heads: MambaHeads, num_taps: int, eps: float, *, bias: bool, conv_bias: bool) -> Mamba2:
        if heads.num_groups < 1 or heads.count % heads.num_groups:
            raise StartupError("the number of Mamba heads must be a multiple of that of their groups; fix config.json")
        if heads.dim % DIM_MULTIPLE or heads.state_dim % DIM_MULTIPLE:
            raise StartupError(f"Mamba's head and state sizes must be multiples of {DIM_MULTIPLE}; use another model")
        inputs, out = Linear(hidden, heads.input_sizes, bias), Linear(heads.num_outputs, (hidden,), bias)
        conv = Convolution.of(heads.num_channels, num_taps, bias=conv_bias)
        log_rates, step_biases, skips = (ChannelWeights((heads.count,)) for _ in range(3))
        return cls(heads, inputs, conv, log_rates, step_biases, skips, ChannelWeights((heads.num_outputs,)), eps, out)

    @property
    def cache(self) -> Recurrent:
        return Recurrent(lambda kernels: kernels.ops(MambaOps).count_state_floats(self.heads, self.conv.taps.shape[2]))

    def __call__(self, x: Tensor, batch: Batch, layer: int, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        inputs = batch.kernels.linear(x, self.inputs.matrix, norm)
        mixed = self._mix(inputs, batch, layer, Norm(self.gain.values.view(self.heads.num_groups, -1), self.eps))
        return batch.kernels.linear(mixed, self.outputs.matrix, add_to=add_to)

    def _mix(self, inputs: Tensor, batch: Batch, layer: int, norm: Norm | None) -> Tensor:
        by_head = (self.log_rates.values[0], self.step_biases.values[0], self.skips.values[0])
        weights = MambaWeights(*self.conv.weights, *by_head)
        return batch.kernels.ops(MambaOps).mix(inputs, self.heads, weights, norm, batch.caches[layer])


def name_mamba(module: str, heads: MambaHeads) -> dict[str, tuple[Part, ...]]:
    """The weight names of a block's `Mamba2`, which are the same in every family."""
    *convolved, gate, step = heads.input_sizes
    z, x, b, c, dt = unfuse(f"{module}.in_proj", gate, *convolved, step)
    members = {"conv.taps": "conv1d.weight", "conv.bias": "conv1d.bias", "gain": "norm.weight", "outputs": "out_proj"}
    members |= {"log_rates": "A_log", "step_biases": "dt_bias", "skips": "D"}
    names: dict[str, tuple[Part, ...]] = {f"blocks.{{}}.mixer.{k}": (f"{module}.{v}",) for k, v in members.items()}
    return names | {"blocks.{}.mixer.inputs": (x, b, c, z, dt)}
