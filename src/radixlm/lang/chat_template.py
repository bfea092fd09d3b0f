"""Chat templates that put a fixed prefix and suffix round each role, under SGLang's names.

A served model needs none of them, since it brings its own (`model_template`). They are for a model that has none, and
for programs that name one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from radixlm.lang.ir import MediaKind

__all__ = ["ChatTemplate", "ChatTemplateStyle", "get_chat_template", "register_chat_template"]

Message = dict[str, Any]  # {role, content}; content is a string, or a list of text, image and video parts


class ChatTemplateStyle(Enum):
    PLAIN = auto()
    LLAMA2 = auto()  # the system prompt lies inside the first user turn


@dataclass
class ChatTemplate:
    name: str
    default_system_prompt: str | None
    role_prefix_and_suffix: Mapping[str, tuple[str, str]]
    stop_str: Sequence[str] = ()
    image_token: str = "<image>"
    audio_token: str = "<audio>"
    style: ChatTemplateStyle = ChatTemplateStyle.PLAIN
    video_token: str | None = None  # if it differs from an image's

    def get_prefix_and_suffix(self, role: str, hist_messages: Sequence[Message]) -> tuple[str, str]:
        """What goes before and after the content of a message that follows `hist_messages`."""
        prefix, suffix = self.role_prefix_and_suffix.get(role, ("", ""))
        if self.style is ChatTemplateStyle.LLAMA2:
            if role == "system" and not hist_messages:
                prefix = self.role_prefix_and_suffix["user"][0] + prefix
            elif role == "user" and [each["role"] for each in hist_messages] == ["system"]:
                prefix = ""
        return prefix, suffix

    def get_prompt(self, messages: Sequence[Message]) -> str:
        """A whole conversation. A system message whose content is None stands for the default one."""
        shown: list[Message] = []
        prompt = ""
        for message in messages:
            content = self.default_system_prompt if message["content"] is None else message["content"]
            if content is not None:
                prompt += content.join(self.get_prefix_and_suffix(message["role"], shown))
                shown.append(message)
        return prompt

    def placeholder(self, kind: MediaKind) -> str:
        return (self.video_token if kind == "video" else None) or self.image_token

    @property
    def opening(self) -> str | None:
        """The special tokens before the first role's prefix. None leaves them to the tokenizer."""
        return None

    def reply_prompt(self, messages: Sequence[Message], begun: str, *, may_reason: bool) -> str | None:
        """The prompt for a reply that starts with `begun`, if prefixes and suffixes do not add up to it."""
        return None


chat_template_registry: dict[str, ChatTemplate] = {}


def register_chat_template(template: ChatTemplate) -> None:
    chat_template_registry[template.name] = template


def get_chat_template(name: str) -> ChatTemplate:
    if name not in chat_template_registry:
        known = ", ".join(sorted(chat_template_registry))
        raise KeyError(f"no chat template is named {name!r}; name none to use the model's own, or one of {known}")
    return chat_template_registry[name]


def _plain(name: str, system: str, user: str, assistant: str, *stops: str, **fields: Any) -> ChatTemplate:
    """Each role is given as its text round a `{}`."""
    roles = {"system": system, "user": user, "assistant": assistant}
    return ChatTemplate(name, None, {role: text.partition("{}")[::2] for role, text in roles.items()}, stops, **fields)


def _uniform(name: str, turn: str, *stops: str, **fields: Any) -> ChatTemplate:
    """The roles differ only in their names, which replace ROLE."""
    system, user, assistant = (turn.replace("ROLE", role) for role in ("system", "user", "assistant"))
    return _plain(name, system, user, assistant, *stops, **fields)


def _built_in() -> list[ChatTemplate]:
    chatml = _uniform("chatml", "<|im_start|>ROLE\n{}<|im_end|>\n", "<|im_end|>")
    qwen = replace(chatml, name="qwen", default_system_prompt="You are a helpful assistant.")
    llama_3 = _uniform("llama-3-instruct", "<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>", "<|eot_id|>")
    end = "<\uff5cend▁of▁sentence\uff5c>"
    deepseek = _plain("deepseek-v3", "{}", "<\uff5cUser\uff5c>{}", "<\uff5cAssistant\uff5c>{}" + end, end)
    instruction = "[INST] {} [/INST]", "{} </s><s>"
    minicpm = _plain("minicpmv", "{} ", "user:{} ", "assistant:{}</s>", "<|im_end|>", "<|endoftext|>")
    vicuna = _plain("vicuna_v1.1", "{} ", "USER:{} ", "ASSISTANT:{}</s>", image_token=" <image>\n")
    vicuna.video_token = " <video>\n"
    vicuna.default_system_prompt = (
        "A chat between a curious user and an artificial intelligence assistant. "
        "The assistant gives helpful, detailed, and polite answers to the user's questions."
    )
    vision = "<|vision_start|><|%s_pad|><|vision_end|>"
    command = "<|START_OF_TURN_TOKEN|><|%s_TOKEN|>{}<|END_OF_TURN_TOKEN|>"
    return [
        _plain("default", "SYSTEM:{}\n", "USER:{}\n", "ASSISTANT:{}\n"),
        _plain("claude", "{}", "\n\nHuman: {}", "\n\nAssistant:{}"),
        chatml,
        qwen,
        replace(qwen, name="qwen2-vl", image_token=vision % "image", video_token=vision % "video"),
        replace(qwen, name="chatml-llava", image_token="<image>\n", video_token="<video>\n"),
        _plain(
            "yi-1.5", "{}", "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", "{}<|im_end|>\n", "<|im_end|>"
        ),
        vicuna,
        _plain("llama-2-chat", "<<SYS>>\n{}\n<</SYS>>\n\n", *instruction, style=ChatTemplateStyle.LLAMA2),
        _plain("mistral", "[SYSTEM_PROMPT] {} [/SYSTEM_PROMPT]", *instruction, "</s>", image_token="[IMG]"),
        replace(llama_3, image_token="<|image|>"),
        replace(llama_3, name="llama-3-instruct-llava", image_token="<image>\n"),
        _uniform("llama-4", "<|header_start|>ROLE<|header_end|>\n\n{}<|eot|>", "<|eot|>", image_token="<|image|>"),
        _plain("gemma-it", "{}", "<start_of_turn>user\n{}<end_of_turn>\n", "<start_of_turn>model\n{}<end_of_turn>\n"),
        deepseek,
        replace(deepseek, name="janus-pro", image_token="<image_placeholder>\n"),
        *(replace(minicpm, name=name, image_token="(<image>./</image>)") for name in ("minicpmv", "minicpmo")),
        _plain("c4ai-command-r", command % "SYSTEM", command % "USER", command % "CHATBOT"),
        _uniform("granite-3-instruct", "<|start_of_role|>ROLE<|end_of_role|>{}<|end_of_text|>", "<|end_of_text|>"),
        _uniform("glm-4v", "<|ROLE|>\n{}\n", "<|user|>", "<|endoftext|>", "<|observation|>", image_token="<|image|>"),
    ]


chat_template_registry.update((template.name, template) for template in _built_in())
