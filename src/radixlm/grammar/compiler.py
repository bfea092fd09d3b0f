"""Compiles grammars on threads of its own, and holds the requests that wait for them. The loop alone calls it.

A grammar is checked once and cached as Lark. Each request then gets a matcher of its own, since copies of one would
share a lexer, its limits and its failure. Matchers are large, so they are built only a little ahead of need.
"""

from __future__ import annotations

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from queue import LifoQueue
from typing import TYPE_CHECKING

from llguidance import LLMatcher, LLParserLimits

from radixlm.grammar.guide import Guide
from radixlm.grammar.validator import GrammarError, GrammarValidator, summarize
from radixlm.grammar.vocabulary import Vocabulary
from radixlm.types import Finish, Grammar, Request

if TYPE_CHECKING:
    from tokenizers import Tokenizer

logger = logging.getLogger(__name__)

NUM_THREADS = 4  # that check, and as many that build
MAX_CACHED = 128
NUM_RESERVED = 16
LIMITS = LLParserLimits(verbose_errors=False)


class Compiler:
    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, wake: Callable[[], None], *, jumps: bool) -> None:
        """`wake` is called, on any thread, when `take_ready` may have something new."""
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._wake = wake
        self._jumps = jumps
        self._queued: OrderedDict[str, tuple[Request, Grammar]] = OrderedDict()  # by request id, like the next
        self._firsts: dict[str, None] = {}  # those of them that are the first of their API call
        self._started: dict[str, tuple[Request, Grammar, Future[LLMatcher]]] = {}
        self._cache: dict[Grammar, Future[str]] = {}  # least recently used first
        self._checking = ThreadPoolExecutor(NUM_THREADS, thread_name_prefix="radixlm-grammar-check")
        self._building = ThreadPoolExecutor(NUM_THREADS, thread_name_prefix="radixlm-grammar-build")
        self._checkers = [GrammarValidator() for _ in range(NUM_THREADS)]
        self._idle_checkers: LifoQueue[GrammarValidator] = LifoQueue()
        for checker in self._checkers:
            self._idle_checkers.put(checker)
        self._vocabulary: Vocabulary | None = None
        self._vocabulary_lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._queued) + len(self._started)

    def add(self, request: Request, grammar: Grammar) -> None:
        self._queued[request.rid] = request, grammar
        if not request.index:
            self._firsts[request.rid] = None

    def start(self, max_matchers: int) -> None:
        """Begin on the oldest requests, as long as no more than `max_matchers` are under way or untaken.

        A few more are kept for the first request of each API call, so that one large call does not hold up the rest.
        """
        for rids, limit in (self._firsts, max_matchers + NUM_RESERVED), (self._queued, max_matchers):
            for rid in list(islice(rids, max(limit - len(self._started), 0))):
                request, grammar = self._queued.pop(rid)
                self._firsts.pop(rid, None)
                self._started[rid] = request, grammar, self._compile(grammar)

    def take_ready(self) -> Iterator[tuple[Request, Guide | Finish]]:
        """Each request whose grammar is done, with its guide or its failure."""
        for rid in [rid for rid, (*_, future) in self._started.items() if future.done()]:
            request, grammar, future = self._started.pop(rid)
            if (error := future.exception()) is None:
                jumps = self._jumps and not request.hidden_states  # a last jump would leave its positions uncomputed
                yield request, Guide(future.result(), grammar.field, jumps=jumps)
                continue
            self._cache.pop(grammar, None)  # it may only have met a busy machine
            if isinstance(error, GrammarError):
                yield request, Finish("abort", message=str(error), status_code=400, field=grammar.field)
            else:
                logger.error("A grammar could not be compiled", exc_info=error)
                yield request, Finish("abort", message="compiling failed; see the server's log", status_code=500)

    def cancel(self, rid: str | None) -> list[str]:
        """Forget a request, or all if `rid` is None. Returns the ids of those that were here."""
        rids = [*self._queued, *self._started] if rid is None else [rid]
        for one in rids:
            self._firsts.pop(one, None)
        return [rid for rid in rids if self._queued.pop(rid, None) or self._stop(rid)]

    def close(self) -> None:
        for threads in (self._checking, self._building):
            threads.shutdown(wait=False, cancel_futures=True)
        for checker in self._checkers:
            checker.close()

    def _stop(self, rid: str) -> bool:
        if rid not in self._started:
            return False
        _, grammar, matcher = self._started.pop(rid)
        matcher.cancel()
        is_needed = any(grammar == other for _, other, _ in self._started.values())
        if not is_needed and grammar in self._cache and self._cache[grammar].cancel():
            del self._cache[grammar]
        return True

    def _compile(self, grammar: Grammar) -> Future[LLMatcher]:
        lark = self._cache.pop(grammar) if grammar in self._cache else self._checking.submit(self._check, grammar)
        self._cache[grammar] = lark
        if len(self._cache) > MAX_CACHED:
            del self._cache[next(iter(self._cache))]
        matcher: Future[LLMatcher] = Future()
        unbuilt = [matcher]  # a future keeps its callbacks, and the cached one must not keep matchers through them

        def after_check(checked: Future[str]) -> None:
            with suppress(RuntimeError):  # the engine has shut down
                self._building.submit(self._fill, unbuilt.pop(), checked, grammar)

        lark.add_done_callback(after_check)
        return matcher

    def _fill(self, matcher: Future[LLMatcher], lark: Future[str], grammar: Grammar) -> None:
        if matcher.set_running_or_notify_cancel():
            try:
                matcher.set_result(self._build(lark.result(), grammar))
            except BaseException as error:  # a panic in llguidance is no Exception
                matcher.set_exception(error)
            self._wake()

    def _check(self, grammar: Grammar) -> str:
        checker = self._idle_checkers.get()
        try:
            lark = checker.check(grammar.text)
        finally:
            self._idle_checkers.put(checker)
        return LLMatcher.grammar_from_lark(self._index_vocabulary(grammar).number_tokens(lark))

    def _build(self, lark: str, grammar: Grammar) -> LLMatcher:
        matcher = LLMatcher(self._index_vocabulary(grammar).choose_trie(lark), lark, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # shows a grammar that allows nothing, and spares the loop the first step's work
        if matcher.is_error():
            raise GrammarError(summarize(matcher.get_error()))
        return matcher

    def _index_vocabulary(self, grammar: Grammar) -> Vocabulary:
        with self._vocabulary_lock:
            if self._vocabulary is None:
                assert self._tokenizer
                try:
                    self._vocabulary = Vocabulary(self._tokenizer, self._vocab_size, grammar.eos_token_ids)
                except ValueError as error:
                    raise GrammarError(f"the model's tokenizer cannot be used with grammars ({error})") from error
            return self._vocabulary
