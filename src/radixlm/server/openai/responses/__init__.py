"""The routes of OpenAI's Responses API, and the running of background responses."""

import asyncio
from contextlib import closing
from functools import partial
from typing import NamedTuple

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from radixlm.engine.frontend.engine_client import EngineClient, Job
from radixlm.errors import EngineError, RequestError
from radixlm.server.auth.peers import check_bootstrap_peers
from radixlm.server.http_flow import ModelResponse, frontend_of, handle_body, off_loop, takes
from radixlm.server.openai.responses.body import ResponsesBody
from radixlm.server.openai.responses.reply import ResponseWriter, count_input
from radixlm.server.openai.responses.store import ResponseStore
from radixlm.server.serialization import Json

MAX_BACKGROUND = 1024

routes = APIRouter(prefix="/v1/responses")


class _BackgroundRun(NamedTuple):
    writer: ResponseWriter
    job: Job
    task: asyncio.Task[None]


class Responses:
    """One application's responses. A background one moves from `running` to `store` when it ends."""

    def __init__(self) -> None:
        self.store = ResponseStore()
        self.running: dict[str, _BackgroundRun] = {}

    def start(self, client: EngineClient, writer: ResponseWriter) -> None:
        if len(self.running) >= MAX_BACKGROUND:
            raise EngineError(f"{MAX_BACKGROUND} background responses are running; try again later", 503)
        job = client.submit(writer.group.id, writer.group.requests)
        self.running[writer.id] = _BackgroundRun(writer, job, asyncio.create_task(self._finish(writer, job)))

    def show(self, response_id: str) -> Response:
        if run := self.running.get(response_id):
            return Json(run.writer.snapshot("in_progress"))
        if (response := self.store.response(response_id)) is None:
            raise _unknown(response_id)
        return Json(response)

    async def cancel(self, response_id: str) -> None:
        if run := self.running.get(response_id):
            run.job.close()
            await asyncio.shield(run.task)

    async def _finish(self, writer: ResponseWriter, job: Job) -> None:
        try:
            with closing(job):
                await off_loop(writer.whole, await job.take_async())
        except (EngineError, RequestError) as error:
            writer.failure_events(error)
        finally:
            del self.running[writer.id]


@routes.post("")
@takes(ResponsesBody)
async def create_response(request: Request) -> Response:
    responses = _responses_of(request)
    writer = await handle_body(request, ResponsesBody, partial(ResponseWriter, responses.store), generates=True)
    frontend = frontend_of(request)
    if not writer.body.background:
        return ModelResponse(frontend, writer)
    check_bootstrap_peers(request.scope, writer.group.requests)
    responses.start(frontend.client, writer)
    request.state.scope.last_for(responses.running[writer.id].task)
    return Json(writer.snapshot("queued"))


@routes.post("/input_tokens")
@takes(ResponsesBody)
async def count_input_tokens(request: Request) -> Response:
    return Json(await handle_body(request, ResponsesBody, partial(count_input, _responses_of(request).store)))


@routes.get("/{response_id}")
async def get_response(request: Request, response_id: str) -> Response:
    if request.query_params.get("stream", "false").lower() != "false":
        raise RequestError("stream", "a stored response cannot be streamed again; get it whole")
    return _responses_of(request).show(response_id)


@routes.post("/{response_id}/cancel")
async def cancel_response(request: Request, response_id: str) -> Response:
    await _responses_of(request).cancel(response_id)
    return _responses_of(request).show(response_id)


@routes.delete("/{response_id}")
async def delete_response(request: Request, response_id: str) -> Response:
    await _responses_of(request).cancel(response_id)
    if not _responses_of(request).store.delete(response_id):
        raise _unknown(response_id)
    return Json({"id": response_id, "object": "response", "deleted": True})


def _responses_of(request: Request) -> Responses:
    responses: Responses = request.app.state.responses
    return responses


def _unknown(response_id: str) -> HTTPException:
    return HTTPException(404, f"there is no response {response_id[:80]!r}: it was not stored, or has been dropped")
