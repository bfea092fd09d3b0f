"""Builds the KV connectors that the flags ask for: the host tier, the disk tier, prefill or decode, and KV events."""

import logging
import os
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import Self

from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.config.kv_events import KVEventsConfig
from radixlm.disaggregation import DecodeConnector, LocalServer, PrefillConnector, describe_server
from radixlm.distributed import ProcessGroup
from radixlm.engine.core.admin_commands import AdminCommands, CacheNamespace
from radixlm.engine.core.event_publisher import EventPublisher
from radixlm.kv_cache import KVCache
from radixlm.kv_cache.connector import KVConnector
from radixlm.kv_cache.disk_connector import DiskConnector
from radixlm.kv_cache.disk_io import DiskIO
from radixlm.kv_cache.events import EventsConnector
from radixlm.kv_cache.file_store import FileStore
from radixlm.kv_cache.host_connector import HostConnector
from radixlm.kv_cache.page_store import PageStore
from radixlm.kv_cache.valkey_store import ValkeyStore
from radixlm.worker.host_shards import HostShards
from radixlm.worker.host_sizing import GB
from radixlm.worker.kv_identity import digest_settings
from radixlm.worker.startup import WorkerSetup

logger = logging.getLogger(__name__)


class ConnectorBuilder:
    def __init__(self, args: ServerArgs) -> None:
        """Create it before the weights are loaded, so that a bad folder or port stops the start at once."""
        self._args, self._store = args, _open_store(args)
        self._publishers: list[EventPublisher] = []
        events = KVEventsConfig.parse(args.kv_events_config)
        with self:
            for rank in range(args.attention_dp_size):
                self._publishers += [EventPublisher(events, events.first_rank + rank)] if events else []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        """If the start has failed, free the ports."""
        for publisher in self._publishers if error else ():
            publisher.close()

    def build(
        self,
        checkpoint: Checkpoint,
        setup: WorkerSetup,
        ranks: ProcessGroup | None,
        caches: list[KVCache],
        admin: AdminCommands,
        wake: Callable[[], None],
    ) -> list[KVConnector]:
        args, pools = self._args, setup.worker.host_pools
        host = HostConnector(caches, pools.groups) if pools else None
        connectors: list[KVConnector] = [host] if host else []
        if pools and host and (weights := setup.weight_digest):
            shards = HostShards(args, pools, ranks)
            if self._store:
                describe = partial(_describe, digest_settings(args, checkpoint, setup), admin)
                connectors.append(DiskConnector(host, DiskIO(self._store, shards, wake), describe))
            if args.disaggregation_mode != "null":
                identity, is_prefill = describe_server(args, checkpoint, setup), args.disaggregation_mode == "prefill"
                local = LocalServer(args, identity, host, shards, weights, admin.describe_namespace, wake)
                connectors.append(PrefillConnector(local) if is_prefill else DecodeConnector(local))
        for cache, publisher in zip(caches, self._publishers, strict=False):  # last, so that they see all changes
            tiers = [cache, host.tiers[cache.dp_rank]] if host else [cache]
            connectors.append(EventsConnector(tiers, publisher, CacheNamespace.is_plain))
        return connectors


def _open_store(args: ServerArgs) -> PageStore | None:
    if args.hicache_storage_url:
        return ValkeyStore(args.hicache_storage_url)
    if not args.hicache_storage_backend:
        return None
    variables = "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", "XDG_CACHE_HOME"
    folder = args.hicache_storage_dir or next(filter(None, map(os.environ.get, variables)), "~/.cache")
    files = FileStore(Path(os.path.expanduser(folder)).absolute(), int(args.hicache_storage_size * GB))
    logger.info("The disk tier keeps up to %g GB in %s", args.hicache_storage_size, files.root)
    return files


def _describe(settings: str, admin: AdminCommands, namespace: Hashable) -> str | None:
    contents = admin.describe_contents(namespace)
    return contents and settings + contents
