"""The worker's half of a speculative algorithm, and the copying of the host's n-gram guesses."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from torch import Tensor

from radixlm.kernels.operands import Layout, Tables
from radixlm.kernels.transfer import upload
from radixlm.model_runner.model_runner import ModelRunner
from radixlm.plan import Draft, PageWrite, Plan, Span


class Drafter:
    """NGRAM needs no more than this base class. None of its methods waits for the device."""

    follows = False  # whether it needs `follow`
    runner: ModelRunner | None = None  # if it is a model
    features: Tensor | None = None  # [row, feature]: what it reads of the model's latest forward pass, if anything

    def __init__(self, target: ModelRunner) -> None:
        self.tables, self.kernels = target.tables, target.kernels

    def propose(self, spans: Sequence[Span], drafts: Sequence[Draft]) -> None:
        """Write each span's drafts into the token table, after its sequence's last token. They stay uncounted."""

    def before_sampling(self) -> None:
        """The tables still describe the step as the model computed it."""

    def follow(self, layout: Layout, slots: Tensor, last_rows: Tensor) -> None:
        """If it `follows`: a step has been sampled. In each of the `slots`, the new token came from its last row."""

    def place_pages(self, plan: Plan) -> list[PageWrite]:
        """The plan's page writes, with the numbers that the pages have on this rank."""
        return plan.page_writes

    def allocate_pools(self, num_pages: int) -> None:
        """Allocate the KV pools of the drafter's cache group."""

    def warm_up(self) -> None:
        """Use the kernels that plans will need and that the worker's warm-up does not reach."""

    def capture_graphs(self) -> None:
        """From now on, replay CUDA graphs or CPU recordings."""

    def drop_graphs(self) -> None:
        pass


def write_guesses(tables: Tables, spans: Sequence[Span], drafts: Sequence[Draft]) -> None:
    """`Drafter.propose` for the drafts that the host has guessed from n-grams."""
    firsts = accumulate((len(draft.guess) for draft in drafts), initial=0)
    entries = [
        (spans[draft.span].slot, index, first - draft.guess_first)
        for draft, first in zip(drafts, firsts, strict=False)
        for index in range(draft.num_tokens)
    ]
    guesses = [token_id for draft in drafts for token_id in draft.guess]
    given = upload(np.concatenate([np.array(entries).T.ravel(), guesses], dtype=np.int32), tables.tokens.device)
    slots, indices, shifts, tokens = given.split([len(entries)] * 3 + [len(guesses)])
    positions = tables.num_tokens[slots] + indices
    # A sequence that ended or jumped in the step before may be anywhere, and a bad index is fatal on a GPU.
    tables.tokens[slots, positions] = tokens[(positions + shifts).clamp_(0, len(guesses) - 1)]
