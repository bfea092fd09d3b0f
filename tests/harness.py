"""Drives an `EngineCore` directly, below validation and text."""

import random
import threading
from array import array
from dataclasses import dataclass, field
from queue import SimpleQueue

from radixlm.config import ServerArgs
from radixlm.engine.core.startup import build_core
from radixlm.types import Abort, Finish, GetStatus, LogprobQuery, Output, Request, Sampling, Shutdown, Stopping

GREEDY = Sampling(temperature=0)
ALL_LOGPROBS = LogprobQuery(prompt_start=0, num_top=3, token_ids=(5, 9))


def random_tokens(seed, count, vocab_size=256):
    rng = random.Random(seed)
    return [rng.randrange(vocab_size) for _ in range(count)]


def request(rid, prompt, max_new_tokens=8, sampling=GREEDY, **fields):
    fields.setdefault("stopping", Stopping(max_new_tokens))
    return Request(str(rid), array("i", prompt), sampling, **fields)


@dataclass
class Reply:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    num_cached_tokens: int = 0
    num_retractions: int = 0
    finish: Finish | None = None


class Harness:
    def __init__(self, folder, **settings):
        self.events = SimpleQueue()
        self.on_output = lambda output: None  # runs on the loop's thread, between two steps
        self.core = build_core(ServerArgs(model_path=str(folder), **settings), None)
        if "speculative_algorithm" not in settings:  # steps overlap as on a GPU; tests of drafts choose for themselves
            self.core.overlaps = not settings.get("disable_overlap_schedule")
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.core.send([Shutdown()])
        self._thread.join()
        del self.core

    def run(self, *requests):
        replies = {r.rid: Reply() for r in requests}
        self.core.send(list(requests))
        while any(reply.finish is None for reply in replies.values()):
            output = self._next()
            reply = replies[output.rid]
            assert reply.finish is None
            reply.token_ids += output.token_ids
            reply.logprobs += output.logprobs or []
            reply.prompt_logprobs += output.prompt_logprobs or []
            reply.num_cached_tokens, reply.num_retractions = output.num_cached_tokens, output.num_retractions
            reply.finish = output.finish
        return list(replies.values())

    def run_among_victims(self, make_requests, rng, num_victims, abort_chance):
        """(request, reply) for two shuffled rounds, the second with a warm cache. Pages are counted at every output."""

        def between_steps(output):
            for pool in self.core.scheduler.caches[0].pools:
                assert pool.num_available + (pool.num_readers > 0).sum() == pool.num_pages
            if output.rid.startswith("victim") and rng.random() < abort_chance:
                self.core.send([Abort(output.rid)])

        self.on_output, replies = between_steps, []
        for _ in range(2):
            requests = make_requests()
            requests += [request(f"victim{i}", requests[i].prompt, 60, stream_interval=1) for i in range(num_victims)]
            rng.shuffle(requests)
            replies += zip(requests, self.run(*requests), strict=True)
        return replies

    def ask(self, command):
        self.core.send([command])
        return self._next()

    def status(self):
        return self.ask(GetStatus(0))

    def _next(self):
        event = self.events.get(timeout=300)
        if isinstance(event, Exception):
            raise event
        return event

    def _emit(self, events):
        for event in events:
            if isinstance(event, Output):
                self.on_output(event)
            self.events.put(event)

    def _run(self):
        try:
            self.core.run(self._emit)
        except Exception as error:
            self.events.put(error)
