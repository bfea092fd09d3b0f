"""Routes for health checks, and for information about the model, the settings and the load."""

from typing import Any

from fastapi import APIRouter, Request, Response

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.sampling_params import preferred_params
from radixlm.errors import EngineError
from radixlm.server.http_flow import frontend_of, status_of
from radixlm.server.serialization import Json
from radixlm.types import ReplicaStatus

routes = APIRouter()


@routes.get("/health")
@routes.get("/health_generate")
@routes.get("/ping")
async def health(request: Request) -> Response:
    await status_of(frontend_of(request))
    return Response()


@routes.get("/ready")
async def ready(request: Request) -> Response:
    if frontend_of(request).client.is_paused:
        raise EngineError("generation is paused; POST /continue_generation resumes it", 503)
    return await health(request)


@routes.get("/model_info")
@routes.get("/get_model_info")
async def model_info(request: Request) -> Response:
    frontend = frontend_of(request)
    args = frontend.args
    return Json(
        {
            "model_path": frontend.admin.model_path,
            "tokenizer_path": args.tokenizer_path or args.model_path,
            "served_model_name": frontend.model_name,
            "model_type": frontend.ready.model_type,
            "architectures": frontend.ready.architectures,
            "is_generation": frontend.ready.pooling is None,
            "has_image_understanding": "image" in frontend.ready.markers,
            "has_audio_understanding": False,
            "preferred_sampling_params": preferred_params(args) or None,
            "weight_version": frontend.admin.weight_version,
        }
    )


@routes.get("/server_info")
@routes.get("/get_server_info")
async def server_info(request: Request) -> Response:
    frontend = frontend_of(request)
    return Json(frontend.server_info(await status_of(frontend)))


@routes.get("/weight_version")
@routes.get("/get_weight_version")
async def weight_version(request: Request) -> Response:
    return Json({"weight_version": frontend_of(request).admin.weight_version})


@routes.get("/get_load")
async def load(request: Request) -> Response:
    return Json(
        [
            {
                "dp_rank": each["dp_rank"],
                "num_reqs": each["num_running_reqs"] + each["num_waiting_reqs"],
                "num_waiting_reqs": each["num_waiting_reqs"],
                "num_tokens": each["num_total_tokens"],
            }
            for each in await _list_loads(frontend_of(request))
        ]
    )


@routes.get("/v1/loads")
async def loads(request: Request) -> Response:
    return Json({"loads": await _list_loads(frontend_of(request))})


async def _list_loads(frontend: Frontend) -> list[dict[str, Any]]:
    def describe(share: ReplicaStatus) -> dict[str, Any]:
        status = share.status
        return {
            "dp_rank": share.rank,
            "num_running_reqs": status.num_running,
            "num_waiting_reqs": status.num_waiting + status.num_compiling,
            "num_used_tokens": status.num_used_tokens,
            "num_total_tokens": status.num_used_tokens + status.num_waiting_tokens,
            "max_total_num_tokens": share.num_pool_tokens,
            "token_usage": status.num_used_tokens / share.num_pool_tokens,
            "gen_throughput": status.tokens_per_second if status.num_running else 0.0,
            "max_running_requests": frontend.ready.chosen["max_running_requests"],
        }

    return list(map(describe, frontend.list_shares(await status_of(frontend))))
