"""Compiles grammars on threads of its own, and holds the requests that wait for them. The loop alone calls it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import LifoQueue
from typing import TYPE_CHECKING

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from radixlm.grammar.checker import Checker, GrammarError, summarize
from radixlm.grammar.guide import Guide
from radixlm.types import Finish, Grammar, Request

if TYPE_CHECKING:
    from tokenizers import Tokenizer

logger = logging.getLogger(__name__)

NUM_THREADS = 4
MAX_CACHED = 128
LIMITS = LLParserLimits(verbose_errors=False)


class Compiler:
    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, wake: Callable[[], None], *, jumps: bool) -> None:
        """`wake` is called, on any thread, when `take_ready` may have something new."""
        self.waiting: dict[str, tuple[Request, Future[LLMatcher]]] = {}  # by request id
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._wake = wake
        self._jumps = jumps
        self._cache: dict[Grammar, Future[LLMatcher]] = {}  # least recently used first
        self._threads = ThreadPoolExecutor(NUM_THREADS, thread_name_prefix="radixlm-grammar")
        self._checkers = [Checker() for _ in range(NUM_THREADS)]
        self._idle_checkers: LifoQueue[Checker] = LifoQueue()
        for checker in self._checkers:
            self._idle_checkers.put(checker)
        self._trie: LLTokenizer | None = None
        self._trie_lock = threading.Lock()

    def add(self, request: Request, grammar: Grammar) -> None:
        if (future := self._cache.pop(grammar, None)) is None:
            future = self._threads.submit(self._compile, grammar)
            future.add_done_callback(lambda _: self._wake())
        self._cache[grammar] = future
        if len(self._cache) > MAX_CACHED:
            del self._cache[next(iter(self._cache))]
        self.waiting[request.rid] = request, future

    def take_ready(self) -> Iterator[tuple[Request, Guide | Finish]]:
        """Each request whose grammar is done, with its guide or its failure."""
        for rid in [rid for rid, (_, future) in self.waiting.items() if future.done()]:
            request, future = self.waiting.pop(rid)
            assert request.grammar
            if (error := future.exception()) is None:
                jumps = self._jumps and not request.hidden_states  # a last jump would leave its positions uncomputed
                yield request, Guide(future.result().deep_copy(), request.grammar.field, jumps=jumps)
                continue
            self._cache.pop(request.grammar, None)  # it may only have met a busy machine
            if isinstance(error, GrammarError):
                yield request, Finish("abort", message=str(error), status_code=400, field=request.grammar.field)
            else:
                logger.error("A grammar could not be compiled", exc_info=error)
                yield request, Finish("abort", message="compiling failed; see the server's log", status_code=500)

    def cancel(self, rid: str | None) -> list[str]:
        """Forget a request, or all if `rid` is None. Returns the ids of those that were waiting."""
        rids = list(self.waiting) if rid is None else [rid] if rid in self.waiting else []
        for request, future in map(self.waiting.pop, rids):
            if all(future is not other for _, other in self.waiting.values()) and future.cancel():
                assert request.grammar
                self._cache.pop(request.grammar, None)
        return rids

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for checker in self._checkers:
            checker.close()

    def _compile(self, grammar: Grammar) -> LLMatcher:
        checker = self._idle_checkers.get()
        try:
            lark = checker.check(grammar.text)
        finally:
            self._idle_checkers.put(checker)
        matcher = LLMatcher(self._build_trie(grammar), LLMatcher.grammar_from_lark(lark), log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # shows a grammar that allows nothing, and spares each copy the first step's work
        if matcher.is_error():
            raise GrammarError(summarize(matcher.get_error()))
        return matcher

    def _build_trie(self, grammar: Grammar) -> LLTokenizer:
        """On first use: it takes a large vocabulary most of a second."""
        with self._trie_lock:
            if self._trie is None:
                assert self._tokenizer
                try:
                    self._trie = LLTokenizer(self._tokenizer.to_str(), self._vocab_size, list(grammar.eos_token_ids))
                except ValueError as error:
                    raise GrammarError(f"the model's tokenizer cannot be used with grammars ({error})") from error
            return self._trie
