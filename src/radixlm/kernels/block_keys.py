"""The index keys of Qwen4's sparse attention in plain PyTorch: one key for each block of positions."""

import torch

from radixlm.kernels.operands import KVView, Norm, Rows
from radixlm.kernels.reference import Ops, rms_normalize, rotate_in_place
from radixlm.kernels.sparse_attention import find_vectors


class BlockKeyOps(Ops):
    def pool(self, block: int, norm: Norm, rows: Rows, kv: KVView) -> None:
        """Where a row completes a block, replace its cached key by the block's, which `SparseOps.select` scores.

        Each position's vector in the cache is its own key, and then its rotations. The block's key is the mean of those
        keys, normalised, and rotated as the block's first position is.
        """
        dim, is_last = len(norm.weight), rows.positions % block == block - 1
        positions = rows.positions[is_last, None] + torch.arange(1 - block, 1, device=is_last.device)
        pages, within = find_vectors(kv, rows.slots[is_last, None], positions)
        cached = kv.pool[pages, within].float()
        keys = rms_normalize(cached[..., :dim].mean(dim=1, keepdim=True), norm)
        rotate_in_place(keys, cached[:, 0, dim:], interleaved=False)
        kv.pool[pages[:, -1], within[:, -1], :dim] = keys[:, 0].to(kv.pool.dtype)
