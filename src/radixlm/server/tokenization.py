"""The tokenizer over HTTP, for clients that have none of their own."""

from __future__ import annotations

from itertools import chain
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.inputs import Count, parse
from radixlm.engine.frontend.prompts import check_countable
from radixlm.errors import RequestError
from radixlm.server.chat import ChatTurn
from radixlm.server.generation import tokenizer_of
from radixlm.server.http_flow import answer, frontend_of
from radixlm.server.serialization import Json

MAX_LENGTH = 2**23  # characters or token ids in one call
MAX_ROWS = 2**16
MAX_DECODED_CHARS = 2**26  # in one call: a token can stand for a hundred characters

routes = APIRouter()


class TokenizeBody(Struct):
    prompt: str | list[str] | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool = True


class DetokenizeBody(Struct):
    tokens: list[Count | list[Count]]
    skip_special_tokens: bool = True


@routes.post("/tokenize")
@routes.post("/v1/tokenize")
async def tokenize(request: Request) -> Response:
    return await answer(request, _tokenize)


@routes.post("/detokenize")
@routes.post("/v1/detokenize")
async def detokenize(request: Request) -> Response:
    return await answer(request, _detokenize)


@routes.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    return Json(frontend_of(request).tokenizer_info())


def _tokenize(frontend: Frontend, body: dict[str, Any]) -> dict[str, Any]:
    own, tokenizer = parse(body, TokenizeBody), tokenizer_of(frontend)
    if (own.prompt is None) == (own.messages is None):
        raise RequestError("prompt", "give either prompt or messages")
    if own.prompt is None:
        turn = ChatTurn(frontend, body)
        check_countable("messages", turn.prompt)
        rows = [turn.tokenize()]
    else:
        texts = [own.prompt] if isinstance(own.prompt, str) else own.prompt
        _check_length("prompt", texts, "characters")
        for text in texts:
            check_countable("prompt", text)
        rows = list(tokenizer.encode(texts, add_special_tokens=own.add_special_tokens))
    tokens, count = (rows, list(map(len, rows))) if isinstance(own.prompt, list) else (rows[0], len(rows[0]))
    return {"tokens": tokens, "count": count, "max_model_len": frontend.ready.context_length}


def _detokenize(frontend: Frontend, body: dict[str, Any]) -> dict[str, Any]:
    if isinstance(given := body.get("tokens"), list):  # before each id is checked
        is_batch = len(given) <= MAX_ROWS and all(isinstance(row, list) for row in given)
        _check_length("tokens", given if is_batch else [given], "token ids")
    own, tokenizer = parse(body, DetokenizeBody), tokenizer_of(frontend)
    kinds = set(map(type, own.tokens))
    if len(kinds) > 1:
        raise RequestError("tokens", "expected a list of token ids, or a list of such lists")
    rows: list[Any] = own.tokens if list in kinds else [own.tokens]
    _check_length("tokens", rows, "token ids")
    if any(row and max(row) >= frontend.ready.vocab_size for row in rows):
        raise RequestError("tokens", f"token ids must be below {frontend.ready.vocab_size}, the model's vocabulary")

    if tokenizer.count_decoded_chars(chain.from_iterable(rows)) > MAX_DECODED_CHARS:
        raise RequestError("tokens", f"a call may decode to {MAX_DECODED_CHARS} characters in all; split it")

    def decode(skip_special_tokens: bool) -> str | list[str]:
        texts = [tokenizer.decode(row, skip_special_tokens=skip_special_tokens) for row in rows]
        return texts if list in kinds else texts[0]

    return {"text": decode(own.skip_special_tokens), "prompt": decode(False)}


def _check_length(field: str, rows: list[Any], unit: str) -> None:
    if len(rows) > MAX_ROWS or sum(map(len, rows)) > MAX_LENGTH:
        raise RequestError(field, f"a call may hold {MAX_ROWS} documents and {MAX_LENGTH} {unit} in all; split it")
