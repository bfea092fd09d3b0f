"""SGLang's own routes that run the model: generation, its sessions, and scoring."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.engine_client import IndexedOutput
from radixlm.engine.frontend.inputs import GenerateInput, Label, parse
from radixlm.engine.frontend.scoring import ScoreCall, Scoring
from radixlm.engine.frontend.sessions import OpenSessionInput
from radixlm.server.http_flow import Unstreamed, frontend_of, read_fields, respond
from radixlm.server.serialization import Json
from radixlm.types import Output

routes = APIRouter()


class Closing(Struct):
    session_id: Label


class GenerateReply:
    def __init__(self, frontend: Frontend, body: dict[str, Any]) -> None:
        self._results = frontend.results(parse(body, GenerateInput))
        self.group = self._results.group
        self.whole = self._results.whole
        self.is_cumulative = not frontend.args.incremental_streaming_output

    def events(self, index: int, output: Output) -> Iterable[Any]:
        return (self._results.event(index, output),)

    def last_events(self) -> Iterable[Any]:
        return ()


class ScoreReply(Unstreamed):
    def __init__(self, frontend: Frontend, body: dict[str, Any]) -> None:
        adapter = frontend.admin.name_adapter(body, frontend.model_name)
        self._call = parse(body | {"lora_path": adapter or body.get("lora_path")}, ScoreCall)
        self._scoring = Scoring(frontend.input_processor, self._call)
        self.group = self._scoring.group

    def whole(self, updates: list[IndexedOutput]) -> dict[str, Any]:
        count = sum(len(request.prompt) for request in self.group.requests)
        usage = {"prompt_tokens": count, "completion_tokens": 0, "total_tokens": count}
        return {"object": "scoring", "model": self._call.model, "scores": self._scoring.scores(updates), "usage": usage}


@routes.api_route("/generate", methods=["POST", "PUT"])
async def generate(request: Request) -> Response:
    return await respond(request, GenerateReply)


@routes.post("/v1/score")
async def score(request: Request) -> Response:
    return await respond(request, ScoreReply)


@routes.api_route("/open_session", methods=["GET", "POST"])
async def open_session(request: Request) -> Response:
    return Json(frontend_of(request).sessions.open(await read_fields(request, OpenSessionInput)))


@routes.api_route("/close_session", methods=["GET", "POST"])
async def close_session(request: Request) -> Response:
    frontend_of(request).sessions.close((await read_fields(request, Closing)).session_id)
    return Response()
