"""The chat templates that `--chat-template` can name: a file, or the prompt format of a model that ships none."""

import json
from pathlib import Path
from typing import NamedTuple

from radixlm.errors import StartupError


class TemplateSource(NamedTuple):
    source: str  # Jinja
    stops: tuple[str, ...] = ()  # what ends a turn, which the model's own config may not list


def _with_system(default: str) -> str:
    return (
        "{% if messages[0].role != 'system' %}"
        f"{{% set messages = [dict(role='system', content={json.dumps(default)})] + messages %}}"
        "{% endif %}"
    )


_CHATML = TemplateSource(
    _with_system("You are a helpful assistant.")
    + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    ("<|im_end|>", "<|endoftext|>"),
)
_LLAMA_2 = TemplateSource(
    "{% for m in messages %}"
    "{% if m.role == 'assistant' %} {{ m.content }} {{ eos_token }}"
    "{% elif m.role == 'system' and loop.first %}{{ bos_token }}[INST] <<SYS>>\n{{ m.content }}\n<</SYS>>\n\n"
    "{% elif m.role == 'user' %}"
    "{% if not (loop.index0 == 1 and messages[0].role == 'system') %}{{ bos_token }}[INST] {% endif %}"
    "{{ m.content }} [/INST]"
    "{% endif %}{% endfor %}",
    ("[INST]", "[/INST]", "<<SYS>>", "<</SYS>>"),
)
# The default system prompts are those that the models were trained with.
_VICUNA = TemplateSource(
    _with_system(
        "A chat between a curious user and an artificial intelligence assistant. "
        "The assistant gives helpful, detailed, and polite answers to the user's questions."
    )
    + "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'assistant' %}ASSISTANT: {{ m.content }}{{ eos_token }}"
    "{% elif m.role == 'user' %}USER: {{ m.content }} {% elif loop.first %}{{ m.content }} {% endif %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_LLAMA_3_VISION = TemplateSource(
    _with_system(
        "You are a helpful language and vision assistant. You are able to understand the visual content that the user "
        "provides, and assist the user with a variety of tasks using natural language."
    )
    + "{{ bos_token }}{% for m in messages %}"
    "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
    ("<|eot_id|>", "<|end_of_text|>"),
)
_YI_VL = TemplateSource(
    _with_system(
        "This is a chat between an inquisitive human and an AI assistant. Assume the role of the AI assistant. Read "
        "all the images carefully, and respond to the human's questions with informative, helpful, detailed and "
        "polite answers. 这是一个好奇的人类和一个人工智能助手之间的对话。假设你扮演这个AI助手的角色。"
        "仔细阅读所有的图像，并对人类的问题做出信息丰富、有帮助、详细的和礼貌的回答。"  # noqa: RUF001
    )
    + "{% for m in messages %}"
    "{% if m.role == 'assistant' %}### Assistant: {{ m.content }}\n"
    "{% elif m.role == 'user' %}### Human: {{ m.content }}\n{% elif loop.first %}{{ m.content }}\n\n{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}### Assistant:{% endif %}",
    ("###",),
)
NAMED = {
    **dict.fromkeys(("chatml", "chatml-llava", "qwen2-vl"), _CHATML),
    **dict.fromkeys(("llama_3_vision", "llava_llama_3"), _LLAMA_3_VISION),
    "llama-2": _LLAMA_2,
    "vicuna_v1.1": _VICUNA,
    "yi-vl": _YI_VL,
}


def read_template(name: str) -> TemplateSource:
    if name in NAMED:
        return NAMED[name]
    try:
        text = Path(name).expanduser().read_text(encoding="utf-8-sig")
        source = json.loads(text)["chat_template"] if name.lower().endswith(".json") else text
        if not isinstance(source, str) or not source.strip():
            raise ValueError("expected the text of one template")
        return TemplateSource(source)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StartupError(
            f"--chat-template takes a Jinja file, a JSON file with a chat_template key, or one of {', '.join(NAMED)}; "
            f"{name!r} is none of these ({type(error).__name__}: {error})"
        ) from error
