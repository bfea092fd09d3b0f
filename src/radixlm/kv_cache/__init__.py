"""The radix prefix cache over paged pools. It deals in page numbers and never sees a tensor."""

from radixlm.kv_cache.kv_cache import Cache, Hit, Lease
from radixlm.kv_cache.page_pool import PagePool
from radixlm.kv_cache.snapshots import SnapshotCache

__all__ = ["Cache", "Hit", "Lease", "PagePool", "SnapshotCache"]
