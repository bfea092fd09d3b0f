"""API speculative execution (`num_api_spec_tokens`): the reply to one paid API call serves several gens."""

from collections.abc import Sequence
from dataclasses import replace

from radixlm.lang.backend.base_backend import BackendReply, BaseBackend
from radixlm.lang.ir import GenParams
from radixlm.lang.transcript import Transcript

NUM_TRIES = 3


class Lookahead:
    """For a completion model: generates past the stop, and reuses the extra text while the program matches it."""

    def __init__(self, backend: BaseBackend, num_tokens: int) -> None:
        self._backend = backend
        self._num_tokens = num_tokens
        self._prompt = ""  # what the call continued
        self._reply = BackendReply([""], {})
        self._sampling: GenParams | None = None

    def generate(self, transcript: Transcript, sampling: GenParams) -> BackendReply:
        if sampling.is_constrained or sampling.n > 1:
            return self._backend.generate(transcript, sampling)
        ahead = self._prompt + self._reply.texts[0]
        is_valid = ahead.startswith(transcript.text) and self._sampling == _style(sampling)
        leftover = ahead[len(transcript.text) :] if is_valid else ""
        if not leftover or self._is_cut_short(leftover, sampling):
            limit = max(sampling.max_new_tokens, self._num_tokens)
            self._reply = self._backend.generate(transcript, replace(sampling, max_new_tokens=limit, stop=()))
            self._prompt, self._sampling, leftover = transcript.text, _style(sampling), self._reply.texts[0]
        end = _find_stop(leftover, sampling.stop)
        return BackendReply([leftover[: sampling.max_new_tokens if end is None else end]], self._reply.meta_info)

    def _is_cut_short(self, leftover: str, sampling: GenParams) -> bool:
        """Whether the call hit its token limit in the middle of this gen's text."""
        ran_out = (self._reply.meta_info.get("finish_reason") or {}).get("type") == "length"
        is_whole = _find_stop(leftover, sampling.stop) is not None if sampling.stop else False
        return ran_out and not is_whole and (bool(sampling.stop) or len(leftover) < sampling.max_new_tokens)


def fill_pattern(
    backend: BaseBackend, transcript: Transcript, pattern: Sequence[str | GenParams], num_tokens: int
) -> list[BackendReply]:
    """For a chat model: ask for a whole reply, which must fit a pattern of constants and gens. Returns each gen's."""
    gens = [each for each in pattern if isinstance(each, GenParams)]
    if not gens:
        return []
    if any(_style(each) != _style(gens[0]) or each.n > 1 for each in gens):
        raise ValueError("with num_api_spec_tokens, the gens of one reply must share their settings, and n must be 1")
    for _ in range(NUM_TRIES):
        reply = backend.generate(transcript, replace(gens[0], max_new_tokens=num_tokens, stop=()))
        if (values := _match(reply.texts[0], pattern)) is not None:
            return [BackendReply([value], reply.meta_info) for value in values]
    problem = f"the reply did not fit the program's text in {NUM_TRIES} tries; show the model the format"
    raise RuntimeError(f"{problem}, or raise num_api_spec_tokens (the last was {reply.texts[0][:200]!r})")


def _match(text: str, pattern: Sequence[str | GenParams]) -> list[str] | None:
    values = []
    for term, following in zip(pattern, [*pattern[1:], None], strict=True):
        if isinstance(term, str):
            if not text.startswith(term):
                return None
            text = text[len(term) :]
            continue
        end = _find_stop(text, term.stop or ([following] if isinstance(following, str) else ()))
        if end is None and following is not None:
            return None
        values.append(text[:end])
        text = text[len(values[-1]) :]
    return values


def _find_stop(text: str, stops: Sequence[str]) -> int | None:
    return min((text.index(stop) for stop in stops if stop and stop in text), default=None)


def _style(sampling: GenParams) -> GenParams:
    """The settings that gens must have in common to share a call."""
    return replace(sampling, max_new_tokens=0, stop=())
