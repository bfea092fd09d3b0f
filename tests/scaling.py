"""The host's work, without a model, at a size that the caller chooses.

Each case prepares `size` of something, and returns the work to measure with its number of units. The cost of a unit
must not depend on the size. Tests count the lines that run, and benchmarks/load.py takes the time.
"""

import random
from array import array
from collections import deque
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

from msgspec.structs import replace
from seeing import make_tokenizer

from radixlm.engine.core.encoder_cache import EncoderCache
from radixlm.engine.core.tree_report import describe_tree
from radixlm.engine.frontend.engine_client import EngineClient
from radixlm.engine.frontend.input_processor import RequestGroup
from radixlm.engine.frontend.outputs import GenerateOutputs
from radixlm.kv_cache import CacheGroup, KVCache
from radixlm.plan import Result
from radixlm.scheduler import Scheduler, SchedulerLimits
from radixlm.server.metrics import Metrics
from radixlm.text.detokenizer import Detokenizer
from radixlm.types import Finish, Logprob, LogprobQuery, Media, Output, PlacedMedia, Request, Stopping

DONE = Finish("length")


class Jumper:
    """Forces two tokens after each."""

    seconds = 0.0

    def advance(self, token_id):
        return [1, 2], None


def make_requests(count, num_prompt_tokens, num_new_tokens, seed=0, **fields):
    rng, stopping = random.Random(seed), Stopping(num_new_tokens)
    prompts = (array("i", rng.choices(range(256), k=num_prompt_tokens)) for _ in range(count))
    return [Request(f"{seed}-{i}", p, stopping=stopping, priority=p[0], **fields) for i, p in enumerate(prompts)]


def make_scheduler(num_pages, policy="fcfs", num_slots=8):
    return Scheduler([KVCache([CacheGroup(num_pages)], 1)], SchedulerLimits(num_slots, 2048), policy)


def finish_all(scheduler, requests, matcher=None):
    for request in requests:
        scheduler.add(request, None, matcher)
    while plan := scheduler.plan():
        scheduler.commit(plan, Result({span.slot: 0 for span in plan.spans if span.num_logits}, {}, {}))
    assert not scheduler.sequences


def grow_tree(size):
    """A full pool, in about that many nodes."""
    scheduler = make_scheduler(8 * size, num_slots=64)
    finish_all(scheduler, make_requests(size + 64, 8, 1, seed=1))
    return scheduler


def prompt(size):
    return partial(finish_all, make_scheduler(4 * size), make_requests(16, size, 1)), 16 * size


def output(size, matcher=None):
    return partial(finish_all, make_scheduler(8 * size), make_requests(4, 16, size), matcher), 4 * size


def recurrent_output(size):
    scheduler = Scheduler(
        [KVCache([CacheGroup(8 * size), CacheGroup(60, is_recurrent=True)], 1)], SchedulerLimits(4, 2048)
    )
    return partial(finish_all, scheduler, make_requests(4, 16, size)), 4 * size


def queue(policy, size):
    return partial(finish_all, make_scheduler(4096, policy), make_requests(size, 8, 1)), size


def tree(size):
    return partial(finish_all, grow_tree(size), make_requests(1000, 8, 4)), 1000


def eviction(size):
    """Of a prompt of that many tokens, a page at a time."""
    scheduler = make_scheduler(size)
    finish_all(scheduler, make_requests(1, size, 1, seed=1))
    return partial(finish_all, scheduler, make_requests(1, 1, 400)), 400


def pictures(size):
    """That many requests wait for a picture each, of which half fit the cache."""
    futures, requests = deque(), make_requests(size, 2, 1)
    tower = SimpleNamespace(count_kept_bytes=int, shapes_earlier_text=False, two_way_tokens=False)
    encoder = SimpleNamespace(tower=tower, cache_bytes=size // 2)
    encoder.encode = lambda media, scope: futures.append(Future()) or futures[-1]
    cache = EncoderCache(encoder, SimpleNamespace(encoded={}, fits=bool), lambda: None)

    def work():
        results = []
        for request in requests:
            placed = PlacedMedia(Media(request.rid.encode(), "image", b""), ((0, 1),), 0)
            results.append(cache.acquire(replace(request, media=(placed,))))
        cache.poll()
        for result in results:
            assert not result.done()
            futures.popleft().set_result(None)
            cache.poll()
            cache.release(result.result(0).rid)

    return work, size


def survey(size):
    return partial(describe_tree, grow_tree(size).caches, SimpleNamespace(ticket=0), 0), 1


def aborts(size):
    """Each of that many calls is counted for the metrics, and aborted by its name."""
    router, requests = EngineClient(lambda commands: None), make_requests(size, 1, 1)
    router.observe(Metrics("model", 1))

    def work():
        jobs = [router.submit(request.rid, [request]) for request in requests]
        for job in jobs:
            router.abort(job.name)
            router.dispatch([Output(job.name, [], "", finish=Finish("abort"))])

    return work, size


def stream(size, lag):
    """With logprobs, to a reader who looks after each `lag` tokens."""
    requests = make_requests(1, 1, size, stream_interval=1, logprobs=LogprobQuery(num_top=2))
    results = GenerateOutputs(
        RequestGroup("", requests, 1, False), None, hidden_size=1, has_text=True, incremental=True
    )
    router = EngineClient(lambda commands: None)

    def work():
        job = router.submit("", requests)
        for count in range(1, size + 1):
            logprobs, finish = [Logprob.of(1, -1.0, [(-1.0, 1), (-2.0, 2)], [])], DONE if count == size else None
            router.dispatch([Output(requests[0].rid, [1], "a", logprobs=logprobs, finish=finish)])
            for update in job.take() if finish or not count % lag else ():
                results.event(*update)

    return work, size


def text(size):
    """Whole characters, bytes that make none, and what may be the start of any of 64 stop strings."""
    tokenizer = make_tokenizer().backend_tokenizer
    tokens = tokenizer.encode("a" * 15 + "🌊").ids + tokenizer.encode("é").ids[1:] * 6
    stopping = Stopping(strings=tuple("a" * count + "b" for count in range(1, 65)))
    opened = Detokenizer(tokenizer).open(Request("", array("i"), stopping=stopping))
    return lambda: list(map(opened.push, tokens * (size // len(tokens)))), size // len(tokens) * len(tokens)


# With the usual size, and the unit.
CASES = {
    "Prompt, in tokens": (prompt, 4000, "token"),
    "Output, in tokens": (output, 1000, "token"),
    "Output with jumps": (partial(output, matcher=Jumper()), 1000, "token"),
    "Output with recurrent layers": (recurrent_output, 1000, "token"),
    **{f"Queue under `{policy}`": (partial(queue, policy), 2000, "request") for policy in ("fcfs", "lpm", "priority")},
    "Queue for pictures": (pictures, 500, "request"),
    "Tree, in nodes": (tree, 5000, "request"),
    "Evicted prompt, in tokens": (eviction, 12_000, "page"),
    "Tree under the live page": (survey, 5000, "reading"),
    "Calls, with metrics and aborts": (aborts, 1000, "call"),
    "Stream with logprobs, in tokens": (partial(stream, lag=1), 1000, "token"),
    "The same, read at its end": (partial(stream, lag=10**9), 1000, "token"),
    "Text under 64 stop strings": (text, 1000, "token"),
}
