"""Small chat templates, each with some of the habits of real ones, and those in the folder RADIXLM_CHAT_TEMPLATES."""

import os
from pathlib import Path

from radixlm.text.named_templates import NAMED


def each_message(body, before="{{ tools | tojson }}", generation="(assistant)"):
    shown = "{% for m in messages %}({{ m.role }})" + body + "</s>{% endfor %}"
    return before + shown + "{% if add_generation_prompt %}" + generation + "{% endif %}"


TEMPLATES = {
    **{name: NAMED[name].source for name in ("chatml", "llama-2", "vicuna_v1.1")},
    "alternating": each_message(
        "{{ m.content if m.role == ['user', 'assistant'][loop.index0 % 2] else raise_exception('alternate') }}", ""
    ),
    "tagged": each_message(
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}"
        "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>{% endfor %}",
        generation="(assistant){{ '<think>' if enable_thinking }}",
    ),
    "parts": each_message(
        "{% for p in ([{'text': m.content}] if m.content is string else m.content) %}"
        "{{ '[THINK]' + p.thinking + '[/THINK]' if p.thinking else p.text }}{% endfor %}"
        "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name + '[ARGS]' + c.function.arguments }}{% endfor %}"
    ),
    "one-call": each_message(
        "{% if m.tool_calls %}{{ raise_exception('not both') if m.content and m.thinking }}"
        "{{ '<|channel|>analysis<|message|>' + m.thinking + '<|end|>' if m.thinking }}"
        "{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}<|message|>{{ f.arguments | tojson }}"
        "{% else %}{{ m.content }}{% endif %}",
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}",
    ),
    "numbered": each_message(
        "{{ m.content }}{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}"
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>"
        "{% endfor %}<|tool_calls_section_end|>{% endif %}"
    ),
    # It has the demands of Mistral's, Qwen3.5's and gpt-oss's templates at once.
    "demanding": each_message(
        "{% if m.role == 'user' or m.role == 'assistant' and not m.tool_calls %}{% set ns.is_user = not ns.is_user %}"
        "{{ raise_exception('alternate') if ns.is_user != (m.role == 'user') }}{% endif %}"
        "{{ raise_exception('late') if m.role == 'system' and not loop.first }}"
        "{{ raise_exception('empty') if m.role == 'assistant' and not m.content and not m.tool_calls }}"
        "{{ raise_exception('marker') if m.role == 'assistant' and '<tool_response>' in m.content }}"
        "{{ raise_exception('no call') if m.role == 'tool' and not ns.has_call }}"
        "{% set ns.has_call = m.tool_calls or m.role == 'tool' %}"
        "{% if m.content is string or m.role != 'user' %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ '[IMG]' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
        "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}",
        "{% set ns = namespace(is_user=false, has_call=false) %}"
        "{{ raise_exception('no user') if not messages | selectattr('role', 'eq', 'user') | list }}"
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
        "{% for p in ((t.function.parameters or {}).properties or {}).values() %}{{ ': ' + p.type }}"
        "{% endfor %}{% endfor %}",
    ),
}
if folder := os.environ.get("RADIXLM_CHAT_TEMPLATES"):
    TEMPLATES |= {path.name: path.read_text() for path in sorted(Path(folder).glob("*.jinja"))}
