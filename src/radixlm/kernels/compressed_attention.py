"""DeepSeek V4's attention in plain PyTorch: a row attends to a sliding window, and to compressed entries.

A position has one vector, which is its key and its value for all heads. An entry is such a vector for a block of
positions, and is cached with the block's last position. RoPE turns adjacent pairs at the end of a vector.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from radixlm.kernels.operands import KVView, Norm, Rows
from radixlm.kernels.reference import Ops, rms_normalize, rotate_in_place
from radixlm.kernels.sparse_attention import Selection, find_vectors


@dataclass(frozen=True)
class CompressedHeads:
    """The geometry of one layer."""

    count: int
    num_groups: int  # of consecutive heads, each with an output projection of its own
    dim: int
    window: int  # positions seen, the current one included
    ratio: int = 1  # positions in a block, if the layer has entries

    @property
    def group_width(self) -> int:
        return self.count // self.num_groups * self.dim


class CompressedAttentionOps(Ops):
    def rotate(self, x: Tensor, dim: int, norm: Norm | None, rotations: Tensor) -> None:
        """Normalise and rotate each head of `x` in place."""
        x.copy_(_rotate(x.float().unflatten(1, (-1, dim)), norm, rotations).flatten(1))

    def compress(self, biases: Tensor, norm: Norm, rows: Rows, inputs: KVView) -> Tensor:
        """The entry of the block that each row completes, and zeros for the other rows: [row, dim].

        `inputs` has each position's values, then as many scores, then its rotations. `biases`, float32 [position in
        block, value], are added to the scores. Each feature of an entry is a mean of the block's values, weighted by
        the softmax of their scores. The entry is normalised, and rotated as the block's first position is.

        If there are 2 * dim values, blocks overlap: the mean is over the second half of this block's values and the
        first half of the previous block's.
        """
        (ratio, width), dim = biases.shape, len(norm.weight)
        is_last, steps = rows.positions % ratio == ratio - 1, torch.arange(width // dim * ratio, device=biases.device)
        positions = rows.positions[is_last, None] + 1 - len(steps) + steps
        cached = inputs.pool[find_vectors(inputs, rows.slots[is_last, None], positions.clamp(min=0))].float()
        at = steps[:, None], steps[:, None] // ratio * dim + torch.arange(dim, device=biases.device)
        scores = cached[:, at[0], width + at[1]] + biases[at[0] % ratio, at[1]]
        weights = scores.masked_fill(positions[:, :, None] < 0, -torch.inf).softmax(dim=1)
        means = (cached[:, at[0], at[1]] * weights).sum(dim=1, keepdim=True)
        out: Tensor = self.kernels.empty(len(is_last), dim).zero_()
        out[is_last] = _rotate(means, norm, cached[:, -ratio, 2 * width :])[:, 0].to(out.dtype)
        return out

    def attend(
        self,
        queries: Tensor,
        heads: CompressedHeads,
        sinks: Tensor,
        rotations: Tensor,
        rows: Rows,
        recent: KVView,
        entries: KVView | None,
        selection: Selection | None,
    ) -> Tensor:
        """One softmax over the window in `recent`, the `entries` of complete blocks, and a sink: [group, row, feature].

        With a `selection`, a row sees only the entries of its blocks. The values were rotated along with the keys, so
        the result is rotated back by the row's own angles.
        """
        out = torch.empty(len(queries), heads.count, heads.dim, device=queries.device)
        for row, (slot, position) in enumerate(zip(rows.slots, rows.positions.tolist(), strict=True)):
            seen = torch.arange(position + 1, device=queries.device)
            vectors = [recent.pool[find_vectors(recent, slot, seen[-heads.window :])]]
            if entries:
                seen = selection.positions[row, 0, : selection.counts[row]] if selection else seen
                vectors.append(entries.pool[find_vectors(entries, slot, seen[heads.ratio - 1 :: heads.ratio])])
            keys = torch.cat([each.float() for each in vectors])
            scores = queries[row].float().view(heads.count, -1) @ keys.T * heads.dim**-0.5
            out[row] = torch.cat([scores, sinks[:, None]], dim=1).softmax(dim=1)[:, :-1] @ keys
        cos, sin = rotations.chunk(2, dim=1)
        grouped = _rotate(out, None, torch.cat([cos, -sin], dim=1)).view(len(out), heads.num_groups, -1)
        return grouped.transpose(0, 1).contiguous().to(queries.dtype)


def _rotate(x: Tensor, norm: Norm | None, rotations: Tensor) -> Tensor:
    """`x` is float32 [row, head, dim], and may be overwritten."""
    x = rms_normalize(x, norm) if norm else x
    rotate_in_place(x[..., -rotations.shape[1] :], rotations, interleaved=True)
    return x
