"""Whisper's rules for which tokens may come next, applied to logits in place and with no wait for the device.

A transcript with timestamps is a series of segments, each of which reads `start text end`. Times never go back.
"""

import numpy as np
import torch
from torch import Tensor

from radixlm.kernels.operands import Tables
from radixlm.kernels.transfer import upload
from radixlm.types import TranscriptRules


def restrict(
    logits: Tensor, slots: Tensor, lengths: Tensor, rules: TranscriptRules, tables: Tables, banned: float
) -> None:
    """Each row follows the first `lengths` tokens of its slot. A token that may not come next gets `banned`."""
    device, starts = logits.device, tables.num_prompt_tokens[slots]
    is_first = (lengths == starts)[:, None]
    suppressed = upload(np.array(rules.suppressed_first, np.int64), device)
    logits[:, suppressed] = logits[:, suppressed].masked_fill(is_first, banned)
    if (zero := rules.first_timestamp_id) is None:
        return

    tokens, positions = tables.tokens[slots], torch.arange(tables.tokens.shape[1], device=device)
    is_stamp = (tokens >= zero) & (positions >= starts[:, None]) & (positions < lengths[:, None])
    last, before_last = (is_stamp.gather(1, (lengths[:, None].long() - back).clamp_(min=0)) for back in (1, 2))
    has_begun = last & (before_last | (lengths == starts + 1)[:, None])  # a segment, whose text must follow
    has_ended = last & ~has_begun  # the next may begin at the same time
    earliest = torch.where(is_stamp, tokens - zero + (~has_ended).int(), 0).amax(dim=1, keepdim=True)

    texts, stamps = logits[:, :zero], logits[:, zero:]
    times = torch.arange(stamps.shape[1], device=device)
    stamps.masked_fill_(has_begun | (times < earliest) | (is_first & (times > rules.max_first_timestamp)), banned)
    texts[:, -1] = banned  # <|notimestamps|>
    texts[:, : rules.eos_token_id].masked_fill_(has_ended, banned)
    # The probability of a time is spread over its neighbours, so their sum is compared with the best other token.
    wants_stamp = stamps.logsumexp(dim=1, keepdim=True) > texts.amax(dim=1, keepdim=True)
    texts.masked_fill_(is_first | wants_stamp, banned)
