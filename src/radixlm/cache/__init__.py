"""The radix prefix cache over paged pools. It deals in page numbers and never sees a tensor."""

from radixlm.cache.cache import Cache, Hit, Lease
from radixlm.cache.pool import PagePool

__all__ = ["Cache", "Hit", "Lease", "PagePool"]
