"""The radix prefix cache over paged pools. It deals in page numbers and never sees a tensor."""

from radixlm.cache.cache import Cache, Hit, Lease
from radixlm.cache.pool import PagePool
from radixlm.cache.snapshots import SnapshotCache

__all__ = ["Cache", "Hit", "Lease", "PagePool", "SnapshotCache"]
