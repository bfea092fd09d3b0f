"""Log-probabilities: computed on the device now, read on the host later."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from radixlm.kernels.transfer import download, upload
from radixlm.types import RULED_OUT, Logprob, LogprobQuery


def count_slice_rows(vocab_size: int, device: torch.device) -> int:
    """How many vocabulary-wide rows of scratch to hold at once."""
    return max((1 << 22 if device.type == "cpu" else 1 << 25) // vocab_size, 1)


class Readout:
    """Computes the logprobs that `queries` ask for, one for each row. `token_ids` are the sampled or prompt tokens."""

    def __init__(self, logits: Tensor, token_ids: Tensor, queries: Sequence[LogprobQuery]) -> None:
        self._queries = queries
        wanted = np.zeros((len(queries), max(len(query.token_ids) for query in queries)), np.int64)
        for row, query in zip(wanted, queries, strict=True):
            row[: len(query.token_ids)] = query.token_ids
        logprobs = _log_softmax(logits).clamp_(min=RULED_OUT)
        top = _find_best(logprobs, min(max(query.num_top for query in queries), logits.shape[1]))
        # The ids are garbage while warm-up only compiles kernels, and a bad index is fatal to a CUDA context.
        values = logprobs.gather(1, token_ids.long().clamp_(0, logits.shape[1] - 1)[:, None])[:, 0]
        chosen = logprobs.gather(1, upload(wanted, logits.device)) if wanted.size else logprobs[:, :0].clone()
        self._columns = [download(column) for column in (token_ids, values, *top, chosen)]
        wants_ranks = any(query.wants_ranks for query in queries)
        self._ranks = download((logprobs > values[:, None]).sum(dim=1) + 1) if wants_ranks else None

    def collect(self) -> list[Logprob]:
        token_ids, values, top_values, top_ids, wanted = (column.numpy() for column in self._columns)
        if top_ids.shape[1] > 1:
            top_ids = np.take_along_axis(top_ids, np.lexsort((top_ids, -top_values)), axis=1)  # ties go by id
        top = np.empty(top_ids.shape, "f4,i4")  # laid out as `types.RANKED`
        top["f0"], top["f1"] = top_values, top_ids
        counts, wanted = (top_values > RULED_OUT).sum(axis=1).tolist(), wanted.astype(np.float32, copy=False)
        ranks = [0] * len(counts) if self._ranks is None else self._ranks.tolist()
        rows = zip(self._queries, token_ids.tolist(), values.tolist(), top, counts, wanted, ranks, strict=True)
        return [
            Logprob(
                token,
                value,
                best[: min(count, query.num_top)].tobytes(),
                chosen[: len(query.token_ids)].tobytes(),
                rank * query.wants_ranks,
            )
            for query, token, value, best, count, chosen, rank in rows
        ]


def _log_softmax(logits: Tensor) -> Tensor:
    """On a GPU, PyTorch sums a row in an order that depends on its address, so all rows are aligned alike."""
    width = logits.shape[1]
    if logits.is_cuda and width % 8:
        return torch.nn.functional.pad(logits, (0, -width % 8), value=-torch.inf).log_softmax(dim=1)[:, :width]
    return logits.log_softmax(dim=1)


def _find_best(logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Values and ids. Of tokens that tie for the last place, the lowest ids win, as they do in `topk` on a GPU."""
    if logprobs.is_cuda or not 0 < count < logprobs.shape[1]:
        values, ids = logprobs.topk(count)
        return values, ids
    values, ids = logprobs.topk(count + 1)
    for row in ((values[:, -1] == values[:, -2]) & (values[:, -1] > RULED_OUT)).nonzero()[:, 0].tolist():
        last = values[row, -1]
        num_above = int((values[row] > last).sum())
        ids[row, num_above:] = (logprobs[row] == last).nonzero()[: count + 1 - num_above, 0]
    return values[:, :count], ids[:, :count]
