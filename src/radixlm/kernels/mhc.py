"""Manifold-constrained hyper-connections (mHC) in plain PyTorch. The streams are side by side: [row, stream * hidden].

A sublayer reads a gated sum of the residual streams. The streams are then mixed by a doubly stochastic matrix, and
each gains a share of the sublayer's output. The gates and the matrix come from one projection of the row's streams.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from radixlm.kernels.reference import Ops


@dataclass(frozen=True)
class MhcWeights:
    """The tensors are float32. Their outputs are the gates for reading, those for writing, and the mixing matrix.

    After the last block there are only the first.
    """

    matrix: Tensor  # [output, stream * hidden]
    scales: Tensor  # [output], like the next
    biases: Tensor
    num_streams: int
    norm_eps: float
    eps: float  # is added to the gates for reading, to the matrix, and to its sums
    num_iterations: int  # of Sinkhorn's algorithm


class MhcOps(Ops):
    def read(self, x: Tensor, weights: MhcWeights) -> tuple[Tensor, Tensor]:
        """The sublayer's input, and for `write` the row's other outputs: float32 [row, output - stream]."""
        count, eps = weights.num_streams, weights.eps
        normalized = functional.rms_norm(x.float(), x.shape[1:], eps=weights.norm_eps)
        logits = normalized @ weights.matrix.T * weights.scales + weights.biases
        y = (x.unflatten(1, (count, -1)) * (logits[:, :count, None].sigmoid() + eps)).sum(dim=1).to(x.dtype)
        if logits.shape[1] == count:
            return y, logits[:, count:]
        mixing = logits[:, 2 * count :].unflatten(1, (count, count)).softmax(dim=2) + eps
        for dim in [1] + [2, 1] * (weights.num_iterations - 1):
            mixing = mixing / (mixing.sum(dim=dim, keepdim=True) + eps)
        return y, torch.cat([2 * logits[:, count : 2 * count].sigmoid(), mixing.flatten(1)], dim=1)

    def write(self, x: Tensor, y: Tensor, mixes: Tensor) -> None:
        """Mix the streams `x` in place, and add the sublayer's output `y`. The mixing matrix is [from, to]."""
        count = x.shape[1] // y.shape[1]
        gates, mixing = mixes[:, :count, None], mixes[:, count:].unflatten(1, (count, count))
        x.copy_((mixing.mT @ x.float().unflatten(1, (count, -1)) + gates * y[:, None]).flatten(1))
