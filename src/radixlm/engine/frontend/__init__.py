"""The part of the engine that runs in the caller's process: it validates and tokenises calls, and formats outputs.

`Engine` and the HTTP server each own one `Frontend`. A call goes from `input_processor`, which builds its requests,
to `engine_client`, which sends them to the engine core and hands back their outputs.
"""

from __future__ import annotations

import json
import threading
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from msgspec.structs import replace

from radixlm.config import ServerArgs
from radixlm.config.args import SECRETS
from radixlm.config.kv_events import KVEventsConfig
from radixlm.config.ranks import SHUT_DOWN
from radixlm.engine.frontend.admin import Admin
from radixlm.engine.frontend.engine_client import EngineClient, Sink
from radixlm.engine.frontend.input_processor import CallLimits, InputProcessor
from radixlm.engine.frontend.inputs import CallOptions, GenerateInput
from radixlm.engine.frontend.media_inputs import MediaInputs, MediaPolicy
from radixlm.engine.frontend.outputs import GenerateOutputs
from radixlm.engine.frontend.pooling import Pair, PoolingCall, PoolingProcessor
from radixlm.engine.frontend.reranking import YesNoCall
from radixlm.engine.frontend.sampling_params import preferred_params
from radixlm.engine.frontend.sessions import Sessions
from radixlm.engine.frontend.transcription import Transcription, TranscriptionOptions
from radixlm.engine.preload import importing
from radixlm.engine.transformers_index import import_transformers
from radixlm.errors import EngineError, RequestError
from radixlm.logs import download_progress
from radixlm.text.tokenizer import Tokenizer
from radixlm.types import Command, EngineInfo, GetStatus, ReplicaStatus, Status
from radixlm.version import __version__

if TYPE_CHECKING:
    import tokenizers

WATCHDOG_PERIOD = 2.0  # seconds


class Transport(Protocol):
    """The connection to an engine core: in a thread, in a child process, or in several replicas."""

    def start(self, tokenizer: tokenizers.Tokenizer | None, sink: Sink, /) -> EngineInfo:
        """Blocks until the model has loaded. From then on events go to `sink`, which is stopped if the core ends."""

    def send(self, commands: list[Command]) -> None:
        """Safe to call from any thread, and never blocks."""

    def close(self) -> None:
        """Stops the core and frees its memory."""


