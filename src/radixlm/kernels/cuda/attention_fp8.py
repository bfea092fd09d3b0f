"""Lets prefill over an FP8 cache use `attention_hopper.py`, whose copies cannot convert what they move.

The contexts of a step's longer spans are first converted, exactly, into a 16-bit pool in scratch memory. Its pages
have RUN positions and lie in order, one context after another. It takes these work lists:

    runs    last row of a span, first position of one scratch page
    places  at each span's first row, its first scratch page
"""

import numpy as np
import triton
import triton.language as tl

from radixlm.kernels.cuda.attention_schedule import _enumerate_runs
from radixlm.kernels.cuda.common import wait_for_inputs
from radixlm.kernels.cuda.dequantize import from_cache
from radixlm.kernels.operands import Heads, Ints, Layout

RUN = 16
# An estimate. Converting a position moves 6 bytes for each dimension of a KV head, and a query spends 4 operations on
# each dimension of its own heads. With 4 of those to a KV head, that costs an H100 as much as about 75 queries do.
MIN_QUERIES_PER_KEY = 256
MAX_PAST_BYTES = 1 << 28  # of cached context. The warm-up has none, so this must fit the pool's margin


def schedule_conversion(layout: Layout, heads: Heads) -> dict[str, Ints]:
    """Empty if converting would not pay or not fit. Spans of one token go to `attention.decode`, which reads FP8."""
    is_long = layout.lengths > 1
    sizes = (layout.starts + layout.lengths).astype(np.int64) * is_long
    past_bytes = 4 * heads.num_kv * heads.dim * int(layout.starts[is_long].sum())
    if not is_long.any() or past_bytes > MAX_PAST_BYTES or sizes @ layout.lengths < MIN_QUERIES_PER_KEY * sizes.sum():
        return {}
    counts = (-(-sizes // RUN)).astype(np.int32)
    span, run = _enumerate_runs(counts)
    places = np.zeros((layout.first_rows + layout.lengths).max(), np.int32)
    places[layout.first_rows] = counts.cumsum() - counts
    return {"runs": np.stack([(layout.first_rows + layout.lengths - 1)[span], run * RUN], axis=1), "places": places}


@triton.jit
def convert_pages(
    keys, values, pages, slots, positions, runs, new_keys, new_values, new_pages, pages_stride,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, RUN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one KV head of one scratch page. `new_pages` gets the page table, which is 0, 1, 2 and so on.

    The next kernel is not released early, since it may read a page table before it waits.
    """
    page, kv_head = tl.program_id(0), tl.program_id(1)
    last_row, n = tl.load(runs + 2 * page), tl.load(runs + 2 * page + 1) + tl.arange(0, RUN)[:, None]
    inside, d = n <= tl.load(positions + last_row), tl.arange(0, DIM)[None, :]
    old = tl.load(pages + tl.load(slots + last_row).to(tl.int64) * pages_stride + n // PAGE, inside, other=0)
    source = ((old.to(tl.int64) * KV_HEADS + kv_head) * PAGE + n % PAGE) * DIM + d
    target = ((page.to(tl.int64) * KV_HEADS + kv_head) * RUN + tl.arange(0, RUN)[:, None]) * DIM + d
    wait_for_inputs(OVERLAP)
    DTYPE: tl.constexpr = new_keys.dtype.element_ty
    tl.store(new_keys + target, from_cache(tl.load(keys + source, inside, other=0.0), DTYPE))
    tl.store(new_values + target, from_cache(tl.load(values + source, inside, other=0.0), DTYPE))
    tl.store(new_pages + page, page, kv_head == 0)
