"""A template shows a whole agent turn, and what it shows of the assistant parses back.

RADIXLM_CHAT_TEMPLATES may name a folder of further `.jinja` files to put through the same.
"""

import json
import os
import re

import msgspec
import pytest
from replies import parse, summary
from templates import TEMPLATES
from transformers import AutoTokenizer

from radixlm.text.chat_renderer import ChatRenderer
from radixlm.text.messages import Messages
from radixlm.text.named_templates import TemplateSource
from radixlm.text.parsers import ReplySpec, ReplyStart, Tool
from radixlm.text.repairs import NO_RESULT

TYPES = {"city": "string", "zip": "string", "days": "integer", "exact": "boolean", "hours": "array"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": "get_sky", "description": "The sky.", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "get_time", "parameters": {"type": "object", "properties": {}}}},
]
CALLS = [
    ("get_sky", {"city": 'Zü "B"\n<i>', "zip": "8001", "days": 7, "exact": True, "hours": [1, 2]}),
    ("get_time", {}),
]
QUESTION = {"role": "user", "content": "QUESTION"}
ASKING = {
    "role": "assistant",
    "content": None,
    "reasoning_content": "THOUGHT",
    "tool_calls": [
        {"id": f"call_{i:024}", "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}}
        for i, (name, arguments) in enumerate(CALLS)
    ],
}
RESULTS = [{"role": "tool", "tool_call_id": f"call_{i:024}", "content": f"RESULT{i}"} for i in range(2)]
TURN_END = r"</s>|<\|(im_end|call|observation|end_of_text)\|>|<\|tool_response>|<.end▁of▁sentence.>"


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return AutoTokenizer.from_pretrained(tiny_llama, bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module", params=TEMPLATES)
def template(request, tokenizer):
    return ChatRenderer(tokenizer, TemplateSource(TEMPLATES[request.param]))


def render(template, *messages):
    return template.render(msgspec.convert(messages, Messages), TOOLS, {"enable_thinking": True, "thinking": True})


def outline(template, prompt):
    tools = {tool["function"]["name"]: msgspec.convert(tool["function"], Tool) for tool in TOOLS}
    return ReplySpec(template.format, ReplyStart.after(prompt, template.format), tools)


def test_nothing_of_an_agents_conversation_is_lost(template):
    systems = [{"role": "system", "content": "FIRST"}, {"role": "developer", "content": "SECOND"}]
    later = [{"role": "assistant", "content": "ANSWER"}, {"role": "system", "content": "LATE"}, QUESTION]
    assert "get_time" in render(template, QUESTION)
    prompt = render(template, *systems, QUESTION, ASKING | {"content": "Wait."}, *RESULTS, *later)
    for mark in "FIRST", "SECOND", "8001", "RESULT0", "RESULT1", "ANSWER", "LATE":
        assert prompt.count(mark) == 1, mark
    prompt = render(template, QUESTION, ASKING, *RESULTS)
    assert "None" not in prompt and '\\"zip' not in prompt and "'zip'" not in prompt


def test_results_are_shown_in_the_order_of_their_calls(template):
    expected = render(template, QUESTION, ASKING, *RESULTS)
    assert expected.index("RESULT0") < expected.index("RESULT1")
    assert render(template, QUESTION, ASKING, *RESULTS[::-1]) == expected
    named = [result | {"name": name, "tool_call_id": "x"} for result, (name, _) in zip(RESULTS, CALLS, strict=True)]
    assert render(template, QUESTION, ASKING, *named[::-1]) == render(template, QUESTION, ASKING, *named)


def test_a_result_does_not_take_the_place_of_a_missing_one(template):
    stand_in = RESULTS[0] | {"content": NO_RESULT}
    assert render(template, QUESTION, ASKING, RESULTS[1]) == render(template, QUESTION, ASKING, stand_in, RESULTS[1])


def test_calls_and_reasoning_parse_back(template):
    """The assistant's turn begins where the longer prompt parts from the shorter, short of half a marker."""
    prompt, longer = render(template, QUESTION), render(template, QUESTION, ASKING, *RESULTS)
    shared = re.sub(r"<[^>]*$", "", os.path.commonprefix([prompt, longer]))  # noqa: RUF071
    reply = re.split(TURN_END, longer.removeprefix(shared))[0]
    reasoning, content, calls = summary(parse(outline(template, shared), reply))
    assert (reasoning, content.strip()) == ("THOUGHT" if "THOUGHT" in longer else "", "")
    assert calls == (CALLS[:1] if template.format.has_channels else CALLS)
    if re.search("reasoning_content|\\.thinking|'thinking'", template.source):
        assert reasoning == "THOUGHT"


def test_reasoning_parses_from_where_the_prompt_leaves_off(template):
    expected, format = outline(template, render(template, QUESTION)), template.format.reasoning
    assert (format is not None) == bool(re.search("think", template.source, re.IGNORECASE))
    if format is not None:
        opener = "" if expected.start is ReplyStart.REASONING else format.opener
        final = "<|start|>assistant<|channel|>final<|message|>" if template.format.has_channels else ""
        assert summary(parse(expected, f"{opener}\nhm\n{format.closer}{final}Yes")) == ("hm", "Yes", [])
