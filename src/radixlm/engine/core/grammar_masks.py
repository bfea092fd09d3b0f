"""Computes the token masks for the rows that a step samples: those of grammars, and those that close reasoning.

In a span with drafts the masks go as far as the grammar allows the drafts, and stop where it forces tokens or ends.
Drafts are accepted only as far as the masks go, so a jump can follow only a step's last token. The masks also stop
before a token that may be forced to close the reasoning, so that token is always the first of its span.
"""

import time
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from radixlm.grammar.matcher import GrammarMatcher, compute_masks
from radixlm.sampling import Masks
from radixlm.scheduler import Scheduler
from radixlm.scheduler.grammar_budget import DEADLINE_SECONDS
from radixlm.worker.step import LaunchedStep


def compute_step_masks(scheduler: Scheduler, step: LaunchedStep, vocab_size: int) -> Masks | None:
    """The masks for the oldest plan that has not been committed."""
    if not (constrained := scheduler.find_constrained()):
        return None
    due = [(slot, seq, seq.matcher) for slot, seq in constrained.items() if seq and seq.matcher]
    firsts, left_out = compute_masks([matcher for *_, matcher in due], vocab_size, DEADLINE_SECONDS)
    for index in left_out:
        scheduler.postpone(due[index][1])
    if step.drafts is None and not any(seq and seq.reasoning and seq.reasoning.forced for seq in constrained.values()):
        return Masks([slot for slot, *_ in due], firsts)

    # A single row that allows everything makes a span accept none of its drafts.
    anything = np.full(firsts.shape[1], -1, np.int32)
    rows = {slot: [anything] for slot in constrained}
    masks = {slot: first for (slot, *_), first in zip(due, firsts, strict=True)}
    drafts = step.drafts.read() if step.drafts else {}
    deadline = time.monotonic() + DEADLINE_SECONDS
    for slot, seq in constrained.items():
        if not (seq and seq.alloc):
            continue
        first, num_free = masks.get(slot, anything), seq.reasoning.num_free if seq.reasoning else None
        if seq.reasoning and seq.reasoning.forced:
            rows[slot] = [_narrow(first, seq.reasoning.forced[0])]
        elif seq.matcher:
            following = _follow_drafts(seq.matcher, first, drafts.get(slot, []), vocab_size, deadline)
            rows[slot] = list(islice(following, num_free))
        else:
            rows[slot] *= num_free or 1
    return Masks([slot for slot, own in rows.items() for _ in own], np.stack(list(chain(*rows.values()))))


def _narrow(mask: NDArray[np.int32], token_id: int) -> NDArray[np.int32]:
    """A mask that allows only this token, if `mask` allows it."""
    only = np.zeros_like(mask)
    only.view(np.uint32)[token_id // 32] = 1 << token_id % 32
    return only if (only & mask).any() else mask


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
