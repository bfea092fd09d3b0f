"""The server's life: it answers 503 while the model loads, serves, and goes when told to or when the engine does."""

import asyncio
import gc
import ipaddress
import json
import logging
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import closing
from typing import Any

import uvicorn

from radixlm.engine.frontend import Frontend, Transport
from radixlm.errors import EngineError
from radixlm.server.app import add_outer_middleware, create_app
from radixlm.server.batches import AsyncBatchStore, BatchRunner
from radixlm.server.connections import BoundedProtocol
from radixlm.server.served_models import LIMITS, SHUTTING_DOWN, ServedModels

logger = logging.getLogger(__name__)

CLOSE_SECONDS = 2  # for the errors of the requests that outlast --shutdown-timeout to be sent
KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection idle, so that it is they who close it


class Service(uvicorn.Server):
    def __init__(self, models: ServedModels, transport: Transport | None, tls: dict[str, Any]) -> None:
        """`transport` is that of the only model. Without one, the models are loaded on demand."""
        self._args = args = models.all[0].args
        self._models = models
        self._transport = transport
        self._app = create_app(args, models)
        self._app.state.storage = AsyncBatchStore(args)
        self._loaded: Future[None] = Future()
        self._failure: Exception | None = None
        for library in "uvicorn", "opentelemetry":  # their errors, in --log-format
            logging.getLogger(library).handlers = logging.getLogger("radixlm").handlers[:]
        config = uvicorn.Config(
            add_outer_middleware(self._app, args),
            lifespan="off",
            http=BoundedProtocol,
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=CLOSE_SECONDS,
            **tls,
        )
        config.load()  # its imports must not race with those of the thread that starts the engine
        super().__init__(config)

    def run_on(self, listener: socket.socket) -> None:
        address = listener.getsockname()[:2]
        threading.Thread(target=self._supervise, args=address, name="radixlm-supervisor", daemon=True).start()
        with closing(self._app.state.storage):  # after a signal, `run` ends by raising
            self.run([listener])
        if self._failure is not None:
            raise self._failure

    async def main_loop(self) -> None:
        """Batches run for as long as the server listens. Those that a signal interrupts go on after a restart."""
        batches = asyncio.create_task(self._run_batches())
        await super().main_loop()
        batches.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The port stays open while it drains. Requests that outlast that get an error, not a stream that just ends."""
        self._models.is_draining, seconds = True, self._args.shutdown_timeout
        if (tasks := self.server_state.tasks) and self._failure is None:
            logger.info("Shutting down once the requests in flight have ended, or in %g s", seconds)
        deadline = time.monotonic() + seconds
        while tasks and not self.force_exit and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        self._models.stop(SHUTTING_DOWN)
        await super().shutdown(sockets)

    async def _run_batches(self) -> None:
        await asyncio.shield(asyncio.wrap_future(self._loaded))
        await BatchRunner(self._app.state.storage, self._models).run()

    def _supervise(self, host: str, port: int) -> None:
        try:
            frontend = Frontend(self._args, self._transport, LIMITS) if self._transport else None
            gc.freeze()  # a full collection would otherwise walk every module, and stall every stream
            if frontend:
                self._models.all[0].attach(frontend)
            self._loaded.set_result(None)
            self._announce(frontend, host, port)
            if frontend:
                frontend.client.stopped.wait()
                raise EngineError(frontend.client.stop_reason)
        except Exception as error:
            if not self.should_exit:
                self._failure = error
            self.should_exit = True

    def _announce(self, frontend: Frontend | None, host: str, port: int) -> None:
        if not (self._args.api_key or ipaddress.ip_address(host).is_loopback):
            right = "use and control" if self._args.network_is_trusted and not self._args.admin_api_key else "use"
            logger.warning("Whoever reaches port %d can %s this server; --api-key prevents that", port, right)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        scheme = "https" if self.config.is_ssl else "http"
        url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        route, data = _example_request(frontend) if frontend else ("v1/models", "")
        names = ", ".join(model.name for model in self._models.all)
        key = ' -H "Authorization: Bearer $API_KEY"' if self._args.api_key else ""
        # Launch scripts written for SGLang wait for the first sentence.
        logger.info("The server is fired up and ready to roll! Serving %s at %s", names, url)
        logger.info("Try: curl %s/%s%s%s", url, route, key, data)


def _example_request(frontend: Frontend) -> tuple[str, str]:
    """A route, and curl's arguments for it."""
    if frontend.ready.speech:
        return "v1/audio/transcriptions", " -F file=@recording.ogg"
    prompt = {"text": "The capital of France is"} if frontend.tokenizer else {"input_ids": [1, 2, 3]}
    if frontend.ready.pooling:
        return "encode", f" -d '{json.dumps(prompt)}'"
    body = {**prompt, "sampling_params": {"temperature": 0, "max_new_tokens": 16}}
    return "generate", f" -d '{json.dumps(body)}'"
