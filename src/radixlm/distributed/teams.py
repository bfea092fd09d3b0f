"""Data-parallel attention: a team of ranks attends for its own rows only, and adds zeros to the sum for the rest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from radixlm.distributed.collectives import Summed
from radixlm.layers import Batch


@dataclass(frozen=True, kw_only=True)
class TeamBatch(Batch):
    """Its caches' work lists go by the rows of `own`. The tensors are int32."""

    own: Batch | None  # this team's rows, if it has any
    own_rows: Tensor  # where each of them is among all
    places: Tensor  # where each of all rows is among them; 0 for another team's
    is_foreign: Tensor  # [row, 1]


@dataclass(eq=False)
class TeamSummed(Summed):
    """A mixer of which each team has all pieces. `circle` spans the teams, so they still meet in one sum."""

    def __call__(self, x: Tensor, batch: Batch, *rest: Any) -> Tensor:
        assert isinstance(batch, TeamBatch)
        kernels, (*arguments, add_to) = batch.kernels, rest
        y = self.piece(kernels.select(x, batch.own_rows), batch.own, *arguments, None) if batch.own else x
        y = kernels.select(y, batch.places)
        kernels.host_callback(_clear, y, batch.is_foreign)
        return self._sum(kernels, y, add_to)


def _clear(y: Tensor, is_foreign: Tensor) -> None:
    y.masked_fill_(is_foreign.bool(), 0)
