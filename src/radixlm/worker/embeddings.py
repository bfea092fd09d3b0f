"""Vectors in place of tokens: embeddings that come with a prompt, and final hidden states that go back."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radixlm.kernels.operands import Layout, Norm
from radixlm.kernels.reference import rms_normalize
from radixlm.kernels.transfer import download, upload
from radixlm.layers import Embeddings
from radixlm.types import Request


class Vectors:
    def __init__(self, final_norm: Norm | None) -> None:
        """`final_norm` is None if the model applies it itself."""
        self._norm = final_norm
        self._embeddings: dict[int, NDArray[np.float32]] = {}  # by slot, until its prompt has been computed
        self.readers: set[int] = set()  # the slots whose hidden states are wanted

    def admit(self, slot: int, request: Request) -> None:
        self._embeddings.pop(slot, None)
        self.readers.discard(slot)
        if request.embeddings is not None:
            self._embeddings[slot] = np.frombuffer(request.embeddings, np.float32).reshape(len(request.prompt), -1)
        if request.hidden_states:
            self.readers.add(slot)

    def find_embeddings(self, layout: Layout, device: torch.device) -> Embeddings | None:
        """Those of the step's rows that have one."""
        rows, values = [], []
        for index in np.isin(layout.slots, list(self._embeddings)).nonzero()[0] if self._embeddings else ():
            slot, start = layout.slots[index], layout.starts[index]
            end = start + layout.lengths[index]
            values.append(self._embeddings[slot][start:end])
            rows.append(layout.first_rows[index] + np.arange(len(values[-1])))
            if end >= len(self._embeddings[slot]):
                del self._embeddings[slot]
        if not rows:
            return None
        return Embeddings(upload(np.concatenate(rows), device), upload(np.concatenate(values), device))

    def read(self, hidden: Tensor) -> Tensor:
        """The states after the final norm, on their way to the host."""
        return download(rms_normalize(hidden.float(), self._norm) if self._norm else hidden.float())
