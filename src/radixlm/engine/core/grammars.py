"""Structured output in the loop: requests wait for their grammars, and each step's samples get masks."""

from __future__ import annotations

from collections.abc import Iterator

from radixlm.engine.core.grammar_masks import mask_in_time
from radixlm.grammar.compiler import Compiler
from radixlm.sampling import Masks
from radixlm.scheduler import Scheduler
from radixlm.scheduler.stage import Outcome, Stage
from radixlm.types import Request
from radixlm.worker import Launched


class Grammars(Stage):
    def __init__(self, compiler: Compiler, scheduler: Scheduler) -> None:
        self._compiler, self._scheduler = compiler, scheduler

    @property
    def num_waiting(self) -> int:
        return len(self._compiler)

    def wants(self, request: Request) -> bool:
        return request.grammar is not None

    def add(self, request: Request) -> None:
        assert request.grammar is not None
        self._compiler.add(request, request.grammar)

    def take_ready(self) -> Iterator[Outcome]:
        if self._compiler:
            yield from self._compiler.take_ready()
            self._compiler.start(2 * self._scheduler.limits.num_slots - self._scheduler.num_guided)

    def cancel(self, rid: str | None) -> list[str]:
        return self._compiler.cancel(rid)

    def close(self) -> None:
        self._compiler.close()


class Masker:
    def __init__(self, scheduler: Scheduler, vocab_size: int) -> None:
        self._scheduler, self._vocab_size = scheduler, vocab_size

    def __call__(self, launched: Launched) -> Masks | None:
        guided = self._scheduler.find_guided() if self._scheduler.num_guided else {}
        return Masks(list(guided), mask_in_time(self._scheduler, guided, self._vocab_size)) if guided else None
