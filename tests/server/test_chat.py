"""What the chat flags do to a request, with no model running."""

from types import SimpleNamespace

import pytest

from radixlm import RequestError, ServerArgs
from radixlm.engine.frontend.admin import Admin
from radixlm.engine.frontend.input_processor import CallLimits, InputProcessor
from radixlm.engine.frontend.validation import parse
from radixlm.server.anthropic.body import MessagesBody
from radixlm.server.anthropic.reply import MessageWriter
from radixlm.server.chat import ChatPipeline
from radixlm.server.openai.chat_completions import ChatCompletionBody
from radixlm.server.openai.responses.body import ResponsesBody
from radixlm.text.tokenizer import Tokenizer
from radixlm.types import EngineInfo, Finish, Output

HI = [{"role": "user", "content": "Hi"}]
READY = EngineInfo(
    model_type="llama",
    architectures=[],
    vocab_size=258,
    hidden_size=8,
    eos_token_ids=[],
    sampling_defaults={"top_k": 7.0},
    context_length=1000,
    max_length=1000,
    num_pool_tokens=1000,
    memory_bytes={},
    chosen={},
)


def make_frontend(folder, **flags):
    args = ServerArgs(model_path=folder, **flags)
    tokenizer = Tokenizer(args)
    return SimpleNamespace(
        args=args,
        ready=READY,
        require_tokenizer=lambda: tokenizer,
        input_processor=InputProcessor(args, READY, tokenizer, CallLimits(8, 10_000)),
        admin=Admin(args, None),
        model_name="m",
    )


def turn(folder, fields, **flags):
    body = parse({"messages": HI, **fields}, ChatCompletionBody)
    return ChatPipeline(make_frontend(folder, **flags), body, body.conversation())


def test_a_named_template_adds_its_stops_and_the_model_its_defaults(tiny_llama):
    (request,) = (
        turn(tiny_llama, {"stop": "END", "stop_token_ids": [5]}, chat_template="chatml").make_requests().requests
    )
    assert (request.stopping.strings, request.stopping.token_ids) == (("END", "<|endoftext|>"), {5, 257})
    assert request.sampling.top_k == 7


def test_a_templates_end_of_a_turn_is_not_the_callers_stop_sequence(tiny_llama):
    reply = MessageWriter(
        make_frontend(tiny_llama, chat_template="yi-vl"), parse({"messages": HI, "max_tokens": 9}, MessagesBody)
    )
    message = reply.whole([(0, Output("r", [], "Yes", finish=Finish("stop", "###")))])
    assert (message["stop_reason"], message["stop_sequence"]) == ("end_turn", None)


def test_a_refusal_in_the_history_is_shown(tiny_llama):
    assert "I cannot" in turn(tiny_llama, {"messages": [{"role": "assistant", "refusal": "I cannot"}]}).prompt


def test_the_parser_flags_override_the_template(tiny_llama):
    tools = [{"function": {"name": "f"}}]
    chat = turn(tiny_llama, {"tools": tools}, tool_call_parser="pythonic", reasoning_parser="deepseek-r1")
    assert "[TOOL_NAME(" in chat.prompt
    pieces = chat.parse(0, Output("r", [], "hm</think>[f(a=1)]", finish=Finish("stop")))
    assert pieces == [("reasoning", "hm"), ("call", "f"), ("arguments", '{"a": 1}')]


def test_a_regex_closes_the_reasoning_that_the_template_opens(tiny_llama, tmp_path):
    (tmp_path / "t.jinja").write_text("{# </think> #}{{ mood }}<think>")
    flags = {"chat_template": tmp_path / "t.jinja", "default_chat_template_kwargs": {"mood": "calm"}}
    assert turn(tiny_llama, {"regex": "a"}, **flags).prompt == "calm<think></think>"
    assert turn(tiny_llama, {"chat_template_kwargs": {"mood": "glad"}}, **flags).prompt == "glad<think>"


def test_documents_reach_a_template_that_shows_them(tiny_llama, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}{{ messages[0].content }}"
    )
    fields = {"documents": [{"title": "Sky", "text": "blue"}]}
    assert turn(tiny_llama, fields, chat_template=tmp_path / "t.jinja").prompt == "[blue]Hi"
    with pytest.raises(RequestError, match=r"^documents: .* put them into a message"):
        turn(tiny_llama, fields, chat_template="chatml")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "||True"),
        ({"add_generation_prompt": False}, "||False"),
        ({"reasoning": {"effort": "low"}}, "True|low|True"),
        ({"reasoning": {"enabled": False}}, "False||True"),
    ],
)
def test_vllms_and_sglangs_template_fields_are_obeyed(tiny_llama, tmp_path, fields, expected):
    (tmp_path / "t.jinja").write_text("{{ enable_thinking }}|{{ reasoning_effort }}|{{ add_generation_prompt }}")
    assert turn(tiny_llama, fields, chat_template=tmp_path / "t.jinja").prompt == expected


def test_every_protocol_shows_results_in_the_order_of_their_calls(tiny_llama):
    """The calls are a and b, and their results arrive as b, a."""
    calls = [{"id": name, "function": {"name": "f", "arguments": "{}"}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": f"result {name}"} for name in "ba"]
    chat = parse({"messages": [*HI, {"role": "assistant", "tool_calls": calls}, *results]}, ChatCompletionBody)

    calls = [{"type": "function_call", "call_id": name, "name": "f", "arguments": "{}"} for name in "ab"]
    results = [{"type": "function_call_output", "call_id": name, "output": f"result {name}"} for name in "ba"]
    response = parse({"input": [*HI, *calls, *results]}, ResponsesBody)

    calls = [{"type": "tool_use", "id": name, "name": "f", "input": {}} for name in "ab"]
    results = [{"type": "tool_result", "tool_use_id": name, "content": f"result {name}"} for name in "ba"]
    messages = [*HI, {"role": "assistant", "content": calls}, {"role": "user", "content": results}]
    message = parse({"messages": messages, "max_tokens": 1}, MessagesBody)

    frontend = make_frontend(tiny_llama)
    conversations = chat.conversation(), response.conversation(response.input, {}), message.conversation()
    (prompt,) = {
        ChatPipeline(frontend, *pair).prompt for pair in zip((chat, response, message), conversations, strict=True)
    }
    assert prompt.index("result a") < prompt.index("result b")
