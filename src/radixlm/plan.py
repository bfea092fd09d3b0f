"""The plan of one step, which the scheduler sends to the worker, and the result that comes back. Integers only."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from radixlm.types import Logprob, Request

NOT_FINITE = -1  # reported in place of a token whose logits held NaN or infinity


class Span(NamedTuple):
    """Compute `length` positions of the sequence in `slot`, and logits for the last `num_logits` of them.

    `start` is an upper bound. The device knows how many tokens the sequence really has, and begins no later than at
    the last of them. Logits at the last known token choose the next one; earlier logits score the prompt.
    """

    slot: int
    start: int
    length: int
    num_logits: int


class Admission(NamedTuple):
    """`slot` now belongs to `request`, with these tokens: its prompt, and its output so far if it was retracted."""

    slot: int
    request: Request
    tokens: array  # type: ignore[type-arg]
    dp_rank: int | None = None  # the data-parallel attention group that serves it; None in warm-up, for all groups


class Jump(NamedTuple):
    """Jump-forward: from position `first` on, the sequence in `slot` has `tokens`, whatever was sampled there."""

    slot: int
    first: int
    tokens: array  # type: ignore[type-arg]


class PageWrite(NamedTuple):
    """Entries `first` onwards of a slot's page table in one cache group."""

    group: int
    slot: int
    first: int
    pages: list[int]


class SharedPrefix(NamedTuple):
    """Spans of length 1 whose first `num_tokens` positions lie in the same pages of every unwindowed group."""

    num_tokens: int
    spans: list[int]  # indices into `Plan.spans`


class StateMoves(NamedTuple):
    """The snapshots that a step's recurrent layers read and write, besides each slot's live state.

    States are numbered: first the slots' live ones, then the snapshots. No snapshot is both read and written.
    """

    restores: dict[int, int]  # by slot: the snapshot from which its span starts. At position 0 there is no state
    saves: dict[int, list[tuple[int, int]]]  # by slot, ascending: (tokens computed by then, snapshot to write)


class DraftLimits(NamedTuple):
    """The largest steps with drafts that the worker is prepared for."""

    max_depth: int  # drafts of one span
    max_spans: int  # a step with more has no drafts
    max_rows: int  # that a step with drafts samples
    max_drafts: int  # in a step
    max_mixed_rows: int = 0  # of a step that has prefill chunks besides its drafts


class Draft(NamedTuple):
    """What a drafter does for one span, whose positions after the first hold `num_tokens` drafts."""

    span: int  # an index into `Plan.spans`
    num_tokens: int
    num_computed: int  # a lower bound on the span's start
    has_grammar: bool  # whether the host needs the drafts, for a grammar's masks
    guess_first: int = 0
    guess: Sequence[int] = ()  # if the host drafts: its tokens from `guess_first` on, as far as the span may reach
    catch_up: range = range(0)  # positions before the span's start that a draft model must compute first


class Copy(NamedTuple):
    """Whole pages of one cache group, from the host tier to the device or the other way."""

    group: int
    is_load: bool  # to the device
    host_pages: list[int]
    device_pages: list[int]
    dp_rank: int = 0


class Copies(NamedTuple):
    """A step's KV copies, numbered by `ticket`. They overlap the step, which waits only for the ticket `awaited`."""

    ticket: int
    copies: list[Copy]
    awaited: int


class Plan(NamedTuple):
    """One step. The worker applies the admissions, page writes and jumps, then computes the spans."""

    admissions: list[Admission]
    page_writes: list[PageWrite]
    spans: list[Span]
    shared_prefixes: list[SharedPrefix]
    jumps: Sequence[Jump] = ()
    state_moves: StateMoves | None = None
    drafts: Sequence[Draft] = ()  # a span that has one begins at its sequence's last token
    copies: Copies | None = None


class Result(Struct, frozen=True):
    """What a plan produced, by slot."""

    token_ids: dict[int, int]
    logprobs: dict[int, Logprob] = {}
    prompt_logprobs: dict[int, list[Logprob]] = {}
    hidden_states: dict[int, list[bytes]] = {}  # a vector for each position that had logits
    accepted: dict[int, list[int]] = {}  # of each span with drafts: those that come before the sampled token
    accepted_logprobs: dict[int, list[Logprob]] = {}
    copied: int = 0  # the latest ticket whose copies had ended by then
    routed_experts: dict[int, tuple[int, list[bytes]]] = {}  # a position, and the picks from there on
