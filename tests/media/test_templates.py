"""How a conversation's files reach a chat template."""

import msgspec
import pytest
from seeing import make_tokenizer
from tiny import CHATML

from radixlm.text.chat_renderer import ChatRenderer
from radixlm.text.messages import Messages
from radixlm.text.named_templates import NAMED, TemplateSource
from radixlm.types import MediaPlaceholder

MARKERS = {kind: MediaPlaceholder(f"<{kind}>", 0, "(", ")", f"<{kind}>", 0, 0) for kind in ("image", "video")}
IMAGE, VIDEO = ({"type": f"{kind}_url", f"{kind}_url": {"url": "x"}} for kind in ("image", "video"))
# It takes strings and parts, and has no place for video or for a system prompt.
EITHER = (
    "{% for m in messages if m.role != 'system' %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '[picture]' if part.type == 'image' else part.text | trim }}{% endfor %}"
    "{% endif %};{% endfor %}"
)


def text(words):
    return {"type": "text", "text": words}


def render(source, messages, **options):
    template = ChatRenderer(make_tokenizer(), source)
    parts = template.open_parts(MARKERS)
    return template.render(msgspec.convert(messages, Messages), parts=parts, **options), parts.files


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TemplateSource(EITHER), "Be briefA[picture]B(<video>);"),
        (TemplateSource(CHATML), "user\nA (<image>)B(<video>)<|im_end|>\n<|im_start|>assistant\n"),
        (NAMED["yi-vl"], "Be brief\n\n### Human: A (<image>)B(<video>)\n### Assistant:"),
    ],
)
def test_the_server_writes_the_placeholders_that_a_template_does_not(template, expected):
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": [text("A "), IMAGE, text("B"), VIDEO]},
    ]
    assert render(template, messages)[0].endswith(expected)


def test_a_reply_is_continued_after_a_picture():
    messages = [{"role": "user", "content": [IMAGE]}, {"role": "assistant", "content": "It is"}]
    prompt, _ = render(None, messages, continue_final_message=True)
    assert prompt == "<|im_start|>user\n<image><|im_end|>\n<|im_start|>assistant\nIt is"


def test_files_follow_their_turns_when_those_are_reordered():
    one_call = (
        "{% for m in messages %}{{ m.content }}{{ m.tool_calls[0].function.arguments if m.tool_calls }}{% endfor %}"
    )
    calls = [{"id": name, "function": {"name": "look", "arguments": {"at": name}}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": [IMAGE | {"image_url": name}]} for name in "ba"]
    prompt, files = render(TemplateSource(one_call), [{"role": "assistant", "tool_calls": calls}, *results])
    assert prompt == '{"at": "a"}(<image>){"at": "b"}(<image>)'
    assert [file.image_url for file in files] == ["a", "b"]
