"""Chooses a replica for each request. It estimates their prefix caches; a wrong estimate only costs time."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from radixlm.config import ServerArgs
from radixlm.types import Request

BLOCK = 32  # tokens
# A replica is passed over, whatever it has cached, once it has more requests than the idlest one by both of these.
OVERLOAD_RATIO = 1.5
OVERLOAD_MARGIN = 4
WORTHWHILE = 0.2  # the share of a prompt that a longer hit must save in order to outweigh a shorter queue
SYNONYMS = {"auto": "cache_aware", "total_requests": "shortest_queue", "total_tokens": "minimum_tokens"}


class ReplicaLoad:
    """One replica's unfinished requests, and hashes of the prompt blocks that it probably still has cached."""

    def __init__(self, rank: int, num_pool_tokens: int) -> None:
        self.rank = rank
        self.num_pool_tokens = num_pool_tokens
        self.num_requests = 0
        self.num_tokens = 0  # of those requests: their prompts, and the most that they may generate
        self.num_missed = 0  # blocks, ever; it spreads new prefixes over replicas that are equally busy
        self.blocks: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def count(self, request: Request, sign: int) -> None:
        self.num_requests += sign
        self.num_tokens += sign * (len(request.prompt) + request.stopping.max_new_tokens)

    def match(self, keys: list[int]) -> int:
        return len(list(takewhile(self.blocks.__contains__, keys)))

    def remember(self, keys: list[int]) -> None:
        blocks = self.blocks
        self.num_missed += len(keys) - self.match(keys)
        for key in reversed(keys):  # so that a prompt is forgotten from its end, as in the radix tree
            blocks[key] = None
            blocks.move_to_end(key)
        for _ in range(len(blocks) - self.num_pool_tokens // BLOCK):
            blocks.popitem(last=False)


class LoadBalancer:
    def __init__(self, args: ServerArgs) -> None:
        self._method = SYNONYMS.get(args.load_balance_method, args.load_balance_method)
        self._follows_prefixes = self._method == "cache_aware" and not args.disable_radix_cache
        self._num_ranks = args.num_replicas
        self._last_rank = -1

    def assign(self, request: Request, loads: Sequence[ReplicaLoad]) -> ReplicaLoad:
        """Choose one of `loads`, and add the request to it."""
        keys = list_keys(request) if self._follows_prefixes else []
        if keys:
            loads = _find_holders(keys, loads)
        load = min(loads, key=lambda load: (*self._weigh(load), (load.rank - self._last_rank - 1) % self._num_ranks))
        self._last_rank = load.rank
        load.count(request, +1)
        load.remember(keys)
        return load

    def _weigh(self, load: ReplicaLoad) -> tuple[int, ...]:
        if self._method == "round_robin":
            return ()
        return (load.num_tokens,) if self._method == "minimum_tokens" else (load.num_requests, load.num_missed)


def _find_holders(keys: list[int], loads: Sequence[ReplicaLoad]) -> list[ReplicaLoad]:
    """Of the replicas that are not overloaded, those whose cached prefix is close to the longest."""
    limit = min(load.num_requests for load in loads) * OVERLOAD_RATIO + OVERLOAD_MARGIN
    hits = {load: load.match(keys) for load in loads if load.num_requests <= limit}
    enough = max(hits.values()) - WORTHWHILE * len(keys)
    return [load for load, hit in hits.items() if hit >= enough]


def list_keys(request: Request) -> list[int]:
    """A chained hash for each full block of a prompt, covering everything that determines its KV."""
    files: dict[int, bytes] = {}
    for placed in request.media:
        block = placed.runs[0][0] // BLOCK
        files[block] = files.get(block, b"") + placed.media.digest
    data, size = request.prompt.tobytes(), BLOCK * request.prompt.itemsize
    key = hash((request.cache_salt, request.adapter))
    return [key := hash((key, data[i * size : (i + 1) * size], files.get(i))) for i in range(len(data) // size)]
