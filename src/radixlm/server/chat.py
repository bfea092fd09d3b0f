"""The chat pipeline under every chat protocol.

A protocol's body gives a `Conversation`. The pipeline renders it with the chat template, builds the requests, and
splits the model's text into reasoning, content and tool calls. A whole reply is parsed as a stream of one output.
"""

import json
from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct, structs

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.input_processor import RequestGroup
from radixlm.engine.frontend.inputs import PromptOptions
from radixlm.engine.frontend.media_inputs import FIELDS, refuse_kind
from radixlm.engine.frontend.prompts import PromptBatch, check_countable, check_token_ids
from radixlm.engine.frontend.sampling_params import Constraint, SamplingParams
from radixlm.engine.frontend.validation import parse, renaming_errors
from radixlm.errors import RequestError
from radixlm.server.generation import GenerationBody
from radixlm.text.messages import MAX_MESSAGES, ContentPart, Conversation, Message, left_out
from radixlm.text.parsers import ReplyParser, ReplySpec, ReplyStart, Segment, Tool, joined, reply_grammar
from radixlm.types import LogprobQuery, MediaKind, Output

THINKING_SWITCHES = ("enable_thinking", "thinking")  # templates read one or the other
VERBOSITY_PROMPTS = {"low": "Keep your answers short.", "high": "Give thorough, detailed answers."}
NUM_DECODED_TOKENS = 1024
ATTACHMENTS = {"image_url": "A picture", "video_url": "A video", "input_audio": "A recording", "file": "A file"}


class FunctionTool(Struct):
    function: Tool
    type: Literal["function"] = "function"


class ToolList(Struct):
    tools: Annotated[list[FunctionTool], Meta(max_length=1024)]

    def by_name(self) -> dict[str, Tool]:
        return {each.function.name: each.function for each in self.tools}


class ChatBody(GenerationBody):
    """The fields that every chat protocol takes here, beside its own."""

    MESSAGES_FIELD: ClassVar[str] = "messages"

    chat_template_kwargs: dict[str, Any] = {}
    documents: list[dict[str, Any]] = []
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    add_special_tokens: bool = False  # on top of those that the template writes
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    input_ids: Annotated[list[int], Meta(min_length=1)] | None = None  # the prompt, in place of the template's


