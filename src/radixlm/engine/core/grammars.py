"""Structured output in the loop: requests wait for their grammars, and each step's samples get masks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

from radixlm.grammar.compiler import Compiler
from radixlm.grammar.guide import Guide, compute_masks
from radixlm.runner import Launched
from radixlm.sampling import Masks
from radixlm.scheduler import Scheduler
from radixlm.scheduler.stage import Outcome, Stage
from radixlm.types import Request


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
        guides = cast(dict[int, Guide], self._scheduler.find_guides()) if self._scheduler.num_guided else {}
        return Masks(list(guides), compute_masks(list(guides.values()), self._vocab_size)) if guides else None
