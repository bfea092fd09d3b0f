"""POST /v1/audio/transcriptions and /v1/audio/translations."""

import asyncio
import html
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from radixlm.cancellation import CancelScope
from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.engine_client import Job
from radixlm.engine.frontend.input_processor import RequestGroup
from radixlm.engine.frontend.transcription import (
    Steps,
    Transcription,
    TranscriptionOptions,
    TranscriptSegment,
    advance,
    decode_audio,
)
from radixlm.engine.frontend.validation import Label, parse, renaming_errors
from radixlm.errors import EngineError, RequestError
from radixlm.media import audio
from radixlm.pools import FEW_THREADS, PoolsBySize
from radixlm.server.access_log import ERROR
from radixlm.server.bodies import Body
from radixlm.server.framing import SSE
from radixlm.server.http_flow import STREAM_HEADERS, close_on_disconnect, hold_model, off_loop, receiving
from radixlm.server.serialization import Json, describe
from radixlm.server.upload import UploadForm
from radixlm.types import Output

SLICE_BYTES = 1 << 20  # of the form, parsed at a time
RETRY_SECONDS = 0.5
FORMATS_WITH_TIMES = ("verbose_json", "srt", "vtt")

routes = APIRouter(prefix="/v1/audio")
# By the bytes of a file. Each thread waits for a decoder process.
_decoders = PoolsBySize("audio", {4 << 20: FEW_THREADS, math.inf: 2})


class TranscriptionBody(TranscriptionOptions):
    model: Label | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment", "word"]] = []
    include: list[Label] = []
    stream: bool = False

    def __post_init__(self) -> None:
        if "word" in self.timestamp_granularities:
            raise RequestError("timestamp_granularities", "words have no timestamps here; ask for segment")
        if self.include:
            raise RequestError("include", "is not supported; verbose_json has each segment's avg_logprob")
        if self.stream and self.response_format in FORMATS_WITH_TIMES:
            raise RequestError("stream", "a stream holds only text; leave out stream or response_format")


@routes.post("/transcriptions")
@routes.post("/translations")
async def transcribe(request: Request) -> Response:
    form = UploadForm(request.headers.get("content-type", ""), "model")
    async with receiving(request, audio.MAX_FILE_BYTES) as (received, scope):
        scope.hold(received.size)
        data = await off_loop(_read_file, form, received, size=received.size)
        task = {"task": "translate"} if request.scope["path"].endswith("/translations") else {}
        body = parse(_read_fields(form) | task, TranscriptionBody, from_text=True)
        frontend = (await hold_model(request, body.model, scope)).require_frontend()
        body.lora_path = (adapter := frontend.admin.name_adapter(body.model, frontend.model_name)) or body.lora_path
        with renaming_errors({"lora_path": "model"} if adapter else {}):
            frontend.admin.find_adapter(adapter)
        transcription = await off_loop(frontend.prepare_transcription, body, body.response_format in FORMATS_WITH_TIMES)
        samples = await asyncio.wrap_future(_decoders.submit(len(data), scope.run, decode_audio, data))
        scope.hold(len(samples))
    return TranscriptionResponse(frontend, body, transcription, transcription.steps(samples), scope)


def _read_file(form: UploadForm, body: Body) -> bytes:
    whole = body.take()
    data = b"".join(form.feed(whole[start : start + SLICE_BYTES]) for start in range(0, len(whole), SLICE_BYTES))
    form.check_complete()
    return data


def _read_fields(form: UploadForm) -> dict[str, Any]:
    """A list comes as several parts of one name, with or without [] after it. An empty part stands for the default."""
    fields: dict[str, Any] = {}
    for spelling, content in form.parts:
        name, text = spelling.partition("[")[0], content.decode(errors="replace")
        if text and name in ("timestamp_granularities", "include"):
            fields.setdefault(name, []).append(text)
        elif text:
            fields[name] = False if text.lower() == "false" and name != "prompt" else text
    return fields


class TranscriptionResponse(Response):
    """Runs a transcription's requests one after another, and sends the text. A disconnect aborts them."""

    def __init__(
        self,
        frontend: Frontend,
        body: TranscriptionBody,
        transcription: Transcription,
        steps: Steps,
        scope: CancelScope,
    ) -> None:
        super().__init__()
        self._client, self._body, self._transcription = frontend.client, body, transcription
        self._steps, self._scope = steps, scope
        self._job: Job | None = None
        scope.on_close(lambda: self._job.close() if self._job else None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(close_on_disconnect(receive, self._scope))
        try:
            async with aclosing(self._run()) as progress:
                if self._body.stream:
                    return await self._stream(progress, scope, send)
                async for _ in progress:
                    pass
            await (await off_loop(self._whole))(scope, receive, send)
        finally:
            watcher.cancel()

    async def _run(self) -> AsyncGenerator[None]:
        """Yields whenever the transcription has taken in a request's output."""
        output = None
        while group := await off_loop(advance, self._steps, output):
            if output:
                yield
            output = await self._submit(group, is_first=output is None)
        yield

    async def _submit(self, group: RequestGroup, *, is_first: bool) -> Output:
        """Only a recording's first request is refused by a full queue. The later ones wait, so that no work is lost."""
        while True:
            self._scope.check()
            try:
                with closing(self._client.submit(group.id, group.requests)) as self._job:
                    ((_, output),) = await self._job.take_async()
                    return output
            except EngineError as error:
                if is_first or error.status_code != 503 or self._client.stopped.is_set():
                    raise
            await asyncio.sleep(RETRY_SECONDS)

    async def _stream(self, progress: AsyncGenerator[None], scope: Scope, send: Send) -> None:
        """Each window's text is one event."""
        await anext(progress)  # a refusal of the first request can still be the status
        headers = [(b"content-type", SSE.content_type), *STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        transcription, num_sent, has_more = self._transcription, 0, True
        try:
            while has_more:
                delta, num_sent = (text := transcription.text)[num_sent:], len(text)
                event = SSE.frame({"type": "transcript.text.delta", "delta": delta}) if delta else SSE.ping
                await send({"type": "http.response.body", "body": event, "more_body": True})
                has_more = await anext(progress, False) is None
            last: dict[str, Any] = {"type": "transcript.text.done", "text": transcription.text}
        except (EngineError, RequestError) as error:
            scope[ERROR], last = error, {"error": describe(error)}
        await send({"type": "http.response.body", "body": SSE.frame(last) + SSE.end})

    def _whole(self) -> Response:
        transcription, format = self._transcription, self._body.response_format
        if format == "text":
            return Response(transcription.text + "\n", media_type="text/plain")
        if format in ("srt", "vtt"):
            cues = [_write_cue(segment, format) for segment in transcription.segments]
            media_type, head = ("text/vtt", "WEBVTT\n\n") if format == "vtt" else ("text/plain", "")
            return Response(head + "".join(cues), media_type=media_type)
        reply = transcription.describe() if format == "verbose_json" else {"text": transcription.text}
        return Json(reply | {"usage": {"type": "duration", "seconds": math.ceil(transcription.duration)}})


def _write_cue(segment: TranscriptSegment, format: str) -> str:
    def write_time(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        mark = "," if format == "srt" else "."
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{milliseconds:03}"

    text = " ".join(segment.text.split())  # an empty line would end the cue
    times = f"{write_time(segment.start)} --> {write_time(segment.end)}"
    if format == "srt":
        return f"{segment.id + 1}\n{times}\n{text.replace('-->', '->')}\n\n"
    return f"{times}\n{html.escape(text, quote=False)}\n\n"
