"""The LoRA adapters that new requests may use. One that is unloaded stays in memory until its last request ends."""

from msgspec.structs import replace

from radixlm.admin_tasks import LoadAdapter
from radixlm.engine.ranks.broadcast import RankBroadcaster
from radixlm.errors import StartupError
from radixlm.model_runner.lora_slots import LoraSlots
from radixlm.scheduler import Scheduler
from radixlm.types import Finish, Request


class LoraRegistry:
    """Adapters are identified by ids. Each load gets a new one."""

    def __init__(self, slots: LoraSlots, scheduler: Scheduler, ranks: RankBroadcaster | None) -> None:
        self._slots, self._scheduler, self._ranks = slots, scheduler, ranks
        self._loaded = set(slots.adapters)
        self._successors: dict[int, int] = {}  # by id, the adapter that replaced it
        self._pinned = scheduler.waiting.pinned_adapters
        self._pinned.update(number for number, adapter in slots.adapters.items() if adapter.is_pinned)

    def resolve(self, request: Request) -> Request | Finish:
        while successor := self._successors.get(request.adapter):  # replaced since the request was validated
            request = replace(request, adapter=successor)
        if request.adapter and request.adapter not in self._loaded:
            return Finish("abort", message="the adapter has been unloaded", status_code=400, field="lora_path")
        return request

    def find_digest(self, number: int) -> bytes:
        return self._slots.digests.get(number, b"")

    def check(self, task: LoadAdapter) -> None:
        if task.is_pinned and len(self._pinned - {task.replaces}) + 1 >= self._slots.count:
            raise StartupError("pinned adapters must leave one of --max-loras-per-batch free; unload one, or raise it")

    def add(self, task: LoadAdapter) -> None:
        """Call it once every rank has loaded the adapter."""
        self._loaded.add(task.number)
        if task.is_pinned:
            self._pinned.add(task.number)
        if task.replaces:
            self._successors[task.replaces] = task.number
            self.remove(task.replaces)

    def remove(self, number: int) -> None:
        self._loaded.discard(number)
        self._pinned.discard(number)
        self.drop_unused()

    def drop_unused(self) -> None:
        if len(self._slots.adapters) > len(self._loaded):
            users = [*self._scheduler.sequences.values(), *self._scheduler.list_stopped_in_pipeline()]
            self._slots.keep(self._loaded | {seq.request.adapter for seq in users})
            if self._ranks:
                self._ranks.keep_adapters(list(self._slots.adapters))
