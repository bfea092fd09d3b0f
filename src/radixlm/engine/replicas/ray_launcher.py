"""Starts replicas on a Ray cluster. Ray only places the `ReplicaActor`s and carries bytes to and from them."""

from __future__ import annotations

import logging
import os
import signal
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from msgspec import msgpack, structs
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from radixlm.config import ServerArgs
from radixlm.config.args import SECRETS
from radixlm.config.gpus import has_nvidia_gpu
from radixlm.config.kv_events import for_replica
from radixlm.engine.core_process import CoreProcess
from radixlm.engine.frontend.engine_client import Sink
from radixlm.engine.replicas.ray_actor import CHUNK_BYTES, ReplicaActor
from radixlm.errors import StartupError
from radixlm.types import Command, EngineInfo, Event, Output
from radixlm.version import __version__

if TYPE_CHECKING:
    from tokenizers import Tokenizer

logger = logging.getLogger(__name__)

CPUS_PER_GPU = 4
KILL_SECONDS = 5.0


class RayLauncher:
    def __init__(self, args: ServerArgs) -> None:
        if args.base_gpu_id or args.gpu_id_step > 1 or ":" in (args.device or ""):
            raise StartupError("Ray chooses the GPUs; remove --base-gpu-id, --gpu-id-step and the number in --device")
        if not ray.is_initialized():
            _connect()
        device = args.device or ("cuda" if ray.cluster_resources().get("GPU") else "cpu")
        if device == "cpu" and not args.device and has_nvidia_gpu():
            raise StartupError("Ray found no GPU, and this node has one; use `ray start --num-gpus`, or --device cpu")
        num_gpus = args.num_ranks // args.nnodes if device == "cuda" else 0
        nodes = [each["Resources"] for each in ray.nodes() if each["Alive"]]
        cores = [int(each.get("CPU", 0)) for each in nodes if each.get("GPU", 0) >= num_gpus]
        num_cpus = divide_cores(cores, int(ray.available_resources().get("CPU", 0)), args.num_replicas * args.nnodes)
        self._bundle = {"CPU": min(num_cpus, CPUS_PER_GPU * num_gpus or num_cpus), "GPU": num_gpus}
        own: dict[str, Any] = {"dp_size": args.attention_dp_size, "device": device, **dict.fromkeys(SECRETS)}
        del own["hicache_storage_url"]  # the one secret that a replica needs
        self._args = replace(args, **own)

    def launch(self, rank: int) -> RayReplica:
        events = for_replica(self._args.kv_events_config, rank)
        return RayReplica(replace(self._args, kv_events_config=events), self._bundle)


def _connect() -> None:
    handler = signal.getsignal(signal.SIGTERM)
    try:  # given an address, Ray never starts a cluster of its own
        ray.init(address=os.environ.get("RAY_ADDRESS") or "auto", logging_level=logging.ERROR)
    except ConnectionError as error:
        raise StartupError("no Ray cluster was found; run `ray start` here, or set RAY_ADDRESS") from error
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray's would make a failure of an orderly end


def divide_cores(nodes: list[int], num_free: int, count: int) -> int:
    """The most cores that each of `count` actors can have, within one node; at least 1."""
    sizes = range(1, num_free // count + 1)
    return max((size for size in sizes if sum(cores // size for cores in nodes) >= count), default=1)


class RayReplica:
    """A `CoreProcess` whose child is on another node. A replica gets all of its `--nnodes` bundles, or none."""

    def __init__(self, args: ServerArgs, bundle: dict[str, int]) -> None:
        self._args, self._bundle = args, bundle
        self._process: CoreProcess | None = None
        self._is_closed = False
        self._group = placement_group([{name: float(n) for name, n in bundle.items() if n}] * args.nnodes, "PACK")
        needs = {"num_cpus": bundle["CPU"], "num_gpus": bundle["GPU"], "max_concurrency": 4}
        places = [PlacementGroupSchedulingStrategy(self._group, index) for index in range(args.nnodes)]
        actor: Any = ray.remote(ReplicaActor)
        self._actors = [actor.options(**needs, scheduling_strategy=place).remote(bundle["CPU"]) for place in places]

    def start(self, tokenizer: Tokenizer | None, router: Sink) -> EngineInfo:
        args, (first, *others) = self._args, self._actors
        wanted = "{} x ({CPU} CPUs, {GPU} GPUs)".format(args.nnodes, **self._bundle)
        logger.info("Waiting for Ray to place %s", wanted)
        try:
            versions = set(ray.get([each.get_version.remote() for each in self._actors], timeout=args.dist_timeout))
            if foreign := versions - {__version__}:
                raise StartupError(f"a node has radixlm {foreign.pop()}; install {__version__} on all")
            clock = ray.get(first.read_clock.remote())
            lag = time.monotonic() - clock
            address = ray.get(first.find_address.remote()) if others else None
            ray.get(first.start_loop.remote())
        except GetTimeoutError:
            raise StartupError(f"Ray has no room for {wanted}; add nodes, raise --nnodes or lower --dp-size") from None
        except RayError as error:
            cause = str(error).strip().rpartition("\n")[2][:200]
            raise StartupError(f"Ray could not start it ({cause}); is radixlm installed on every node?") from error
        args = replace(args, use_ray=False, dist_init_addr=address)
        for index, actor in enumerate(others, 1):
            actor.host_ranks.remote(msgpack.encode(replace(args, node_rank=index)))
        self._process = CoreProcess(args, partial(_Tunnel, first))
        return self._process.start(tokenizer, _Retimed(router, lag))

    def send(self, commands: list[Command]) -> None:
        assert self._process is not None
        self._process.send(commands)

    def close(self) -> None:
        if self._is_closed or not ray.is_initialized():  # Ray's own exit may come first, and it would connect again
            return
        self._is_closed = True
        if self._process:
            self._process.close()
        remove_placement_group(self._group)  # with its actors


@dataclass
class _Retimed:
    """Converts the timestamps in a remote replica's events to this machine's clock."""

    sink: Sink
    lag: float

    def dispatch(self, events: list[Event]) -> None:
        for index, event in enumerate(events):
            if isinstance(event, Output) and event.times:
                events[index] = structs.replace(event, times=(event.times[0] + self.lag, event.times[1] + self.lag))
        self.sink.dispatch(events)

    def stop(self, reason: str) -> None:
        self.sink.stop(reason)


class _Tunnel:
    """Connects a local socket to the remote process's socket through its actor, and stands in for that process."""

    def __init__(self, actor: Any, connection: socket.socket) -> None:
        self._actor, self._connection = actor, connection
        for pump in self._push, self._pull:
            threading.Thread(target=pump, name="radixlm-tunnel", daemon=True).start()

    def kill(self) -> None:
        self._call("kill", timeout=KILL_SECONDS)

    def wait(self) -> int:
        code = self._call("wait", timeout=KILL_SECONDS)
        return -1 if code is None else int(code)

    def _push(self) -> None:
        with suppress(OSError):
            while data := self._connection.recv(CHUNK_BYTES):
                self._call("write", data)

    def _pull(self) -> None:
        with self._connection, suppress(OSError):
            while data := self._call("read"):
                self._connection.sendall(data)
            self._connection.shutdown(socket.SHUT_RDWR)

    def _call(self, method: str, *arguments: bytes, timeout: float | None = None) -> Any:
        """None if the actor or its node has gone."""
        with suppress(RayError):
            if ray.is_initialized():
                return ray.get(getattr(self._actor, method).remote(*arguments), timeout=timeout)
        return None
