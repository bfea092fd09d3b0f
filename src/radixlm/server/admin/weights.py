"""Routes that load LoRA adapters, update and read weights, and release and resume GPU memory."""

import asyncio
import base64
import tempfile
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from radixlm import admin_tasks
from radixlm.config.adapters import AdapterName, AdapterPath
from radixlm.engine.frontend.admin import (
    AdapterOptions,
    AdapterResult,
    Admin,
    CheckerOptions,
    CheckerResult,
    MemoryTags,
    NewVersion,
    PostProcessOptions,
    TensorOptions,
    UpdateOptions,
    UpdateResult,
)
from radixlm.engine.frontend.validation import parse
from radixlm.errors import RequestError
from radixlm.server.bodies import MAX_BODY_BYTES, read_body, stream_body
from radixlm.server.disk import reporting_full_disk
from radixlm.server.http_flow import frontend_of, off_loop, read_fields, takes
from radixlm.server.serialization import Json, decode_object

T = TypeVar("T")

BINARY_CONTENT_TYPE = "application/octet-stream"
MAX_UPLOAD_RATIO = 16  # to the weights' size in memory: 8 for float32 against 4 bits, times 2 for tied embeddings

routes = APIRouter()
_workers = ThreadPoolExecutor(16, thread_name_prefix="radixlm-admin")  # a command may hold its thread for minutes


class UnloadAdapterBody(Struct):
    lora_name: AdapterName


class SerializedTensorsBody(Struct):
    serialized_named_tensors: Annotated[list[str], Meta(min_length=1)]  # base64 of safetensors; may repeat by rank


class UpdateTensorsBody(Struct):
    """It has one of the two."""

    serialized_named_tensors: Annotated[list[str], Meta(min_length=1)] | None = None
    cuda_tensors: Annotated[list[admin_tasks.GpuTensors], Meta(min_length=1)] | None = None


def _add_route(paths: str, method: Callable[..., Any], *body_types: type[Struct], allows_get: bool = False) -> None:
    """A route that calls a method of `Admin`. Its body has the fields of all of that method's arguments."""

    @takes(*body_types)
    async def endpoint(request: Request) -> Response:
        return _reply(await _run(request, method, *await _read_arguments(request, *body_types)))

    for path in paths.split():
        routes.add_api_route(path, endpoint, methods=["GET", "POST"] if allows_get else ["POST"], name=path)


_add_route("/load_lora_adapter", Admin.load_adapter, AdapterPath)
_add_route("/unload_lora_adapter", lambda admin, body: admin.unload_adapter(body.lora_name), UnloadAdapterBody)
_add_route("/update_weights_from_disk /update_weights", Admin.update, admin_tasks.FromDisk, UpdateOptions)
_add_route("/update_weights_from_distributed", Admin.update, admin_tasks.FromGroup, TensorOptions)
_add_route("/init_weights_update_group", Admin.join_or_leave_group, admin_tasks.Join)
_add_route("/destroy_weights_update_group", Admin.join_or_leave_group, admin_tasks.Leave)
_add_route("/update_weight_version", Admin.rename, NewVersion)
_add_route("/weights_checker", Admin.check_weights, CheckerOptions, allows_get=True)
_add_route("/post_process_weights", Admin.post_process_weights, PostProcessOptions)
_add_route("/release_memory_occupation", Admin.release, MemoryTags, allows_get=True)
_add_route("/resume_memory_occupation", Admin.reclaim, MemoryTags, allows_get=True)


@routes.post("/update_weights_from_tensor")
@takes(UpdateTensorsBody, TensorOptions)
async def update_weights_from_tensor(request: Request) -> Response:
    body, options = await _read_upload(request, UpdateTensorsBody, TensorOptions)
    if body and (body.cuda_tensors is None) == (body.serialized_named_tensors is None):
        raise RequestError("serialized_named_tensors", "give either this or cuda_tensors")
    if body and body.cuda_tensors:
        return _reply(await _run(request, Admin.update, admin_tasks.FromGpus(body.cuda_tensors), options))
    async with _receive_file(request, body and body.serialized_named_tensors) as path:
        return _reply(await _run(request, Admin.update, admin_tasks.FromFile(str(path)), options))


@routes.post("/load_lora_adapter_from_tensors")
@takes(SerializedTensorsBody, AdapterOptions)
async def load_lora_adapter_from_tensors(request: Request) -> Response:
    body, options = await _read_upload(request, SerializedTensorsBody, AdapterOptions)
    async with _receive_file(request, body and body.serialized_named_tensors) as path:
        return _reply(await _run(request, Admin.load_adapter_file, path, options))


@routes.api_route("/get_weights_by_name", methods=["GET", "POST"])
@takes(admin_tasks.ReadWeight)
async def get_weights_by_name(request: Request) -> Response:
    kind = admin_tasks.ReadWeight
    task = _read_query(request, kind) if request.query_params else await read_fields(request, kind)
    return await off_loop(Json, await _run(request, Admin.read_weight, task))


async def _read_upload(request: Request, body_type: type[Struct], options_type: type[Struct]) -> list[Any]:
    """The body and the options. A body that is a file is left unread and gives None; its options are in the query."""
    if request.headers.get("content-type", "").startswith(BINARY_CONTENT_TYPE):
        return [None, _read_query(request, options_type)]
    return await _read_arguments(request, body_type, options_type)


@asynccontextmanager
async def _receive_file(request: Request, serialized: list[str] | None) -> AsyncIterator[Path]:
    """A temporary file with the `serialized` tensors, or else with the request's body, which may have any size."""
    limit = MAX_UPLOAD_RATIO * frontend_of(request).ready.memory_bytes["weight"] + MAX_BODY_BYTES
    with (
        reporting_full_disk(tempfile.gettempdir(), "make room, or start the server with another TMPDIR"),
        tempfile.TemporaryDirectory(prefix="radixlm-") as folder,
    ):
        path = Path(folder, "update.safetensors")
        if serialized is None:
            with path.open("wb") as file:
                async for chunk in stream_body(request, limit):
                    await off_loop(file.write, chunk)
        else:
            await off_loop(_decode, serialized, path)
        yield path


async def _run(request: Request, method: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_workers, method, frontend_of(request).admin, *arguments)


async def _read_arguments(request: Request, *kinds: type[Struct]) -> list[Any]:
    fields = await off_loop(decode_object, await read_body(request) or b"{}")
    return await off_loop(lambda: [parse(fields, kind) for kind in kinds])


def _read_query(request: Request, kind: type[T]) -> T:
    fields: dict[str, Any] = dict(request.query_params)
    try:
        if "config_dict" in fields:
            fields["config_dict"] = msgspec.json.decode(fields["config_dict"])
        return msgspec.convert(fields, kind, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError("query", str(error)[:200]) from None


def _decode(copies: list[str], path: Path) -> None:
    try:
        (text,) = set(copies)
        content = base64.b64decode(text, validate=True)
    except ValueError:
        problem = "expected one safetensors file in base64 for all ranks; make it with radixlm.utils.serialize_tensors"
        raise RequestError("serialized_named_tensors", problem) from None
    path.write_bytes(content)


def _reply(result: UpdateResult | AdapterResult | CheckerResult | None) -> Response:
    return Json(result, 200 if result is None or result.success else 400)
