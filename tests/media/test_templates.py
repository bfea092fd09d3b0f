"""How a conversation's files reach a chat template."""

import msgspec
import pytest
from seeing import make_tokenizer
from tiny import CHATML

from radixlm.text.chat import ChatTemplate
from radixlm.text.messages import Conversation
from radixlm.text.templates import NAMED, Template
from radixlm.types import Marker

MARKERS = {kind: Marker(f"<{kind}>", 0, "(", ")", f"<{kind}>", 0, 0) for kind in ("image", "video")}
IMAGE, VIDEO = ({"type": f"{kind}_url", f"{kind}_url": {"url": "x"}} for kind in ("image", "video"))
# It takes strings and parts, and has no place for video or for a system prompt.
EITHER = (
    "{% for m in messages if m.role != 'system' %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '[picture]' if part.type == 'image' else part.text | trim }}{% endfor %}"
    "{% endif %};{% endfor %}"
)


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (Template(EITHER), "Be briefA[picture]B(<video>);"),
        (Template(CHATML), "user\nA (<image>)B(<video>)<|im_end|>\n<|im_start|>assistant\n"),
        (NAMED["yi-vl"], "Be brief\n\n### Human: A (<image>)B(<video>)\n### Assistant:"),
    ],
)
def test_the_server_writes_the_placeholders_that_a_template_does_not(template, expected):
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": [text("A "), IMAGE, text("B"), VIDEO]},
    ]
    prompt = ChatTemplate(make_tokenizer(), template).render(msgspec.convert(messages, Conversation), markers=MARKERS)
    assert prompt.endswith(expected)


def test_a_reply_is_continued_after_a_picture():
    messages = [{"role": "user", "content": [IMAGE]}, {"role": "assistant", "content": "It is"}]
    conversation, template = msgspec.convert(messages, Conversation), ChatTemplate(make_tokenizer())
    prompt = template.render(conversation, continue_final_message=True, markers=MARKERS)
    assert prompt == "<|im_start|>user\n<image><|im_end|>\n<|im_start|>assistant\nIt is"
