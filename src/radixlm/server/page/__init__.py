"""The live page. Its files hold no data, so they need no key; all that it shows comes through routes that do."""

from __future__ import annotations

import asyncio
import time
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from radixlm.engine.frontend import Frontend
from radixlm.server.exchange import frontend_of
from radixlm.server.metrics import Metrics
from radixlm.server.wire import Json
from radixlm.types import DescribeTree, TreeDescription

TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
FILES = {file.name: file for file in files(__name__).iterdir() if file.name.rpartition(".")[2] in TYPES}
HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
FRESH_SECONDS = 0.25  # for which every viewer gets the same reading, so that their number costs the loop nothing
LINGER_SECONDS = 30.0  # after the last viewer, for which requests are still timed

routes = APIRouter()


@routes.get("/")
async def page() -> Response:
    return _respond("index.html")


@routes.get("/page/{name}")
async def page_file(request: Request) -> Response:
    return _respond(request.path_params["name"])


@routes.get("/live")
async def live(request: Request) -> Response:
    return Json(await request.app.state.lookout.read(frontend_of(request)))


def _respond(name: str) -> Response:
    if name not in FILES:
        raise HTTPException(404, "the page has no such file")
    return Response(FILES[name].read_bytes(), headers=HEADERS, media_type=TYPES[name.rpartition(".")[2]])


class Lookout:
    """Takes the page's readings. Without `--enable-metrics`, requests are timed only while somebody looks."""

    def __init__(self) -> None:
        self._reading: asyncio.Task[dict[str, Any]] | None = None
        self._read_at = 0.0
        self._leaving: asyncio.TimerHandle | None = None

    async def read(self, frontend: Frontend) -> dict[str, Any]:
        if self._reading is None or (self._reading.done() and time.monotonic() - self._read_at > FRESH_SECONDS):
            self._reading, self._read_at = asyncio.create_task(self._take(frontend)), time.monotonic()
        return await asyncio.shield(self._reading)

    async def _take(self, frontend: Frontend) -> dict[str, Any]:
        metrics, ready = self._watch(frontend), frontend.ready
        found: TreeDescription = await asyncio.wrap_future(frontend.router.ask(DescribeTree))
        status = found.status
        return {
            "model": frontend.model_name,
            "device": f"{ready.chosen['device']}, {frontend.args.quantization or ready.chosen['dtype']}",
            "can_chat": ready.pooling is None and frontend.tokenizer is not None,
            "can_see": "image" in ready.markers,
            "time": time.monotonic(),
            "num_running": status.num_running,
            "num_waiting": status.num_waiting + status.num_compiling,
            "num_generated": found.num_generated,
            "pool": {"used": status.num_used_tokens, "cached": status.num_cached_tokens, "size": ready.num_pool_tokens},
            "totals": metrics.read_totals(),
            "tree": {"branches": found.branches, "num_nodes": found.num_nodes},
        }

    def _watch(self, frontend: Frontend) -> Metrics:
        router = frontend.router
        if not isinstance(metrics := router.observer, Metrics):
            router.observe(metrics := Metrics(frontend.model_name, frontend.ready.num_pool_tokens))
        if not frontend.args.enable_metrics:
            if self._leaving:
                self._leaving.cancel()
            self._leaving = asyncio.get_running_loop().call_later(LINGER_SECONDS, router.observe, None)
        return metrics
