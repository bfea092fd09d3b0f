"""POST /v1/chat/completions."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from radixlm.engine.frontend.input_processor import RequestGroup
from radixlm.errors import RequestError
from radixlm.server.chat import ChatTurn
from radixlm.server.openai.base import LOWEST_LOGPROB, Choice, OpenAIReply, choice
from radixlm.text.parsers import Segment, texts_of
from radixlm.types import Output

TEXT_FIELDS = {"content": "content", "reasoning": "reasoning_content"}


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _read(self, body: dict[str, Any]) -> RequestGroup:
        if body.get("input_ids") is not None:
            raise RequestError("input_ids", "cannot replace a chat's messages; send the ids to /v1/completions")
        self._turn = ChatTurn(self._frontend, body)
        self._num_calls = Counter[int]()
        return self._turn.order()

    def _choice(self, index: int, output: Output) -> Choice:
        pieces = self._turn.read(index, output)
        message = {
            "role": "assistant",
            **{field: "".join(texts_of(pieces, kind)) or None for kind, field in TEXT_FIELDS.items()},
            "tool_calls": list(map(_call, texts_of(pieces, "call"), texts_of(pieces, "arguments"))) or None,
        }
        return self._last(index, output, message=message, logprobs=self._logprobs(index, output))

    def _deltas(self, index: int, output: Output, is_first: bool) -> Iterator[Choice]:
        if is_first:
            yield choice(index, None, delta={"role": "assistant", "content": ""})
        deltas = [self._delta(index, piece) for piece in self._turn.read(index, output)]
        if output.logprobs and not deltas:
            deltas = [{"content": ""}]
        for number, delta in enumerate(deltas):
            yield choice(index, None, delta=delta, logprobs=None if number else self._logprobs(index, output))
        if output.finish:
            yield self._last(index, output, delta={})

    def _delta(self, index: int, piece: Segment) -> dict[str, Any]:
        if piece.kind in TEXT_FIELDS:
            return {TEXT_FIELDS[piece.kind]: piece.text}
        self._num_calls[index] += piece.kind == "call"
        call = _call(piece.text, "") if piece.kind == "call" else {"function": {"arguments": piece.text}}
        return {"tool_calls": [{"index": self._num_calls[index] - 1, **call}]}

    def _last(self, index: int, output: Output, **fields: Any) -> Choice:
        last = choice(index, output.finish, **fields)
        if last["finish_reason"] == "stop" and self._turn.has_called(index):
            last |= {"finish_reason": "tool_calls", "matched_stop": None}
        return last

    def _logprobs(self, index: int, output: Output) -> dict[str, Any] | None:
        if self.group.requests[index].logprobs is None:
            return None
        positions = (output.logprobs or [])[: len(output.token_ids)]
        return {"content": (self._entry(at.value, at.token_id) | self._alternatives(at.top) for at in positions)}

    def _alternatives(self, top: Iterable[tuple[float, int]]) -> dict[str, Any]:
        return {"top_logprobs": [self._entry(*pair) for pair in top]}

    def _entry(self, logprob: float, token_id: int) -> dict[str, Any]:
        pieces = self._tokenizer.token_texts
        encoded = list(pieces.as_bytes(token_id))
        return {"token": pieces[token_id], "logprob": max(logprob, LOWEST_LOGPROB), "bytes": encoded}


def _call(name: str, arguments: str) -> dict[str, Any]:
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
