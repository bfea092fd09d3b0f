"""The methods of `Engine` that change what it serves. An argument of the wrong type raises `RequestError`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from radixlm import admin_tasks
from radixlm.config.adapters import AdapterPath
from radixlm.engine.frontend.admin import (
    AdapterResult,
    Admin,
    Renaming,
    Tags,
    TensorOptions,
    UpdateOptions,
    UpdateResult,
)
from radixlm.engine.frontend.inputs import parse
from radixlm.errors import RequestError

Location = str | os.PathLike[str]
Verdict = tuple[bool, str]  # whether it worked, and a message


class Controls:
    """The three `update_weights_from_` methods also take `weight_version` and `abort_all_requests`."""

    def __init__(self, admin: Admin, *, shares_memory: bool = True) -> None:
        self._admin = admin
        self._shares_memory = shares_memory  # with the loop

    def load_lora_adapter(self, lora_name: str, lora_path: Location, pinned: bool = False) -> AdapterResult:
        """Load a PEFT adapter, in place of any other of that name."""
        fields = {"lora_name": lora_name, "lora_path": _spell(lora_path), "pinned": pinned}
        return self._admin.load_adapter(parse(fields, AdapterPath))

    def unload_lora_adapter(self, lora_name: str) -> AdapterResult:
        """The requests that have the adapter already keep it until they end."""
        return self._admin.unload_adapter(lora_name)

    def update_weights_from_disk(
        self, model_path: Location, load_format: str | None = None, revision: str | None = None, **options: Any
    ) -> tuple[bool, str, int]:
        """Take all the weights of another checkpoint. The number is that of the paused requests, which go on."""
        given = {"model_path": _spell(model_path), "load_format": load_format, "revision": revision}
        origin = parse(given, admin_tasks.FromDisk)
        outcome = self._admin.update(origin, _read_options(options, UpdateOptions))
        return outcome.success, outcome.message, outcome.num_paused_requests

    def update_weights_from_tensor(
        self,
        named_tensors: Iterable[tuple[str, Any]] | Mapping[str, Any],
        load_format: str | None = None,
        flush_cache: bool = True,
        **options: Any,
    ) -> Verdict:
        """Take some or all tensors, under the checkpoint's names. They are copied before this returns."""
        import torch

        pairs = list(named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str) for pair in pairs):
            raise RequestError("named_tensors", "expected (name, tensor) pairs")
        for device in {tensor.device for _, tensor in pairs if isinstance(tensor, torch.Tensor) and tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # the engine reads them on another thread's stream
        options |= {"load_format": load_format, "flush_cache": flush_cache}
        checked = _read_options(options, TensorOptions)
        if self._shares_memory:
            return _judge(self._admin.update(admin_tasks.FromMemory(pairs), checked))
        from safetensors.torch import save_file

        if len(dict(pairs)) < len(pairs) or not all(isinstance(tensor, torch.Tensor) for _, tensor in pairs):
            return False, "each name must come once, with a torch.Tensor"
        with tempfile.TemporaryDirectory(prefix="radixlm-") as folder:
            path = os.path.join(folder, "update.safetensors")
            save_file({name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in pairs}, path)
            return _judge(self._admin.update(admin_tasks.FromFile(path), checked))

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        group_name: str = admin_tasks.DEFAULT_GROUP,
        flush_cache: bool = True,
        **options: Any,
    ) -> Verdict:
        """Take the tensors that the group's rank 0 broadcasts meanwhile, in this order."""
        fields = {"names": names, "dtypes": list(map(str, dtypes)), "shapes": list(map(list, shapes))}
        origin = parse(fields | {"group_name": group_name}, admin_tasks.FromGroup)
        return _judge(self._admin.update(origin, _read_options(options | {"flush_cache": flush_cache}, TensorOptions)))

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = admin_tasks.DEFAULT_GROUP,
        backend: str = "nccl",
    ) -> Verdict:
        """Join a trainer's torch.distributed group, as the rank `rank_offset`."""
        values = (master_address, master_port, rank_offset, world_size, group_name, backend)
        fields = dict(zip(admin_tasks.Join.__struct_fields__, values, strict=True))
        return _judge(self._admin.arrange_group(parse(fields, admin_tasks.Join)))

    def destroy_weights_update_group(self, group_name: str = admin_tasks.DEFAULT_GROUP) -> Verdict:
        return _judge(self._admin.arrange_group(parse({"group_name": group_name}, admin_tasks.Leave)))

    def update_weight_version(self, new_version: str, abort_all_requests: bool = True) -> Verdict:
        """Give the weights the name that replies report."""
        fields = {"new_version": new_version, "abort_all_requests": abort_all_requests}
        return _judge(self._admin.rename(parse(fields, Renaming)))

    def get_weight_version(self) -> str:
        return self._admin.weight_version

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any]:
        """The first rows of a checkpoint's tensor, as the model now holds it."""
        return self._admin.read_weight(parse({"name": name, "truncate_size": truncate_size}, admin_tasks.ReadWeight))

    def release_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        """Free the device memory of the `kv_cache`, the `weights` or both, once the running requests have ended."""
        self._admin.release(parse({"tags": tags}, Tags))

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        """Take it again. The weights come back as they were."""
        self._admin.reclaim(parse({"tags": tags}, Tags))


def _spell(location: Any) -> Any:
    return os.fspath(location) if isinstance(location, os.PathLike) else location


def _read_options(options: dict[str, Any], kind: type[UpdateOptions]) -> UpdateOptions:
    if unknown := options.keys() - kind.__struct_fields__:
        raise RequestError(min(unknown), "an update has no such argument")
    return parse(options, kind)


def _judge(outcome: UpdateResult) -> Verdict:
    return outcome.success, outcome.message
