"""The orders that `--schedule-policy` names. Each takes the head of the waiting queue in order of arrival."""

import random
from collections import Counter
from collections.abc import Callable

from radixlm.kv_cache import CacheHit, KVCache
from radixlm.kv_cache.radix_tree import RadixNode
from radixlm.scheduler.sequence import Sequence

Policy = Callable[[list[Sequence], list[KVCache]], list[Sequence]]


def longest_prefix_first(waiting: list[Sequence], caches: list[KVCache]) -> list[Sequence]:
    return sorted(waiting, key=lambda seq: -_match(seq, caches).num_tokens)


def heaviest_subtree_first(waiting: list[Sequence], caches: list[KVCache]) -> list[Sequence]:
    """Walks the radix tree depth first, so that requests with a common prefix start together.

    It enters the subtree with the most waiting requests first, and takes a node's own requests after its children's.
    """
    paths = {seq: list(_match(seq, caches).node.path())[::-1] for seq in waiting}
    weights = Counter(node for path in paths.values() for node in path)
    places: dict[RadixNode, int] = {node: place for place, (node, _) in enumerate(weights.most_common())}
    return sorted(waiting, key=lambda seq: [*(places[node] for node in paths[seq]), len(places)])


def longest_output_first(waiting: list[Sequence], caches: list[KVCache]) -> list[Sequence]:
    return sorted(waiting, key=lambda seq: -seq.request.stopping.max_new_tokens)


def shuffle(waiting: list[Sequence], caches: list[KVCache]) -> list[Sequence]:
    """The generator is not the global one, which may be the caller's."""
    return random.Random(waiting[-1].arrival).sample(waiting, len(waiting))


def _match(seq: Sequence, caches: list[KVCache]) -> CacheHit:
    return max((seq.match(cache) for cache in caches), key=lambda hit: hit.num_tokens)


POLICIES: dict[str, Policy | None] = {
    "fcfs": None,
    "priority": None,  # which makes the frontend pass priorities on
    "lpm": longest_prefix_first,
    "dfs-weight": heaviest_subtree_first,
    "lof": longest_output_first,
    "random": shuffle,
}
