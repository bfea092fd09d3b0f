"""Serves the live page, a dashboard and chat for browsers, and the statistics that it polls from `/live`.

The static files hold no data, so they need no API key. The routes that the page calls do need it.
"""

import asyncio
import time
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from radixlm.engine.frontend import Frontend
from radixlm.server.metrics import Metrics
from radixlm.server.serialization import Json
from radixlm.server.served_models import models_of
from radixlm.types import DescribeTree, TreeDescription

TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
FILES = {file.name: file for file in files(__name__).iterdir() if file.name.rpartition(".")[2] in TYPES}
HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
CACHE_SECONDS = 0.25  # all viewers share a snapshot this long, so more viewers add no work for the scheduler
LINGER_SECONDS = 30.0  # requests are still timed this long after the last poll

routes = APIRouter()


@routes.get("/")
async def page() -> Response:
    return _serve_file("index.html")


@routes.get("/page/{name}")
async def page_file(request: Request) -> Response:
    return _serve_file(request.path_params["name"])


@routes.get("/live")
async def live(request: Request) -> Response:
    """Of several models it shows the one that ?model= names, or else the last one used. It loads none."""
    models, name = models_of(request), request.query_params.get("model")
    model = models.find(name) if name else max(models.all, key=lambda each: (bool(each.frontend), each.used_at))
    ready = model.facts and model.facts.ready  # a model that has never been loaded may be able to do anything
    has_other_use = (ready.pooling or ready.speech) if ready else model.args.is_embedding
    reading: dict[str, Any] = {
        "model": model.name,
        "models": [each.name for each in models.all],
        "can_chat": not (model.args.skip_tokenizer_init or has_other_use),
        "can_see": not ready or "image" in ready.markers,
    }
    if models.only or model.frontend:
        reading |= await request.app.state.live_stats[model].read(model.require_frontend())
    return Json(reading)


def _serve_file(name: str) -> Response:
    if name not in FILES:
        raise HTTPException(404, "the page has no such file")
    return Response(FILES[name].read_bytes(), headers=HEADERS, media_type=TYPES[name.rpartition(".")[2]])


class LiveStats:
    """The snapshots for `/live`. Without `--enable-metrics`, requests are timed only while the page is open."""

    def __init__(self) -> None:
        self._snapshot: asyncio.Task[dict[str, Any]] | None = None
        self._read_at = 0.0
        self._stop_timer: asyncio.TimerHandle | None = None

    async def read(self, frontend: Frontend) -> dict[str, Any]:
        if self._snapshot is None or (self._snapshot.done() and time.monotonic() - self._read_at > CACHE_SECONDS):
            self._snapshot, self._read_at = asyncio.create_task(self._take_snapshot(frontend)), time.monotonic()
        return await asyncio.shield(self._snapshot)

    async def _take_snapshot(self, frontend: Frontend) -> dict[str, Any]:
        metrics, ready = self._ensure_metrics(frontend), frontend.ready
        found: TreeDescription = await asyncio.wrap_future(frontend.client.ask(DescribeTree))
        status = found.status
        return {
            "device": f"{ready.chosen['device']}, {frontend.args.quantization or ready.chosen['dtype']}",
            "time": time.monotonic(),
            "num_running": status.num_running,
            "num_waiting": status.num_waiting + status.num_compiling,
            "num_generated": found.num_generated,
            "pool": {"used": status.num_used_tokens, "cached": status.num_cached_tokens, "size": ready.num_pool_tokens},
            "host_tokens": (status.num_host_tokens, status.num_host_pool_tokens),
            "disk_bytes": status.disk_bytes or (0, 0),
            "totals": metrics.read_totals(),
            "tree": {"branches": found.branches, "num_nodes": found.num_nodes},
        }

    def _ensure_metrics(self, frontend: Frontend) -> Metrics:
        client = frontend.client
        if not isinstance(metrics := client.observer, Metrics):
            client.observe(metrics := Metrics(frontend.model_name, frontend.ready.num_pool_tokens))
        if not frontend.args.enable_metrics:
            if self._stop_timer:
                self._stop_timer.cancel()
            self._stop_timer = asyncio.get_running_loop().call_later(LINGER_SECONDS, client.observe, None)
        return metrics
