"""Rendezvous: the ranks find each other through a store on rank 0, and check that they have the same flags."""

import ipaddress
import json
import logging
import os
import socket
import time
from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed
from msgspec import Struct, msgpack

from radixlm.config import ServerArgs
from radixlm.config.options import flag
from radixlm.config.ranks import split_address, uses_agent_store
from radixlm.distributed.heartbeat import STARTING_PATIENCE
from radixlm.errors import StartupError
from radixlm.version import __version__

logger = logging.getLogger(__name__)
distributed: Any = torch.distributed  # its stubs leave out the stores
POLL_PERIOD = 0.02  # seconds
FOREVER = timedelta(days=3650)  # an idle rank may wait indefinitely; `Heartbeat` detects failures
# Settings that begin or end so may differ between machines. The secrets are among them, and so are never sent.
OWN_PREFIXES = ("host", "port", "ssl_", "log_", "node_rank", "base_gpu_id", "dist_init_addr", "served_model_name")
OWN_SUFFIXES = (
    "_key",
    "_path",
    "_dir",
    "enable_metrics",
    "random_seed",
    "resolved_revisions",
    "ignored_flags",
    "gpu_id_step",
)


class RankSettings(Struct):
    """What a rank announces to the others."""

    version: str
    settings: dict[str, str]
    commits: dict[str, str]  # of the hub ids that it reads
    reached: str = "127.0.0.1"  # the address at which it found the first machine


class Rendezvous(NamedTuple):
    store: Any
    host: str  # this machine's address for the others; loopback if all are on it
    patience: float = 60.0  # seconds for ranks that have met to connect to each other

    def open_gloo(self, name: str, rank: int, size: int) -> Any:
        """It listens on `host` alone."""
        gloo = distributed.ProcessGroupGloo
        options = gloo._Options()
        interface = "" if _is_local(self.host) else os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        device = gloo.create_device(interface=interface) if interface else gloo.create_device(hostname=self.host)
        options._devices, options._threads, options._timeout = [device], 1, timedelta(seconds=self.patience)
        backend = gloo(distributed.PrefixStore(name, self.store), rank, size, options)
        backend._set_default_timeout(FOREVER)
        return backend

    def open_nccl(self, name: str, rank: int, size: int) -> Any:
        if _is_local(self.host):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = timedelta(days=1)
        return distributed.ProcessGroupNCCL(distributed.PrefixStore(name, self.store), rank, size, options)


def listen(address: str | None) -> socket.socket | None:
    """Claim the store's port, which is a free one on loopback if there is no address. None if torchrun has it."""
    if address and uses_agent_store(address):
        return None
    host, port = split_address(address) if address else ("127.0.0.1", 0)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise StartupError(
            f"cannot listen on {address} ({error.strerror}); give --dist-init-addr a free port on the first machine"
        ) from error
    if (found := listener.getsockname()[0]) != host and host != "localhost" and _is_local(found):
        logger.warning(
            "%s is %s here, which no other machine reaches; give --dist-init-addr an IP address", host, found
        )
    return listener


def meet(args: ServerArgs, rank: int, listener: socket.socket | None, check: Callable[[], None]) -> Rendezvous:
    """Wait for all the ranks. `check` raises if there is no point in that any more."""
    assert args.dist_init_addr
    (host, port), timeout = split_address(args.dist_init_addr), timedelta(seconds=args.dist_timeout)
    deadline = time.monotonic() + args.dist_timeout

    def pause(absent: str, seconds: float) -> None:
        check()
        if time.monotonic() > deadline:
            raise StartupError(
                f"{absent} did not come to {args.dist_init_addr} within {args.dist_timeout:g} s; "
                "start every --node-rank with this --dist-init-addr, or raise --dist-timeout"
            )
        time.sleep(seconds)

    if listener:
        own_host = reached = listener.getsockname()[0]
        descriptor = listener.detach()
        store = distributed.TCPStore(host, port, None, True, timeout, False, master_listen_fd=descriptor)
    else:
        while (route := _find_route(host, port)) is None:
            pause("rank 0", 5 * POLL_PERIOD)
        own_host, reached = route
        store = distributed.TCPStore(host, port, None, False, timeout)
    store = distributed.PrefixStore(f"radixlm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    if store.add(f"claims/{rank}", 1) > 1:
        raise StartupError(f"rank {rank} was started twice; give each machine its own --node-rank")
    own, announced = RankSettings(__version__, _list_settings(args), json.loads(args.resolved_revisions), reached), []
    store.set(f"announced/{rank}", msgpack.encode(own))
    for other in range(args.num_ranks):
        while not store.check([f"announced/{other}"]):
            pause(f"rank {other}", POLL_PERIOD)
        announced.append(msgpack.decode(store.get(f"announced/{other}"), type=RankSettings))
        _compare(own, rank, announced[-1], other)
    if _is_local(own_host):  # the first machine may know itself only as 0.0.0.0, or by a name for loopback
        loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(own_host, own_host)
        own_host = next((settings.reached for settings in announced if not _is_local(settings.reached)), loopback)
    return Rendezvous(store, own_host, args.rank_timeout * STARTING_PATIENCE)


def _is_local(host: str) -> bool:
    """Whether an address would lead any other machine to itself."""
    address = ipaddress.ip_address(host)
    return address.is_loopback or address.is_unspecified


def _find_route(host: str, port: int) -> tuple[str, str] | None:
    """This end's address and the other's. None until something listens there."""
    try:
        with socket.create_connection((host, port), timeout=5) as probe:
            return probe.getsockname()[0], probe.getpeername()[0]
    except OSError:
        return None


def _list_settings(args: ServerArgs) -> dict[str, str]:
    shared = (name for name in asdict(args) if not (name.startswith(OWN_PREFIXES) or name.endswith(OWN_SUFFIXES)))
    return {name: repr(getattr(args, name)) for name in shared}


def _compare(own: RankSettings, rank: int, theirs: RankSettings, other: int) -> None:
    if own.version != theirs.version:
        raise StartupError(f"rank {rank} is radixlm {own.version} and rank {other} is {theirs.version}; install one")
    for name, commit in own.commits.items():
        if theirs.commits.get(name, commit) != commit:
            raise StartupError(
                f"{name} is another commit on rank {rank} than on rank {other}; give --revision {commit}"
            )
    for name, value in own.settings.items():
        if (given := theirs.settings.get(name)) != value:
            raise StartupError(
                f"{flag(name)} is {value} on rank {rank} and {given} on rank {other}; start all with the same flags"
            )