class ChatPipeline:
    def __init__(self, frontend: Frontend, body: ChatBody, conversation: Conversation) -> None:
        """Renders the conversation into `prompt`."""
        self._frontend, self._body = frontend, body
        self._tokenizer = frontend.require_tokenizer()
        self._field_names = {
            **dict.fromkeys(("messages", "text", *FIELDS.values()), body.MESSAGES_FIELD),
            "return_logprob": "logprobs",
            "top_logprobs_num": "top_logprobs",
        }
        self._params = body.sampling_params(frontend, max_new_tokens=None, **model_defaults(frontend))
        self._files: dict[MediaKind, list[Any]] = {}
        with renaming_errors(self._field_names):
            self.prompt, self._spec = self._render(conversation)
        hidden = self._tokenizer.special_tokens if self._spec.has_markers and self._params.skip_special_tokens else ()
        self._parsers: dict[int, ReplyParser] = defaultdict(
            lambda: ReplyParser(self._spec, hidden, separate_reasoning=body.separate_reasoning)
        )
        self._held_reasoning: dict[int, list[Segment]] = defaultdict(list)
        self._reasoning: dict[int, list[str]] = defaultdict(list)
        self._num_tokens: dict[int, int] = defaultdict(int)
        self.num_reasoning_tokens = 0  # of the requests that have finished

    def make_requests(
        self, logprobs: LogprobQuery | None = None, *, hidden_states: bool = False, experts_start: int | None = None
    ) -> RequestGroup:
        with renaming_errors(self._field_names):
            states: Literal["last"] | None = "last" if hidden_states else None
            options = PromptOptions(self._final_params(), logprobs, states, self._spec, experts_start)
            return self._body.make_requests(self._frontend, self._as_batch(), options)

    def tokenize(self) -> list[int]:
        """The prompt's ids, even if they are too many for the model: that is how a client finds out."""
        check_countable(self._body.MESSAGES_FIELD, self.prompt)
        batch = self._as_batch()
        if not batch.files:
            return self._body.input_ids or next(
                self._tokenizer.encode([self.prompt], add_special_tokens=batch.add_special_tokens)
            )
        with renaming_errors(self._field_names):
            token_ids, _ = next(self._frontend.input_processor.prompts.expand(batch))
        return list(token_ids)

    def parse(self, index: int, output: Output) -> list[Segment]:
        """The segments that an output adds to the reply of request `index`."""
        finish = output.finish
        is_complete = finish is not None and finish.reason == "stop" and not isinstance(finish.matched, str)
        segments = self._parsers[index].feed(output.text, is_last=finish is not None, is_complete=is_complete)
        self._count_reasoning(index, output, segments)
        if self._body.stream_reasoning:
            return segments
        self._held_reasoning[index] += segments
        if output.finish or any(segment.kind != "reasoning" for segment in segments):
            return joined(self._held_reasoning.pop(index))
        return []

    def has_tool_calls(self, index: int) -> bool:
        return self._parsers[index].num_calls > 0

    def _count_reasoning(self, index: int, output: Output, segments: list[Segment]) -> None:
        """The parser sees only text, so the reasoning is tokenised again when its request ends."""
        self._num_tokens[index] += len(output.token_ids)
        for kind, text in segments:
            if kind == "reasoning":
                self._reasoning[index].append(text)
        if output.finish and (text := "".join(self._reasoning.pop(index, ()))):
            (token_ids,) = self._tokenizer.encode([text], add_special_tokens=False)
            self.num_reasoning_tokens += min(len(token_ids), self._num_tokens[index])

    def _render(self, conversation: Conversation) -> tuple[str, ReplySpec]:
        if not 1 <= len(conversation.messages) <= MAX_MESSAGES:
            raise RequestError("messages", f"a conversation must have from 1 to {MAX_MESSAGES} messages")
        format, constraint, last = self._tokenizer.chat.format, self._params.constraint, conversation.messages[-1]
        tools, mode = _callable_tools(conversation), conversation.tool_mode
        listed = {tool["function"]["name"] for tool in conversation.tools} if mode == "named" else set(tools)
        listed -= conversation.unlisted_tools.difference(conversation.tool_names)
        shown = [tool for tool in conversation.tools if tool["function"]["name"] in listed]
        given_ids = self._body.input_ids
        prompt = self._decode(given_ids, conversation) if given_ids else self._apply_template(conversation, shown)
        begun = last.text if conversation.continue_final_message and last.role == "assistant" else None
        spec = ReplySpec(
            format,
            ReplyStart.after(prompt, format, begun),
            tools,
            must_call=mode in ("named", "required"),
            one_call=mode == "named" or not conversation.parallel_tool_calls,
            input_grammars={name: lark for name, lark in conversation.input_grammars.items() if name in tools},
        )
        if constraint is None:
            return prompt, spec
        if constraint.kind == "json_schema":
            return prompt, replace(spec, schema=_decode_schema(constraint))
        if spec.needs_grammar:
            problem = "cannot be combined with forced, strict or single tool calls; use a JSON schema"
            raise RequestError(constraint.field, problem)
        # The client's grammar describes the whole reply, which leaves no room for reasoning.
        return prompt + spec.skip_reasoning_text, replace(spec, start=ReplyStart.ANSWER)

    def _decode(self, input_ids: list[int], conversation: Conversation) -> str:
        """The end of a prompt that the client has tokenised. It tells whether the reply starts with reasoning."""
        if self._frontend.ready.markers:
            self._apply_template(conversation, [])  # which collects the files
        check_token_ids("input_ids", input_ids, self._frontend.ready.vocab_size)
        return self._tokenizer.decode(input_ids[-NUM_DECODED_TOKENS:], skip_special_tokens=False)

    def _apply_template(self, conversation: Conversation, tools: list[dict[str, Any]]) -> str:
        renderer, markers = self._tokenizer.chat, self._frontend.ready.markers
        messages = _without_unreadable(conversation, markers)
        if hint := VERBOSITY_PROMPTS.get(conversation.verbosity or ""):
            first = next((at for at, each in enumerate(messages) if each.role not in ("system", "developer")), 0)
            messages.insert(first, Message("system", hint))
        parts = renderer.open_parts(markers) if markers else None
        prompt = renderer.render(
            messages,
            tools or None,
            self._template_variables(conversation),
            continue_final_message=conversation.continue_final_message,
            add_generation_prompt=self._body.add_generation_prompt,
            documents=self._body.documents or None,
            parts=parts,
        )
        if parts and parts.files:
            self._files = {kind: [file.source for file in parts.files if file.kind == kind] for kind in FIELDS}
        return prompt

    def _template_variables(self, conversation: Conversation) -> dict[str, Any]:
        """The server's defaults, then what the protocol says about reasoning, then `chat_template_kwargs`."""
        given, effort = self._body.chat_template_kwargs, conversation.reasoning_effort or self._body.reasoning_effort
        variables: dict[str, Any] = json.loads(self._frontend.args.default_chat_template_kwargs)
        if conversation.thinking is not None:
            variables |= dict.fromkeys(THINKING_SWITCHES, conversation.thinking)
        elif effort is not None and given.keys().isdisjoint(THINKING_SWITCHES):
            variables |= dict.fromkeys(THINKING_SWITCHES, effort != "none")
        if effort not in (None, "none"):
            variables["reasoning_effort"] = effort
        return variables | given

    def _as_batch(self) -> PromptBatch:
        if self._body.input_ids:
            return PromptBatch.of("input_ids", self._body.input_ids, files=self._files)
        # A vision processor's template may leave the BOS to the tokenizer, as LLaVA's does.
        lacks_bos = self._frontend.ready.markers and not self.prompt.startswith(self._tokenizer.info["bos_token"] or "")
        return PromptBatch.of("text", self.prompt, self._body.add_special_tokens or bool(lacks_bos), self._files)

    def _final_params(self) -> SamplingParams:
        """Adds the grammar for tool calls and JSON, and the stop strings of a named template."""
        params, spec, constraint = self._params, self._spec, self._params.constraint
        if spec.needs_grammar:
            field = constraint.field if constraint and not spec.must_call else "tools"
            grammar = reply_grammar(spec, self._frontend.input_processor.resolver.grammars, field)
            blamed = f"{field} or tools" if field != "tools" and spec.tools else field
            params = params.with_constraint(Constraint(blamed, "ebnf", grammar))
        stops = {stop: self._tokenizer.backend.token_to_id(stop) for stop in self._tokenizer.chat.stops}
        return structs.replace(
            params,
            stop=[*params.stop_strings, *(stop for stop, token in stops.items() if token is None)],
            stop_token_ids=(*params.stop_token_ids, *(token for token in stops.values() if token is not None)),
            skip_special_tokens=params.skip_special_tokens and not spec.has_markers,  # the parser needs the markers
        ).with_lenient_limit()  # agents send a large limit whatever the model