class Frontend:
    def __init__(self, args: ServerArgs, transport: Transport, limits: CallLimits) -> None:
        """Starts the engine. Settings and the tokenizer are checked before the weights load."""
        self.args = args
        self.model_name = args.served_model_name or args.model_path
        tracer = None
        if args.enable_trace:
            from radixlm.engine.frontend.tracing import RequestTracer

            tracer = RequestTracer(args.otlp_traces_endpoint, self.model_name)
        self.client = EngineClient(transport.send, tracer, log_requests=args.log_requests)
        self.admin = Admin(args, self.client)
        self.sessions = Sessions()
        self._transport = transport
        preferred_params(args)
        policy = MediaPolicy.of(args, is_local=limits.is_local)
        with download_progress():
            with importing():
                self.tokenizer = None if args.skip_tokenizer_init else _load_tokenizer(args)
            self.ready = transport.start(self.tokenizer.backend if self.tokenizer else None, self.client)
        media = MediaInputs(policy, self.ready.markers, self.tokenizer, self.client)
        self.input_processor = InputProcessor(args, self.ready, self.tokenizer, limits, media, self.admin.find_adapter)
        self.pooler = PoolingProcessor(self.ready, self.tokenizer, self.input_processor)
        threading.Thread(target=self._watch, name="radixlm-watchdog", daemon=True).start()

    def score_pairs(self, pairs: list[Pair], call: CallOptions, instruction: str | None = None) -> PoolingCall:
        """Rerank with a cross-encoder, or with a model that answers "yes" or "no"."""
        if self.ready.pooling is None:
            return YesNoCall(self.input_processor, self.tokenizer, pairs, call, instruction)
        if instruction is not None:
            raise RequestError("instruct", "a cross-encoder takes no instruction; put it into the query")
        return self.pooler.score_pairs(pairs, call)

    def prepare_transcription(self, options: TranscriptionOptions, wants_timestamps: bool) -> Transcription:
        return Transcription(self.ready, self.require_tokenizer(), self.input_processor, options, wants_timestamps)

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError("model", "there is no tokenizer (--skip-tokenizer-init); use /generate with input_ids")
        return self.tokenizer

    def prepare_generate(self, call: GenerateInput) -> GenerateOutputs:
        """Builds a call's requests. The result holds them in `group`, and formats their outputs."""
        if call.session_params is None:
            return self._prepare(call)
        if call.files:
            raise RequestError("session_params", "a session holds only text; send the whole prompt with its files")
        return self.sessions.resume(call.session_params, lambda history: self._prepare(self._after(history, call)))

    def _prepare(self, call: GenerateInput) -> GenerateOutputs:
        tokenizer, processor, incremental = self.tokenizer, self.input_processor, self.args.incremental_streaming_output
        processor.require_generation()
        batch = call.prompts()
        options = call.prompt_options(processor.resolver, len(batch.values))
        return GenerateOutputs(
            processor.process(batch, options, call, stream=call.stream, is_cumulative=not incremental),
            tokenizer.token_texts if tokenizer and call.return_text_in_logprobs else None,
            hidden_size=self.ready.hidden_size,
            has_text=tokenizer is not None,
            incremental=incremental,
            is_lazy=not processor.limits.is_local,
            has_prompt_ids=call.return_prompt_token_ids,
        )

    def _after(self, history: list[int], call: GenerateInput) -> GenerateInput:
        """A session's call, with the tokens of earlier turns put before its prompt, which then needs no BOS."""
        if isinstance(call.text, str):
            (new,) = self.input_processor.prompts.encode([call.text], call.add_special_tokens and not history)
        elif (
            call.text is None
            and isinstance(call.input_ids, list | tuple | np.ndarray)
            and all(map(np.isscalar, call.input_ids))
        ):
            new = list(call.input_ids)
            if history and self.tokenizer and new[:1] == next(self.tokenizer.encode([""]))[:1]:
                del new[:1]
        else:
            raise RequestError("session_params", "a turn takes one text or one list of input_ids, not a batch")
        return replace(call, text=None, input_ids=history + new)

    def tokenizer_info(self) -> dict[str, Any]:
        """Includes what a client needs in order to render a chat as the server would."""
        tokenizer = self.require_tokenizer()
        return {
            **tokenizer.info,
            "model_max_length": self.ready.context_length,
            "prompt_prefix": tokenizer.decode(next(tokenizer.encode([""])), skip_special_tokens=False),
            "placeholders": {kind: marker.written for kind, marker in self.ready.markers.items()},
            "stop": list(tokenizer.chat.stops),
            "chat_template_kwargs": json.loads(self.args.default_chat_template_kwargs),
        }

    def server_info(self, status: Status) -> dict[str, Any]:
        ready, events = self.ready, KVEventsConfig.parse(self.args.kv_events_config)
        return {
            "enable_memory_saver": False,  # slime compares it with its own setting, given or not
            **json.loads(self.args.ignored_flags),
            **asdict(self.args),
            **ready.chosen,
            **dict.fromkeys(SECRETS),
            "tokenizer_path": self.args.tokenizer_path or self.args.model_path,
            "served_model_name": self.model_name,
            "enable_lora": self.args.uses_adapters,
            "context_length": ready.context_length,
            "max_total_num_tokens": ready.num_pool_tokens,
            "max_req_input_len": ready.max_prompt_length,
            "kv_events": events and events.describe(ready.chosen["page_size"], self.args.dp_size),
            "internal_states": [self._describe(share) for share in self.list_shares(status)],
            "version": __version__,
        }

    def list_shares(self, status: Status) -> tuple[ReplicaStatus, ...]:
        """One for each replica that serves."""
        return status.shares or (ReplicaStatus(0, self.ready.num_pool_tokens, status),)

    def _describe(self, share: ReplicaStatus) -> dict[str, Any]:
        status = share.status
        gigabytes = {part: round(size / 2**30, 2) for part, size in self.ready.memory_bytes.items()}
        state = {
            "dp_rank": share.rank,
            "last_gen_throughput": status.tokens_per_second,
            "memory_usage": {**gigabytes, "token_capacity": share.num_pool_tokens},
            "num_running_reqs": status.num_running,
            "num_waiting_reqs": status.num_waiting,
            "num_used_tokens": status.num_used_tokens,
            "num_cached_tokens": status.num_cached_tokens,
        }
        if status.accept_lengths:
            state["avg_spec_accept_length"] = status.accept_lengths[0]
        return state

    def close(self) -> None:
        self.client.stop(SHUT_DOWN)
        self._transport.close()

    def _watch(self) -> None:
        """The watchdog: fails every request if the core stops answering. An idle core is not woken."""
        timeout = self.args.watchdog_timeout
        while not self.client.stopped.wait(min(timeout, WATCHDOG_PERIOD)):
            try:
                if not self.client.is_idle:
                    self.client.ask(GetStatus).result(timeout)
            except TimeoutError:
                self.client.stop(f"the engine is stuck: a step took over {timeout:g} s (--watchdog-timeout)")
            except EngineError:
                return


def _load_tokenizer(args: ServerArgs) -> Tokenizer:
    import_transformers()
    return Tokenizer(args)
