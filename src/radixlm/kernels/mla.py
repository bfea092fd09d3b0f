"""Multi-head latent attention (MLA) in plain PyTorch.

The cache holds one latent and one rotary key for each position, shared by all heads. The up-projection that would
expand a latent into keys and values is absorbed: its key half projects the queries into the latent space, attention
averages the latents, and its value half projects that average to the output.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from radixlm.kernels.operands import Heads, Ints, KVView, Layout, Matrix, Norm, Rows
from radixlm.kernels.reference import Ops, rms_normalize, to_cache


@dataclass(frozen=True)
class LatentHeads:
    """The geometry and scoring of one layer."""

    count: int
    rank: int  # of the latent
    plain_dim: int  # the part of a query or key that is not rotated, which comes first
    rotary_dim: int
    value_dim: int
    scale: float

    @property
    def query_dim(self) -> int:
        return self.plain_dim + self.rotary_dim

    @property
    def cached_dim(self) -> int:
        return self.rank + self.rotary_dim

    def absorbed(self, num_groups: int = 1) -> Heads:
        """The equivalent ordinary attention over the cached vectors. Every group of heads reads the same keys."""
        return Heads(self.count, num_groups, self.cached_dim, self.scale)


class MlaOps(Ops):
    def pack(self, weight: Tensor, heads: LatentHeads) -> tuple[Matrix, ...]:
        """The matrix that expands a latent, [head * (plain_dim + value_dim), rank], as `attend` wants it."""
        return (self.kernels.pack([weight]),)

    def allocate_pool(self, num_layers: int, num_pages: int, page_size: int, heads: LatentHeads) -> Tensor:
        """[layer, page, position in page, latent then rotary key]. It is not initialised."""
        shape = (num_layers, num_pages, page_size, heads.cached_dim)
        return torch.empty(shape, dtype=self.kernels.cache_dtype, device=self.kernels.device)

    def schedule(self, layout: Layout, heads: LatentHeads) -> dict[str, Ints]:
        work: dict[str, Ints] = self.kernels.schedule(layout, heads.absorbed())
        return work

    def attend(
        self,
        queries: Tensor,
        latents: Tensor,
        heads: LatentHeads,
        norm: Norm,
        up: tuple[Matrix, ...],
        rotations: Tensor,
        rows: Rows,
        kv: KVView,
        selected: tuple[Rows, KVView] | None = None,
    ) -> Tensor:
        """Cache each row's normalised latent and rotated key, and attend causally: [row, head * value_dim].

        A row of `queries` begins with its queries, which may be overwritten. A row of `latents` ends with its latent
        and rotary key. So the two can be one tensor. With `selected`, from `SparseOps.view_latents`, a row attends
        only to its selection.
        """
        latent, key = latents[:, -heads.cached_dim :].float().split([heads.rank, heads.rotary_dim], dim=1)
        cached = torch.cat([rms_normalize(latent, norm), _rotate(key, rotations)], dim=1)
        page_size = kv.pool.shape[1]
        kv.pool[kv.pages[rows.slots, rows.positions // page_size], rows.positions % page_size] = to_cache(
            cached, kv.pool
        )

        to_keys, to_values = split_heads(up[0].weight, heads)
        q = queries[:, : heads.count * heads.query_dim].unflatten(1, (heads.count, -1))
        plain = torch.einsum("rhd,hdl->rhl", q[..., : heads.plain_dim], to_keys)
        rotary = _rotate(q[..., heads.plain_dim :].float(), rotations[:, None]).to(q.dtype)
        rows, kv = selected or (rows, kv)
        twice = replace(kv, pool=kv.pool[None, :, None].expand(2, -1, -1, -1, -1))  # as keys and as values
        averages = self.kernels.attend(torch.cat([plain, rotary], dim=2).flatten(1), heads.absorbed(), rows, twice)
        averages = averages.unflatten(1, (heads.count, -1))[..., : heads.rank]
        return torch.einsum("rhl,hdl->rhd", averages, to_values).flatten(1).contiguous()


def split_heads(weight: Tensor, heads: LatentHeads) -> tuple[Tensor, Tensor]:
    """The expanding matrix's halves for keys and for values, each [head, dim, rank]."""
    by_head = weight.unflatten(0, (heads.count, -1))
    return by_head[:, : heads.plain_dim], by_head[:, heads.plain_dim :]


def _rotate(x: Tensor, rotations: Tensor) -> Tensor:
    (a, b), (cos, sin) = x.chunk(2, dim=-1), rotations.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
