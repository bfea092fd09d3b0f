"""The radix tree's shape, for the live page. It holds sizes only, and its cost does not grow with the tree."""

from collections import defaultdict
from itertools import chain, islice, takewhile

from radixlm.kv_cache import KVCache
from radixlm.kv_cache.radix_tree import RadixNode
from radixlm.types import Status, TreeBranch, TreeDescription

MAX_BRANCHES = 256


def describe_tree(caches: list[KVCache], status: Status, num_generated: int) -> TreeDescription:
    branches: list[TreeBranch] = []
    for cache in caches:
        _add_branches(cache, MAX_BRANCHES // len(caches), branches)
    num_nodes = sum(len(cache.tree.locked) + len(cache.tree.idle) for cache in caches)
    return TreeDescription(status.ticket, status, num_generated, branches, num_nodes)


def _add_branches(cache: KVCache, limit: int, branches: list[TreeBranch]) -> None:
    """The nodes in use, then those used most recently, each with the path to it."""
    tree = cache.tree
    chosen: set[RadixNode] = set()
    children: defaultdict[RadixNode | None, list[RadixNode]] = defaultdict(list)
    for node in islice(chain(tree.locked, reversed(tree.idle)), limit):
        room = limit - len(chosen)
        path = list(islice(takewhile(lambda step: step not in chosen, node.path()), room + 1))
        if len(path) > room:
            break
        chosen.update(path)
        for step in path:
            children[step.parent].append(step)

    stack = [(-1, node) for node in sorted(children[tree.root], key=id)]  # an order that lasts, so nothing jumps about
    while stack:
        parent, node = stack.pop()
        stack += [(len(branches), child) for child in sorted(children[node], key=id)]
        branches.append(TreeBranch(parent, node.pages.shape[1] * cache.page_size, node.num_locks))
