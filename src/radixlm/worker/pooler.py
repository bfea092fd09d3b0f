"""The readout of a model that pools: the same spans, whose states are summed up on the device into a vector a prompt.

Every mode but `max` is a weighted sum over positions. Each slot has running totals, so a prompt may come in chunks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from radixlm.kernels.operands import Layout
from radixlm.kernels.transfer import Fence, download, upload
from radixlm.layers.encoder import BertEncoder
from radixlm.model_runner.model_runner import Forward
from radixlm.models.pooling import PoolingModel
from radixlm.models.sentence_transformers import Mode
from radixlm.plan import NOT_FINITE, Plan
from radixlm.sampling import Masks
from radixlm.worker.worker import Launched, Pending, Runner

# The weight of each position in a prompt of `count` tokens.
WEIGHTS: dict[Mode, Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]] = {
    "cls": lambda position, count: position == 0,
    "lasttoken": lambda position, count: position == count - 1,
    "max": lambda position, count: np.ones_like(count),
    "mean": lambda position, count: 1 / count,
    "mean_sqrt_len_tokens": lambda position, count: count**-0.5,
    "weightedmean": lambda position, count: 2 * (position + 1) / count / (count + 1),
}


class PoolingRunner(Runner):
    def __init__(self, forward: Forward, execute: Callable[[Layout], Tensor], pooling: PoolingModel) -> None:
        super().__init__(forward, execute)
        self._pooling = pooling
        shape = (len(pooling.modes), len(self._num_given), pooling.body.norm.size)
        self._totals = torch.zeros(shape, device=self._kernels.device)

    def forward(self, plan: Plan) -> Launched:
        slots, starts, lengths, _ = columns = self._begin(plan)
        modes, device = self._pooling.modes, self._kernels.device
        if plan.admissions:
            admitted = upload(np.array([admission.slot for admission in plan.admissions], np.int64), device)
            for mode, totals in zip(modes, self._totals, strict=True):
                totals.index_fill_(0, admitted, -torch.inf if mode == "max" else 0.0)

        row_slots, first_rows = slots.repeat(lengths), lengths.cumsum() - lengths
        positions = np.arange(len(row_slots)) + (starts - first_rows).repeat(lengths)
        weights = np.array([WEIGHTS[mode](positions, self._num_given[row_slots]) for mode in modes], np.float32)
        is_read = weights.sum(axis=0) > 0
        is_read[first_rows] |= ~np.logical_or.reduceat(is_read, first_rows)  # so that no step is without rows
        rows = is_read.nonzero()[0].astype(np.int32)
        hidden = self._run(plan, columns, None if is_read.all() else rows)
        self._add(hidden, upload(row_slots[rows].astype(np.int64), device), upload(weights[:, rows].copy(), device))

        finished = slots[starts + lengths >= self._num_given[slots]]
        if not len(finished):
            return Launched([], None, [], [])
        vectors = self._finish(upload(finished.astype(np.int64), device))
        states = list(zip(finished.tolist(), download(vectors).split(1), strict=True))
        return Launched(finished.tolist(), vectors, [], states)

    def sample(self, launched: Launched, masks: Masks | None = None) -> Pending:
        """The scheduler ends a request when it gets a token, and keeps none of one that asked for none."""
        vectors = launched.logits
        token_ids = None if vectors is None else download(torch.where(vectors.isfinite().all(dim=1), 0, NOT_FINITE))
        return Pending(launched, token_ids, [], Fence(self._kernels.device))

    def _add(self, states: Tensor, slots: Tensor, weights: Tensor) -> None:
        if not isinstance(self._model, BertEncoder):
            states = self._kernels.normalize(states, self._model.norm.norm)
        for mode, totals, column in zip(self._pooling.modes, self._totals, weights[:, :, None], strict=True):
            if mode == "max":
                totals.scatter_reduce_(0, slots[:, None].expand_as(states), states.float(), "amax")
            else:
                totals.index_add_(0, slots, states * column)

    def _finish(self, slots: Tensor) -> Tensor:
        vectors = self._totals.index_select(1, slots).transpose(0, 1).flatten(1)
        for layer in self._pooling.head:
            vectors = layer(vectors)
        return functional.normalize(vectors, dim=1) if self._pooling.description.is_normalized else vectors
