"""Penalties, logit bias, `min_new_tokens`, `bad_words` and a transcript's rules, applied to logits in place.

What a sequence has generated is read from the device's token table, so all are exact while steps overlap.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from radixlm.kernels.operands import Tables
from radixlm.kernels.transfer import upload
from radixlm.sampling.timestamps import restrict
from radixlm.types import Request

LIMIT = 1e30  # logits stay finite, even after division by the smallest temperature


class Adjustment:
    """One request's changes to its logits."""

    def __init__(self, request: Request) -> None:
        sampling, stopping = request.sampling, request.stopping
        self.penalties = (sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty)
        self.transcript = sampling.transcript
        self.penalizes = self.penalties != (1, 0, 0)
        self.biased_ids = np.array([token_id for token_id, _ in sampling.logit_bias], np.int64)
        self.biases = np.array([bias for _, bias in sampling.logit_bias], np.float32)
        self.stop_ids = np.fromiter(stopping.token_ids if stopping.min_new_tokens else (), np.int64)
        self.min_length = len(request.prompt) + stopping.min_new_tokens
        self.output_positions = range(len(request.prompt), len(request.prompt) + stopping.max_new_tokens)
        self.bad_ids = np.array([word[-1] for word in sampling.bad_words], np.int64)
        # For each token that must come before a bad one: (its word, how far back it is, its id).
        leads = [
            (i, back, word[-1 - back]) for i, word in enumerate(sampling.bad_words) for back in range(1, len(word))
        ]
        self.bad_leads = np.array(leads, np.int64).reshape(-1, 3)

    @staticmethod
    def is_needed(request: Request) -> bool:
        s = request.sampling
        penalizes = s.repetition_penalty != 1 or s.frequency_penalty or s.presence_penalty
        return bool(penalizes or s.logit_bias or s.bad_words or s.transcript or request.stopping.min_new_tokens)


def adjust(logits: Tensor, slots: Tensor, lengths: Tensor, adjustments: Sequence[Adjustment], tables: Tables) -> None:
    """Each row follows the first `lengths` tokens of its slot."""
    device = logits.device
    logits.nan_to_num_(torch.nan, posinf=torch.nan, neginf=-torch.inf)  # or the clamp below would hide an overflow
    if any(a.penalizes for a in adjustments):
        first = min(a.output_positions.start for a in adjustments)
        end = max(a.output_positions.stop for a in adjustments)
        positions = torch.arange(first, end, device=device)
        is_output = (positions >= tables.num_prompt_tokens[slots, None]) & (positions < lengths[:, None])
        counts = torch.zeros_like(logits).scatter_add_(1, tables.tokens[slots, first:end].long(), is_output.float())
        penalties = upload(np.array([a.penalties for a in adjustments], np.float32), device)
        repetition, frequency, presence = penalties.clamp(-LIMIT, LIMIT).split(1, dim=1)
        repetition = repetition.clamp(min=1 / LIMIT)
        penalized = torch.where(logits > 0, logits / repetition, logits * repetition) - counts * frequency - presence
        torch.where(counts > 0, penalized, logits, out=logits)

    def index(ids: list[np.ndarray]) -> tuple[Tensor, Tensor]:
        rows = np.repeat(np.arange(len(ids)), [len(row) for row in ids])
        return upload(rows, device), upload(np.concatenate(ids), device)

    if any(len(a.biased_ids) for a in adjustments):
        biases = upload(np.concatenate([a.biases for a in adjustments]), device)
        logits[index([a.biased_ids for a in adjustments])] += biases
    logits.clamp_(-LIMIT, LIMIT)
    if any(len(a.stop_ids) for a in adjustments):
        rows, ids = index([a.stop_ids for a in adjustments])
        too_short = lengths < upload(np.array([a.min_length for a in adjustments]), device)
        logits[rows, ids] = logits[rows, ids].masked_fill(too_short[rows], -2 * LIMIT)
    if any(len(a.bad_ids) for a in adjustments):
        rows, ids = index([a.bad_ids for a in adjustments])
        first_words = accumulate((len(a.bad_ids) for a in adjustments[:-1]), initial=0)
        leads = [a.bad_leads + np.array([first, 0, 0]) for a, first in zip(adjustments, first_words, strict=True)]
        words, back, expected = upload(np.concatenate(leads), device).unbind(1)
        own, at = slots[rows[words]], lengths[rows[words]] - back
        differs = (tables.tokens[own, at.clamp(min=0)] != expected) | (at < tables.num_prompt_tokens[own])
        num_differing = torch.zeros_like(ids).index_add_(0, words, differs.long())
        ceilings = torch.where(num_differing > 0, LIMIT, -2 * LIMIT).to(logits.dtype)
        logits.view(-1).scatter_reduce_(0, rows * logits.shape[1] + ids, ceilings, "amin")  # words may end alike
    for rules in {a.transcript for a in adjustments if a.transcript}:  # a model has two: with timestamps and without
        rows = upload(np.array([row for row, a in enumerate(adjustments) if a.transcript == rules]), device)
        restrict(restricted := logits[rows], slots[rows], lengths[rows], rules, tables, -2 * LIMIT)
        logits[rows] = restricted
