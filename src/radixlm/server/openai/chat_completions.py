"""POST /v1/chat/completions."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.engine_client import IndexedOutput
from radixlm.engine.frontend.inputs import LogprobStart
from radixlm.engine.frontend.validation import NumTop, renaming_errors
from radixlm.errors import RequestError
from radixlm.server.chat import ChatBody, ChatPipeline, FunctionTool
from radixlm.server.generation import StreamOptions
from radixlm.server.openai.base import Choice, ChoicesWriter, choice
from radixlm.server.openai.token_report import TokenReport, describe_logprobs
from radixlm.server.serialization import new_id
from radixlm.text.messages import Conversation, Messages, ToolMode, Verbosity
from radixlm.text.parsers import Segment, Tool, texts_of
from radixlm.types import LogprobQuery, Output

TEXT_FIELDS = {"content": "content", "reasoning": "reasoning_content"}


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[FunctionTool], Meta(min_length=1, max_length=1024)]


class ChatToolChoice(Struct):
    """One function, or a subset of the tools."""

    type: Literal["function", "allowed_tools"] = "function"
    function: Tool | None = None
    allowed_tools: AllowedTools | None = None

    def resolve(self) -> tuple[ToolMode, list[str]]:
        if self.type == "function" and self.function and not self.allowed_tools:
            return "named", [self.function.name]
        if self.type == "allowed_tools" and self.allowed_tools and not self.function:
            return self.allowed_tools.mode, [tool.function.name for tool in self.allowed_tools.tools]
        raise RequestError("tool_choice", f"this type needs the field {self.type}, and no other")


class ChatReasoning(Struct):
    effort: str | None = None
    enabled: bool | None = None


class ChatCompletionBody(ChatBody, kw_only=True):
    messages: Messages
    tools: list[dict[str, Any]] = []  # the template shows them as they were sent
    tool_choice: Literal["auto", "none", "required"] | ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    reasoning: ChatReasoning | None = None
    verbosity: Verbosity | None = None
    logprobs: bool = False
    top_logprobs: NumTop = 0
    stream_options: StreamOptions | None = None
    return_hidden_states: bool | Literal["last"] = False
    prompt_logprobs: NumTop | None = None
    return_token_ids: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: LogprobStart = 0
    return_prompt_token_ids: bool = False

    def conversation(self) -> Conversation:
        choice, reasoning = self.tool_choice, self.reasoning or ChatReasoning()
        mode, names = (choice, []) if isinstance(choice, str) else choice.resolve()
        return Conversation(
            self.messages,
            self.tools,
            mode,
            names,
            parallel_tool_calls=self.parallel_tool_calls,
            continue_final_message=self.continue_final_message,
            thinking=reasoning.enabled,
            reasoning_effort=reasoning.effort,
            verbosity=self.verbosity,
        )


class ChatCompletionWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, frontend: Frontend, body: ChatCompletionBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        self._chat = ChatPipeline(frontend, body, body.conversation())
        self._num_calls, self._has_prompt_ids = Counter[int](), body.return_prompt_token_ids
        query = LogprobQuery(num_top=body.top_logprobs) if body.logprobs else None
        self._report, self._query = TokenReport(body.prompt_logprobs, body.return_token_ids), query
        with renaming_errors(dict.fromkeys(("logprobs", "top_logprobs"), "prompt_logprobs") if query is None else {}):
            self.group = self._chat.make_requests(
                self._report.widen(query),
                hidden_states=bool(body.return_hidden_states),
                experts_start=body.routed_experts_start_len if body.return_routed_experts else None,
            )
        super().__init__(frontend, body, body.stream_options)

    def whole(self, outputs: list[IndexedOutput]) -> dict[str, Any]:
        return super().whole(outputs) | self._describe_prompt(*outputs[0])

    def events(self, index: int, output: Output) -> Iterable[Any]:
        if self._started:
            return super().events(index, output)
        prompt = self._describe_prompt(index, output)
        return [chunk | prompt if number == 0 else chunk for number, chunk in enumerate(super().events(index, output))]

    def _choice(self, index: int, output: Output) -> Choice:
        segments = self._chat.parse(index, output)
        message = {
            "role": "assistant",
            **{field: "".join(texts_of(segments, kind)) or None for kind, field in TEXT_FIELDS.items()},
            "tool_calls": list(map(_call, texts_of(segments, "call"), texts_of(segments, "arguments"))) or None,
        }
        return self._last(index, output, message=message, logprobs=self._logprobs(index, output))

    def _deltas(self, index: int, output: Output, is_first: bool) -> Iterator[Choice]:
        if is_first:
            yield choice(index, None, delta={"role": "assistant", "content": ""})
        segments, logprobs = self._chat.parse(index, output), self._query and self._logprobs(index, output)
        if not segments and ((self._query and output.logprobs) or self._report.has_ids):
            segments = [Segment("content", "")]
        for segment in segments:
            yield choice(index, None, delta=self._delta(index, segment), logprobs=logprobs)
            logprobs = None
        if output.finish:
            yield self._last(index, output, delta={})

    def _delta(self, index: int, segment: Segment) -> dict[str, Any]:
        if segment.kind in TEXT_FIELDS:
            return {TEXT_FIELDS[segment.kind]: segment.text}
        self._num_calls[index] += segment.kind == "call"
        call = _call(segment.text, "") if segment.kind == "call" else {"function": {"arguments": segment.text}}
        return {"tool_calls": [{"index": self._num_calls[index] - 1, **call}]}

    def _last(self, index: int, output: Output, **fields: Any) -> Choice:
        last = choice(index, output.finish, **fields)
        if last["finish_reason"] == "stop" and self._chat.has_tool_calls(index):
            last |= {"finish_reason": "tool_calls", "matched_stop": None}
        if self._has_prompt_ids:
            last["prompt_token_ids"] = self.group.requests[index].prompt.tolist()
        return last

    def _usage(self) -> dict[str, Any]:
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": self._chat.num_reasoning_tokens}}

    def _logprobs(self, index: int, output: Output) -> dict[str, Any] | None:
        return {"content": describe_logprobs(output, self._query, self._token_texts)} if self._query else None


def _call(name: str, arguments: str) -> dict[str, Any]:
    return {"id": new_id("call"), "type": "function", "function": {"name": name, "arguments": arguments}}
