"""The operator's commands that are obeyed at once: pausing, flushing, status and profiles."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from radixlm.engine.core.core import Loop
from radixlm.engine.core.part import Part
from radixlm.engine.core.pending_requests import Lobby
from radixlm.engine.core.tree_report import survey
from radixlm.types import DescribeTree, Flush, Flushed, GetStatus, Pause, Profile, Resume, Status


class Console(Part):
    def __init__(self, loop: Loop, lobby: Lobby) -> None:
        self._loop, self._lobby, self._post = loop, lobby, loop.emitter.post

    def list_handlers(self) -> Mapping[type, Callable[[Any], None]]:
        return {
            Pause: self._pause,
            Resume: self._resume,
            Flush: self._flush,
            GetStatus: lambda command: self._post(self._read_status(command.ticket)),
            DescribeTree: self._survey,
            Profile: lambda command: self._post(self._loop.profiler.obey(command)),
        }

    def close(self, error: BaseException | None) -> None:
        self._loop.profiler.stop()

    def _pause(self, command: Pause) -> None:
        self._loop.is_paused = True
        if command.mode == "retract":
            self._loop.scheduler.retract_all()

    def _resume(self, _: Resume) -> None:
        self._loop.is_paused = False

    def _flush(self, command: Flush) -> None:
        loop = self._loop
        is_active = bool(loop.scheduler.running if loop.is_paused else loop.scheduler.sequences)
        if not is_active:
            loop.flush()
        self._post(Flushed(command.ticket, success=not is_active))

    def _survey(self, command: DescribeTree) -> None:
        loop = self._loop
        self._post(survey(loop.scheduler.cache, self._read_status(command.ticket), loop.meter.num_generated))

    def _read_status(self, ticket: int) -> Status:
        return self._loop.meter.status(ticket, self._lobby.num_waiting)
