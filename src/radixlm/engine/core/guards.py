"""What decides whether the loop can outlive a failed step."""

from __future__ import annotations

from radixlm.engine.core.part import Part
from radixlm.engine.ranks.broadcast import Leader
from radixlm.worker import Runner


class DeviceGuard(Part):
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def recover(self, error: Exception) -> None:
        self._runner.check_device()


class RankGuard(Part):
    def __init__(self, ranks: Leader) -> None:
        self._ranks = ranks

    def check(self) -> None:
        self._ranks.check()

    def recover(self, error: Exception) -> None:
        raise error  # the ranks are no longer in step

    def close(self, error: BaseException | None) -> None:
        self._ranks.close(error)
