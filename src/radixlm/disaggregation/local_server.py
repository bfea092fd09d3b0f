"""What both connectors need of the server that they are in, and what must be equal on a peer."""

import hashlib
import threading
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.disaggregation.channel import Identity
from radixlm.hub import find_revision
from radixlm.kv_cache.host_connector import HostConnector
from radixlm.types import Request
from radixlm.worker.host_shards import HostShards
from radixlm.worker.kv_identity import describe_pages
from radixlm.worker.startup import WorkerSetup
from radixlm.worker.weight_digest import WeightDigest

SWEEP_SECONDS = 0.25


class LocalServer(NamedTuple):
    """Only the engine core's thread touches the caches. Other threads read or fill pinned host pages."""

    args: ServerArgs
    identity: Identity
    host: HostConnector
    shards: HostShards
    weights: WeightDigest
    describe_namespace: Callable[[Hashable], str]
    wake: Callable[[], None]  # the engine core, from any thread

    def digest(self, request: Request, namespace: Hashable) -> bytes:
        """A hash of all that determines a prompt's KV and logprobs, so that a room cannot deliver another's."""
        files = [(placed.media.digest, placed.runs) for placed in request.media]
        tokens = np.frombuffer(request.prompt, np.int32).clip(min=-1)  # each server has its own keys for files
        shape = repr((self.weights.value, self.describe_namespace(namespace), files, request.logprobs))
        return hashlib.sha256(shape.encode() + tokens.tobytes()).digest()


class SweepTimer:
    """Wakes the engine core a few times a second while there are deadlines to check."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.has_deadlines = False
        self.closed = threading.Event()
        self._wake, self._swept_at = wake, 0.0
        threading.Thread(target=self._tick, name="radixlm-sweep", daemon=True).start()

    def poll(self, sweep: Callable[[float], bool]) -> None:
        """`sweep` gives up whatever has not been heard of for too long, and says whether anything is left.

        A connection says nothing of other rooms while it carries pages, so its time is that of its last poll.
        """
        if (now := time.monotonic()) >= self._swept_at + SWEEP_SECONDS / 2:
            self._swept_at, self.has_deadlines = now, sweep(now)

    def _tick(self) -> None:
        while not self.closed.wait(SWEEP_SECONDS):
            if self.has_deadlines:
                self._wake()


def describe_server(args: ServerArgs, checkpoint: Checkpoint, setup: WorkerSetup) -> Identity:
    draft = args.speculative_algorithm, args.speculative_draft_model_path, args.speculative_draft_model_revision
    return {
        "--served-model-name": args.served_model_name or args.model_path,
        "--revision": str(find_revision(args.model_path, args)),
        "--disable-radix-cache": str(args.disable_radix_cache),
        "the draft model or head": str(draft if any(group.is_draft for group in setup.groups) else None),
        # These change how the weights lie in memory, and so their hash.
        "--enable-lora or --lora-paths": str(args.uses_adapters),
        "--ep-size or --moe-dense-tp-size": str((args.ep_size, args.moe_dense_tp_size)),
        **describe_pages(args, checkpoint, setup),
    }
