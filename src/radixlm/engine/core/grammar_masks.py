"""A grammar's masks for the rows of a span that has drafts.

They go as far as the drafts are allowed, and stop where the grammar forces tokens or ends. Drafts are accepted only
as far as the masks go, so a jump can follow only a step's last token, as it does without speculation.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
from numpy.typing import NDArray

from radixlm.grammar.guide import Guide, compute_masks
from radixlm.sampling import Masks
from radixlm.scheduler import Scheduler, Sequence
from radixlm.scheduler.drafts import Planner
from radixlm.scheduler.grammar_budget import DEADLINE_SECONDS
from radixlm.speculative.verifier import Drafted
from radixlm.worker import Launched


class DraftMasker:
    def __init__(self, planner: Planner, mask_plain: Callable[[Launched], Masks | None], vocab_size: int) -> None:
        self._scheduler = planner._scheduler
        self._planner, self._mask_plain, self._vocab_size = planner, mask_plain, vocab_size

    def __call__(self, launched: Launched) -> Masks | None:
        if not isinstance(launched, Drafted):
            return self._mask_plain(launched)
        guides = self._planner.find_guides()
        return _mask_drafts(self._scheduler, guides, launched, self._vocab_size) if guides else None


def mask_in_time(scheduler: Scheduler, guided: Mapping[int, Sequence], vocab_size: int) -> NDArray[np.int32]:
    sequences = list(guided.values())
    masks, left_out = compute_masks([cast(Guide, seq.guide) for seq in sequences], vocab_size, DEADLINE_SECONDS)
    for index in left_out:
        scheduler.postpone(sequences[index])
    return masks


def _mask_drafts(
    scheduler: Scheduler, guides: Mapping[int, Sequence | None], launched: Drafted, vocab_size: int
) -> Masks | None:
    """`guides` go by slot. A slot with None is to accept no drafts, and may sample anything."""
    guided = {slot: seq for slot, seq in guides.items() if seq is not None}
    firsts = dict(zip(guided, mask_in_time(scheduler, guided, vocab_size), strict=True))
    current = {slot: cast(Guide, seq.guide) for slot, seq in guided.items() if seq.lease}
    deadline = time.monotonic() + DEADLINE_SECONDS
    drafts = launched.read_drafts()
    slots, rows = [], []
    for slot in guides:
        slots.append(slot)
        rows.append(firsts[slot] if slot in current else np.full(-(-vocab_size // 32), -1, np.int32))
        ahead = None
        for token_id in drafts.get(slot, ()) if slot in current else ():
            if not rows[-1][token_id // 32] >> token_id % 32 & 1 or time.monotonic() > deadline:
                break
            ahead = ahead or current[slot].fork()
            forced, finish = ahead.advance(token_id)
            if forced or finish:
                break
            slots.append(slot)
            rows.append(compute_masks([ahead], vocab_size)[0][0])
    return Masks(slots, np.stack(rows))
