"""Hashed n-gram embeddings in plain PyTorch: the look-up, the gate of each residual stream, and a dilated convolution.

A sequence's state is the convolution's last inputs in float32, oldest first. It may not fit in one row of the state
pool, so it goes on in the next: `KVView.pool` is [part, state, float]. The work lists are described in
`model_runner/recurrent_states.py`.
"""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from radixlm.kernels.operands import KVView, Norm, Rows
from radixlm.kernels.reference import Ops, rms_normalize

MIN_SCORE = 1e-6  # in size, before a gate takes its square root
CHANNEL_MULTIPLE = 16  # the CPU's convolution needs its channels to be a multiple of it


@dataclass(frozen=True)
class NGramHashes:
    """Each head hashes a token and those before it to a row in its own part of the table.

    The hash is the XOR of the tokens, each times its multiplier, modulo the head's size. The last separator before the
    token also stands for everything before that, and for what lies before the sequence.
    """

    multipliers: tuple[int, ...]  # of the token itself, of the one before it, and so on
    lengths: tuple[int, ...]  # by head: the tokens in its n-gram
    sizes: tuple[int, ...]  # by head: its rows
    separator: int

    @property
    def first_rows(self) -> tuple[int, ...]:
        """By head, and then the end of the last."""
        return (0, *accumulate(self.sizes))


class HashedTable(NamedTuple):
    """Both tensors are in host memory, which a GPU's kernels can read."""

    values: Tensor  # [row, dim]: floats, or with `scales` E4M3 codes as uint8
    scales: Tensor | None  # float32 [row]


class GateNorms(NamedTuple):
    """Each has weights [stream, hidden]. They have the same eps."""

    key: Norm
    query: Norm
    output: Norm


class NGramEmbeddingOps(Ops):
    def prepare(self, table: HashedTable) -> None:
        """Compile the kernels for this table now, so that no request waits for them."""

    def look_up(self, tokens: Tensor, rows: Rows, hashes: NGramHashes, table: HashedTable) -> Tensor:
        """Each row's embeddings, [row, head * dim]. `tokens` is `Tables.tokens`."""
        positions = rows.positions[:, None] - torch.arange(len(hashes.multipliers), device=tokens.device)
        recent = tokens[rows.slots[:, None], positions.clamp(min=0)].where(positions >= 0, hashes.separator)
        recent = recent.cpu().long()  # waits for the device
        recent[:, 1:][(recent[:, 1:] == hashes.separator).cumsum(dim=1) > 0] = hashes.separator
        by_length = list(accumulate((recent * torch.tensor(hashes.multipliers)).T, torch.bitwise_xor))
        heads = zip(hashes.lengths, hashes.sizes, hashes.first_rows[:-1], strict=True)
        picked = torch.stack([by_length[length - 1] % size + first for length, size, first in heads], dim=1)
        found = table.values[picked]
        if table.scales is not None:
            found = found.view(torch.float8_e4m3fn).float() * table.scales[picked, None]
        return found.flatten(1).to(self.kernels.device, self.kernels.dtype)

    def gate(self, x: Tensor, keys_and_value: Tensor, norms: GateNorms) -> Tensor:
        """Add a share of the value to each stream of `x`, by how well the stream matches its key.

        A row of `keys_and_value` has a key for each stream, and then the value. Returns what was added, normalised.
        """
        num_streams, hidden = norms.key.weight.shape
        keys, value = keys_and_value.float().unflatten(1, (-1, hidden)).split([num_streams, 1], dim=1)
        queries = x.float().view(keys.shape)
        scores = (rms_normalize(keys, norms.key) * rms_normalize(queries, norms.query)).sum(dim=2) * hidden**-0.5
        added = (scores.abs().clamp(min=MIN_SCORE).sqrt() * scores.sign()).sigmoid()[:, :, None] * value
        x.copy_((queries + added).flatten(1))
        return rms_normalize(added, norms.output).flatten(1).to(x.dtype)

    def convolve(self, x: Tensor, taps: Tensor, dilation: int, states: KVView, add_to: Tensor | None) -> Tensor:
        """silu of a causal, depthwise convolution by float32 `taps` [tap, channel], oldest first."""
        num_past, num_channels = (len(taps) - 1) * dilation, x.shape[1]
        pool, stops = states.pool.transpose(0, 1), states.work["stops"].tolist()  # waits for the device
        y = torch.zeros_like(x, dtype=torch.float32)
        for first, source, first_stop, end_stop in states.work["spans"].tolist():
            state = pool[source].flatten().clone() if source >= 0 else torch.zeros_like(pool[0]).flatten()
            past = state[: num_past * num_channels].view(num_past, num_channels)
            for end, target in stops[first_stop:end_stop]:
                inputs = torch.cat([past, x[first:end]])
                for tap, weights in enumerate(taps):
                    y[first:end] += inputs[tap * dilation :][: end - first] * weights
                past.copy_(inputs[end - first :])
                pool[target], first = state.view(pool.shape[1:]), end
        y = functional.silu(y)
        return y.to(x.dtype) if add_to is None else add_to.copy_(add_to + y)


@cache
def upload_hashes(hashes: NGramHashes, device: torch.device) -> Tensor:
    """For the tuned kernels, as int64: the multipliers, and then each head's length, size and first row."""
    heads = zip(hashes.lengths, hashes.sizes, hashes.first_rows[:-1], strict=True)
    return torch.tensor([*hashes.multipliers, *(number for head in heads for number in head)], device=device)
