"""`Engine`: the model in your own process, with the methods of SGLang's class of that name."""

import asyncio
import logging
import os
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from radixlm import admin_tasks
from radixlm.cancellation import CancelScope
from radixlm.config import ServerArgs, resolve
from radixlm.config.adapters import AdapterPath
from radixlm.engine.core_thread import CoreThread
from radixlm.engine.frontend import Frontend, admin
from radixlm.engine.frontend.engine_client import IndexedOutput, Job
from radixlm.engine.frontend.input_processor import CallLimits, RequestGroup
from radixlm.engine.frontend.inputs import GenerateInput
from radixlm.engine.frontend.outputs import GenerateOutputs, Result
from radixlm.engine.frontend.pooling import EncodeInput, PairsInput, PoolingCall
from radixlm.engine.frontend.scoring import ScoreInput, Scoring
from radixlm.engine.frontend.sessions import OpenSessionInput
from radixlm.engine.frontend.transcription import TranscriptionOptions, advance, decode_audio
from radixlm.engine.frontend.validation import parse
from radixlm.engine.replicas import open_transport
from radixlm.errors import RequestError
from radixlm.hub import pin_revisions
from radixlm.logs import configure_logging
from radixlm.types import Flush, GetStatus

logger = logging.getLogger(__name__)

LIMITS = CallLimits(num_requests=2**22, num_values=2**32, is_local=True)

Location = str | os.PathLike[str]
Verdict = tuple[bool, str]  # whether it worked, and a message
Params = dict[str, Any] | list[dict[str, Any]] | None


@dataclass(frozen=True)
class FlushResult:
    success: bool  # false while any request is active


