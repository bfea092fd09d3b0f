"""Sends admin commands (adapters, weight updates, memory, profiling) to the engine core. Every method blocks.

It also keeps the names of the loaded adapters and the weight version.
"""

import hashlib
import itertools
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, msgpack, structs
from safetensors import SafetensorError, safe_open

from radixlm import admin_tasks, hub
from radixlm.config import ServerArgs
from radixlm.config.adapters import AdapterName, AdapterPath, parse_paths
from radixlm.engine.frontend.engine_client import EngineClient
from radixlm.errors import EngineError, RequestError, StartupError
from radixlm.types import AdminCommand, AdminResult, GetStatus, Profile, ProfileOptions, ProfileStatus

NOT_ENABLED = "LoRA is not enabled; start with --enable-lora or --lora-paths"


@dataclass(frozen=True)
class AdapterResult:
    success: bool
    error_message: str
    loaded_adapters: dict[str, str]  # from name to path


class UpdateResult(Struct, frozen=True):
    success: bool
    message: str
    num_paused_requests: int = 0


class UpdateOptions(Struct, frozen=True):
    weight_version: admin_tasks.Name | None = None
    abort_all_requests: bool = False
    flush_cache: bool = True  # the cache is emptied either way: its KV belongs to the old weights


class TensorOptions(UpdateOptions, frozen=True):
    load_format: Literal["flattened_bucket"] | None = None  # SGLang's other values name its own tensor layouts


class AdapterOptions(Struct, frozen=True):
    """Of an adapter that comes as tensors."""

    lora_name: AdapterName
    config_dict: dict[str, Any]  # PEFT's adapter_config.json
    pinned: bool = False
    added_tokens_config: Annotated[dict[str, Any], Meta(max_length=0)] | None = None


class CheckerOptions(Struct, frozen=True):
    action: Literal["checksum", "snapshot", "reset_tensors", "compare"] = "checksum"
    # SGLang can check a part of the weights, or a drafter's. Here all of the model's are checked.
    skip_tensor_list: Annotated[list[str], Meta(max_length=0)] | None = None
    names: Annotated[list[str], Meta(max_length=0)] | None = None
    selector: Literal["target", "all"] = "all"


class CheckerResult(Struct, frozen=True, omit_defaults=True):
    success: bool
    message: str
    per_engine_checksum: str | None = None


class PostProcessOptions(Struct, frozen=True):
    restore_weights_before_load: bool = False
    post_process_quantization: bool = False


class NewVersion(Struct, frozen=True):
    new_version: admin_tasks.Name
    abort_all_requests: bool = True


class MemoryTags(Struct, frozen=True):
    tags: list[admin_tasks.Tag] | None = None


