"""SGLang's own routes that run the model: /generate with its sessions, and /v1/score."""

from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, Response
from msgspec import Struct

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.engine_client import IndexedOutput
from radixlm.engine.frontend.inputs import GenerateInput
from radixlm.engine.frontend.scoring import ScoreInput, Scoring
from radixlm.engine.frontend.sessions import OpenSessionInput
from radixlm.engine.frontend.validation import Label
from radixlm.server.http_flow import ReplyWriter, add_json_route, prompt_usage
from radixlm.types import Output


class CloseSessionBody(Struct):
    session_id: Label


class GenerateWriter(ReplyWriter):
    def __init__(self, frontend: Frontend, body: GenerateInput) -> None:
        self._processor = frontend.prepare_generate(body)
        self.group = self._processor.group
        self.is_cumulative = not frontend.args.incremental_streaming_output

    def whole(self, outputs: list[IndexedOutput]) -> Any:
        return self._processor.whole(outputs)

    def events(self, index: int, output: Output) -> Iterable[Any]:
        return (self._processor.event(index, output),)


class ScoreWriter(ReplyWriter):
    def __init__(self, frontend: Frontend, body: ScoreInput) -> None:
        body.lora_path = frontend.admin.name_adapter(body.model, frontend.model_name) or body.lora_path
        self._model = body.model or "default"
        self._scoring = Scoring(frontend.input_processor, body)
        self.group = self._scoring.group

    def whole(self, outputs: list[IndexedOutput]) -> dict[str, Any]:
        scores = self._scoring.scores(outputs)
        return {"object": "scoring", "model": self._model, "scores": scores, "usage": prompt_usage(self.group)}


def open_session(frontend: Frontend, body: OpenSessionInput) -> str:
    return frontend.sessions.open(body)


def close_session(frontend: Frontend, body: CloseSessionBody) -> Response:
    frontend.sessions.close(body.session_id)
    return Response()


routes = APIRouter()
add_json_route(routes, ["/generate"], GenerateInput, GenerateWriter, methods=["POST", "PUT"])
add_json_route(routes, ["/v1/score"], ScoreInput, ScoreWriter)
add_json_route(routes, ["/open_session"], OpenSessionInput, open_session, methods=["GET", "POST"])
add_json_route(routes, ["/close_session"], CloseSessionBody, close_session, methods=["GET", "POST"])
