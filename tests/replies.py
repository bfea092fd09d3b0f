"""Sample replies in every format, and parsing one in every way that it can be cut up."""

import json

from radixlm.text.parsers import ReplyParser, ReplySpec, ReplyStart, Tool, choose_format, joined, texts_of

TYPES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = {"get": Tool("get"), "get_sky": Tool("get_sky", parameters={"properties": TYPES})}
CITY = 'Zü "<b>" \\ {1}'
CALLS = [("get_sky", {"city": CITY, "days": 7}), ("get", {})]
JSON = r'{"city": "Zü \"<b>\" \\ {1}", "days": 7}'
COMPLETE = {"is_last": True, "is_complete": True}

# The two calls as each family writes them. ¦ stands for a full-width bar.
SAMPLES = [
    (
        "qwen25",
        f'<tool_call>\n{{"name": "get_sky", "arguments": {JSON}}}\n</tool_call>\n'
        '<tool_call>{"arguments":"{}","name":"get"}</tool_call>',
    ),
    ("llama3", f'<|python_tag|>{{"name": "get_sky", "parameters": {JSON}}}; {{"type": "function", "name": "get"}}'),
    (
        "mistral",
        f'[TOOL_CALLS][{{"name": "get_sky", "arguments": {JSON}, "id": "a"}}, {{"name": "get", "arguments": {{}}}}]',
    ),
    ("mistral [ARGS]", f"[TOOL_CALLS]get_sky[ARGS]{JSON}[TOOL_CALLS]get[ARGS]{{}}"),
    ("granite", f'<|tool_call|>[{{"arguments": {JSON}, "name": "get_sky"}},{{"name": "get", "arguments": {{}}}}]'),
    (
        "deepseekv3",
        f"<¦tool▁calls▁begin¦><¦tool▁call▁begin¦>function<¦tool▁sep¦>get_sky\n```json\n{JSON}\n```<¦tool▁call▁end¦>\n"
        "<¦tool▁call▁begin¦>function<¦tool▁sep¦>get\n```json\n{}\n```<¦tool▁call▁end¦><¦tool▁calls▁end¦>",
    ),
    (
        "deepseekv31",
        f"<¦tool▁calls▁begin¦><¦tool▁call▁begin¦>get_sky<¦tool▁sep¦>{JSON}<¦tool▁call▁end¦>"
        "<¦tool▁call▁begin¦>get<¦tool▁sep¦>{}<¦tool▁call▁end¦><¦tool▁calls▁end¦>",
    ),
    *(
        (
            name,
            f'<¦DSML¦{block}>\n<¦DSML¦invoke name="get_sky">\n'
            f'<¦DSML¦parameter name="city" string="true">{CITY}</¦DSML¦parameter>\n'
            '<¦DSML¦parameter name="days" string="false">7</¦DSML¦parameter>\n</¦DSML¦invoke>\n'
            f'<¦DSML¦invoke name="get">\n\n</¦DSML¦invoke>\n</¦DSML¦{block}>',
        )
        for name, block in [("deepseekv32", "function_calls"), ("deepseekv4", "tool_calls")]
    ),
    (
        "kimi_k2",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.get_sky:0<|tool_call_argument_begin|>{JSON}"
        "<|tool_call_end|> <|tool_call_begin|> functions.get:12 <|tool_call_argument_begin|> {}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    (
        "qwen3_coder",
        f"<tool_call>\n<function=get_sky>\n<parameter=city>\n{CITY}\n</parameter>\n<parameter=days>\n7\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=get>\n</function>\n</tool_call>",
    ),
    (
        "glm45",
        f"<tool_call>get_sky\n<arg_key>city</arg_key>\n<arg_value>{CITY}</arg_value>\n<arg_key>days</arg_key>"
        "<arg_value>7</arg_value>\n</tool_call><tool_call>get</tool_call>",
    ),
    (
        "step3",
        '<¦tool_calls_begin¦><¦tool_call_begin¦>function<¦tool_sep¦><steptml:invoke name="get_sky">'
        f'<steptml:parameter name="city">{CITY}</steptml:parameter>\n'
        '<steptml:parameter name="days">7</steptml:parameter></steptml:invoke><¦tool_call_end¦>'
        '<¦tool_call_begin¦>function<¦tool_sep¦><steptml:invoke name="get"></steptml:invoke><¦tool_call_end¦>'
        "<¦tool_calls_end¦>",
    ),
    (
        "gemma4",
        f'<|tool_call>call:get_sky{{city:<|"|>{CITY}<|"|>,days:7}}<tool_call|><|tool_call>call:get{{}}<tool_call|>',
    ),
    ("pythonic", f"<|python_start|>[get_sky(city={CITY!r}, days=7), get()]<|python_end|>"),
    (
        "minimax-m2",
        f'<minimax:tool_call>\n<invoke name="get_sky">\n<parameter name="city">{CITY}</parameter>\n'
        '<parameter name="days">7</parameter>\n</invoke>\n<invoke name="get">\n</invoke>\n</minimax:tool_call>',
    ),
    (
        "minimax-m3",
        f'§<tool_call>\n§<invoke name="get_sky">§<city>{CITY}§</city>§<days>7§</days>§</invoke>\n'
        '§<invoke name="get">§</invoke>\n§</tool_call>'.replace("§", "]<]minimax[>["),
    ),
]
SAMPLES = [(name, text.replace("¦", "\uff5c")) for name, text in SAMPLES]


def outline(calls="qwen25", reasoning="qwen3", start=ReplyStart.UNDECIDED, tools=TOOLS, **fields):
    name, _, template = calls.partition(" ")
    return ReplySpec(choose_format(template, name, reasoning), start, tools, **fields)


def parse(outline, text, *options, **named):
    """The pieces of a reply, which must be the same whole, cut anywhere, and a few characters at a time."""
    cuts = [[text[:at], text[at:]] for at in range(len(text) + 1)]
    cuts += [[text[at : at + size] for at in range(0, len(text), size)] for size in (1, 2, 3)]
    whole = ReplyParser(outline, *options, **named).feed(text, **COMPLETE)
    for chunks in cuts:
        parser = ReplyParser(outline, *options, **named)
        pieces = [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.feed("", **COMPLETE)
        assert joined(pieces) == whole, chunks
    return whole


def summary(pieces):
    """Reasoning, content, and the calls as (name, arguments)."""
    calls = list(zip(texts_of(pieces, "call"), map(json.loads, texts_of(pieces, "arguments")), strict=True))
    return "".join(texts_of(pieces, "reasoning")), "".join(texts_of(pieces, "content")), calls
