import json

import msgspec
import pytest
from transformers import AutoTokenizer

from radixlm import RequestError, ServerArgs, StartupError
from radixlm.text.chat_renderer import ChatRenderer
from radixlm.text.messages import Messages
from radixlm.text.named_templates import TemplateSource, read_template
from radixlm.text.tokenizer import Tokenizer

JOINING = "{% for m in messages %}{{ '[' + m.role + ']' + m.content }}{% endfor %}"
CALL = {"id": "call_" + "0" * 24, "type": "function", "function": {"name": "f", "arguments": '{"city": "Zürich"}'}}
TOOL_LOOP = [
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "Rain", "tool_call_id": CALL["id"]},
]


@pytest.fixture(scope="module")
def render(tiny_llama):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)

    def render(template, messages, **options):
        return ChatRenderer(tokenizer, template and TemplateSource(template)).render(
            msgspec.convert(messages, Messages), **options
        )

    return render


def conversation(*roles):
    return [{"role": role, "content": str(i)} for i, role in enumerate(roles)]


def test_a_conversation_that_the_template_can_show_is_not_touched(render, tiny_llama):
    messages = conversation("system", "system", "user", "assistant", "system", "user")
    oracle = AutoTokenizer.from_pretrained(tiny_llama)
    assert render(None, messages) == oracle.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def test_parts_read_as_their_text(render):
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    assert render(JOINING, [{"role": "user", "content": parts}]) == "[user]Hi"


@pytest.mark.parametrize(
    "shown", ["c.function.arguments | tojson", "'' + c.function.arguments", "c.function.arguments"]
)
def test_arguments_appear_as_json_exactly_once(render, shown):
    template = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ " + shown + " }}{% endfor %}{% endfor %}"
    )
    assert render(template, TOOL_LOOP) == 'Weather?{"city": "Zürich"}Rain'


@pytest.mark.parametrize(
    ("shown", "arguments", "expected"),
    [
        ("a | items | list", '{"ci', "[('INVALID_JSON', '{\"ci')]"),
        ("a | items | list", "null", "[]"),
        ("a if a is string else a | tojson", '{"ci', '{"ci'),
    ],
)
def test_a_call_that_was_cut_short_can_be_sent_back(render, shown, arguments, expected):
    template = (
        "{% for m in messages %}{% for c in m.tool_calls %}{% set a = c.function.arguments %}"
        "{{ a | tojson if a is mapping and 'key' in a else (" + shown + ") }}{% endfor %}{% endfor %}"
    )
    asking = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    assert render(template, [TOOL_LOOP[0], asking]) == expected


def test_call_ids_shrink_for_a_template_that_insists(render):
    template = (
        "{% for m in messages[1:] %}{% set id = m.tool_call_id or m.tool_calls[0].id %}"
        "{{ id if id | length == 9 else raise_exception('nine') }} "
        "{{ m.content or m.tool_calls[0].function.arguments | tojson }};{% endfor %}"
    )
    asked, answered = (shown.split()[0] for shown in render(template, TOOL_LOOP).split(";")[:2])
    assert asked == answered


@pytest.mark.parametrize("reaction", ["", "{{ raise_exception('too late') }}"])
def test_later_system_messages_are_never_lost(render, reaction):
    template = (
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}" + reaction + "{% else %}"
        "[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
    )
    messages = conversation("system", "developer", "user", "assistant", "system", "user")
    assert render(template, messages) == "[system]0\n\n1[user]2[assistant]3[user]4\n\n5"


def test_the_final_message_can_be_continued(render):
    assert render(None, conversation("user", "assistant"), continue_final_message=True).endswith("assistant\n1")


def test_variables_reach_the_template_but_cannot_replace_it(render):
    assert render("{{ mood }}", conversation("user"), variables={"mood": "calm"}) == "calm"
    with pytest.raises(RequestError, match="chat_template_kwargs"):
        render(None, conversation("user"), variables={"chat_template": "mine"})


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_failing_template_is_a_request_error(render, template, message):
    with pytest.raises(RequestError, match=message):
        render(template, conversation("user"))