class Engine:
    """Loads a model and serves it from a background thread. Any thread or event loop may call it.

    `options` are the server's flags in snake_case, and override those in `server_args`. The three
    `update_weights_from_` methods also take `weight_version` and `abort_all_requests`.
    """

    def __init__(self, *, server_args: ServerArgs | None = None, **options: Any) -> None:
        args, notices = resolve((asdict(server_args) if server_args else {"log_level": "error"}) | options)
        configure_logging(args.log_level, args.log_format)
        for notice in notices:
            logger.warning(notice)
        self.server_args = args = pin_revisions(args)
        transport = open_transport(args, CoreThread)
        try:
            self._frontend = Frontend(args, transport, LIMITS)
        except Exception:
            transport.close()
            raise
        self._admin = self._frontend.admin
        self._shares_memory = isinstance(transport, CoreThread)  # with the engine core
        self._close = weakref.finalize(self, self._frontend.close)  # also runs at exit

    def generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: Params = None,
        input_ids: Any = None,
        **fields: Any,
    ) -> Any:
        """Continue a prompt or a batch. `fields` are the others of `/generate`, such as `return_logprob`.

        Returns `{text, output_ids, meta_info}`, or a list of them for a batch or `n` above 1. With `stream=True` it
        returns an iterator of them; the requests start when it is first read, and closing it aborts them.
        """
        call = _parse_generate(prompt, sampling_params, input_ids, fields)
        results = self._frontend.prepare_generate(call)
        if call.stream:
            return self._stream(results)
        return results.whole(self._run(results.group))

    async def async_generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: Params = None,
        input_ids: Any = None,
        **fields: Any,
    ) -> Any:
        """`generate` for an event loop. With `stream=True`, awaiting it gives an async iterator."""
        call = _parse_generate(prompt, sampling_params, input_ids, fields)
        with closing(CancelScope()) as scope:
            results = await asyncio.to_thread(scope.run, self._frontend.prepare_generate, call)
        if call.stream:
            return self._stream_async(results)
        return results.whole(await self._run_async(results.group))

    def score(
        self,
        query: str | list[int] | None = None,
        items: str | list[str] | list[list[int]] | None = None,
        label_token_ids: list[int] | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
    ) -> list[list[float]]:
        """[item][label]: the probability of each label as the token after the query and the item."""
        scoring = self._scoring(query, items, label_token_ids, apply_softmax, item_first)
        return scoring.scores(self._run(scoring.group))

    async def async_score(
        self,
        query: str | list[int] | None = None,
        items: str | list[str] | list[list[int]] | None = None,
        label_token_ids: list[int] | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
    ) -> list[list[float]]:
        """`score` for an event loop."""
        scoring = await asyncio.to_thread(self._scoring, query, items, label_token_ids, apply_softmax, item_first)
        return scoring.scores(await self._run_async(scoring.group))

    def encode(self, prompt: str | list[str] | None = None, **fields: Any) -> Any:
        """Pool a prompt or a batch. `fields` are the others of `/encode`, such as `input_ids` and `dimensions`.

        Returns `{embedding, meta_info}`, or a list of them for a batch. A classifier's embedding holds its logits.
        """
        pooled = self._pool(prompt, fields)
        return pooled.whole(self._run(pooled.group))

    async def async_encode(self, prompt: str | list[str] | None = None, **fields: Any) -> Any:
        """`encode` for an event loop."""
        pooled = await asyncio.to_thread(self._pool, prompt, fields)
        return pooled.whole(await self._run_async(pooled.group))

    def transcribe(self, audio: Location | bytes, *, timestamps: bool = True, **fields: Any) -> Result:
        """Speech to text, from a file or its bytes. `fields` are `language`, `prompt`, `temperature` and `task`.

        Returns `{text, language, duration, segments}`, as OpenAI's `verbose_json` has them.
        """
        transcription = self._frontend.prepare_transcription(parse(fields, TranscriptionOptions), timestamps)
        try:
            data = audio if isinstance(audio, bytes) else Path(audio).expanduser().read_bytes()
        except (OSError, TypeError) as error:
            raise RequestError("audio", f"expected a file's path or its bytes ({error})") from None
        steps, output = transcription.steps(decode_audio(data)), None
        while group := advance(steps, output):
            ((_, output),) = self._run(group)
        return transcription.describe()

    def rerank(self, prompt: Sequence[Sequence[str]]) -> list[Result]:
        """Score `[query, document]` pairs with a reranker. Each result, in order, has its score in `embedding`."""
        try:
            call = parse({"pairs": prompt}, PairsInput)
            pooled = self._frontend.score_pairs(call.pairs, call)
        except RequestError as error:
            raise RequestError("model" if error.field == "model" else "prompt", error.problem) from None
        return pooled.scores(self._run(pooled.group))

    def open_session(self, capacity_of_str_len: int = 0, session_id: str | None = None) -> str:
        """Start a session, and return the id to pass in `session_params`."""
        opening = parse({"capacity_of_str_len": capacity_of_str_len, "session_id": session_id}, OpenSessionInput)
        return self._frontend.sessions.open(opening)

    def close_session(self, session_id: str) -> None:
        """Forget a session's turns."""
        self._frontend.sessions.close(session_id)

    def abort_request(self, rid: str | None = None, *, abort_all: bool = False) -> None:
        """End the request with this id, or every request. Each returns what it had produced."""
        if abort_all or rid is not None:
            self._frontend.client.abort(None if abort_all else rid)

    def pause_generation(self, mode: str = "abort") -> None:
        """Compute nothing until `continue_generation`. `mode` is `abort`, `retract` or `in_place`."""
        self._admin.pause(parse({"mode": mode}, admin.PauseOptions))

    def continue_generation(self) -> None:
        self._admin.resume()

    def flush_cache(self) -> FlushResult:
        """Empty the prefix cache, unless a request is active."""
        return FlushResult(self._frontend.client.ask(Flush).result().success)

    def start_profile(self, **fields: Any) -> None:
        """Record a trace from the next step on. `fields` are those of `/start_profile`, such as `output_dir`."""
        _refuse_unknown("start_profile", fields, admin.StartProfile)
        self._admin.profile(parse(fields, admin.StartProfile))

    def stop_profile(self) -> list[str]:
        """End the profile, unless it has ended by itself. Returns the paths of its traces."""
        return self._admin.profile(stop=True).traces

    def load_lora_adapter(self, lora_name: str, lora_path: Location, pinned: bool = False) -> admin.AdapterResult:
        """Load a PEFT adapter, in place of any other of that name."""
        fields = {"lora_name": lora_name, "lora_path": _as_str(lora_path), "pinned": pinned}
        return self._admin.load_adapter(parse(fields, AdapterPath))

    def load_lora_adapter_from_tensors(
        self,
        lora_name: str,
        tensors: Iterable[tuple[str, Any]] | Mapping[str, Any],
        config_dict: dict[str, Any],
        load_format: str | None = None,
        pinned: bool = False,
    ) -> admin.AdapterResult:
        """The same, from the tensors and the config that PEFT would save."""
        from radixlm.engine.named_tensors import find_obstacle, list_pairs, saved

        options = parse({"lora_name": lora_name, "config_dict": config_dict, "pinned": pinned}, admin.AdapterOptions)
        pairs = list_pairs("tensors", tensors, parse({"load_format": load_format}, admin.TensorOptions).load_format)
        if obstacle := find_obstacle(pairs):
            return admin.AdapterResult(False, obstacle, self._admin.adapter_paths)
        with saved(pairs) as path:
            return self._admin.load_adapter_file(path, options)

    def unload_lora_adapter(self, lora_name: str) -> admin.AdapterResult:
        """Requests that already use the adapter keep it until they end."""
        return self._admin.unload_adapter(lora_name)

    def update_weights_from_disk(
        self, model_path: Location, load_format: str | None = None, revision: str | None = None, **options: Any
    ) -> tuple[bool, str, int]:
        """Load all the weights of another checkpoint. Returns `(success, message, num_paused_requests)`."""
        given = {"model_path": _as_str(model_path), "load_format": load_format, "revision": revision}
        origin = parse(given, admin_tasks.FromDisk)
        outcome = self._admin.update(origin, _parse_update(options, admin.UpdateOptions))
        return outcome.success, outcome.message, outcome.num_paused_requests

    def update_weights_from_tensor(
        self,
        named_tensors: Iterable[tuple[str, Any]] | Mapping[str, Any],
        load_format: str | None = None,
        flush_cache: bool = True,
        **options: Any,
    ) -> Verdict:
        """Replace some or all tensors, under the checkpoint's names. They are copied before this returns."""
        from radixlm.engine.named_tensors import find_obstacle, list_pairs, saved

        options |= {"load_format": load_format, "flush_cache": flush_cache}
        checked = _parse_update(options, admin.TensorOptions)
        pairs = list_pairs("named_tensors", named_tensors, load_format)
        if self._shares_memory:
            return _verdict(self._admin.update(admin_tasks.FromMemory(pairs), checked))
        if obstacle := find_obstacle(pairs):
            return False, obstacle
        with saved(pairs) as path:
            return _verdict(self._admin.update(admin_tasks.FromFile(str(path)), checked))

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        group_name: str = admin_tasks.DEFAULT_GROUP,
        flush_cache: bool = True,
        **options: Any,
    ) -> Verdict:
        """Receive the tensors that the group's rank 0 broadcasts, in this order."""
        fields: dict[str, Any] = {"names": names, "dtypes": list(map(str, dtypes)), "shapes": list(map(list, shapes))}
        fields |= {"group_name": group_name, "load_format": options.get("load_format")}
        origin = parse(fields, admin_tasks.FromGroup)
        checked = _parse_update(options | {"flush_cache": flush_cache}, admin.TensorOptions)
        return _verdict(self._admin.update(origin, checked))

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
        return _verdict(self._admin.join_or_leave_group(parse(fields, admin_tasks.Join)))

    def destroy_weights_update_group(self, group_name: str = admin_tasks.DEFAULT_GROUP) -> Verdict:
        return _verdict(self._admin.join_or_leave_group(parse({"group_name": group_name}, admin_tasks.Leave)))

    def update_weight_version(self, new_version: str, abort_all_requests: bool = True) -> Verdict:
        """Set the `weight_version` that replies report."""
        fields = {"new_version": new_version, "abort_all_requests": abort_all_requests}
        return _verdict(self._admin.rename(parse(fields, admin.NewVersion)))

    def check_weights(self, action: str = "checksum") -> admin.CheckerResult:
        """`action` is `checksum`, `snapshot`, `reset_tensors` or `compare`, as for /weights_checker."""
        return self._admin.check_weights(parse({"action": action}, admin.CheckerOptions))

    def get_weight_version(self) -> str:
        return self._admin.weight_version

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any]:
        """The first rows of a checkpoint's tensor, as the model now holds it."""
        return self._admin.read_weight(parse({"name": name, "truncate_size": truncate_size}, admin_tasks.ReadWeight))

    def release_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        """Free the device memory of the `kv_cache`, the `weights` or both, once the running requests have ended."""
        self._admin.release(parse({"tags": tags}, admin.MemoryTags))

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        """Allocate the released memory again. The weights are restored."""
        self._admin.reclaim(parse({"tags": tags}, admin.MemoryTags))

    def get_server_info(self) -> dict[str, Any]:
        """The settings in force, the pool's size and the current load."""
        return self._frontend.server_info(self._frontend.client.ask(GetStatus).result())

    def get_tokenizer_info(self) -> dict[str, Any]:
        """The special tokens and the chat template, with its stops and variables."""
        return self._frontend.tokenizer_info()

    def shutdown(self) -> None:
        """Fail the requests in flight and free the model's memory. Calling it again does nothing."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _scoring(self, query: Any, items: Any, labels: Any, apply_softmax: bool, item_first: bool) -> Scoring:
        fields = {"query": query, "items": items, "label_token_ids": labels}
        call = parse(fields | {"apply_softmax": apply_softmax, "item_first": item_first}, ScoreInput)
        return Scoring(self._frontend.input_processor, call)

    def _pool(self, prompt: str | list[str] | None, fields: dict[str, Any]) -> PoolingCall:
        _refuse_unknown("encode", fields, EncodeInput)
        call = parse({"text": prompt, **fields}, EncodeInput)
        return self._frontend.pooler.encode(call.prompts(), call, call.dimensions)

    def _submit(self, group: RequestGroup) -> closing[Job]:
        return closing(self._frontend.client.submit(group.id, group.requests))

    def _run(self, group: RequestGroup) -> list[IndexedOutput]:
        with self._submit(group) as job:
            return job.take()

    async def _run_async(self, group: RequestGroup) -> list[IndexedOutput]:
        with self._submit(group) as job:
            return await job.take_async()

    def _stream(self, results: GenerateOutputs) -> Iterator[Result]:
        with self._submit(results.group) as job:
            while outputs := job.take():
                for each in outputs:
                    yield results.event(*each)

    async def _stream_async(self, results: GenerateOutputs) -> AsyncIterator[Result]:
        with self._submit(results.group) as job:
            while outputs := await job.take_async():
                for each in outputs:
                    yield results.event(*each)


def _parse_generate(prompt: Any, sampling_params: Params, input_ids: Any, fields: dict[str, Any]) -> GenerateInput:
    _refuse_unknown("generate", fields, GenerateInput)
    return parse({"text": prompt, "sampling_params": sampling_params, "input_ids": input_ids, **fields}, GenerateInput)


def _parse_update(options: dict[str, Any], kind: type[admin.UpdateOptions]) -> admin.UpdateOptions:
    _refuse_unknown("update_weights", options, kind)
    return parse(options, kind)


def _refuse_unknown(method: str, fields: dict[str, Any], kind: Any) -> None:
    """Over HTTP unknown fields are ignored, because proxies add their own. In Python, one is a typo."""
    if unknown := fields.keys() - {*kind.__struct_fields__, *getattr(kind, "UNSUPPORTED", ())}:
        raise RequestError(min(unknown), f"{method}() has no such argument")


def _as_str(location: Any) -> Any:
    return os.fspath(location) if isinstance(location, os.PathLike) else location


def _verdict(result: admin.UpdateResult) -> Verdict:
    return result.success, result.message
