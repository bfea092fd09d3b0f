"""Routes for health checks and metrics, and for information about the model, the settings and the load."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.sampling_params import preferred_params
from radixlm.errors import EngineError
from radixlm.server.http_flow import load_frontend, status_of
from radixlm.server.metrics import MergedMetrics, Metrics
from radixlm.server.serialization import Json
from radixlm.server.served_models import ServedModel, models_of
from radixlm.types import ReplicaStatus

routes = APIRouter()


@routes.get("/health")
@routes.get("/health_generate")
@routes.get("/ping")
async def health(request: Request) -> Response:
    """With several models the server is healthy whichever are loaded: one that fails is loaded again."""
    if model := models_of(request).only:
        await status_of(model.require_frontend())
    return Response()


@routes.get("/ready")
async def ready(request: Request) -> Response:
    models_of(request).check_open()
    if (model := models_of(request).only) is None:
        return await health(request)
    if model.require_frontend().client.is_paused:
        raise EngineError("generation is paused; POST /continue_generation resumes it", 503)
    if problem := (await status_of(model.require_frontend())).problem:
        raise EngineError(problem, 503)
    return Response()


@routes.get("/metrics")
async def scrape(request: Request) -> Response:
    models = models_of(request)

    async def refresh(model: ServedModel, metrics: Metrics) -> Metrics:
        try:
            metrics.status = await status_of(model.require_frontend())
        except EngineError:
            if models.only:
                raise
            metrics.status = None
        return metrics

    if not (parts := await asyncio.gather(*(refresh(model, model.metrics) for model in models.all if model.metrics))):
        raise HTTPException(404, "metrics are off; start the server with --enable-metrics")
    text = generate_latest(MergedMetrics(parts)) + generate_latest(request.app.state.response_counts)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@routes.get("/model_info")
@routes.get("/get_model_info")
async def model_info(request: Request) -> Response:
    frontend = await load_frontend(request)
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
            "has_audio_understanding": frontend.ready.speech is not None,
            "preferred_sampling_params": preferred_params(args) or None,
            "weight_version": frontend.admin.weight_version,
        }
    )


@routes.get("/server_info")
@routes.get("/get_server_info")
async def server_info(request: Request) -> Response:
    frontend = await load_frontend(request)
    return Json(frontend.server_info(await status_of(frontend)))


@routes.get("/weight_version")
@routes.get("/get_weight_version")
async def weight_version(request: Request) -> Response:
    return Json({"weight_version": (await load_frontend(request)).admin.weight_version})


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
            for each in await _list_loads(await load_frontend(request))
        ]
    )


@routes.get("/v1/loads")
async def loads(request: Request) -> Response:
    return Json({"loads": await _list_loads(await load_frontend(request))})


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
