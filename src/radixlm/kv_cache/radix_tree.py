"""The radix tree: runs of whole pages, keyed by their tokens, with locks and least-recently-used order.

A lock on a node is also a lock on its ancestors. Nodes join `idle` as their last lock goes, children before their
parents, so its first entry is always a leaf.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from radixlm.kv_cache.page_pool import Pages

TOKEN_BYTES = 4


@dataclass(eq=False, slots=True)
class RadixNode:
    parent: RadixNode | None
    label: Hashable  # under which the parent lists it
    key: bytearray  # its tokens, as int32; eviction shortens it in place
    pages: Pages  # [group, page], with holes
    end: int  # pages from the root to its end
    num_locks: int = 0
    children: dict[Hashable, RadixNode] = field(default_factory=dict)

    @property
    def start(self) -> int:
        return self.end - int(self.pages.shape[1])

    def path(self) -> Iterator[RadixNode]:
        """This node and its ancestors, deepest first, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


class TreeListener(Protocol):
    """It is told of each change once that is made."""

    def attached(self, leaf: RadixNode, namespace: Hashable) -> None: ...

    def split(self, upper: RadixNode, lower: RadixNode) -> None: ...

    def trimmed(self, leaf: RadixNode) -> None: ...


class RadixTree:
    def __init__(self, page_size: int, num_groups: int) -> None:
        self._page_bytes = page_size * TOKEN_BYTES
        self.root = RadixNode(None, None, bytearray(), np.empty((num_groups, 0), np.int32), 0)
        self.idle: OrderedDict[RadixNode, None] = OrderedDict()
        self.locked: dict[RadixNode, None] = {}
        self.listener: TreeListener | None = None

    def descend(self, node: RadixNode, namespace: Hashable, key: bytes) -> Iterator[tuple[RadixNode, int]]:
        """Follow `key` down from the end of `node`: each node on the way, and how many of its pages match."""
        offset = 0
        while child := node.children.get(self._label(node, namespace, key, offset)):
            if not key.startswith(child.key, offset):
                yield child, self._count_equal_pages(child.key, key[offset:])
                return
            yield child, child.pages.shape[1]
            node, offset = child, offset + len(child.key)

    def attach(self, parent: RadixNode, namespace: Hashable, key: bytes, pages: Pages) -> RadixNode:
        """A new leaf, which the caller must lock."""
        label = self._label(parent, namespace, key, 0)
        leaf = parent.children[label] = RadixNode(parent, label, bytearray(key), pages, parent.end + pages.shape[1])
        if self.listener:
            self.listener.attached(leaf, namespace)
        return leaf

    def split(self, node: RadixNode, num_pages: int) -> RadixNode:
        """The node that ends after `node`'s first `num_pages`, which the caller must lock."""
        if num_pages == node.pages.shape[1]:
            return node
        assert node.parent is not None
        cut = num_pages * self._page_bytes
        head, tail = node.pages[:, :num_pages].copy(), node.pages[:, num_pages:].copy()
        upper = RadixNode(node.parent, node.label, node.key[:cut], head, node.start + num_pages, node.num_locks)
        node.parent.children[node.label] = upper
        node.parent, node.key, node.pages = upper, node.key[cut:], tail
        node.label = bytes(node.key[: self._page_bytes])
        upper.children[node.label] = node
        if self.listener:
            self.listener.split(upper, node)
        return upper

    def trim(self, leaf: RadixNode, num_pages: int) -> Pages:
        """Cut up to `num_pages` off the end of an idle leaf, and return them."""
        assert leaf.parent is not None and not leaf.children and not leaf.num_locks
        num_kept = max(leaf.pages.shape[1] - num_pages, 0)
        removed = leaf.pages[:, num_kept:]
        leaf.end = leaf.start + num_kept
        leaf.pages = leaf.pages[:, :num_kept]
        del leaf.key[num_kept * self._page_bytes :]
        if not num_kept:
            del leaf.parent.children[leaf.label], self.idle[leaf]
        if self.listener:
            self.listener.trimmed(leaf)
        return removed

    def lock(self, node: RadixNode) -> None:
        for step in node.path():
            step.num_locks += 1
            self.locked[step] = None
            self.idle.pop(step, None)

    def unlock(self, node: RadixNode) -> None:
        for step in node.path():
            step.num_locks -= 1
            if not step.num_locks:
                del self.locked[step]
                self.idle[step] = None

    def _label(self, parent: RadixNode, namespace: Hashable, key: bytes, offset: int) -> Hashable:
        first_page = key[offset : offset + self._page_bytes]
        return (namespace, first_page) if parent is self.root else first_page

    def _count_equal_pages(self, a: bytearray, b: bytes) -> int:
        size = min(len(a), len(b))
        differs = np.frombuffer(a, np.uint8, size) != np.frombuffer(b, np.uint8, size)
        return (int(differs.argmax()) if differs.any() else size) // self._page_bytes
