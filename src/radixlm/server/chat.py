"""One turn of a chat: the request path and the output pipeline under every chat protocol.

It takes a chat completion's body, into which the other protocols translate theirs, and gives the reply as pieces.
A reply that is not streamed is one output, which takes the same way.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, cast

from msgspec import Meta, Struct

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.input_processor import RequestGroup
from radixlm.engine.frontend.inputs import GenerateInput, NumTop, parse
from radixlm.engine.frontend.media_inputs import FIELDS, refuse_kind
from radixlm.engine.frontend.prompts import check_countable
from radixlm.errors import RequestError
from radixlm.server.generation import Constraint, make_order, read_constraint, respelled, tokenizer_of
from radixlm.text.messages import Conversation
from radixlm.text.parsers import ReplyParser, ReplySpec, ReplyStart, Segment, Tool, joined, reply_grammar
from radixlm.types import MediaKind, Output

THINKING_SWITCHES = ("enable_thinking", "thinking")  # templates read one or the other
SPELLINGS = {**dict.fromkeys(("text", *FIELDS.values()), "messages"), "top_logprobs_num": "top_logprobs"}
SPELLINGS["return_logprob"] = "logprobs"


class FunctionTool(Struct):
    function: Tool
    type: Literal["function"] = "function"


Tools = Annotated[list[FunctionTool], Meta(max_length=1024)]


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[FunctionTool], Meta(min_length=1, max_length=1024)]


class ToolChoice(Struct):
    """One function, or a subset of the tools."""

    type: Literal["function", "allowed_tools"] = "function"
    function: Tool | None = None
    allowed_tools: AllowedTools | None = None

    def __post_init__(self) -> None:
        if getattr(self, self.type) is None or (self.function and self.allowed_tools):
            raise RequestError("tool_choice", f"this type needs the field {self.type}, and no other")


class ChatBody(Struct):
    messages: Conversation
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: list[Any] | None = None
    modalities: list[str] | None = None
    web_search_options: dict[str, Any] | None = None
    moderation: dict[str, Any] | None = None
    verbosity: str = "medium"
    logprobs: bool = False
    top_logprobs: NumTop = 0
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        if self.functions:
            raise RequestError("functions", "use tools instead")
        if set(self.modalities or ()) - {"text"}:
            raise RequestError("modalities", "only text can be generated")
        if self.web_search_options is not None:
            raise RequestError("web_search_options", "the server runs no tools; offer a function and run it yourself")
        if self.moderation is not None:
            raise RequestError("moderation", "the server moderates nothing; leave it out")
        if self.verbosity != "medium":
            raise RequestError("verbosity", "is not supported; ask for the length in the prompt")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")


class ChatTurn:
    def __init__(self, frontend: Frontend, body: dict[str, Any], spellings: Mapping[str, str] | None = None) -> None:
        """Check the conversation and render it. `spellings` are another protocol's names for the body's fields."""
        self._frontend = frontend
        self._tokenizer = tokenizer_of(frontend)
        self._body = body
        self._spellings = spellings or {}
        self._files: dict[str, list[Any]] = {}  # as fields of a `GenerateInput`
        self._adds_special_tokens = False
        with respelled(self._spellings):
            self._own = parse(body, ChatBody)
            self._constraint = read_constraint(body)
            self.prompt, self._spec = self._render()
        hidden = self._tokenizer.special_tokens if self._spec.has_markers and self._own.skip_special_tokens else ()
        self._parsers: dict[int, ReplyParser] = defaultdict(
            lambda: ReplyParser(self._spec, hidden, separate_reasoning=self._own.separate_reasoning)
        )
        self._unsent: dict[int, list[Segment]] = {}

    def order(self) -> RequestGroup:
        own, constraint = self._own, self._constraint
        with respelled(self._spellings), respelled(SPELLINGS):
            if self._spec.needs_grammar:
                field = constraint.field if constraint and not self._spec.must_call else "tools"
                grammar = reply_grammar(self._spec, self._frontend.input_processor.grammars, field)
                if field != "tools" and self._spec.tools:
                    field = f"{self._spellings.get(field, field)} or tools"
                constraint = Constraint(self._spellings.get(field, field), "ebnf", grammar)
            return make_order(
                self._frontend,
                self._body | self._decoding(),
                self._prompt_fields() | {"return_logprob": own.logprobs, "top_logprobs_num": own.top_logprobs},
                constraint,
                defaults={"max_new_tokens": None, **self._model_defaults()},
            )

    def tokenize(self) -> list[int]:
        """The prompt, with the positions that its files take."""
        if not self._files:
            return next(self._tokenizer.encode([self.prompt], add_special_tokens=self._adds_special_tokens))
        with respelled(self._spellings), respelled(SPELLINGS):
            call = parse(self._prompt_fields(), GenerateInput)
            token_ids, _ = next(
                self._frontend.input_processor.prompts.expand(call, "text", [self.prompt], is_batch=False)
            )
        return list(token_ids)

    def count_tokens(self) -> int:
        """A prompt that is too long for the model is counted too: that is how a client finds out."""
        check_countable(self._spellings.get("messages", "messages"), self.prompt)
        return len(self.tokenize())

    def read(self, index: int, output: Output) -> list[Segment]:
        """What an output adds to its request's reply."""
        pieces = self._parsers[index].feed(output.text, is_last=output.finish is not None)
        if self._own.stream_reasoning:
            return pieces
        unsent = self._unsent.setdefault(index, [])
        unsent += pieces
        if output.finish or any(piece.kind != "reasoning" for piece in pieces):
            return joined(self._unsent.pop(index))
        return []

    def has_called(self, index: int) -> bool:
        return self._parsers[index].num_calls > 0

    def _prompt_fields(self) -> dict[str, Any]:
        return {"text": self.prompt, "add_special_tokens": self._adds_special_tokens, **self._files}

    def _write_prompt(self, tools: list[dict[str, Any]] | None) -> str:
        own, template, markers = self._own, self._tokenizer.chat, self._frontend.ready.markers
        for content in (message.content for message in own.messages if isinstance(message.content, list)):
            if kind := next((part.kind for part in content if part.kind and part.kind not in markers), None):
                raise refuse_kind("messages", kind)
        parts = template.open_parts(markers) if markers else None
        prompt = template.render(
            own.messages, tools, self._variables(), continue_final_message=own.continue_final_message, parts=parts
        )
        for file in parts.files if parts else ():
            self._files.setdefault(FIELDS[cast(MediaKind, file.kind)], []).append(file.source)
        # A processor's template may leave the BOS to the tokenizer, as LLaVA's does.
        self._adds_special_tokens = bool(markers) and not prompt.startswith(self._tokenizer.info["bos_token"] or "")
        return prompt

    def _render(self) -> tuple[str, ReplySpec]:
        own, template, constraint = self._own, self._tokenizer.chat, self._constraint
        tools, last = self._callable_tools(), own.messages[-1]
        choice, shown = own.tool_choice, self._body["tools"] if tools else []
        if isinstance(choice, ToolChoice) and choice.allowed_tools:
            choice, shown = choice.allowed_tools.mode, [tool for tool in shown if tool["function"]["name"] in tools]
        prompt = self._write_prompt(shown or None)
        begun = last.text if own.continue_final_message and last.role == "assistant" else None
        is_named = isinstance(choice, ToolChoice)
        outline = ReplySpec(
            template.format,
            ReplyStart.after(prompt, template.format, begun),
            tools,
            must_call=is_named or choice == "required",
            one_call=is_named or not own.parallel_tool_calls,
        )
        if constraint is None:
            return prompt, outline
        if constraint.kind == "json_schema":
            return prompt, replace(outline, schema=constraint.schema())
        if outline.needs_grammar:
            problem = "cannot be combined with forced, strict or single tool calls; use a JSON schema"
            raise RequestError(constraint.field, problem)
        # The caller's grammar describes the whole reply, which leaves no room for reasoning.
        return prompt + outline.skip_reasoning_text, replace(outline, start=ReplyStart.ANSWER)

    def _callable_tools(self) -> dict[str, Tool]:
        choice, tools = self._own.tool_choice, {each.function.name: each.function for each in self._own.tools}
        if len(tools) < len(self._own.tools):
            raise RequestError("tools", "two tools have the same name")
        if isinstance(choice, ToolChoice):
            names = [each.function.name for each in (choice.allowed_tools.tools if choice.allowed_tools else ())]
            names += [choice.function.name] if choice.function else []
            if unknown := set(names) - tools.keys():
                raise RequestError("tool_choice", f"{min(unknown)!r} is not among the tools")
            return {name: tools[name] for name in names}
        if choice == "required" and not tools:
            raise RequestError("tool_choice", "a call is required, but there are no tools")
        return {} if choice == "none" else tools

    def _variables(self) -> dict[str, Any]:
        given, effort = self._own.chat_template_kwargs, self._own.reasoning_effort
        variables: dict[str, Any] = json.loads(self._frontend.args.default_chat_template_kwargs)
        if effort is not None and given.keys().isdisjoint(THINKING_SWITCHES):
            variables |= dict.fromkeys(THINKING_SWITCHES, effort != "none")
        if effort not in (None, "none"):
            variables["reasoning_effort"] = effort
        return variables | given

    def _decoding(self) -> dict[str, Any]:
        """The parser must see the special tokens, and a named template brings its own ends of a turn."""
        changes: dict[str, Any] = {"skip_special_tokens": False} if self._spec.has_markers else {}
        for stop in self._tokenizer.chat.stops:
            token = self._tokenizer.backend.token_to_id(stop)
            field, value = ("stop", stop) if token is None else ("stop_token_ids", token)
            given = changes.get(field) or self._body.get(field) or []
            changes[field] = [*given, value] if isinstance(given, list) else [given, value]
        return changes

    def _model_defaults(self) -> dict[str, float]:
        if self._frontend.args.sampling_defaults != "model":
            return {}
        defaults = dict(self._frontend.ready.sampling_defaults)
        if "top_k" in defaults:
            defaults["top_k"] = int(defaults["top_k"]) or -1  # transformers writes 0 for "no limit"
        return defaults
