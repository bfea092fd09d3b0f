"""Sessions: a request may continue an earlier one's prompt and output without sending them again.

A session is a tree of finished turns, each holding only the tokens that it added. It pins no KV: the prefix cache
finds that as it would for any prompt. When all sessions together outgrow the bounds, the least recently used close.
"""

from __future__ import annotations

import threading
import uuid
from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import Struct

from radixlm.engine.frontend.inputs import SessionParams
from radixlm.engine.frontend.outputs import GenerateOutputs
from radixlm.engine.frontend.validation import Count, Label
from radixlm.errors import RequestError
from radixlm.types import Request

MAX_SESSIONS = 4096
MAX_TOKENS = 2**25
TOKENS_PER_TURN = 128  # what a turn costs besides its tokens


class OpenSessionInput(Struct, frozen=True):
    session_id: Label = ""
    capacity_of_str_len: Count = 0  # as in SGLang, it limits nothing


@dataclass(eq=False, slots=True)
class _SessionTurn:
    rid: str = ""
    parent: _SessionTurn | None = None
    start: int = 0  # it keeps this many of its parent's tokens, and follows them with its own
    tokens: array[int] = field(default_factory=lambda: array("i"))
    num_prompt_tokens: int = 0
    children: list[_SessionTurn] = field(default_factory=list)  # a new list each time that they are discarded

    def prefix(self, end: int) -> list[int]:
        """The first `end` tokens of its prompt and output."""
        parts, turn = [], self
        while turn.parent is not None:
            parts.append(turn.tokens[: max(end - turn.start, 0)])
            turn, end = turn.parent, min(end, turn.start)
        return array("i", b"".join(reversed(parts))).tolist()


@dataclass(eq=False)
class _OpenSession:
    root: _SessionTurn = field(default_factory=_SessionTurn)
    turns: dict[str, _SessionTurn] = field(default_factory=dict)
    num_tokens: int = 0


class Sessions:
    """Safe to call from any thread."""

    def __init__(self, max_sessions: int = MAX_SESSIONS, max_tokens: int = MAX_TOKENS) -> None:
        self._max_sessions = max_sessions
        self._max_tokens = max_tokens
        self._lock = threading.Lock()
        self._open: OrderedDict[str, _OpenSession] = OrderedDict()  # least recently used first
        self._num_tokens = 0

    def open(self, given: OpenSessionInput) -> str:
        name = given.session_id or uuid.uuid4().hex
        with self._lock:
            if name in self._open:
                raise RequestError("session_id", f"{name!r} is already open; close it, or choose another id")
            self._open[name] = _OpenSession()
            self._trim()
        return name

    def close(self, name: str) -> None:
        """An unknown id does nothing. Turns that are running finish, but are not recorded."""
        with self._lock:
            if session := self._open.pop(name, None):
                self._num_tokens -= session.num_tokens

    def resume(self, params: SessionParams, check: Callable[[list[int]], GenerateOutputs]) -> GenerateOutputs:
        """Begins a turn. `check` builds its requests from the earlier tokens; if it raises, nothing changes."""
        with self._lock:
            session, parent = self._find(params)
        end = parent.num_prompt_tokens if params.drop_previous_output else parent.start + len(parent.tokens)
        history = parent.prefix(slice(params.offset or None).indices(end)[1])
        results = check(history)
        with self._lock:
            if self._find(params) != (session, parent):
                raise RequestError("session_params", "another request has just replaced this turn")
            if params.replace:
                self._discard_after(session, parent)
            siblings = parent.children

        def record(request: Request, output_ids: list[int]) -> None:
            start = min(len(history), len(request.prompt))
            turn = _SessionTurn(request.rid, parent, start, request.prompt[start:], len(request.prompt))
            turn.tokens.extend(output_ids)
            with self._lock:
                if self._open.get(params.id) is session and parent.children is siblings:
                    self._add(session, parent, turn)

        results.on_finish = record
        return results

    def _find(self, params: SessionParams) -> tuple[_OpenSession, _SessionTurn]:
        if (session := self._open.get(params.id)) is None:
            problem = f"the session {params.id!r} was never opened, or has closed; open one and send the whole prompt"
            raise RequestError("session_params", problem)
        self._open.move_to_end(params.id)
        if params.rid is None:
            return session, session.root
        if params.rid not in session.turns:
            raise RequestError("session_params", f"the session has no finished turn whose rid is {params.rid!r}")
        return session, session.turns[params.rid]

    def _add(self, session: _OpenSession, parent: _SessionTurn, turn: _SessionTurn) -> None:
        parent.children.append(turn)
        session.turns[turn.rid] = turn
        self._charge(session, len(turn.tokens) + TOKENS_PER_TURN)
        self._trim()

    def _discard_after(self, session: _OpenSession, turn: _SessionTurn) -> None:
        doomed, turn.children = turn.children, []
        while doomed:
            turn = doomed.pop()
            doomed += turn.children
            turn.children = []
            if session.turns.get(turn.rid) is turn:  # unless a later turn took its id
                del session.turns[turn.rid]
            self._charge(session, -len(turn.tokens) - TOKENS_PER_TURN)

    def _charge(self, session: _OpenSession, num_tokens: int) -> None:
        session.num_tokens += num_tokens
        self._num_tokens += num_tokens

    def _trim(self) -> None:
        while len(self._open) > self._max_sessions or self._num_tokens > self._max_tokens:
            self._num_tokens -= self._open.popitem(last=False)[1].num_tokens
