"""Routes that load LoRA adapters, update and read weights, and release and resume GPU memory."""

from __future__ import annotations

import asyncio
import base64
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from radixlm import admin_tasks
from radixlm.config.adapters import AdapterName, AdapterPath
from radixlm.engine.frontend.admin import (
    AdapterResult,
    Admin,
    Renaming,
    Tags,
    TensorOptions,
    UpdateOptions,
    UpdateResult,
)
from radixlm.engine.frontend.inputs import parse
from radixlm.errors import RequestError
from radixlm.server.bodies import MAX_BODY_BYTES, read_body, stream_body
from radixlm.server.disk import reporting_full_disk
from radixlm.server.http_flow import frontend_of, off_loop, read_fields
from radixlm.server.serialization import Json, decode_object

T = TypeVar("T")

BINARY_CONTENT_TYPE = "application/octet-stream"
MAX_UPLOAD_RATIO = 16  # to the weights' size in memory: 8 for float32 against 4 bits, times 2 for tied embeddings

routes = APIRouter()
_workers = ThreadPoolExecutor(16, thread_name_prefix="radixlm-admin")  # a command may hold its thread for minutes


class UnloadAdapterBody(Struct):
    lora_name: AdapterName


class SerializedTensorsBody(Struct):
    serialized_named_tensors: Annotated[list[str], Meta(min_length=1, max_length=1)]  # base64 of safetensors, by rank


@routes.post("/load_lora_adapter")
async def load_lora_adapter(request: Request) -> Response:
    return _reply(await _run(request, Admin.load_adapter, await read_fields(request, AdapterPath)))


@routes.post("/unload_lora_adapter")
async def unload_lora_adapter(request: Request) -> Response:
    return _reply(await _run(request, Admin.unload_adapter, (await read_fields(request, UnloadAdapterBody)).lora_name))


@routes.post("/update_weights_from_disk")
@routes.post("/update_weights")
async def update_weights_from_disk(request: Request) -> Response:
    return _reply(await _run(request, Admin.update, *await _read_both(request, admin_tasks.FromDisk, UpdateOptions)))


@routes.post("/update_weights_from_distributed")
async def update_weights_from_distributed(request: Request) -> Response:
    return _reply(await _run(request, Admin.update, *await _read_both(request, admin_tasks.FromGroup, TensorOptions)))


@routes.post("/update_weights_from_tensor")
async def update_weights_from_tensor(request: Request) -> Response:
    """The body is JSON, or else a safetensors file of any size, with the options in the query."""
    limit = MAX_UPLOAD_RATIO * frontend_of(request).ready.memory_bytes["weight"] + MAX_BODY_BYTES
    with (
        reporting_full_disk(tempfile.gettempdir(), "make room, or start the server with another TMPDIR"),
        tempfile.TemporaryDirectory(prefix="radixlm-") as folder,
    ):
        path = Path(folder, "update.safetensors")
        if request.headers.get("content-type", "").startswith(BINARY_CONTENT_TYPE):
            options = _read_query(request, TensorOptions)
            with path.open("wb") as file:
                async for chunk in stream_body(request, limit):
                    await off_loop(file.write, chunk)
        else:
            serialized, options = await _read_both(request, SerializedTensorsBody, TensorOptions)
            await off_loop(_decode, serialized.serialized_named_tensors[0], path)
        return _reply(await _run(request, Admin.update, admin_tasks.FromFile(str(path)), options))


@routes.post("/init_weights_update_group")
async def init_weights_update_group(request: Request) -> Response:
    return _reply(await _run(request, Admin.arrange_group, await read_fields(request, admin_tasks.Join)))


@routes.post("/destroy_weights_update_group")
async def destroy_weights_update_group(request: Request) -> Response:
    return _reply(await _run(request, Admin.arrange_group, await read_fields(request, admin_tasks.Leave)))


@routes.post("/update_weight_version")
async def update_weight_version(request: Request) -> Response:
    return _reply(await _run(request, Admin.rename, await read_fields(request, Renaming)))


@routes.api_route("/get_weights_by_name", methods=["GET", "POST"])
async def get_weights_by_name(request: Request) -> Response:
    kind = admin_tasks.ReadWeight
    task = _read_query(request, kind) if request.query_params else await read_fields(request, kind)
    return await off_loop(Json, await _run(request, Admin.read_weight, task))


@routes.api_route("/release_memory_occupation", methods=["GET", "POST"])
async def release_memory_occupation(request: Request) -> Response:
    return Json(await _run(request, Admin.release, await read_fields(request, Tags)))


@routes.api_route("/resume_memory_occupation", methods=["GET", "POST"])
async def resume_memory_occupation(request: Request) -> Response:
    return Json(await _run(request, Admin.reclaim, await read_fields(request, Tags)))


BODIES: dict[Callable[..., Any], tuple[type[Struct], ...]] = {  # each body's structs, for the OpenAPI schema
    load_lora_adapter: (AdapterPath,),
    unload_lora_adapter: (UnloadAdapterBody,),
    update_weights_from_disk: (admin_tasks.FromDisk, UpdateOptions),
    update_weights_from_distributed: (admin_tasks.FromGroup, UpdateOptions),
    update_weights_from_tensor: (SerializedTensorsBody, UpdateOptions),
    init_weights_update_group: (admin_tasks.Join,),
    destroy_weights_update_group: (admin_tasks.Leave,),
    update_weight_version: (Renaming,),
    get_weights_by_name: (admin_tasks.ReadWeight,),
    release_memory_occupation: (Tags,),
    resume_memory_occupation: (Tags,),
}


async def _run(request: Request, method: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_workers, method, frontend_of(request).admin, *arguments)


async def _read_both(request: Request, first: type[Any], second: type[Any]) -> tuple[Any, Any]:
    fields = await off_loop(decode_object, await read_body(request))
    return await off_loop(lambda: (parse(fields, first), parse(fields, second)))


def _read_query(request: Request, kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(request.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError("query", str(error)[:200]) from None


def _decode(text: str, path: Path) -> None:
    try:
        content = base64.b64decode(text, validate=True)
    except ValueError:
        raise RequestError("serialized_named_tensors", "expected a safetensors file in base64") from None
    path.write_bytes(content)


def _reply(outcome: UpdateResult | AdapterResult) -> Response:
    return Json(outcome, 200 if outcome.success else 400)
