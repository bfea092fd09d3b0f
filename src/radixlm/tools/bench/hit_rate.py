"""The prefix cache's figures of a run: the hit rate, the best possible one, and the latency of cached turns."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from radixlm.tools import reports
from radixlm.tools.bench.backends import TimedRequest

CACHED_SHARE = 0.5  # a request is a cached turn if at least this much of its prompt could be a hit


def summarize_hits(requests: Sequence[TimedRequest], warmups: Sequence[TimedRequest] = ()) -> reports.Result:
    """`warmups` are the earlier requests whose tokens the server may still hold."""
    done = sorted((request for request in requests if not request.error), key=lambda request: request.began)
    best = list(find_best_hits([*warmups, *done]))[len(warmups) :]
    num_input = sum(request.prompt.num_tokens for request in done)
    hits = [request.num_cached_tokens for request in done if request.num_cached_tokens is not None]
    num_served = sum(request.num_prompt_tokens or request.prompt.num_tokens for request in done)
    turns = [each.ttft for each, hit in zip(done, best, strict=True) if hit >= CACHED_SHARE * each.prompt.num_tokens]
    return {
        "cache_hit_rate": sum(hits) / num_served if hits else None,
        "best_cache_hit_rate": sum(best) / num_input,
        "working_set_tokens": num_input - sum(best) + sum(request.num_tokens or 0 for request in done),
        "cached_turns": len(turns),
        "median_cached_ttft_ms": 1000 * float(np.median(turns)) if turns else None,
        "p99_cached_ttft_ms": 1000 * float(np.percentile(turns, 99)) if turns else None,
    }


def find_best_hits(requests: Sequence[TimedRequest]) -> Iterator[int]:
    """Each request's hit in a cache that never evicts, and that has all the tokens of the requests before it.

    A prompt's last token is always computed, and a reply's last token never is.
    """
    seen: dict[object, list[bytes]] = defaultdict(list)  # sorted, so the longest match is beside a prompt's place
    for request in requests:
        earlier, prompt = seen[request.lora, tuple(request.prompt.images)], request.prompt.token_ids
        place = bisect_left(earlier, wanted := prompt[:-1].tobytes())
        neighbours = earlier[max(place - 1, 0) : place + 1]
        yield max((_count_common(wanted, other) for other in neighbours), default=0)
        computed = np.append(prompt, request.list_output_ids()[:-1]).astype(np.int32).tobytes()
        earlier.insert(bisect_left(earlier, computed), computed)


def _count_common(a: bytes, b: bytes) -> int:
    count = min(len(a), len(b)) // 4
    return int(np.append(np.frombuffer(a, np.int32, count) != np.frombuffer(b, np.int32, count), True).argmax())
