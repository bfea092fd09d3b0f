"""The bodies of Ollama's requests, and their translation into sampling parameters and a `Conversation`."""

import re
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field, structs

from radixlm.engine.frontend.pooling import PoolingOptions
from radixlm.engine.frontend.unsupported_fields import GENERATION, Refusals, refuse_unsupported, unsupported
from radixlm.engine.frontend.validation import Count, Label, NumTop, parse, renaming_errors
from radixlm.errors import RequestError
from radixlm.server.chat import ChatBody
from radixlm.server.generation import SAMPLING_NAMES
from radixlm.server.served_models import DEFAULT_TAG
from radixlm.text.messages import MAX_MESSAGES, ContentPart, Conversation, Message, Role, ToolCall

RENAMED_OPTIONS = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}  # each with its neutral value
UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
DURATION_PART = re.compile(rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(UNIT_SECONDS)})")  # "ms" is tried before "m"
DEFAULT_PENALTY_WINDOW = 64  # Ollama's. Many clients spell it out, which asks for the same as leaving it out
MAX_KEEP_ALIVE_SECONDS = 10**9  # a longer time means for ever


class ModelChoice(Struct):
    """The part of a body that says which model to load, and for how long."""

    model: Label | None = None
    keep_alive: float | Label | None = None
    prompt: Any = None
    suffix: Any = None
    images: Any = None
    messages: Any = None
    input: Any = None

    @property
    def has_work(self) -> bool:
        return bool(self.prompt or self.suffix or self.images or self.messages or self.input)

    @property
    def keep_alive_seconds(self) -> float | None:
        """Negative for ever. A text is a duration as Go writes it, such as "1h30m"."""
        if self.keep_alive is None:
            return None
        text = str(self.keep_alive).strip()
        if not isinstance(self.keep_alive, str) or re.fullmatch(r"[-+]?\d+(\.\d*)?", text):
            seconds = float(text)
        elif re.fullmatch(rf"[-+]?({DURATION_PART.pattern})+", text):
            seconds = sum(float(number) * UNIT_SECONDS[unit] for number, unit in DURATION_PART.findall(text))
            seconds = -seconds if text.startswith("-") else seconds
        else:
            raise RequestError("keep_alive", 'expected seconds or a duration such as "10m"; -1 keeps the model loaded')
        return -1 if seconds > MAX_KEEP_ALIVE_SECONDS else seconds


class ContextOptions(Struct):
    """The options that are not sampling parameters. The rest, such as `num_gpu`, do not change a reply."""

    num_ctx: int = 0  # 0 or less is the model's
    repeat_last_n: int = -1


class OllamaBody(ChatBody, kw_only=True):
    UNSUPPORTED: ClassVar[Refusals] = {
        **GENERATION,
        **unsupported("the model's own chat template is used; send the whole prompt with raw", "template"),
        **unsupported("a reply that fills the context ends with the reason length", "shift"),
        **unsupported("only text can be generated", width=0, height=0, steps=0),
        **unsupported("/tokenize gives a conversation's prompt", "_debug_render_only"),
    }

    stream: bool = True
    options: ContextOptions = field(default_factory=ContextOptions)
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Label | None = None
    logprobs: bool = False
    top_logprobs: NumTop = 0
    keep_alive: float | Label | None = None
    truncate: bool = True

    @classmethod
    def prepare(cls, fields: dict[str, Any]) -> dict[str, Any]:
        options = fields.get("options", {})
        if not isinstance(options, dict):
            raise RequestError("options", "expected an object")
        options = {name: value for name, value in options.items() if value is not None}
        names = {RENAMED_OPTIONS.get(name, name): f"options.{name}" for name in options}
        with renaming_errors(names):
            prepared = super().prepare(fields | _read_sampling(options))
        sampling = prepared["sampling"]
        if sampling.n != 1:
            raise RequestError("n", "Ollama's replies hold one sample; use /v1/chat/completions")
        given_as = {ours: names.get(name, name) for ours, name in sampling.given_as.items()}
        return prepared | {"options": options, "sampling": structs.replace(sampling, given_as=given_as)}

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")

    @property
    def adapter_source(self) -> str | None:
        return self.model and self.model.removesuffix(f":{DEFAULT_TAG}")

    def formats(self) -> dict[str, dict[str, Any] | None]:
        schema = {"type": "object"} if self.format == "json" else self.format
        return super().formats() | {"format": {"type": "json_schema", "schema": schema} if schema else None}

    def _converse(self, messages: list[Message], tools: list[dict[str, Any]]) -> Conversation:
        last = messages[-1]
        return Conversation(
            messages,
            tools,
            "auto",
            [],
            continue_final_message=last.role == "assistant" and not last.tool_calls,
            thinking=self.think if isinstance(self.think, bool) else None,
            reasoning_effort=self.think if isinstance(self.think, str) else None,
        )


