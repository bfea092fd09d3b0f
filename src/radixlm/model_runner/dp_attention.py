"""A pass through the model under data-parallel attention, in which this rank's team attends for only some rows.

In a graph the team's rows are padded to as many as the whole step has, so its shapes depend on nothing else.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from radixlm.distributed.teams import TeamBatch
from radixlm.kernels.operands import Layout
from radixlm.layers import Batch
from radixlm.model_runner.model_runner import ROWS, Forward, Inputs
from radixlm.plan import SharedPrefix
from radixlm.types import Request

OWN = -4  # the "group" of the arrays that describe the team's rows
OWN_ADAPTERS = -5


class TeamForward(Forward):
    def __init__(self, *given: Any, team: int) -> None:
        super().__init__(*given)
        self._team = team
        self._is_own = np.zeros(len(self.tables.tokens) + 1, np.bool_)  # by slot; the last entry is for padding rows
        self.vacate()

    def admit(self, slot: int, request: Request) -> None:
        """Made-up requests are at home in every team, so that each compiles, measures and captures everything."""
        super().admit(slot, request)
        self._is_own[slot] = request.replica in (None, self._team)

    def vacate(self) -> None:
        super().vacate()
        self._is_own[:-1] = True

    def prepare(self, layout: Layout) -> Inputs:
        inputs = super().prepare(layout)
        is_own = self._is_own[inputs[ROWS, "slots"]]
        rows = np.zeros(layout.num_padded_rows or is_own.sum(), np.int32)
        rows[: (count := is_own.sum())] = is_own.nonzero()[0]
        inputs |= {(OWN, name): inputs[ROWS, name][rows] for name in ("slots", "starts", "offsets")}
        inputs[OWN, "slots"][count:] = -1
        inputs[OWN, "rows"] = rows
        inputs[OWN, "places"] = (is_own.cumsum(dtype=np.int32) - 1) * is_own
        inputs[OWN, "is_foreign"] = (~is_own[:, None]).astype(np.int32)
        if self.seats and len(rows):
            inputs[OWN_ADAPTERS, "rows"] = self.seats.schedule(inputs[OWN, "slots"], None)["rows"]
        return inputs

    def _schedule(self, layout: Layout) -> Inputs:
        kept = self._is_own[layout.slots]
        return super()._schedule(_restrict(layout, kept)) if layout.num_padded_rows or kept.any() else {}

    def _complete(self, batch: Batch, tensors: dict[int, dict[str, Tensor]]) -> Batch:
        given, own = tensors[OWN], None
        if len(rows := given["rows"]):
            local = batch.local_rotations
            own = replace(
                batch,
                kernels=self.seats.adapt(tensors[OWN_ADAPTERS], None) if self.seats else self.kernels,
                rows=self._locate(given),
                rotations=self.kernels.select(batch.rotations, rows),
                local_rotations=None if local is None else self.kernels.select(local, rows),
            )
        return TeamBatch(**vars(batch), own=own, own_rows=rows, places=given["places"], is_foreign=given["is_foreign"])


def _restrict(layout: Layout, kept: NDArray[np.bool_]) -> Layout:
    """The `kept` spans as a step of their own. Spans that share a prefix are in one team."""
    lengths, indices = layout.lengths[kept], kept.cumsum() - 1
    shared = [SharedPrefix(count, indices[spans].tolist()) for count, spans in layout.shared_prefixes if kept[spans[0]]]
    return Layout(
        layout.slots[kept],
        layout.starts[kept],
        lengths,
        lengths.cumsum(dtype=np.int32) - lengths,
        shared,
        None,
        layout.num_padded_rows,
        lookahead=None if layout.lookahead is None else layout.lookahead[kept.repeat(layout.lengths)],
        offsets=None if layout.offsets is None else layout.offsets[kept],
    )
