"""Pooling for embedding and classification models: reduces a prompt's hidden states to one vector, on the device.

Every mode but `max` is a weighted sum over positions. Each slot has running totals, so a prompt may come in chunks.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Ints, Layout
from radixlm.kernels.transfer import download, upload
from radixlm.layers.encoder import BertEncoder
from radixlm.models.pooling import PoolingModel
from radixlm.models.sentence_transformers import Mode
from radixlm.plan import Admission
from radixlm.worker.step import Finisher, LaunchedStep

# The weight of each position in a prompt of `count` tokens.
WEIGHTS: dict[Mode, Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]] = {
    "cls": lambda position, count: position == 0,
    "lasttoken": lambda position, count: position == count - 1,
    "max": lambda position, count: np.ones_like(count),
    "mean": lambda position, count: 1 / count,
    "mean_sqrt_len_tokens": lambda position, count: count**-0.5,
    "weightedmean": lambda position, count: 2 * (position + 1) / count / (count + 1),
}


class Pooler:
    def __init__(self, pooling: PoolingModel, kernels: Kernels, num_slots: int) -> None:
        self._pooling, self._model, self._kernels = pooling, pooling.body, kernels
        self._totals = torch.zeros(len(pooling.modes), num_slots, pooling.body.norm.size, device=kernels.device)

    def begin(self, layout: Layout, admissions: list[Admission], prompt_lengths: Ints) -> tuple[Layout, Finisher]:
        """The layout for the model, and the function that pools its output. `prompt_lengths` go by slot."""
        slots, starts, lengths, modes = layout.slots, layout.starts, layout.lengths, self._pooling.modes
        device = self._kernels.device
        if admissions:
            admitted = upload(np.array([admission.slot for admission in admissions], np.int64), device)
            for mode, totals in zip(modes, self._totals, strict=True):
                totals.index_fill_(0, admitted, -torch.inf if mode == "max" else 0.0)

        row_slots = slots.repeat(lengths)
        positions = np.arange(len(row_slots)) + (starts - layout.first_rows).repeat(lengths)
        weights = np.array([WEIGHTS[mode](positions, prompt_lengths[row_slots]) for mode in modes], np.float32)
        is_read = weights.sum(axis=0) > 0
        is_read[layout.first_rows + lengths - 1] = True  # so that an overflow anywhere in a chunk shows in the totals
        rows = is_read.nonzero()[0].astype(np.int32)
        finished = np.flatnonzero(starts + lengths >= prompt_lengths[slots]).tolist()

        def pool(hidden: Tensor) -> LaunchedStep:
            self._add(hidden, upload(row_slots[rows].astype(np.int64), device), upload(weights[:, rows].copy(), device))
            vectors = self._finish(upload(slots.astype(np.int64), device))
            step, on_host = LaunchedStep(layout, slots[finished].tolist()), download(vectors)
            step.hidden_states += [(int(slots[index]), on_host[index : index + 1]) for index in finished]
            step.finite_checks.append((slots.tolist(), download(vectors.isfinite().all(dim=1))))
            return step

        return layout if is_read.all() else replace(layout, output_rows=rows), pool

    def _add(self, states: Tensor, slots: Tensor, weights: Tensor) -> None:
        if not isinstance(self._model, BertEncoder):
            states = self._model.normalize(self._kernels, states)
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
