"""A tiny random model whose template reasons and calls tools, and the means to steer it."""

import json
import re
from typing import Literal

import pydantic
from tiny import make_checkpoint
from transformers import AutoTokenizer

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "<think>{{ '</think>' if enable_thinking is false }}{% endif %}"
)
LETTER_A, BRACE, EOS, THINK, END_THINK, CALL, END_CALL = 64, 90, *range(257, 262)
QUESTION = [{"role": "user", "content": "Hi"}]


class Sky(pydantic.BaseModel, extra="forbid"):
    city: Literal["Bern", "Zürich"]
    is_clear: bool


SCHEMA = Sky.model_json_schema()


def make_thinker(folder):
    make_checkpoint(folder, vocab_size=262, max_position_embeddings=32768)
    tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=TEMPLATE)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


def steered(*preferred):
    """Fields under which the model thinks a few letters a, and then takes the `preferred` tokens where it may."""
    bias = {LETTER_A: 70, END_THINK: 60} | dict.fromkeys(preferred, 40)
    return {"logit_bias": bias, "frequency_penalty": 2, "temperature": 0}


def scripted(text):
    """Fields under which the model writes exactly `text`."""
    tokens = {"<tool_call>": f"<[{CALL}]>", "</tool_call>": f"<[{END_CALL}]>"}
    parts = filter(None, re.split("(</?tool_call>)", text))
    return {"ebnf": "%llguidance {}\nstart: " + " ".join(tokens.get(part) or json.dumps(part) for part in parts)}


def call_text(arguments):
    return f'<tool_call>\n{{"name": "get_sky", "arguments": {arguments}}}\n</tool_call>'
