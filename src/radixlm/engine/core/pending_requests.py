"""A request's way to the scheduler: through each stage that wants it, in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from radixlm.engine.core.core import Loop
from radixlm.engine.core.part import Part
from radixlm.scheduler import Sequence
from radixlm.scheduler.sequence import Guide
from radixlm.scheduler.stage import Stage
from radixlm.types import Event, Finish, Request

FULL = Finish("abort", message="the request queue is full; try again later", status_code=503)
Schedule = Callable[[Request, Guide | None], Sequence | Finish]


class Lobby(Part):
    def __init__(self, loop: Loop, stages: list[Stage], schedule: Schedule, max_queued: int | None) -> None:
        """Only the last stage may give guides."""
        self._scheduler, self._emitter = loop.scheduler, loop.emitter
        self.stages, self._schedule, self._max_queued = stages, schedule, max_queued

    @property
    def num_waiting(self) -> int:
        return sum(stage.num_waiting for stage in self.stages)

    def list_handlers(self) -> Mapping[type, Callable[[Any], None]]:
        return {Request: self._enter}

    def attend(self) -> None:
        for index, stage in enumerate(self.stages):
            for request, outcome in stage.take_ready():
                if isinstance(outcome, Finish):
                    self._emitter.refuse(request.rid, outcome)
                else:
                    self._pass_on(request, index + 1, outcome)

    def release(self, events: list[Event]) -> None:
        for stage in self.stages:
            stage.release(events)

    def cancel(self, rid: str | None, finish: Finish) -> None:
        for stage in self.stages:
            for held in stage.cancel(rid):
                self._emitter.refuse(held, finish)

    def flush(self) -> None:
        for stage in self.stages:
            stage.flush()

    def close(self, error: BaseException | None) -> None:
        for stage in self.stages:
            stage.close()

    def _enter(self, request: Request) -> None:
        if self._max_queued is None or len(self._scheduler.waiting) + self.num_waiting < self._max_queued:
            self._pass_on(request, 0, None)
            return
        for stage in self._list_wanting(request):
            stage.turn_away(request)
        self._emitter.refuse(request.rid, FULL)

    def _pass_on(self, request: Request, first_stage: int, guide: Guide | None) -> None:
        if ahead := self._list_wanting(request, first_stage):
            ahead[0].add(request)
        elif isinstance(seq := self._schedule(request, guide), Finish):
            self._emitter.refuse(request.rid, seq)
        else:
            for stage in self._list_wanting(request):
                stage.watch(seq)

    def _list_wanting(self, request: Request, first_stage: int = 0) -> list[Stage]:
        return [stage for stage in self.stages[first_stage:] if stage.wants(request)]
