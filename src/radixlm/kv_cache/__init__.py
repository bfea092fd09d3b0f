"""The paged KV cache and its radix tree of prefixes. It deals in page numbers and never sees a tensor."""

from radixlm.kv_cache.groups import CacheGroup
from radixlm.kv_cache.radix_cache import Allocation, CacheHit, KVCache

__all__ = ["Allocation", "CacheGroup", "CacheHit", "KVCache"]
