"""Builds and times a request for each kind of server (--backend). `take` runs for every token, so it must be cheap."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, ClassVar, Self

from msgspec import Raw, Struct
from msgspec.json import Decoder, decode

from radixlm.errors import EngineError
from radixlm.tools.bench.datasets import AgentTurn, BenchPrompt
from radixlm.tools.client import Client, explain, user_message


@dataclass(frozen=True)
class RunSettings:
    """What all the requests of a run have in common."""

    model: str = ""
    stream: bool = True
    ignore_eos: bool = True
    return_logprob: bool = False
    is_incremental: bool = False  # /generate streams what is new, and not all the text so far
    extra: dict[str, Any] = field(default_factory=dict)


class TimedRequest(ABC):
    """One request and its timing, in seconds."""

    path: ClassVar[str]
    features: ClassVar[frozenset[str]] = frozenset()  # of "ids", "images", "lora", "logprobs" and "turns"

    def __init__(self, prompt: BenchPrompt, settings: RunSettings, lora: str | None = None) -> None:
        self.prompt = prompt
        self.settings = settings
        self.lora = lora
        self.ttft = 0.0
        self.latency = 0.0
        self.gaps: list[float] = []
        self.pieces: list[str] = []
        self._ids: list[Raw] = []  # JSON arrays of the output's token ids, if the protocol has them
        self.num_tokens: int | None = None  # of the output, if the server says
        self.num_prompt_tokens = 0  # likewise
        self.num_cached_tokens: int | None = None
        self.error = ""
        self.later_turns: list[Self] = []  # of an agent that begins with this request, as far as they were sent
        self._has_ended = False
        self.began = self._last = 0.0

    async def send(self, client: Client) -> None:
        body = self.body() | self.settings.extra
        self.began = perf_counter()
        try:
            await client.stream(self.path, body, self.take)
            if not self._has_ended:
                raise EngineError("the reply ended before its last token")
        except EngineError as error:
            self.error = str(error)
        self.latency = perf_counter() - self.began
        self.ttft = self.ttft or self.latency

    def list_output_ids(self) -> list[int]:
        return [token_id for some in self._ids for token_id in decode(some) or ()]

    def follow(self, turn: AgentTurn) -> Self:
        """The agent's next request, once this one has its reply."""
        ids = [*self.prompt.token_ids.tolist(), *self.list_output_ids(), *turn.result]
        return type(self)(BenchPrompt.of(ids, turn.num_output_tokens), self.settings, self.lora)

    @abstractmethod
    def body(self) -> dict[str, Any]: ...

    @abstractmethod
    def take(self, data: bytes) -> None:
        """Read one event."""

    def _count(self, num_tokens: int = 1) -> None:
        now = perf_counter()
        if self.ttft:
            self.gaps += [(now - self._last) / num_tokens] * num_tokens
        else:
            self.ttft = now - self.began
        self._last = now

    def _end(self, reason: object) -> None:
        if reason == "abort":
            raise EngineError("the server aborted the request")
        self._has_ended = True


NO_IDS = Raw(b"[]")


class _Meta(Struct, frozen=True, gc=False):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int | None = None
    finish_reason: dict[str, Any] | None = None


class GenerateEvent(Struct, gc=False):
    text: str | None = None
    output_ids: Raw = NO_IDS  # decoded only after the reply
    meta_info: _Meta = _Meta()
    index: int = 0
    error: Any = None


class Generate(TimedRequest):
    path = "/generate"
    features = frozenset({"ids", "images", "lora", "logprobs", "turns"})
    decode = Decoder(GenerateEvent).decode
    _num_timed = 0

    def body(self) -> dict[str, Any]:
        prompt, settings = self.prompt, self.settings
        params = {"temperature": 0.0, "max_new_tokens": prompt.num_output_tokens, "ignore_eos": settings.ignore_eos}
        optional = {"image_data": prompt.images, "lora_path": self.lora, "return_logprob": settings.return_logprob}
        return {
            "text" if isinstance(prompt.content, str) else "input_ids": prompt.content,
            "sampling_params": params,
            "stream": settings.stream,
            **{name: value for name, value in optional.items() if value},
        }

    def take(self, data: bytes) -> None:
        event = self.decode(data)
        raise_if(event.error)
        count = self.num_tokens = event.meta_info.completion_tokens
        if not self.settings.is_incremental:
            self._ids.clear()
        self._ids.append(event.output_ids)
        if event.text and self.settings.is_incremental:
            self.pieces.append(event.text)
        elif event.text:
            self.pieces = [event.text]
        if count > self._num_timed and (self.pieces or event.text is None):  # None: the server has no tokenizer
            self._count(count - self._num_timed)
            self._num_timed = count
        if event.meta_info.finish_reason:
            self.num_prompt_tokens = event.meta_info.prompt_tokens
            self.num_cached_tokens = event.meta_info.cached_tokens
            self._end(event.meta_info.finish_reason.get("type"))


