"""Roles against transformers' rendering of the same template.

RADIXLM_CHAT_TEMPLATES may name a folder of further `.jinja` files to put through the same.
"""

import os
from pathlib import Path

import pytest
import thinking
from scripted import Scripted
from tiny import CHATML

import radixlm as sgl
from radixlm.lang.chat_template import ChatTemplate, get_chat_template, register_chat_template
from radixlm.lang.model_template import ModelTemplate
from radixlm.text.named_templates import NAMED

pytestmark = pytest.mark.filterwarnings("ignore:a program stopped")

REPLY = "{% if add_generation_prompt %}(assistant){% endif %}"
TEMPLATES = {
    **{name: NAMED[name].source for name in ("chatml", "llama-2", "vicuna_v1.1", "llama_3_vision")},
    "thinking": thinking.TEMPLATE,
    "ending": "{% for m in messages %}<|{{ m.role }}|>{% generation %}{{ m.content }}{% endgeneration %}"
    "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}",
    "late-system": "{% for m in messages if m.role != 'system' %}({{ m.role }})"
    "{{ messages[0].content ~ ' ' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
    "{{ m.content }}{% endfor %}" + REPLY,
}
if folder := os.environ.get("RADIXLM_CHAT_TEMPLATES"):
    TEMPLATES |= {path.name: path.read_text() for path in sorted(Path(folder).glob("*.jinja"))}
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def served(source, answer="A", **info):
    backend = Scripted(lambda prompt: answer)
    backend.chat_template = ModelTemplate(source, TOKENS | info)
    return backend


def messages(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


@pytest.mark.parametrize("system", [[], [("system", "Be brief.")]])
@pytest.mark.parametrize("name", TEMPLATES)
def test_every_reply_is_prompted_as_transformers_would(name, system, tokenizer):
    turns = [*system, ("user", " Q1 "), ("assistant", "Shot"), ("user", "Q2"), ("assistant", "Reply"), ("user", "Q3")]

    @sgl.function
    def program(s):
        for role, content in turns:
            s += getattr(sgl, role)(sgl.gen() if content == "Reply" else content)
        s += sgl.assistant("Begun" + sgl.gen())

    def render(pairs, **options):
        options |= {"chat_template": TEMPLATES[name], "tokenize": False, **TOKENS}
        return tokenizer.apply_chat_template(messages(*pairs), **options)

    backend = served(TEMPLATES[name], "Reply")
    text = program.run(backend=backend).text()
    begun = render([*turns, ("assistant", "Begun")], continue_final_message=True)
    assert backend.prompts == [render(turns[:-2], add_generation_prompt=True), begun]
    assert all(text.count(content) == 1 for _, content in turns if content != "Reply")


@pytest.mark.parametrize("name", ["chatml", "llama-2", "vicuna_v1.1", "llama_3_vision"])
def test_the_text_is_the_templates_rendering(name, tokenizer, run):
    state = run(sgl.system("S") + sgl.user("Q") + sgl.assistant("A") + sgl.user("R"), served(TEMPLATES[name]))
    assert state.text() == tokenizer.apply_chat_template(
        state.messages(), chat_template=TEMPLATES[name], tokenize=False, **TOKENS
    )


def test_only_a_free_reply_begins_with_reasoning(run):
    backend = served(thinking.TEMPLATE, "hm")
    state = run(sgl.user("Q") + sgl.assistant(sgl.separate_reasoning(sgl.gen("x"))), backend)
    assert (state["x"], state["x_reasoning_content"]) == ("", "hm")
    for first in sgl.gen(), sgl.gen(regex="a"), sgl.select(choices=["b"]):
        run(sgl.user("Q") + sgl.assistant(first + sgl.gen()), backend).sync()
    endings = [prompt.rpartition("assistant\n")[2] for prompt in backend.prompts[1:]]
    assert endings == ["<think>", "<think>hm", "", "hm", "", "b"]


def test_a_template_without_a_system_role_gets_it_in_the_first_question(run):
    strict = (
        "{% for m in messages %}{{ raise_exception('alternate') if m.role != ['user', 'assistant'][loop.index0 % 2] }}"
        "({{ m.role }}){{ m.content }};{% endfor %}" + REPLY
    )
    backend = served(strict)
    assert (
        run(sgl.system("S") + sgl.user("Q") + sgl.assistant(sgl.gen()), backend).text() == "(user)S\n\nQ;(assistant)A;"
    )
    assert backend.prompts == ["(user)S\n\nQ;(assistant)"]
    assert "alternate" in str(run(sgl.user("Q") + sgl.user("R"), backend).error())


def test_text_outside_the_roles_stays_in_the_prompt(run):
    backend = served(CHATML)
    run("Raw" + sgl.user("Q") + sgl.assistant(sgl.gen()), backend).sync()
    assert backend.prompts == ["Raw<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"]


@pytest.mark.parametrize("source", [CHATML, CHATML.replace("{{ m.content }}", "{{ '' + m.content }}")])
def test_a_template_with_no_place_for_images_gets_the_servers_placeholder(run, source):
    backend = served(source, placeholders={"image": "<image>\n"})
    run(sgl.user(sgl.image("data:image/png;base64,") + "Q") + sgl.assistant(sgl.gen()), backend).sync()
    assert backend.prompts == ["<|im_start|>user\n<image>\nQ<|im_end|>\n<|im_start|>assistant\n"]


def test_a_template_cannot_reach_python(run):
    state = run(sgl.user("Q"), served("{{ messages.__class__.__base__.__subclasses__() }}"))
    assert "unsafe" in str(state.error())


def test_named_templates(run):
    backend, chat = Scripted(), sgl.user("Q") + sgl.assistant(" A") + sgl.user("R")
    backend.chat_template = get_chat_template("llama-2-chat")
    state = run(sgl.system("S") + chat, backend)
    assert state.text() == "[INST] <<SYS>>\nS\n<</SYS>>\n\nQ [/INST] A </s><s>[INST] R [/INST]"
    assert state.messages() == messages(("system", "S"), ("user", "Q"), ("assistant", "A"), ("user", "R"))

    register_chat_template(ChatTemplate("mine", "Default", {"system": ("[", "]"), "user": ("(", ")")}))
    backend.chat_template = get_chat_template("mine")
    assert run(chat, backend).text() == "[Default](Q) A(R)"
    assert backend.chat_template.get_prompt(messages(("system", None), ("user", "Q"))) == "[Default](Q)"
    with pytest.raises(KeyError, match="chatml"):
        get_chat_template("unknown")
