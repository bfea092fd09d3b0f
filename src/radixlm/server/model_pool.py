"""Several models on one port. Each is loaded at first use, and unloaded when it is idle or its memory is needed.

Every loaded model has an engine core in a process of its own, so one that fails takes no other with it. Loads take
turns, because each sizes its KV cache from the memory that it finds free. A model is never unloaded while a request
holds it: requests that come after it was chosen for unloading wait for its next load, so no load waits for ever.
"""

import asyncio
import gc
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import TypeVar

from radixlm.cancellation import CancelScope
from radixlm.config import ServerArgs
from radixlm.engine.core_process import CoreProcess
from radixlm.engine.frontend import Frontend
from radixlm.engine.replicas import open_transport
from radixlm.errors import EngineError, MemoryShortage, RequestError, StartupError, UnknownModel, one_line
from radixlm.hub import pin_revisions
from radixlm.server.served_models import DEFAULT_TAG, LIMITS, ServedModel, ServedModels

T = TypeVar("T")

logger = logging.getLogger(__name__)

RETRY_SECONDS = 5.0  # a failed load is the answer for this long, so that clients' retries do not each start a process
COLLECT_SECONDS = 1.0  # after an unload, by when its last requests have let go of it
MIN_USEFUL_TOKENS = 4096  # other models are unloaded if the KV cache holds less than this, and less than the context


@dataclass(eq=False)
class _Residency:
    """The pool's state for one model."""

    num_holders: int = 0
    waiting: dict[asyncio.Future[None], CancelScope] = field(default_factory=dict)  # for the next load
    released: asyncio.Event = field(default_factory=asyncio.Event)
    loading: asyncio.Task[None] | None = None
    unloading: asyncio.Task[None] | None = None
    idle_timer: asyncio.TimerHandle | None = None
    failure: tuple[str, int] = ("", 500)  # the message and the status with which it is refused
    retry_at: float = 0.0