class _MessageDelta(Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _MessageDelta | None = None
    message: _MessageDelta | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None
    completion_tokens: int | None = None


class CompletionChunk(Struct, gc=False):
    """An event of /v1/completions or /v1/chat/completions."""

    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


class Completions(TimedRequest):
    path = "/v1/completions"
    features = frozenset({"ids", "lora", "logprobs"})
    decode = Decoder(CompletionChunk).decode

    def body(self) -> dict[str, Any]:
        logprobs = {"logprobs": 0} if self.settings.return_logprob else {}
        return self._common() | {"prompt": self.prompt.content} | logprobs

    def take(self, data: bytes) -> None:
        chunk = self.decode(data)
        raise_if(chunk.error)
        for choice in chunk.choices:
            said = choice.delta or choice.message
            if text := (said.reasoning_content or said.reasoning or "") + (said.content or "") if said else choice.text:
                self._count()
                self.pieces.append(text)
            if choice.finish_reason:
                self._end(choice.finish_reason)
        if usage := chunk.usage:
            self.num_tokens, self.num_prompt_tokens = usage.completion_tokens, usage.prompt_tokens or 0
            self.num_cached_tokens = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens

    def _common(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "model": self.lora or settings.model,  # vLLM chooses an adapter by this, and SGLang by `lora_path`
            "temperature": 0.0,
            "max_tokens": self.prompt.num_output_tokens,
            "stream": settings.stream,
            **({"stream_options": {"include_usage": True}} if settings.stream else {}),
            **({"ignore_eos": True} if settings.ignore_eos else {}),
            **({"lora_path": self.lora} if self.lora else {}),
        }


class Chat(Completions):
    path = "/v1/chat/completions"
    features = frozenset({"images", "lora", "logprobs"})

    def body(self) -> dict[str, Any]:
        logprobs = {"logprobs": True} if self.settings.return_logprob else {}
        return self._common() | {"messages": [user_message(str(self.prompt.content), self.prompt.images)]} | logprobs


class Truss(Completions):
    path = "/v1/models/model:predict"
    features = frozenset()

    def body(self) -> dict[str, Any]:
        return {name: value for name, value in super().body().items() if name != "stream_options"}

    def take(self, data: bytes) -> None:
        super().take(data)
        self._has_ended = True  # the model's own code words its events, and need not mark the last


class _TritonEvent(Struct, gc=False):
    text_output: str = ""
    error: Any = None


class TensorRT(TimedRequest):
    path = "/v2/models/ensemble/generate_stream"
    decode = Decoder(_TritonEvent).decode

    def body(self) -> dict[str, Any]:
        count = self.prompt.num_output_tokens
        endless = {"min_length": count, "end_id": 2**20} if self.settings.ignore_eos else {}
        sampling = {"temperature": 1e-6, "top_p": 1.0, "max_tokens": count, **endless}
        return {
            "text_input": self.prompt.content,
            "accumulate_tokens": True,
            "stream": self.settings.stream,
            **sampling,
        }

    def take(self, data: bytes) -> None:
        event = self.decode(data)
        raise_if(event.error)
        self._count()
        self.pieces.append(event.text_output)
        self._has_ended = True  # no event is marked as the last


def raise_if(error: Any) -> None:
    if error:
        raise EngineError(explain(error))


# By name: the protocol, and the usual port.
BACKENDS: dict[str, tuple[type[TimedRequest], int]] = {
    "sglang": (Generate, 30000),
    "sglang-native": (Generate, 30000),
    "sglang-oai": (Completions, 30000),
    "sglang-oai-chat": (Chat, 30000),
    "vllm": (Completions, 8000),
    "vllm-chat": (Chat, 8000),
    "lmdeploy": (Completions, 23333),
    "lmdeploy-chat": (Chat, 23333),
    "trt": (TensorRT, 8000),
    "truss": (Truss, 8080),
}
