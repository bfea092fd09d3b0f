"""What the chat flags do to a request, with no model running."""

from types import SimpleNamespace

from radixlm import ServerArgs
from radixlm.engine.frontend.admin import Admin
from radixlm.engine.frontend.input_processor import CallLimits, InputProcessor
from radixlm.server.anthropic.reply import MessageReply
from radixlm.server.chat import ChatTurn
from radixlm.text.tokenizer import Tokenizer
from radixlm.types import Finish, Output, Ready

READY = Ready(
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


def turn(folder, fields, kind=ChatTurn, **flags):
    args = ServerArgs(model_path=folder, **flags)
    tokenizer = Tokenizer(args)
    intake = InputProcessor(args, READY, tokenizer, CallLimits(8, 10_000))
    frontend = SimpleNamespace(
        args=args, ready=READY, tokenizer=tokenizer, input_processor=intake, admin=Admin(args, None), model_name="m"
    )
    return kind(frontend, {"messages": [{"role": "user", "content": "Hi"}], **fields})


def test_a_named_template_adds_its_stops_and_the_model_its_defaults(tiny_llama):
    (request,) = turn(tiny_llama, {"stop": "END", "stop_token_ids": [5]}, chat_template="chatml").order().requests
    assert (request.stopping.strings, request.stopping.token_ids) == (("END", "<|endoftext|>"), {5, 257})
    assert request.sampling.top_k == 7


def test_a_templates_end_of_a_turn_is_not_the_callers_stop_sequence(tiny_llama):
    reply = turn(tiny_llama, {"max_tokens": 9}, MessageReply, chat_template="yi-vl")
    message = reply.whole([(0, Output("r", [], "Yes", finish=Finish("stop", "###")))])
    assert (message["stop_reason"], message["stop_sequence"]) == ("end_turn", None)


def test_a_refusal_in_the_history_is_shown(tiny_llama):
    assert "I cannot" in turn(tiny_llama, {"messages": [{"role": "assistant", "refusal": "I cannot"}]}).prompt


def test_the_parser_flags_override_the_template(tiny_llama):
    tools = [{"function": {"name": "f"}}]
    chat = turn(tiny_llama, {"tools": tools}, tool_call_parser="pythonic", reasoning_parser="deepseek-r1")
    assert "[TOOL_NAME(" in chat.prompt
    pieces = chat.read(0, Output("r", [], "hm</think>[f(a=1)]", finish=Finish("stop")))
    assert pieces == [("reasoning", "hm"), ("call", "f"), ("arguments", '{"a": 1}')]


def test_a_regex_closes_the_reasoning_that_the_template_opens(tiny_llama, tmp_path):
    (tmp_path / "t.jinja").write_text("{# </think> #}{{ mood }}<think>")
    flags = {"chat_template": tmp_path / "t.jinja", "default_chat_template_kwargs": {"mood": "calm"}}
    assert turn(tiny_llama, {"regex": "a"}, **flags).prompt == "calm<think></think>"
    assert turn(tiny_llama, {"chat_template_kwargs": {"mood": "glad"}}, **flags).prompt == "glad<think>"
