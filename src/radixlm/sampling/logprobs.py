"""Log-probabilities: computed on the device now, read on the host later."""

from collections.abc import Sequence

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from radixlm.kernels.transfer import download, upload
from radixlm.types import RULED_OUT, Logprob, LogprobQuery


def count_slice_rows(vocab_size: int, device: torch.device) -> int:
    """How many vocabulary-wide rows of scratch to hold at once."""
    return max((1 << 22 if device.type == "cpu" else 1 << 25) // vocab_size, 1)


class Readout:
    """Computes the logprobs that `queries` ask for, one for each row. `token_ids` are the sampled or prompt tokens."""

    def __init__(
        self, logits: Tensor, token_ids: Tensor, queries: Sequence[LogprobQuery], filters: Tensor | None = None
    ) -> None:
        """`filters` are the rows of `Tables.sampling` that chose the tokens, if they were sampled."""
        self._queries = queries
        wanted = np.zeros((len(queries), max(len(query.token_ids) for query in queries)), np.int64)
        for row, query in zip(wanted, queries, strict=True):
            row[: len(query.token_ids)] = query.token_ids
        logprobs = _log_softmax(logits).clamp_(min=RULED_OUT)
        # The ids are garbage while warm-up only compiles kernels, and a bad index is fatal to a CUDA context.
        columns = token_ids.long().clamp_(0, logits.shape[1] - 1)[:, None]
        self._entropies = self._kept = None
        if filters is not None and any(query.wants_entropy for query in queries):
            self._entropies = download(torch.special.entr(logprobs.exp()).sum(dim=1))
        if filters is not None and (listed := [row for row, query in enumerate(queries) if query.max_kept_tokens]):
            rows = upload(np.array(listed), logits.device)
            kept = _find_kept(logprobs[rows], filters[rows]).scatter_(1, columns[rows], True)
            logprobs[rows] = _log_softmax(logits[rows].masked_fill_(~kept, -torch.inf)).clamp_(min=RULED_OUT)
            self._kept = listed, download(_pack_bits(kept))
        top = _find_best(logprobs, min(max(query.num_top for query in queries), logits.shape[1]))
        values = logprobs.gather(1, columns)[:, 0]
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
        found = [
            Logprob(
                token,
                value,
                best[: min(count, query.num_top)].tobytes(),
                chosen[: len(query.token_ids)].tobytes(),
                rank * query.wants_ranks,
            )
            for query, token, value, best, count, chosen, rank in rows
        ]
        if self._entropies is not None:
            found = [replace(at, entropy=each) for at, each in zip(found, self._entropies.tolist(), strict=True)]
        if self._kept is not None:
            for row, bits in zip(self._kept[0], self._kept[1].numpy(), strict=True):
                found[row] = replace(found[row], packed_kept=_list_bits(bits).astype(np.int32).tobytes())
        return found


def _find_kept(logprobs: Tensor, filters: Tensor) -> Tensor:
    """The tokens that pass top-k, top-p and min-p, by the rules of `Kernels.sample`. A greedy row keeps none.

    The sampling kernel adds in another order, so at the edge of top-p it may choose a token that is not among these.
    """
    temperatures, top_k, top_p, min_p = filters.split(1, dim=1)
    ranked, width = logprobs.sort(dim=1, descending=True).values, logprobs.shape[1]
    last = (ranked[:, :-1].exp().cumsum(dim=1) < top_p).sum(dim=1, keepdim=True).where(top_p < 1, width - 1)
    least = ranked.gather(1, last.minimum(top_k.long().where(top_k > 0, width) - 1))
    least = least.maximum(ranked[:, :1] + min_p.log())
    kept: Tensor = (logprobs >= least) & (logprobs > RULED_OUT) & (temperatures > 0)
    return kept


def _pack_bits(mask: Tensor) -> Tensor:
    """The number of kept tokens is not known without waiting for the device, so the whole mask is downloaded."""
    octets = torch.nn.functional.pad(mask, (0, -mask.shape[1] % 8)).view(len(mask), -1, 8).byte()
    return (octets << torch.arange(8, dtype=torch.uint8, device=mask.device)).sum(dim=2, dtype=torch.uint8)


def _list_bits(octets: NDArray[np.uint8]) -> NDArray[np.intp]:
    used = octets.nonzero()[0]
    indices, bits = np.unpackbits(octets[used, None], axis=1, bitorder="little").nonzero()
    return used[indices] * 8 + bits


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