class ModelPool(ServedModels):
    def __init__(self, *models: ServerArgs) -> None:
        super().__init__(*models)
        self.only = None
        self._by_name = {model.name: model for model in self.all}
        self._states = {model: _Residency() for model in self.all}
        self._max_loaded = models[0].max_loaded_models or len(models)
        self._turn = asyncio.Lock()

    def find(self, name: str | None) -> ServedModel:
        """`name` may also be `model:adapter`."""
        if not name:
            raise RequestError("model", f"name one of {self._list_names()}, in the body's `model` or as ?model=NAME")
        if model := self._by_name.get(name):
            return model
        for model in sorted(self.all, key=lambda each: -len(each.name)):
            prefix = f"{model.name}:"
            if name == prefix + DEFAULT_TAG or (model.args.uses_adapters and name.startswith(prefix)):
                return model
        raise UnknownModel(f"the model {name[:100]!r} is not served here; choose one of {self._list_names()}")

    def is_serving(self, model: ServedModel) -> bool:
        return model.frontend is not None and not self._states[model].unloading

    async def hold(self, model: ServedModel, scope: CancelScope) -> None:
        state = self._states[model]
        if self.is_serving(model):
            return self._add_holder(model, scope)
        if time.monotonic() < state.retry_at:
            model.is_pinned = False
            raise EngineError(*state.failure)
        loaded = asyncio.get_running_loop().create_future()
        state.waiting[loaded] = scope
        state.loading = state.loading or asyncio.create_task(self._load_for_waiting(model))
        scope.on_close(lambda: self._stop_waiting(state, loaded, "the request was aborted"))
        await loaded

    async def unload(self, model: ServedModel) -> None:
        """Returns once its requests have finished and its memory is free."""
        self._states[model].retry_at, model.is_pinned = 0.0, False
        if model.frontend and model.frontend.client.is_paused:  # its requests would never finish
            model.frontend.client.stop("the model was unloaded while generation was paused")
        await self._evict(model)

    def stop(self, reason: str) -> None:
        super().stop(reason)
        for state in self._states.values():
            for loaded in list(state.waiting):
                self._stop_waiting(state, loaded, reason)

    def _list_names(self) -> str:
        return ", ".join(map(repr, self._by_name))

    def _stop_waiting(self, state: _Residency, loaded: asyncio.Future[None], reason: str) -> None:
        if state.waiting.pop(loaded, None) and not loaded.done():
            loaded.set_exception(EngineError(reason, 503))

    def _add_holder(self, model: ServedModel, scope: CancelScope) -> None:
        state = self._states[model]
        state.num_holders += 1
        if state.idle_timer:
            state.idle_timer.cancel()
        model.used_at, model.keep_alive = time.monotonic(), None
        model.expires_at = time.time() + _idle_seconds(model)
        scope.on_close(lambda: self._remove_holder(model))

    def _remove_holder(self, model: ServedModel) -> None:
        state = self._states[model]
        state.num_holders -= 1
        if state.num_holders:
            return
        state.released.set()
        seconds = _idle_seconds(model)
        model.used_at, model.expires_at = time.monotonic(), time.time() + seconds
        if seconds < math.inf and not state.unloading:
            state.idle_timer = asyncio.get_running_loop().call_later(seconds, self._begin_unloading, model)

    async def _load_for_waiting(self, model: ServedModel) -> None:
        """Those who wait become holders before the next load has its turn, so they are served before an eviction."""
        state, frontend = self._states[model], None
        try:
            if state.unloading:
                await asyncio.shield(state.unloading)
            async with self._turn:
                if state.waiting:
                    model.attach(frontend := await self._load(model))
        except Exception as error:
            is_expected = isinstance(error, StartupError | EngineError)
            cause = str(error) if is_expected else one_line(error)
            state.failure = f"the model {model.name!r} could not be loaded: {cause}", getattr(error, "status_code", 500)
            state.retry_at = 0.0 if isinstance(error, EngineError) else time.monotonic() + RETRY_SECONDS
            logger.error("%s", state.failure[0], exc_info=not is_expected)
        model.is_pinned &= frontend is not None
        waiting, state.waiting, state.loading = state.waiting, {}, None
        with closing(CancelScope()) as own:  # starts the idle timer if everyone has left
            if frontend:
                self._add_holder(model, own)
            for loaded, scope in waiting.items():
                if frontend and not loaded.done():
                    self._add_holder(model, scope)
                    loaded.set_result(None)
                elif not loaded.done():
                    loaded.set_exception(EngineError(*state.failure))

    async def _load(self, model: ServedModel) -> Frontend:
        logger.info("Loading %s", model.name)
        model.args = await _on_thread(lambda: pin_revisions(model.args))  # once, so every load has the same weights
        while sum(each.frontend is not None for each in self.all) >= self._max_loaded:
            if not (evictable := self._list_evictable()):
                advice = "call /unload_model for one, or raise --max-loaded-models"
                raise EngineError(f"admin routes have changed every loaded model; {advice}", 503)
            await self._evict(evictable[0])
        while True:
            try:
                frontend = await self._start(model)
            except MemoryShortage as shortage:
                if not (victims := self._choose_victims(shortage.num_bytes)):
                    raise
            else:
                if not (victims := self._choose_victims(1) if _is_cramped(frontend) else []):
                    return frontend
                await _on_thread(frontend.close)
            for victim in victims:
                await self._evict(victim)

    async def _start(self, model: ServedModel) -> Frontend:
        loop, transport = asyncio.get_running_loop(), open_transport(model.args, CoreProcess)
        try:
            frontend = await _on_thread(lambda: Frontend(model.args, transport, LIMITS))
        except Exception:
            await _on_thread(transport.close)
            raise

        def watch() -> None:
            frontend.client.stopped.wait()
            with suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(self._on_stopped, model, frontend)

        threading.Thread(target=watch, name="radixlm-supervisor", daemon=True).start()
        return frontend

    def _list_evictable(self) -> list[ServedModel]:
        """Those that are already on their way out, then idle ones, then busy ones; the least recently used first."""
        states = self._states
        loaded = [model for model in self.all if model.frontend and (states[model].unloading or not model.is_pinned)]
        return sorted(loaded, key=lambda each: (not states[each].unloading, states[each].num_holders > 0, each.used_at))

    def _choose_victims(self, num_bytes: float) -> list[ServedModel]:
        """None, if unloading them all would not free this much."""
        victims = []
        for model in self._list_evictable():
            num_bytes -= model.num_bytes
            victims.append(model)
            if num_bytes <= 0:
                return victims
        return []

    def _on_stopped(self, model: ServedModel, frontend: Frontend) -> None:
        state = self._states[model]
        if model.frontend is not frontend or state.unloading or self.is_draining:
            return
        logger.error("The model %r has stopped: %s", model.name, frontend.client.stop_reason)
        if model.is_pinned:  # to load it again would silently serve other weights or adapters
            problem = f"the model {model.name!r} stopped after admin routes had changed it"
            advice = "/unload_model lets it load again as the config file has it"
            state.failure, state.retry_at = (f"{problem} ({frontend.client.stop_reason}); {advice}", 503), math.inf
            model.is_pinned = False
        self._begin_unloading(model)

    async def _evict(self, model: ServedModel) -> None:
        if unloading := self._states[model].unloading if model.is_pinned else self._begin_unloading(model):
            await asyncio.shield(unloading)

    def _begin_unloading(self, model: ServedModel) -> asyncio.Task[None] | None:
        state = self._states[model]
        if state.idle_timer:
            state.idle_timer.cancel()
        if model.frontend and not state.unloading:
            state.unloading = asyncio.create_task(self._unload_when_released(model, model.frontend))
        return state.unloading

    async def _unload_when_released(self, model: ServedModel, frontend: Frontend) -> None:
        state = self._states[model]
        while state.num_holders:
            state.released.clear()
            await state.released.wait()
        await _on_thread(frontend.close)
        model.frontend = state.unloading = None
        logger.info("Unloaded %s", model.name)
        # The tokenizer is in reference cycles, and the collector does not count its memory, which is not Python's.
        asyncio.get_running_loop().call_later(COLLECT_SECONDS, gc.collect)


def _idle_seconds(model: ServedModel) -> float:
    seconds = model.args.model_idle_timeout if model.keep_alive is None else model.keep_alive
    return math.inf if model.is_pinned or seconds is None or seconds < 0 else seconds


def _is_cramped(frontend: Frontend) -> bool:
    is_chosen = frontend.args.max_total_tokens is not None
    return not is_chosen and frontend.ready.max_length < min(frontend.ready.context_length, MIN_USEFUL_TOKENS)


async def _on_thread(work: Callable[[], T]) -> T:
    """On a daemon thread, so that a download in progress does not hold up the server's exit."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="radixlm-loader", daemon=True).start()
    return await asyncio.wrap_future(result)
