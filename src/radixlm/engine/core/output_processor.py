"""Turns sampled tokens into `Output`s: detokenises them, finds stop strings, and keeps to the stream interval."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from radixlm.admin_tasks import DEFAULT_VERSION
from radixlm.scheduler import Scheduler, Sequence
from radixlm.text.detokenizer import Detokenizer, TextStream
from radixlm.types import Event, Finish, Output

logger = logging.getLogger(__name__)
TOO_MANY_KEPT = Finish(
    "abort",
    message="the kept tokens are too many to return; lower top_p, top_k or the temperature, or split the call",
    status_code=400,
    field="custom_params",
)
SLOW_PATTERN = Finish("abort", message="takes too long to match; simplify it", status_code=400, field="stop_regex")


@dataclass(slots=True)
class OutputState:
    text: TextStream | None
    num_read: int  # of the sequence's tokens, prompt included
    num_sent: int
    unsent_text: list[str] = field(default_factory=list)
    num_kept_tokens: int = 0
    began_at: float = field(default_factory=time.monotonic)


class OutputProcessor:
    def __init__(self, scheduler: Scheduler, detokenizer: Detokenizer | None) -> None:
        self.weight_version = DEFAULT_VERSION
        self.events: list[Event] = []  # all that go out after this step
        self._scheduler = scheduler
        self._detokenizer = detokenizer
        self._states: dict[Sequence, OutputState] = {}

    def refuse(self, rid: str, finish: Finish) -> None:
        """End a request that the scheduler has never seen."""
        self.events.append(Output(rid, [], "", finish=finish, weight_version=self.weight_version))

    def process(self, sequences: Iterable[Sequence]) -> None:
        """Catch up with sequences that got tokens or ended. One is ended here if a stop string appears."""
        self.events += filter(None, map(self._catch_up, sequences))

    def take_events(self) -> list[Event]:
        events, self.events = self.events, []
        return events

    def _catch_up(self, seq: Sequence) -> Output | None:
        state = self._states.get(seq)
        if state is None:
            state = self._states[seq] = OutputState(None, seq.num_prompt_tokens, seq.num_prompt_tokens)
        try:
            finish = self._read(seq, state)
        except Exception:
            logger.exception("Could not decode the output of request %r", seq.request.rid)
            finish = Finish("abort", message="the output could not be decoded; see the server's log", status_code=500)

        is_first = state.num_sent == seq.num_prompt_tokens
        if finish is not None:
            del self._states[seq]
            if seq.finish is None:
                self._scheduler.finish(seq, finish)
        elif not (interval := seq.request.stream_interval) or (
            state.num_read - state.num_sent < interval and not is_first
        ):
            return None

        query, token_ids = seq.request.logprobs, seq.tokens[state.num_sent : state.num_read].tolist()
        output = Output(
            seq.request.rid,
            token_ids,
            "".join(state.unsent_text),
            seq.num_cached_tokens,
            seq.num_retractions,
            None if query is None else seq.logprobs[state.num_sent - seq.num_prompt_tokens :][: len(token_ids) or 1],
            seq.prompt_logprobs if is_first and query is not None and query.prompt_start is not None else None,
            finish,
            (seq.admitted_at, state.began_at) if is_first and seq.admitted_at else None,
            b"".join(seq.hidden_states) if finish and seq.request.hidden_states else None,
            seq.num_accepted,
            self.weight_version,
            _join_routed_experts(seq, state.num_read) if finish else None,
        )
        state.num_sent = state.num_read
        state.unsent_text.clear()
        return output

    def _read(self, seq: Sequence, state: OutputState) -> Finish | None:
        """Detokenise the new tokens. Returns the reason to end, if there is one."""
        finish, new_tokens = seq.finish, seq.tokens[state.num_read :]
        if (query := seq.request.logprobs) and query.max_kept_tokens:
            new_logprobs = seq.logprobs[state.num_read - seq.num_prompt_tokens :]
            state.num_kept_tokens += sum(len(logprob.packed_kept) for logprob in new_logprobs) // 4
            finish = finish or (TOO_MANY_KEPT if state.num_kept_tokens > query.max_kept_tokens else None)
        state.num_read += len(new_tokens)
        if self._detokenizer is None:
            return finish
        if state.text is None:
            state.text = self._detokenizer.open(seq.request)
        stopping, grammar = seq.request.stopping, seq.request.grammar
        for index, token_id in enumerate(new_tokens):
            if state.text.matched is not None:  # the rest came with a jump, or as drafts
                state.num_read, finish = state.num_read - len(new_tokens) + index, None
                break
            if grammar and token_id in grammar.eos_token_ids:  # no part of the match, even under `ignore_eos`
                continue
            if stopping.keep_match or token_id not in stopping.token_ids:
                state.unsent_text.append(state.text.push(token_id))
        if state.text.matched is not None and (finish is None or finish == Finish("stop")):
            finish = Finish("stop", state.text.matched)
        if finish is None and state.text.patterns and state.text.patterns.is_too_slow:
            finish = SLOW_PATTERN
        if finish is not None:
            state.unsent_text.append(state.text.close())
        return finish


def _join_routed_experts(seq: Sequence, num_tokens: int) -> bytes | None:
    """Those of every token but the last, which is never computed. None if it ended before its prompt was computed."""
    if (start := seq.request.routed_experts_start) is None:
        return None
    count = max(num_tokens - 1 - start, 0)
    return b"".join(seq.routed_experts[:count]) if len(seq.routed_experts) >= count else None
