"""OpenAI's routes for files and batches."""

from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, BinaryIO, Literal, TypeVar

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct
from starlette.concurrency import run_in_threadpool
from starlette.responses import StreamingResponse

from radixlm.engine.frontend.validation import Label, parse
from radixlm.errors import RequestError
from radixlm.server.batches.async_store import AsyncBatchStore
from radixlm.server.batches.objects import BatchObject, FileObject
from radixlm.server.batches.runner import ENDPOINTS
from radixlm.server.batches.store import BatchStore
from radixlm.server.bodies import stream_body
from radixlm.server.http_flow import read_fields, read_model_name, takes
from radixlm.server.serialization import Json
from radixlm.server.served_models import ServedModels, models_of
from radixlm.server.upload import UploadForm

T = TypeVar("T", FileObject, BatchObject)
Q = TypeVar("Q")

MAX_UPLOAD_BYTES = 200 << 20
NO_EXPIRY = "files do not expire here; leave it out, and delete them when you are done"

Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]

routes = APIRouter(prefix="/v1")


class ListQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    order: Literal["asc", "desc"] = "desc"


class FileListQuery(ListQuery):
    purpose: str | None = None


class BatchBody(Struct):
    input_file_id: Label
    endpoint: Annotated[str, Meta(examples=list(ENDPOINTS))]
    completion_window: str = "24h"
    metadata: Annotated[Metadata, Meta(max_length=16)] | None = None
    output_expires_after: Any = None

    def __post_init__(self) -> None:
        if self.endpoint not in ENDPOINTS:
            raise RequestError("endpoint", f"must be {' or '.join(ENDPOINTS)}")
        if self.completion_window != "24h":
            raise RequestError("completion_window", 'must be "24h"')
        if self.output_expires_after is not None:
            raise RequestError("output_expires_after", NO_EXPIRY)


@routes.post("/files")
async def upload_file(request: Request) -> Response:
    storage, form = _storage(request), UploadForm(request.headers.get("content-type", ""), "purpose")
    if (num_declared_bytes := int(request.headers.get("content-length", 0))) <= MAX_UPLOAD_BYTES:
        await storage.use(lambda store: store.require_space(num_declared_bytes))
    name = await storage.use(BatchStore.begin_upload)
    try:
        async for chunk in stream_body(request, MAX_UPLOAD_BYTES):
            await storage.use(partial(_receive, form, name, chunk))
        filename, fields = form.check_complete(), dict(form.parts)
        if bytes(fields.get("purpose", b"")) != b"batch":
            raise RequestError("purpose", 'must be "batch": nothing else here reads files')
        if any(field.startswith("expires_after") for field in fields):
            raise RequestError("expires_after", NO_EXPIRY)
        return Json(await storage.use(lambda store: store.finish_upload(name, filename)))
    except BaseException:
        await storage.use(lambda store: store.discard_upload(name))
        raise


@routes.get("/files")
async def list_files(request: Request) -> Response:
    query = _read_query(request, FileListQuery)
    return await _page(request, FileObject, query.purpose, query, query.limit or 10_000)


@routes.get("/files/{name}")
async def get_file(request: Request, name: str) -> Response:
    return Json(await _storage(request).use(lambda store: store.get(FileObject, name)))


@routes.get("/files/{name}/content")
async def get_file_content(request: Request, name: str) -> Response:
    file, source = await _storage(request).use(lambda store: (store.get(FileObject, name), store.open_file(name)))
    return StreamingResponse(_chunks(source), 200, {"content-length": str(file.bytes)}, "application/octet-stream")


@routes.delete("/files/{name}")
async def delete_file(request: Request, name: str) -> Response:
    await _storage(request).use(lambda store: store.delete_file(name))
    _storage(request).changed.set()  # a batch may be waiting for room
    return Json({"id": name, "object": "file", "deleted": True})


@routes.post("/batches")
@takes(BatchBody)
async def create_batch(request: Request) -> Response:
    body, models, storage = await read_fields(request, BatchBody), models_of(request), _storage(request)
    model = models.only.name if models.only else partial(_name_model, models)
    batch = await storage.use(lambda store: store.add_batch(body.input_file_id, body.endpoint, model, body.metadata))
    storage.changed.set()
    return Json(batch)


@routes.get("/batches")
async def list_batches(request: Request) -> Response:
    query = _read_query(request, ListQuery)
    return await _page(request, BatchObject, None, query, query.limit or 20)


@routes.get("/batches/{name}")
async def get_batch(request: Request, name: str) -> Response:
    batch, excess = await _storage(request).use(
        lambda store: (store.get(BatchObject, name), store.describe_limit_excess())
    )
    if excess and batch.status == "in_progress":
        batch.errors = {"object": "list", "data": [{"code": "storage_full", "message": excess}]}
    return Json(batch)


@routes.post("/batches/{name}/cancel")
async def cancel_batch(request: Request, name: str) -> Response:
    batch = await _storage(request).use(lambda store: store.cancel_batch(name))
    _storage(request).changed.set()
    return Json(batch)


def _name_model(models: ServedModels, body: bytes) -> str:
    return models.find(read_model_name(body)).name


def _storage(request: Request) -> AsyncBatchStore:
    if model := models_of(request).only:
        model.require_frontend()  # a 503 while it loads, as on every route
    storage: AsyncBatchStore = request.app.state.storage
    return storage


def _read_query(request: Request, kind: type[Q]) -> Q:
    fields: dict[str, Any] = dict(request.query_params)
    with suppress(KeyError, ValueError):
        fields["limit"] = int(fields["limit"])
    return parse(fields, kind)


def _receive(form: UploadForm, name: str, chunk: bytes, store: BatchStore) -> None:
    store.extend_upload(name, form.feed(chunk))


async def _page(request: Request, kind: type[T], label: str | None, query: ListQuery, limit: int) -> Response:
    found = await _storage(request).use(lambda store: store.find(kind, label, query.after, query.order, limit + 1))
    data = found[:limit]
    ends = {"first_id": data[0].id if data else None, "last_id": data[-1].id if data else None}
    return Json({"object": "list", "data": data, **ends, "has_more": len(found) > limit})


async def _chunks(source: BinaryIO) -> AsyncIterator[bytes]:
    with source:
        while chunk := await run_in_threadpool(source.read, 1 << 20):
            yield chunk
