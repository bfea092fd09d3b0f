"""Computes the grammar masks for the rows that a step samples.

In a span with drafts the masks go as far as the grammar allows the drafts, and stop where it forces tokens or ends.
Drafts are accepted only as far as the masks go, so a jump can follow only a step's last token.
"""

import time
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from radixlm.grammar.matcher import GrammarMatcher, compute_masks
from radixlm.sampling import Masks
from radixlm.scheduler import Scheduler
from radixlm.scheduler.grammar_budget import DEADLINE_SECONDS
from radixlm.worker.step import LaunchedStep


def compute_step_masks(scheduler: Scheduler, step: LaunchedStep, vocab_size: int) -> Masks | None:
    """The masks for the latest plan. Every earlier plan must have been committed."""
    if not (constrained := scheduler.find_constrained()):
        return None
    due = [(slot, seq, seq.matcher) for slot, seq in constrained.items() if seq and seq.matcher]
    firsts, left_out = compute_masks([matcher for *_, matcher in due], vocab_size, DEADLINE_SECONDS)
    for index in left_out:
        scheduler.postpone(due[index][1])
    if step.drafts is None or step.layout is None:
        return Masks([slot for slot, *_ in due], firsts)

    # A single row that allows everything makes a span accept none of its drafts.
    rows = {slot: [np.full(firsts.shape[1], -1, np.int32)] for slot in constrained}
    drafts, deadline = step.drafts.read(step.layout), time.monotonic() + DEADLINE_SECONDS
    for (slot, seq, matcher), first in zip(due, firsts, strict=True):
        if seq.alloc:
            rows[slot] = list(_follow_drafts(matcher, first, drafts.get(slot, []), vocab_size, deadline))
    return Masks([slot for slot, own in rows.items() for _ in own], np.concatenate(list(rows.values())))


def _follow_drafts(
    matcher: GrammarMatcher, mask: NDArray[np.int32], drafts: list[int], vocab_size: int, deadline: float
) -> Iterator[NDArray[np.int32]]:
    """`mask`, and then the mask after each draft."""
    yield mask
    ahead = None
    for token_id in drafts:
        if not mask[token_id // 32] >> token_id % 32 & 1 or time.monotonic() > deadline:
            return
        ahead = ahead or matcher.fork()
        if any(ahead.advance(token_id)):
            return
        yield (mask := compute_masks([ahead], vocab_size)[0][0])
