"""/tokenize, /detokenize and /tokenizer_info, for clients that have no tokenizer of their own."""

from itertools import chain
from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.prompts import check_countable, check_token_ids
from radixlm.engine.frontend.unsupported_fields import GENERATION, TOKENIZATION, Refusals
from radixlm.errors import RequestError
from radixlm.server.chat import ChatPipeline
from radixlm.server.http_flow import add_json_route, load_frontend
from radixlm.server.openai.chat_completions import ChatCompletionBody
from radixlm.server.serialization import Json
from radixlm.text.messages import Message

MAX_LENGTH = 2**23  # characters or token ids in one call
MAX_ROWS = 2**16
MAX_DECODED_CHARS = 2**26  # in one call: a token can stand for a hundred characters


class TokenizeBody(ChatCompletionBody):
    """Either texts in `prompt`, or a chat completion's body."""

    UNSUPPORTED: ClassVar[Refusals] = GENERATION | TOKENIZATION

    messages: list[Message] = []
    prompt: str | list[str] | None = None

    @classmethod
    def prepare(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if ("prompt" in fields) == ("messages" in fields):
            raise RequestError("prompt", "give either prompt or messages")
        return super().prepare({"add_special_tokens": "prompt" in fields} | fields)


class DetokenizeBody(Struct):
    tokens: Any  # checked in bulk, not id by id
    skip_special_tokens: bool = True


def tokenize(frontend: Frontend, body: TokenizeBody) -> dict[str, Any]:
    if body.prompt is None:
        rows = [ChatPipeline(frontend, body, body.conversation()).tokenize()]
    else:
        texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        _check_length("prompt", texts, "characters")
        for text in texts:
            check_countable("prompt", text)
        rows = list(frontend.require_tokenizer().encode(texts, add_special_tokens=body.add_special_tokens))
    tokens, count = (rows, list(map(len, rows))) if isinstance(body.prompt, list) else (rows[0], len(rows[0]))
    return {"tokens": tokens, "count": count, "max_model_len": frontend.ready.context_length}


def detokenize(frontend: Frontend, body: DetokenizeBody) -> dict[str, Any]:
    tokenizer, given = frontend.require_tokenizer(), body.tokens
    is_batch = isinstance(given, list) and bool(given) and isinstance(given[0], list)
    rows = given if is_batch else [given]
    if not all(isinstance(row, list) for row in rows):
        raise RequestError("tokens", "expected a list of token ids, or a list of such lists")
    _check_length("tokens", rows, "token ids")
    for row in rows:
        check_token_ids("tokens", row, frontend.ready.vocab_size)
    if tokenizer.count_decoded_chars(chain.from_iterable(rows)) > MAX_DECODED_CHARS:
        raise RequestError("tokens", f"a call may decode to {MAX_DECODED_CHARS} characters in all; split it")

    def decode(skip_special_tokens: bool) -> str | list[str]:
        texts = [tokenizer.decode(row, skip_special_tokens=skip_special_tokens) for row in rows]
        return texts if is_batch else texts[0]

    return {"text": decode(body.skip_special_tokens), "prompt": decode(False)}


def _check_length(field: str, rows: list[Any], unit: str) -> None:
    if len(rows) > MAX_ROWS or sum(map(len, rows)) > MAX_LENGTH:
        raise RequestError(field, f"a call may hold {MAX_ROWS} documents and {MAX_LENGTH} {unit} in all; split it")


routes = APIRouter()
add_json_route(routes, ["/tokenize", "/v1/tokenize"], TokenizeBody, tokenize)
add_json_route(routes, ["/detokenize", "/v1/detokenize"], DetokenizeBody, detokenize)


@routes.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    return Json((await load_frontend(request)).tokenizer_info())
