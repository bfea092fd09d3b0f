"""A rewritten grammar accepts the JSON spelling of a text exactly if the text matches."""

import json
import random
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from radixlm.grammar.json_string import escape_grammar

BYTES = LLTokenizer("byte")
PATCH = r"""
start: "<" LF line+ ">" LF?  // a comment with "quotes"
?line: ("+" | "-") /(.*)/ LF -> line
%import common.LF
"""
# A grammar, a regex for the same language, and the pieces that texts are made of.
CASES = [
    (PATCH, r"<\n([+-].*\n)+>\n?", ["<\n", "<\n+", "+", "\n", "\n>", '"', "\\", "n", "\t", "é"]),
    (r"start: /[^a]\S(?s:.)./", r"[^a]\S(?s:.).", [*'a\n"\\ \x01']),
    (r"start: /(?s).\x22|\x{5c}+[\]\/]/", r'(?s)."|\\+[]/]', [*'a\n"\\]/']),
    (r'start: /.N/is | "a\t"i | "\u0009".."\"" "\\"', r'(?is).N|a\t|[\t-"]\\', [*'aAnN\n\t"\\']),
    (r"start: /\p{L}[[:punct:]]{1,2}/", r'[aé]["\\!]{1,2}', [*'aé"\\!\n']),
    (
        "start: INT (NL WORD)~1..2\n%import common (INT, WORD)\n%import common.NEWLINE -> NL",
        r"1+((\r?\n)+a+){1,2}",
        ["1", "\n", "\r\n", "\na", "a"],
    ),
    ('start: "\\"" start "\\n" | "a"', r'a|"a\n|""a\n\n', [*'"a\n']),
    ('start: "a" "\\""\n%import common.WS\n%ignore WS', r'a[ \n]*"', [*'a" \n']),
]


def accepts(grammar, spelled):
    matcher = LLMatcher(BYTES, f'start: "\\"" inner "\\""\ninner: %lark {{\n{grammar}\n}}', log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    tokens = list(spelled.encode())
    return matcher.validate_tokens(tokens) == len(tokens)


@pytest.mark.parametrize(("lark", "pattern", "pieces"), CASES)
def test_the_language_is_the_same(lark, pattern, pieces):
    rng, grammar = random.Random(0), escape_grammar(lark)
    texts = {"".join(rng.choices(pieces, k=rng.randint(1, 5))) for _ in range(20_000)}
    matching = sorted(text for text in texts if re.fullmatch(pattern, text))
    others = sorted(texts.difference(matching))
    assert len(matching) > 2
    for text in rng.sample(matching, min(len(matching), 40)):
        assert accepts(grammar, json.dumps(text, ensure_ascii=False)), text
    for text in rng.sample(others, 60):
        assert not accepts(grammar, json.dumps(text, ensure_ascii=False)), text


def test_only_valid_json_is_accepted():
    grammar = escape_grammar(r"start: /(?is).*/")
    assert accepts(grammar, r'"a\n\u0001"')
    assert not any(accepts(grammar, spelled) for spelled in ('"\n"', '"a"b"', r'"\N"', r'"\x"'))


@pytest.mark.parametrize(
    "lark",
    [
        "a: /a/",
        "start: <think>",
        "start: ~/a/",
        "start[lazy]: /a/",
        "start: /a)/",
        "start: /[a/",
        "start: /a/x",
        'start: "\\q"',
        "start: /a/\n}",
    ],
)
def test_what_cannot_be_rewritten_is_refused(lark):
    with pytest.raises(ValueError):
        escape_grammar(lark)
