"""Rewrites a Lark grammar so that it matches the same texts as they are spelled inside a JSON string.

A custom tool's grammar describes its raw input, but the model writes that input as a JSON argument, with `\\n` for a
line break. llguidance's lexer is greedy and never steps back: in `/.*/ "\\n"` the first terminal would take the
backslash for the start of one of its own escapes. So a grammar without recursion or `%ignore` becomes a single
terminal, which is matched exactly. Any other keeps its terminals.
"""

import json
import re
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter

import regex  # unlike `re`, it reads Rust's character classes, such as `\p{L}` and `[[:alpha:]]`

ESCAPED = '"\\' + "".join(map(chr, range(32)))  # the characters that JSON escapes
# The terminals of Lark's `common` that may hold such a character. The others need no change.
COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
    "C_COMMENT": r"\/\*[^*]*\*+([^*\/][^*]*\*+)*\/",
}
NAME = r"[A-Za-z_](?:\w|-(?!>))*+"
STRING = r'"(?:\\.|[^"\\])*+"'
LARK_TOKEN = re.compile(
    rf"""(?P<skipped>(?:\#|//).*|->[ \t]*{NAME})
    |%import[ \t]+common(?:\.(?P<imported>\w+)(?:[ \t]*->[ \t]*(?P<alias>\w+))?|[ \t]*\((?P<several>[\w, \t]*)\))
    |^[ \t]*+[!?]*+(?P<defined>{NAME})(?:\.-?\d+)?[ \t]*+:
    |(?P<low>{STRING})(?:[ \t]*\.\.[ \t]*(?P<high>{STRING})|(?P<any_case>i\b))?
    |/(?P<pattern>(?:\\.|[^/\\])++)/(?P<flags>[imsu]*+)(?!\w)
    |(?P<ignore>%ignore(?:[ \t]+(?P<space>WS|WS_INLINE)[ \t]*$)?)|(?P<name>{NAME})
    |(?P<sign>[\s|()\[\]*+?]|~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?|\{{[\d, ]+\}})
    |(?P<other>.)""",
    re.VERBOSE | re.MULTILINE,
)
REGEX_TOKEN = regex.compile(
    r"""(?P<group>\((?:\?(?:P?<\w+>|(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?[:)]))?)|(?P<end>\))
    |[|*+?^$]|\{[\d, ]+\}|\\[AzbB]
    |(?P<atom>(?P<class>\[\^?+\]?+(?:\\.|(?&class)|[^\]\[\\])*+\])
    |\\[pPxuU]\{[^{}]*\}|\\[pP].|\\x..|\\u.{4}|\\U.{8}|\\.|[^\[])|(?P<unclosed>\[)""",
    regex.VERBOSE | regex.DOTALL,
)


def escape_grammar(lark: str) -> str:
    """A `ValueError` says what the grammar does that cannot be rewritten."""
    tokens: list[re.Match[str]] = []
    uses: dict[str, set[str]] = {}
    used: set[str] = set()
    for token in LARK_TOKEN.finditer(lark):
        tokens.append(token)
        if token["other"]:
            rest = lark[token.start() :][:30]
            raise ValueError(f"may hold only rules, strings, regexes, %import common and %ignore; not {rest!r}")
        if token["defined"]:
            used = uses.setdefault(token["defined"], set())
        elif token["name"]:
            used.add(token["name"])
    if "start" not in uses:
        raise ValueError("needs a rule named start")
    is_regular = not any(token["ignore"] for token in tokens) and not _has_cycle(uses)
    rules = [name for name in uses if name.lstrip("_")[:1].islower()] if is_regular else []
    names = {name: name for name in uses}
    names |= {name: f"RULE__{number}" for number, name in enumerate(rules)}  # in upper case, a rule is a terminal
    start = f"\nstart: {names['start']}" if is_regular else ""
    return "".join(_rewrite(token, names) for token in tokens) + start


def _has_cycle(uses: dict[str, set[str]]) -> bool:
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return False


def _rewrite(token: re.Match[str], names: dict[str, str]) -> str:
    if name := token["defined"] or token["name"]:
        return names.get(name, name) + (":" if token["defined"] else "")
    if token["imported"] or token["several"]:
        imported = re.findall(r"\w+", token["imported"] or token["several"])
        return "\n".join(_import(name, token["alias"] or name) for name in imported)
    if token["space"] and token["space"] not in names:  # one character at a time, so that a quote can follow a space
        return f"%ignore {_escape_regex(COMMON[token['space']].removesuffix('+'))}"
    if token["pattern"]:
        return _escape_regex(f"(?{token['flags']}){token['pattern']}" if token["flags"] else token["pattern"])
    if token["high"]:
        return _escape_regex(f"[{_as_regex(token['low'])}-{_as_regex(token['high'])}]")
    if token["any_case"]:
        return _escape_regex(f"(?i){_as_regex(token['low'])}")
    if token["low"]:
        return json.dumps(_spell(_read_string(token["low"])), ensure_ascii=False)
    return "" if token["skipped"] else token[0]


def _import(name: str, alias: str) -> str:
    return f"{alias}: {_escape_regex(COMMON[name])}" if name in COMMON else f"%import common.{name} -> {alias}"


def _read_string(literal: str) -> str:
    try:
        return str(json.loads(literal))
    except ValueError:
        raise ValueError(f"has the string {literal[:30]}, which is not written as in JSON") from None


def _as_regex(literal: str) -> str:
    return "".join(rf"\U{ord(character):08x}" for character in _read_string(literal))


def _spell(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _escape_regex(pattern: str) -> str:
    """Each atom, which matches one character, now matches that character's spelling."""
    pieces, dot_all = [], [False]  # whether `.` matches a line break, in each open group
    for token in REGEX_TOKEN.finditer(pattern):
        on, off = token["on"] or "", token["off"] or ""
        if token["unclosed"] or "x" in on or (token["end"] and len(dot_all) == 1):
            raise ValueError(f"has the regex {pattern[:30]!r}, with unbalanced brackets or the flag x")
        if token["group"]:
            dot_all.append("s" in on or (dot_all[-1] and "s" not in off))
        if token["end"] or (token["group"] or "").endswith(")"):  # which sets the flags of the enclosing group
            del dot_all[-1 if token["end"] else -2]
        pieces.append(_escape_atom(token["atom"], dot_all[-1]) if token["atom"] else token[0])
    return f"/{''.join(pieces)}/"


@lru_cache(1024)
def _escape_atom(atom: str, dot_all: bool) -> str:
    known = re.sub(r"\\[xuU]\{(\w+)\}|\\.", lambda code: rf"\U{code[1]:0>8}" if code[1] else code[0], atom)
    try:
        matched = regex.findall(known, ESCAPED, regex.V1 | (regex.DOTALL if dot_all else 0))
    except regex.error as error:
        raise ValueError(f"has {atom[:30]!r} in a regex ({error})") from None
    if not matched:
        return atom
    plain = r"[^\x22\x5c\x00-\x1f]" if atom == "." else rf"[{atom}&&[^\x22\x5c\x00-\x1f]]"
    escapes = "|".join(_spell(character)[1:].replace("\\", r"\\") for character in matched)
    return rf"(?:{plain}|\\(?-i:{escapes}))"
