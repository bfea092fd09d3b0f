"""Whatever is valid in a client's protocol renders under every template, with nothing of it lost.

RADIXLM_CHAT_TEMPLATES may name a folder of further `.jinja` files to put through the same.
"""

import json
import re
from itertools import count

import msgspec
import pytest
from fuzzing import rounds
from replies import COMPLETE
from templates import TEMPLATES
from transformers import AutoTokenizer

from radixlm.text.chat_renderer import ChatRenderer
from radixlm.text.messages import Messages
from radixlm.text.named_templates import TemplateSource
from radixlm.text.parsers import ReplyParser, ReplySpec, ReplyStart, Tool, texts_of
from radixlm.types import MediaPlaceholder

PLACEHOLDERS = r"<\|image_pad\|>|\[IMG\]|<\|image\|>|<image>"
ODD_TEXTS = ["", " ", "<think>hm</think>", "<tool_response>", "<|channel|>final<|message|>", "[INST]", "{{ 1 }}"]
PICTURE = {"type": "image_url", "image_url": {"url": "x"}}


@pytest.fixture(scope="module", params=TEMPLATES)
def template(request, tiny_llama):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama, bos_token="<s>", eos_token="</s>")
    return ChatRenderer(tokenizer, TemplateSource(TEMPLATES[request.param]))


def make_schema(rng, depth=2):
    leaves = [True, {}, {"type": "string"}, {"type": ["integer", "null"]}, {"$ref": "#"}, {"type": "array"}]
    leaves += [{"type": "integer", "enum": [1, 2], "default": 1}, {"const": None, "description": "A."}]
    if not depth or rng.random() < 0.5:
        return rng.choice(leaves)
    children = [make_schema(rng, depth - 1) for _ in range(rng.randint(1, 2))]
    members = dict(zip(rng.sample(["a", "type", "items", "properties"], len(children)), children, strict=True))
    return rng.choice(
        [
            {rng.choice(["anyOf", "oneOf", "allOf"]): children, "default": 0},
            {"type": "array", "items": rng.choice([children, children[0]])},
            {"type": "object", "properties": members, "required": [*members][:1]},
        ]
    )


def make_tool(rng, name):
    parameters = {"type": "object", "properties": {"a": make_schema(rng), "items": make_schema(rng)}}
    fields = {
        "description": rng.choice(["A tool.", "", None]),
        "parameters": rng.choice([parameters, parameters, {}, None]),
    }
    return {"type": "function", "function": {"name": name} | {k: v for k, v in fields.items() if rng.random() < 0.8}}


class Client:
    """Builds a history. Each text that the model must be shown is a numbered mark."""

    def __init__(self, rng, template, tools, placeholder):
        self.rng, self.template, self.placeholder = rng, template, placeholder
        self.tools = {tool["function"]["name"]: msgspec.convert(tool["function"], Tool) for tool in tools}
        self.marks, self.num_pictures, self.ids = [], 0, count()

    def make_content(self, may_see=True):
        if self.rng.random() < 0.1:
            return self.rng.choice(["", "<tool_response>a</tool_response>"])
        self.marks.append(f"MARK{len(self.marks)}.")
        text = self.marks[-1] + self.rng.choice([*ODD_TEXTS, self.placeholder])
        if may_see and self.rng.random() < 0.2:
            self.num_pictures += 1
            return [{"type": "text", "text": text}, PICTURE]
        return (
            self.rng.choice([text, [{"type": "text", "text": text[:-3]}, {"type": "text", "text": text[-3:]}]])
            if len(text) > 10
            else text
        )

    def make_reply(self):
        """What our own parser returns for a model's text, which may be cut short."""
        rng, format = self.rng, self.template.format
        arguments = json.dumps({"a": rng.choice([None, [1], {"b": {}}, self.placeholder])})
        calls = [(name, rng.choice([arguments, "{}"])) for name in self.tools if rng.random() < 0.5]
        thought = f"{format.reasoning.opener}hm{format.reasoning.closer}" if format.reasoning else ""
        text = (
            rng.choice(["", thought]) + rng.choice(["Well.", *ODD_TEXTS]) + (format.calls.write(calls) if calls else "")
        )
        parser = ReplyParser(ReplySpec(format, ReplyStart.UNDECIDED, self.tools), separate_reasoning=rng.random() < 0.8)
        is_cut = rng.random() < 0.2
        pieces = (
            parser.feed(text[: rng.randint(0, len(text))], is_last=True) if is_cut else parser.feed(text, **COMPLETE)
        )
        made = zip(texts_of(pieces, "call"), texts_of(pieces, "arguments"), strict=True)
        return {
            "role": "assistant",
            "content": "".join(texts_of(pieces, "content")) or None,
            "reasoning_content": "".join(texts_of(pieces, "reasoning")) or None,
            "tool_calls": [{"id": f"call_{next(self.ids)}", "function": {"name": n, "arguments": a}} for n, a in made],
        }

    def make_turn(self):
        role = self.rng.choices(["user", "assistant", "system", "developer", "tool"], [8, 8, 2, 1, 1])[0]
        if role != "assistant":  # a result without its call is what compaction can leave
            message = {"role": role, "content": self.make_content(may_see=role in ("user", "tool"))}
            return [message | ({"tool_call_id": "call_gone"} if role == "tool" else {})]
        reply = self.make_reply()
        answered = [call for call in reply["tool_calls"] if self.rng.random() < 0.9]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": self.make_content()} for call in answered]
        return [reply, *self.rng.sample(results, len(results))]


def test_any_conversation(template):
    placeholder = next(iter(re.findall(PLACEHOLDERS, template.source)), "<image>")
    markers = {"image": MediaPlaceholder(placeholder, 0, "", "", placeholder, 0, 0)}
    for rng in rounds(60):
        tools = [make_tool(rng, name) for name in ("get_sky", "get_time")[: rng.randrange(3)]]
        client = Client(rng, template, tools, placeholder)
        messages = [message for _ in range(rng.randint(1, 6)) for message in client.make_turn()]
        parts = template.open_parts(markers) if client.num_pictures or rng.random() < 0.5 else None
        continues = rng.random() < 0.3 and not messages[-1].get("tool_calls")
        prompt = template.render(
            msgspec.convert(messages, Messages), tools or None, continue_final_message=continues, parts=parts
        )
        assert [mark for mark in client.marks if mark not in prompt] == [], (messages, prompt)
        assert [tool for tool in client.tools if tool not in prompt] == [], (messages, prompt)
        if client.num_pictures:
            assert prompt.count(placeholder) == len(parts.files) == client.num_pictures, (messages, prompt)


def test_a_rejected_history_is_rewritten_no_more_than_it_must_be(tiny_llama):
    template = ChatRenderer(AutoTokenizer.from_pretrained(tiny_llama), TemplateSource(TEMPLATES["demanding"]))
    asking = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}
    result, users = (
        {"role": "tool", "tool_call_id": "1", "content": "R"},
        [{"role": "user", "content": c} for c in "AB"],
    )
    for messages, expected in [
        (users, "(user)A\n\nB</s>"),
        ([users[0], asking, result, users[1]], "(tool)R\n\nThe user adds: B</s>"),
        (
            [{"role": "system", "content": "S"}, asking, result],
            "(system)S</s>(user)Continue.</s>(assistant)<tool_call>",
        ),
    ]:
        assert expected in template.render(msgspec.convert(messages, Messages))