class PauseOptions(Struct, frozen=True):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class StartProfile(ProfileOptions, frozen=True):
    @classmethod
    def prepare(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """SGLang's tools send `num_steps` as a string."""
        count = fields.get("num_steps")
        is_number = isinstance(count, str) and count.isdecimal() and len(count) < 10
        return fields | {"num_steps": int(fields["num_steps"])} if is_number else fields


def refuse_adapter(name: str | None) -> int:
    """Stands in for `Admin.find_adapter` when LoRA is off."""
    if name:
        raise RequestError("lora_path", NOT_ENABLED)
    return 0


class Admin:
    def __init__(self, args: ServerArgs, client: EngineClient) -> None:
        self.weight_version = admin_tasks.DEFAULT_VERSION
        self.model_path = args.model_path  # of the latest whole checkpoint
        self._args, self._client = args, client
        self._lock = threading.Lock()  # keeps these names in step with the engine core's weights
        paths = parse_paths(args.lora_paths)
        self._adapters = {path.lora_name: (number, path) for number, path in paths.items()}  # replaced, never changed
        self._folders: dict[str, Callable[[], None]] = {}  # of adapters that came as tensors, and what removes each
        self._numbers = itertools.count(len(paths) + 1)

    @property
    def adapter_paths(self) -> dict[str, str]:
        return {name: path.lora_path for name, (_, path) in self._adapters.items()}

    def find_adapter(self, name: str | None) -> int:
        """The adapter's id, which is new each time that it is loaded, or 0 for the base model."""
        if not (name and self._args.uses_adapters):
            return refuse_adapter(name)
        if (entry := self._adapters.get(name)) is None:
            raise RequestError("lora_path", f"no adapter is called {name!r}; load it, or see /v1/models for the names")
        return entry[0]

    def name_adapter(self, model: str | None, model_name: str) -> str | None:
        """The adapter that a body's `model` asks for, as `base:adapter` or by its own name. None without LoRA."""
        if not (self._args.uses_adapters and model) or model == model_name:
            return None
        if model in self._adapters:
            return model
        if model.startswith(f"{model_name}:"):
            return model.removeprefix(f"{model_name}:")
        return model.partition(":")[2]

    def load_adapter(self, path: AdapterPath) -> AdapterResult:
        """Replaces an adapter of the same name, but only if the new one loads."""
        if not self._args.uses_adapters:
            return self._report(NOT_ENABLED)
        try:
            folder = hub.fetch_adapter(path.lora_path, replace(self._args, resolved_revisions="{}")).absolute()
        except (StartupError, OSError, RuntimeError, ValueError) as error:  # the last three for an impossible path
            return self._report(str(error))
        with self._lock:
            number, (replaced, old) = next(self._numbers), self._adapters.get(path.lora_name, (0, None))
            error_message = self._ask(admin_tasks.LoadAdapter(number, str(folder), path.pinned, replaced)).error
            if not error_message:
                self._adapters = self._adapters | {path.lora_name: (number, path)}
                if old and old.lora_path != path.lora_path:
                    self._remove_folder(old.lora_path)
            return self._report(error_message)

    def load_adapter_file(self, file: Path, options: AdapterOptions) -> AdapterResult:
        """Moves a safetensors file into a folder, which lasts while the adapter is loaded, for restarted replicas."""
        try:
            with safe_open(file, "numpy"):
                config = msgspec.json.encode(options.config_dict)
        except SafetensorError:
            return self._report(admin_tasks.NOT_SAFETENSORS)
        except (TypeError, ValueError) as error:
            return self._report(f"config_dict may hold only what JSON can ({error})")
        folder = Path(tempfile.mkdtemp(prefix="radixlm-adapter-"))
        self._folders[str(folder)] = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        (folder / "adapter_config.json").write_bytes(config)
        shutil.move(file, folder / "adapter_model.safetensors")
        result = self.load_adapter(AdapterPath(options.lora_name, str(folder), options.pinned))
        if not result.success:
            self._remove_folder(str(folder))
        return result

    def unload_adapter(self, name: str) -> AdapterResult:
        """Requests that already use the adapter keep it until they end."""
        with self._lock:
            adapters = dict(self._adapters)
            if (entry := adapters.pop(name, None)) is None:
                return self._report(f"no adapter is called {name!r}; choose one of those that are loaded")
            self._adapters = adapters
            self._remove_folder(entry[1].lora_path)
            return self._report(self._ask(admin_tasks.UnloadAdapter(entry[0])).error)

    def update(self, origin: admin_tasks.Origin, options: UpdateOptions) -> UpdateResult:
        if isinstance(origin, admin_tasks.FromDisk):
            try:
                commit = hub.find_commit(origin.model_path, origin.revision, self._args)
            except StartupError as error:
                return UpdateResult(False, str(error))
            origin = structs.replace(origin, revision=commit or origin.revision)
        with self._lock:
            done = self._ask(admin_tasks.Update(origin, options.weight_version, options.abort_all_requests))
            if done.error:
                return UpdateResult(False, done.error)
            self.weight_version = options.weight_version or self.weight_version
            if isinstance(origin, admin_tasks.FromDisk):
                self.model_path = origin.model_path
            return UpdateResult(True, "The weights are updated.", done.value)

    def check_weights(self, options: CheckerOptions) -> CheckerResult:
        done = self._ask(admin_tasks.CheckWeights(options.action))
        if options.action == "checksum" and not done.error:
            return CheckerResult(True, "Success.", hashlib.sha256(done.value.encode()).hexdigest())
        return CheckerResult(not (done.error or done.value), done.error or done.value or "Success.")

    def post_process_weights(self, options: PostProcessOptions) -> UpdateResult:
        """Each update packs its own layers, so after the last one this only checks that no tensor is missing."""
        is_last = options.post_process_quantization or not options.restore_weights_before_load
        problem = is_last and self._ask(admin_tasks.CheckWeights("complete")).value
        return UpdateResult(not problem, problem or "Success.")

    def rename(self, given: NewVersion) -> UpdateResult:
        if given.abort_all_requests:
            self._client.abort(None)
        with self._lock:
            self._ask_or_raise("new_version", admin_tasks.Rename(given.new_version))
            self.weight_version = given.new_version
        return UpdateResult(True, f"The weight version is {given.new_version}.")

    def join_or_leave_group(self, task: admin_tasks.Join | admin_tasks.Leave) -> UpdateResult:
        error = self._ask(task).error
        verb = "joined" if isinstance(task, admin_tasks.Join) else "left"
        return UpdateResult(not error, error or f"The group is {verb}.")

    def read_weight(self, task: admin_tasks.ReadWeight) -> list[Any]:
        return list(self._ask_or_raise("name", task))

    def release(self, given: MemoryTags) -> None:
        self._ask_or_raise("tags", admin_tasks.Release(given.tags or ["kv_cache", "weights"]))

    def reclaim(self, given: MemoryTags) -> None:
        self._ask_or_raise("tags", admin_tasks.Reclaim(given.tags or ["kv_cache", "weights", "cuda_graph"]))

    def pause(self, options: PauseOptions) -> None:
        self._client.pause(options.mode)
        self._client.ask(GetStatus).result()  # commands are handled in order, so the pause is now in effect

    def resume(self) -> None:
        self._client.resume()
        self._client.ask(GetStatus).result()

    def profile(self, start: ProfileOptions | None = None, *, stop: bool = False) -> ProfileStatus:
        """Starts or stops the profiler, or with no argument only asks about it."""
        answer: ProfileStatus = self._client.ask(lambda ticket: Profile(ticket, start, stop)).result()
        if answer.refusal:
            raise RequestError(*answer.refusal)
        if answer.failure and (start or stop):
            raise EngineError(answer.failure)
        return answer

    def _ask_or_raise(self, field: str, task: admin_tasks.Task) -> Any:
        if (done := self._ask(task)).error:
            raise RequestError(field, done.error)
        return done.value

    def _ask(self, task: admin_tasks.Task) -> AdminResult:
        try:
            msgpack.encode(task, enc_hook=lambda _: None)  # as it will be for a replica or another rank
        except UnicodeEncodeError:
            return AdminResult(0, "a name or a path holds a lone surrogate, which is not text; rename it")
        done: AdminResult = self._client.ask(lambda ticket: AdminCommand(ticket, task)).result()
        return done

    def _remove_folder(self, path: str) -> None:
        if remove := self._folders.pop(path, None):
            remove()

    def _report(self, error_message: str) -> AdapterResult:
        return AdapterResult(not error_message, error_message, self.adapter_paths)
