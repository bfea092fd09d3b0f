"""What the two sides have in common, and all that the loop sees of either."""

from __future__ import annotations

import hashlib
import json
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.disaggregation.channel import Identity
from radixlm.hub import find_revision
from radixlm.kv_cache.host_connector import TieredCache
from radixlm.scheduler.stage import Stage
from radixlm.types import Event, Finish, Output, Request
from radixlm.version import __version__
from radixlm.worker import Setup
from radixlm.worker.host_pools import Copier

SWEEP_SECONDS = 0.25


class Local(NamedTuple):
    """This server."""

    args: ServerArgs
    identity: Identity
    cache: TieredCache
    copier: Copier
    find_namespace: Callable[[Request], Hashable]
    find_version: Callable[[], str]  # of the weights
    wake: Callable[[], None]  # the loop, from any thread


def describe_server(args: ServerArgs, checkpoint: Checkpoint, setup: Setup) -> Identity:
    config = {name: value for name, value in checkpoint.text_config.to_dict().items() if name not in _PLACES}
    return {
        "radixlm's version": __version__,
        "--served-model-name": args.served_model_name or args.model_path,
        "--revision": str(find_revision(args.model_path, args)),
        "the model's config": hashlib.sha256(json.dumps(config, default=str).encode()).hexdigest()[:16],
        "--device": setup.device.type,
        "--dtype": str(setup.dtype),
        "--quantization": str(args.quantization),
        "--torchao-config": str(args.torchao_config),
        "--load-format dummy": str(args.load_format == "dummy"),
        "--model-impl transformers": str(args.model_impl == "transformers"),
        "--page-size": str(setup.sizes.page_size),
        "the cache's layout": str([(pool.dtype, *pool.shape[1:]) for pool in setup.pages]),
    }


_PLACES = ("origin", "_name_or_path", "_commit_hash", "transformers_version")  # in a config, but not of the model


class Handover(Stage):
    """For the loop's thread, which alone touches the cache. Other threads read or fill only pinned host pages."""

    def __init__(self, local: Local) -> None:
        self._local = local
        self._host = local.cache.host
        self._seconds = local.args.disaggregation_timeout
        self._ready: list[tuple[Request, Finish | None]] = []
        self._closed = threading.Event()
        self._has_deadlines = False
        self._swept_at = 0.0
        threading.Thread(target=self._tick, name="radixlm-handover", daemon=True).start()

    @property
    def num_waiting(self) -> int:
        return len(self._ready)

    def wants(self, request: Request) -> bool:
        return request.bootstrap is not None

    def take_ready(self) -> list[tuple[Request, Finish | None]]:
        if (now := time.monotonic()) >= self._swept_at + SWEEP_SECONDS / 2:
            self._swept_at, self._has_deadlines = now, self._sweep(now)
        ready, self._ready = self._ready, []
        return ready

    def cancel(self, rid: str | None) -> list[str]:
        cancelled = [request.rid for request, _ in self._ready if rid in (None, request.rid)]
        self._ready = [entry for entry in self._ready if rid not in (None, entry[0].rid)]
        return cancelled

    def release(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Output) and event.finish:
                self._end(event.rid, event.finish)

    def close(self) -> None:
        self._closed.set()

    @abstractmethod
    def _end(self, rid: str, finish: Finish) -> None: ...

    @abstractmethod
    def _sweep(self, now: float) -> bool:
        """Give up whatever has not been heard of for too long. Says whether anything is left.

        A connection says nothing of other rooms while it carries pages, so its time is that of its last poll.
        """

    def _digest(self, request: Request, namespace: Hashable) -> bytes:
        """Of all that shapes a prompt's pages and logprobs, so that a room cannot deliver those of another."""
        shape = repr((namespace, self._local.find_version(), request.logprobs))
        return hashlib.sha256(shape.encode() + request.prompt.tobytes()).digest()

    def _tick(self) -> None:
        while not self._closed.wait(SWEEP_SECONDS):
            if self._has_deadlines:
                self._local.wake()
