"""Data-parallel attention: each group of ranks computes attention for its own requests only.

It writes zeros for the other rows, so the one all-reduce that follows the attention layer also merges the groups. In a
CUDA graph a group's rows are padded to as many as the whole step has, so the shapes depend on nothing else.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from radixlm.distributed.collectives import AllReduced
from radixlm.kernels import Kernels
from radixlm.kernels.operands import Ints, Layout, Rows
from radixlm.layers import Batch
from radixlm.plan import SharedPrefix, StateMoves


@dataclass(frozen=True, kw_only=True)
class DataParallelBatch(Batch):
    """Its caches' work lists go by the rows of `own`. The tensors are int32."""

    own: Batch | None  # this group's rows, if it has any
    own_rows: Tensor  # where each of them is among all
    places: Tensor  # where each of all rows is among them; 0 for another group's
    is_foreign: Tensor  # [row, 1]


class DataParallelRows:
    """Picks out the rows of a step for which this rank attends."""

    def __init__(self, dp_rank: int, num_slots: int) -> None:
        self._dp_rank = dp_rank
        self._is_own = np.zeros(num_slots + 1, np.bool_)  # by slot; the last entry is for padding rows
        self.claim_all()

    def admit(self, slot: int, dp_rank: int | None) -> None:
        self._is_own[slot] = dp_rank in (None, self._dp_rank)

    def claim_all(self) -> None:
        """For dummy batches, so that every rank compiles, measures and captures everything."""
        self._is_own[:-1] = True

    def restrict(self, layout: Layout) -> Layout | None:
        """This rank's spans as a step of their own, if there is one. Spans that share a prefix are in one group."""
        is_own, kept = self._is_own, self._is_own[layout.slots]
        if not (layout.num_padded_rows or kept.any()):
            return None
        lengths, indices = layout.lengths[kept], kept.cumsum() - 1
        restores, saves = layout.state_moves or StateMoves({}, {})
        return Layout(
            layout.slots[kept],
            layout.starts[kept],
            lengths,
            lengths.cumsum(dtype=np.int32) - lengths,
            [SharedPrefix(n, indices[spans].tolist()) for n, spans in layout.shared_prefixes if kept[spans[0]]],
            None,
            layout.num_padded_rows,
            None if layout.lookahead is None else layout.lookahead[kept.repeat(layout.lengths)],
            StateMoves({s: x for s, x in restores.items() if is_own[s]}, {s: x for s, x in saves.items() if is_own[s]}),
            None if layout.offsets is None else layout.offsets[kept],
        )

    def prepare(self, all_rows: dict[str, Ints], num_padded_rows: int | None) -> dict[str, Ints]:
        """From the slots, starts and offsets of all rows: those of its own, and the indices between the two."""
        is_own = self._is_own[all_rows["slots"]]
        rows = np.zeros(num_padded_rows or is_own.sum(), np.int32)
        rows[: (count := is_own.sum())] = is_own.nonzero()[0]
        own = {name: all_rows[name][rows] for name in ("slots", "starts", "offsets")}
        own["slots"][count:] = -1
        places, is_foreign = (is_own.cumsum(dtype=np.int32) - 1) * is_own, (~is_own[:, None]).astype(np.int32)
        return own | {"rows": rows, "places": places, "is_foreign": is_foreign}

    @staticmethod
    def extend(batch: Batch, given: dict[str, Tensor], kernels: Kernels, located: Rows | None) -> DataParallelBatch:
        """`given` is the device's copy of what `prepare` returned. `kernels` and `located` are for the own rows."""
        rows, own = given["rows"], None
        if located is not None:
            rotations, local = kernels.select(batch.rotations, rows), batch.local_rotations
            local = None if local is None else kernels.select(local, rows)
            own = replace(batch, kernels=kernels, rows=located, rotations=rotations, local_rotations=local)
        places, is_foreign = given["places"], given["is_foreign"]
        return DataParallelBatch(**vars(batch), own=own, own_rows=rows, places=places, is_foreign=is_foreign)


@dataclass(eq=False)
class DataParallelMixer(AllReduced):
    """A mixer of which each group has all shards. The communicator spans the groups."""

    def __call__(self, x: Tensor, batch: Batch, *rest: Any) -> Tensor:
        assert isinstance(batch, DataParallelBatch)
        kernels, (*arguments, add_to) = batch.kernels, rest
        y = self.shard(kernels.select(x, batch.own_rows), batch.own, *arguments, None) if batch.own else x
        y = kernels.select(y, batch.places)
        kernels.host_callback(_clear, y, batch.is_foreign)
        return self._sum(kernels, y, add_to)


def _clear(y: Tensor, is_foreign: Tensor) -> None:
    y.masked_fill_(is_foreign.bool(), 0)