def _read_sampling(options: dict[str, Any]) -> dict[str, Any]:
    """The sampling parameters among Ollama's options, under the names that the other routes take."""
    window = parse(options, ContextOptions).repeat_last_n
    sampling = {RENAMED_OPTIONS.get(name, name): value for name, value in options.items() if name != "repeat_last_n"}
    refuse_unsupported(sampling, SAMPLING_NAMES, GENERATION)
    sampling = {name: value for name, value in sampling.items() if name in SAMPLING_NAMES}
    if window == 0:
        sampling |= PENALTIES
    has_penalty = any(sampling.get(name, neutral) != neutral for name, neutral in PENALTIES.items())
    if has_penalty and window > 0 and window != DEFAULT_PENALTY_WINDOW:
        raise RequestError("repeat_last_n", "penalties cover the whole reply; leave it out, or send -1")

    def is_at_most(name: str, limit: int) -> bool:
        return isinstance(value := sampling.get(name), int | float) and value <= limit

    if is_at_most("top_k", 0):
        sampling["top_k"] = -1
    if is_at_most("top_p", 0):
        sampling |= {"top_p": 1, "top_k": 1}
    for name, limit in ("max_tokens", 0), ("seed", -1):  # no limit, and a random seed
        if is_at_most(name, limit):
            del sampling[name]
    return sampling


class OllamaMessage(Struct):
    role: Role
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def convert(self) -> Message:
        content: str | list[ContentPart] = self.content or ""
        if self.images:
            pictures = [ContentPart("image_url", image_url=as_data_uri(each)) for each in self.images]
            content = [*pictures, ContentPart("text", self.content or "")]
        return Message(
            self.role,
            content,
            self.tool_name or None,
            self.thinking or None,
            tool_calls=self.tool_calls or None,
            tool_call_id=self.tool_call_id or None,
        )


def as_data_uri(picture: str) -> str:
    """Ollama's pictures are base64, never a path or a URL."""
    return picture if picture.startswith("data:") else f"data:;base64,{picture}"


class OllamaChatBody(OllamaBody, kw_only=True):
    messages: Annotated[list[OllamaMessage], Meta(max_length=MAX_MESSAGES)] = []
    tools: list[dict[str, Any]] = []

    def conversation(self) -> Conversation:
        if not self.messages:
            raise RequestError("messages", "is required")
        return self._converse([message.convert() for message in self.messages], self.tools)


class OllamaGenerateBody(OllamaBody, kw_only=True):
    MESSAGES_FIELD: ClassVar[str] = "prompt"
    UNSUPPORTED: ClassVar[Refusals] = OllamaBody.UNSUPPORTED | unsupported("use /api/chat", "messages tools")

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: list[str] = []
    raw: bool = False
    context: list[int] = []

    def conversation(self) -> Conversation:
        question = OllamaMessage("user", self.prompt, images=self.images).convert()
        return self._converse([Message("system", self.system), question] if self.system else [question], [])


class OllamaEmbedBody(PoolingOptions):
    model: Label = "default"
    input: str | list[str] = []
    prompt: str = ""  # the input of /api/embeddings
    truncate: bool = True
    dimensions: Count = 0  # 0 keeps them all
    options: ContextOptions = field(default_factory=ContextOptions)
    keep_alive: float | Label | None = None
