"""Compiles grammars on threads of its own. Only the engine core's thread calls it.

A grammar is checked once and cached as Lark. Each request then gets a matcher of its own, since copies of one would
share a lexer, its limits and its failure. Matchers are large, so they are built only a little ahead of need.
"""

from __future__ import annotations

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from queue import LifoQueue
from typing import TYPE_CHECKING

from llguidance import LLMatcher, LLParserLimits

from radixlm.grammar.matcher import GrammarMatcher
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


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, wake: Callable[[], None], *, jumps: bool) -> None:
        """`wake` is called, on any thread, when `poll` has something to do."""
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._wake = wake
        self._jumps = jumps
        self._results: dict[str, Future[GrammarMatcher | Finish]] = {}  # by request id, like the next three
        self._queued: OrderedDict[str, tuple[Request, Grammar]] = OrderedDict()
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

    def submit(self, request: Request, grammar: Grammar) -> Future[GrammarMatcher | Finish]:
        """The future is completed within `poll`."""
        self._queued[request.rid] = request, grammar
        if not request.index:
            self._firsts[request.rid] = None
        return self._results.setdefault(request.rid, Future())

    def poll(self, max_matchers: int) -> None:
        """Complete what is done. Begin on the oldest requests, as long as no more than `max_matchers` are under way.

        A few more are kept for the first request of each API call, so that one large call does not hold up the rest.
        """
        for rid in [rid for rid, (*_, future) in self._started.items() if future.done()]:
            self._results.pop(rid).set_result(self._conclude(*self._started.pop(rid)))
            max_matchers -= 1
        for rids, limit in (self._firsts, max_matchers + NUM_RESERVED), (self._queued, max_matchers):
            for rid in list(islice(rids, max(limit - len(self._started), 0))) if rids else ():
                request, grammar = self._queued.pop(rid)
                self._firsts.pop(rid, None)
                self._started[rid] = request, grammar, self._compile(grammar)

    def release(self, rid: str) -> None:
        """A request has ended, perhaps while it was here."""
        if self._results.pop(rid, None) is None:
            return
        self._firsts.pop(rid, None)
        if self._queued.pop(rid, None) is None:
            _, grammar, matcher = self._started.pop(rid)
            matcher.cancel()
            is_needed = any(grammar == other for _, other, _ in self._started.values())
            if not is_needed and grammar in self._cache and self._cache[grammar].cancel():
                del self._cache[grammar]

    def close(self) -> None:
        for threads in (self._checking, self._building):
            threads.shutdown(wait=False, cancel_futures=True)
        for checker in self._checkers:
            checker.close()

    def _conclude(self, request: Request, grammar: Grammar, built: Future[LLMatcher]) -> GrammarMatcher | Finish:
        if (error := built.exception()) is None:
            # A last jump would leave its positions uncomputed.
            jumps = self._jumps and not request.hidden_states and request.routed_experts_start is None
            return GrammarMatcher(built.result(), grammar.field, jumps=jumps)
        self._cache.pop(grammar, None)  # it may only have met a busy machine
        if isinstance(error, GrammarError):
            return Finish("abort", message=str(error), status_code=400, field=grammar.field)
        logger.error("A grammar could not be compiled", exc_info=error)
        return Finish("abort", message="compiling failed; see the server's log", status_code=500)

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
        matcher.compute_bitmask()  # shows a grammar that allows nothing, and spares the core the first step's work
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
