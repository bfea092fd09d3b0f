"""Made-up steps, with which start-up compiles kernels, measures scratch memory and captures graphs.

They run before any request. Every page table is still zero, so they all read and write page 0.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator

import numpy as np

from radixlm.kernels.operands import Layout, size_class
from radixlm.plan import Admission, Plan, SharedPrefix, Span
from radixlm.sampling import Masks
from radixlm.types import LogprobQuery, Request, Sampling, Stopping
from radixlm.worker.worker import Stepper

MAX_CONTEXT = 8192  # long enough that sharing a prefix pays


def rehearse(runner: Stepper, num_slots: int, chunk_tokens: int, context_length: int) -> None:
    """Run a step of every size class, and every way of reading out its logits."""
    context = min(context_length, MAX_CONTEXT)
    plain = Request("", array("i", [0]))
    for count in size_classes(num_slots):
        admissions = [Admission(slot, plain, plain.prompt) for slot in range(count)]
        spans = [Span(slot, context - 1, 1, 1) for slot in range(count)]
        for shared in _sharings(count, context):
            runner.sample(runner.forward(Plan(admissions, [], spans, shared))).wait()

    for count in size_classes(chunk_tokens + num_slots):
        length = max(min(count, context - 1), 1)
        sampling = Sampling(top_p=0.9, repetition_penalty=1.1, logit_bias=((0, 1.0),))
        query = LogprobQuery(prompt_start=0, num_top=5, token_ids=(0,))
        request = Request("", array("i", [0]) * length, sampling, Stopping(1, 1, frozenset([0])), query)
        slots = range(min(-(-count // length), num_slots))
        admissions = [Admission(slot, request, request.prompt) for slot in slots]
        lengths = [min(length, count - slot * length) for slot in slots]
        spans = [Span(slot, 0, size, size) for slot, size in enumerate(lengths)]
        launched = runner.forward(Plan(admissions, [], spans, []))
        num_words = 0 if launched.logits is None else -(-launched.logits.shape[1] // 32)
        runner.sample(launched, Masks(launched.slots[:1], np.full((1, num_words), -1, np.int32))).fence.wait()


def decode_layouts(sizes: list[int], context_length: int, num_slots: int | None = None) -> Iterator[Layout]:
    """A step of each size, with and without a shared prefix; largest first."""
    context = min(context_length, MAX_CONTEXT)
    for size in sorted(sizes, reverse=True):
        rows, ones = np.arange(size, dtype=np.int32), np.ones(size, np.int32)
        for shared in _sharings(size, context):
            yield Layout(rows % (num_slots or size), ones * (context - 1), ones, rows, shared, None)


def _sharings(count: int, context: int) -> list[list[SharedPrefix]]:
    return [[], [SharedPrefix(context - 1, list(range(count)))]] if count > 1 else [[]]


def size_classes(largest: int) -> list[int]:
    return sorted({min(size_class(count), largest) for count in range(1, largest + 1)})