def model_defaults(frontend: Frontend) -> dict[str, float]:
    """The sampling parameters in the checkpoint's generation config."""
    if frontend.args.sampling_defaults != "model":
        return {}
    defaults = dict(frontend.ready.sampling_defaults)
    if "top_k" in defaults:
        defaults["top_k"] = int(defaults["top_k"]) or -1  # transformers writes 0 for "no limit"
    return defaults


def _without_unreadable(conversation: Conversation, readable: Container[MediaKind]) -> list[Message]:
    """Puts a note in place of each attachment that the model cannot take, as a client resends it with every turn.

    Only the first question of a chat without tools is refused instead: its sender has no history to lose.
    """
    is_under_way = conversation.tools or any(each.role in ("assistant", "tool") for each in conversation.messages)

    def check(part: ContentPart) -> ContentPart:
        if part.type not in ATTACHMENTS or part.kind in readable:
            return part
        if is_under_way:
            return ContentPart("text", left_out(ATTACHMENTS[part.type]))
        if part.kind:
            raise refuse_kind("messages", part.kind)
        return part

    return [
        structs.replace(each, content=list(map(check, each.content))) if isinstance(each.content, list) else each
        for each in conversation.messages
    ]


def _callable_tools(conversation: Conversation) -> dict[str, Tool]:
    tools, names = parse({"tools": conversation.tools}, ToolList).by_name(), conversation.tool_names
    if len(tools) < len(conversation.tools):
        raise RequestError("tools", "two tools have the same name")
    if unknown := set(names) - tools.keys():
        raise RequestError("tool_choice", f"{min(unknown)!r} is not among the tools")
    if conversation.tool_mode == "required" and not tools:
        raise RequestError("tool_choice", "a call is required, but there are no tools")
    return {} if conversation.tool_mode == "none" else {name: tools[name] for name in names or tools}


def _decode_schema(constraint: Constraint) -> dict[str, Any]:
    if isinstance(constraint.value, dict):
        return constraint.value
    try:
        return msgspec.json.decode(constraint.value, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(constraint.field, f"expected a JSON Schema as a JSON object ({error})") from None
