"""Builds the KV connectors that the flags ask for: the host tier, the disk tier, and prefill or decode."""

import logging
import os
from collections.abc import Callable, Hashable
from pathlib import Path

from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.disaggregation import DecodeConnector, LocalServer, PrefillConnector, describe_server
from radixlm.distributed import ProcessGroup
from radixlm.engine.core.admin_commands import AdminCommands
from radixlm.kv_cache import KVCache
from radixlm.kv_cache.connector import KVConnector
from radixlm.kv_cache.disk_connector import DiskConnector
from radixlm.kv_cache.disk_io import DiskIO
from radixlm.kv_cache.file_store import FileStore
from radixlm.kv_cache.host_connector import HostConnector
from radixlm.worker.host_shards import HostShards
from radixlm.worker.host_sizing import GB
from radixlm.worker.kv_identity import digest_settings
from radixlm.worker.startup import WorkerSetup

logger = logging.getLogger(__name__)


def open_file_store(args: ServerArgs) -> FileStore | None:
    """Call it before the weights are loaded, so that a folder that cannot be used stops the start at once."""
    if not args.hicache_storage_backend:
        return None
    variables = "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", "XDG_CACHE_HOME"
    folder = args.hicache_storage_dir or next(filter(None, map(os.environ.get, variables)), "~/.cache")
    files = FileStore(Path(os.path.expanduser(folder)).absolute(), int(args.hicache_storage_size * GB))
    logger.info("The disk tier keeps up to %g GB in %s", args.hicache_storage_size, files.root)
    return files


def create_connectors(
    args: ServerArgs,
    checkpoint: Checkpoint,
    setup: WorkerSetup,
    ranks: ProcessGroup | None,
    files: FileStore | None,
    caches: list[KVCache],
    admin: AdminCommands,
    wake: Callable[[], None],
) -> list[KVConnector]:
    if (pools := setup.worker.host_pools) is None:
        return []
    host = HostConnector(caches, pools.groups)
    connectors: list[KVConnector] = [host]
    if not args.exports_pages:
        return connectors

    shards = HostShards(args, pools, ranks)
    if files:
        settings = digest_settings(args, checkpoint, setup)

        def describe(namespace: Hashable) -> str | None:
            contents = admin.describe_contents(namespace)
            return contents and settings + contents

        connectors.append(DiskConnector(host, DiskIO(files, shards, wake), describe))
    if args.disaggregation_mode != "null":
        local = LocalServer(
            args, describe_server(args, checkpoint, setup), host, shards, admin.describe_namespace, wake
        )
        connectors.append(PrefillConnector(local) if args.disaggregation_mode == "prefill" else DecodeConnector(local))
    return connectors
