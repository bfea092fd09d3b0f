"""Embeddings that come with a prompt (`input_embeds`), and hidden states that go back (`return_hidden_states`)."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radixlm.kernels.operands import Layout
from radixlm.kernels.reference import rms_normalize
from radixlm.kernels.transfer import download, upload
from radixlm.layers import Decoder, Embeddings
from radixlm.types import Request


class InputEmbeddings:
    def __init__(self) -> None:
        self._embeddings: dict[int, NDArray[np.float32]] = {}  # by slot, until its prompt has been computed

    def admit(self, slot: int, request: Request) -> None:
        self._embeddings.pop(slot, None)
        if request.embeddings is not None:
            self._embeddings[slot] = np.frombuffer(request.embeddings, np.float32).reshape(len(request.prompt), -1)

    def find(self, layout: Layout, device: torch.device) -> Embeddings | None:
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


def download_hidden_states(hidden: Tensor, model: Decoder) -> Tensor:
    """The states after the final norm, on their way to the host."""
    norm = model.norm.norm  # None for an `IdentityNorm`
    return download(rms_normalize(hidden.float(), norm) if norm else hidden.float())
