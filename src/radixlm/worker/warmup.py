"""Warm-up: runs a dummy step of every size class, so that no request waits for a kernel to be compiled or loaded."""

from array import array
from collections.abc import Iterator

import numpy as np

from radixlm.kernels.operands import Layout
from radixlm.model_runner.dummy_batches import MAX_CONTEXT, decode_layouts, list_sharings, size_classes
from radixlm.model_runner.model_runner import ModelRunner
from radixlm.plan import Admission, Draft, DraftLimits, Plan, Span
from radixlm.sampling import Masks
from radixlm.speculative.draft_models import StandaloneDrafter
from radixlm.speculative.verifier import DraftVerifier
from radixlm.types import LogprobQuery, Request, Sampling, Stopping
from radixlm.worker.worker import Worker


def warm_up(worker: Worker, chunk_tokens: int) -> None:
    """`chunk_tokens` is the most prompt tokens in a step. Every way of reading out logits is used too."""
    num_slots, context = worker.sizes.num_slots, min(worker.sizes.context_length, MAX_CONTEXT)
    plain = Request("", array("i", [0]))
    for count in size_classes(num_slots):
        admissions = [Admission(slot, plain, plain.prompt) for slot in range(count)]
        spans = [Span(slot, context - 1, 1, 1) for slot in range(count)]
        for shared in list_sharings(count, context):
            worker.sample(worker.forward(Plan(admissions, [], spans, shared))).wait()

    for count in size_classes(chunk_tokens + num_slots):
        length = max(min(count, context - 1), 1)
        sampling = Sampling(top_p=0.9, repetition_penalty=1.1, logit_bias=((0, 1.0),))
        query = LogprobQuery(prompt_start=0, num_top=5, token_ids=(0,))
        request = Request("", array("i", [0]) * length, sampling, Stopping(1, 1, frozenset([0])), query)
        slots = range(min(-(-count // length), num_slots))
        admissions = [Admission(slot, request, request.prompt) for slot in slots]
        lengths = [min(length, count - slot * length) for slot in slots]
        _run_masked(worker, Plan(admissions, [], [Span(slot, 0, n, n) for slot, n in enumerate(lengths)], []))
    if worker.verifier:
        _warm_up_drafts(worker, worker.verifier)


def warm_up_two_way(runner: ModelRunner, num_tokens: int) -> None:
    """Attention that looks ahead is a kernel of its own. This is only for `Kernels.prepare`: no slot has tokens yet."""
    zero, lookahead = np.zeros(1, np.int32), np.arange(num_tokens, dtype=np.int32)[::-1].copy()
    runner(Layout(zero, zero, zero + num_tokens, zero, [], None, lookahead=lookahead))


def _run_masked(worker: Worker, plan: Plan) -> None:
    step = worker.forward(plan)
    num_words = 0 if step.logits is None else -(-step.logits.shape[1] // 32)
    worker.sample(step, Masks(step.slots[:1], np.full((1, num_words), -1, np.int32))).fence.wait()


def _warm_up_drafts(worker: Worker, verifier: DraftVerifier) -> None:
    sizes, limits = worker.sizes, verifier.limits
    counts = size_classes(limits.max_rows) if sizes.graph_sizes else []
    for layout in decode_layouts(counts, sizes.context_length, sizes.num_slots):
        worker.runner(layout)
    verifier.drafter.warm_up()
    max_catch_up = sizes.chunk_tokens if isinstance(verifier.drafter, StandaloneDrafter) else 0
    for index, (num_drafts, length) in enumerate(_list_draft_steps(limits, sizes.context_length, max_catch_up)):
        sampling, query = Sampling(top_p=0.9, repetition_penalty=1.1), LogprobQuery(num_top=5) if index else None
        request = Request("", array("i", [0]) * length, sampling, Stopping(1), query)
        admissions = [Admission(slot, request, request.prompt) for slot in range(len(num_drafts))]
        spans = [Span(slot, length - 1, 1 + count, 1 + count) for slot, count in enumerate(num_drafts)]
        drafts = [Draft(i, n, 0, True, length, catch_up=range(length - 1)) for i, n in enumerate(num_drafts) if n]
        guesses = [draft._replace(guess=[0] * draft.num_tokens) for draft in drafts]
        for some in (drafts,) if index else (drafts, guesses):
            _run_masked(worker, Plan(admissions, [], spans, [], drafts=some))
            worker.runner.tables.tokens[: len(spans)].zero_()  # kernels that only compile leave garbage


def _list_draft_steps(limits: DraftLimits, context_length: int, max_catch_up: int) -> Iterator[tuple[list[int], int]]:
    """Each span's drafts and the sequences' length, for each size class of spans, of rows and of catching up."""
    max_depth, max_spans, max_rows, max_drafts, _ = limits
    if not (max_depth and max_spans):
        return
    for count in size_classes(max_spans):
        yield [min(max_depth, 2) if count == 1 and max_rows > 2 else 1] * min(count, max_drafts), 2
    for num_rows in size_classes(max_rows)[1:]:
        num_spans = min(max(num_rows // 2, 1), max_spans)
        num_drafts = min(num_rows - num_spans, max_drafts)
        yield [min(len(range(i, num_drafts, num_spans)), max_depth) for i in range(num_spans)], 2
    longest = context_length - max_depth - 2
    for num_rows in size_classes(max_catch_up + 2 * max_spans) if max_catch_up else ():
        num_spans = min(-(-num_rows // longest), max_spans, max_drafts)
        yield [1] * num_spans, max(min(num_rows // num_spans, longest), 2)