@pytest.mark.parametrize(
    ("name", "content"), [("t.jinja", JOINING), ("t.json", json.dumps({"chat_template": JOINING}))]
)
def test_a_template_file_replaces_the_models(tiny_llama, tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8-sig")
    tokenizer = Tokenizer(ServerArgs(model_path=tiny_llama, chat_template=tmp_path / name))
    assert tokenizer.chat.render(msgspec.convert(conversation("user"), Messages)) == "[user]0"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "chatml",
            "<|im_start|>system\n0<|im_end|>\n<|im_start|>user\n1<|im_end|>\n<|im_start|>assistant\n2<|im_end|>\n",
        ),
        ("llama-2", "[INST] <<SYS>>\n0\n<</SYS>>\n\n1 [/INST] 2 <|im_end|>[INST] 3 [/INST]"),
        ("vicuna_v1.1", "0 USER: 1 ASSISTANT: 2<|im_end|>USER: 3 ASSISTANT:"),
        ("llava_llama_3", "<|start_header_id|>system<|end_header_id|>\n\n0<|eot_id|><|start_header_id|>user"),
    ],
)
def test_a_template_by_name(tiny_llama, name, expected):
    chat = Tokenizer(ServerArgs(model_path=tiny_llama, chat_template=name)).chat
    messages = msgspec.convert(conversation("system", "user", "assistant", "user"), Messages)
    assert chat.render(messages).startswith(expected)
    assert ("helpful" in chat.render(messages[1:])) == (name != "llama-2")


def test_bad_files_fail_at_start_up(tiny_llama, tmp_path):
    (tmp_path / "t.jinja").write_text("{% for %}")
    (tmp_path / "config.json").write_bytes((tiny_llama / "config.json").read_bytes())
    with pytest.raises(StartupError, match="not valid Jinja"):
        Tokenizer(ServerArgs(model_path=tiny_llama, chat_template=tmp_path / "t.jinja"))
    with pytest.raises(StartupError, match="--chat-template takes"):
        Tokenizer(ServerArgs(model_path=tiny_llama, chat_template="vicuna_v9"))
    with pytest.raises(StartupError, match=r"--tool-call-parser: expected one of .*qwen25"):
        Tokenizer(ServerArgs(model_path=tiny_llama, tool_call_parser="other"))
    with pytest.raises(StartupError, match="--tokenizer-path"):
        Tokenizer(ServerArgs(model_path=tmp_path))


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "loop",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ n and f(n - 1) + f(n - 1) }}{% endmacro %}{{ f(50) }}",
    ],
)
def test_a_template_that_does_not_end_is_stopped(render, monkeypatch, loop):
    monkeypatch.setattr("radixlm.text.chat_renderer.MAX_RENDER_SECONDS", 0.5, raising=False)
    with pytest.raises(StartupError, match=r"did not finish.*--chat-template"):
        render(loop, conversation("user"))
    template = "{% if messages[0].content == 'loop' %}" + loop + "{% endif %}" + JOINING
    with pytest.raises(RequestError, match="did not finish"):
        render(template, [{"role": "user", "content": "loop"}])
    assert render(template, conversation("user")) == "[user]0"


@pytest.mark.parametrize("template", [None, "", [{"name": "default", "template": JOINING}]])
def test_a_json_file_must_hold_one_template(tmp_path, template):
    (tmp_path / "GOOD.JSON").write_text(json.dumps({"chat_template": JOINING}), encoding="utf-8-sig")
    (tmp_path / "bad.json").write_text(json.dumps({"chat_template": template}))
    assert read_template(str(tmp_path / "GOOD.JSON")).source == JOINING
    with pytest.raises(StartupError, match="one template"):
        read_template(str(tmp_path / "bad.json"))
