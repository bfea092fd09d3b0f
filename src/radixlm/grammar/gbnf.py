"""Converts GBNF to Lark with llguidance's converter, and corrects the cases where that changes the meaning.

The converter drops the leading zeros of `\\u00e9`, makes `.` exclude newlines, and lets rule names collide. It also
splits the root into greedy lexemes, so that `[a-z]+` in one rule leaves nothing for an `"ing"` after it.
"""

import re

from llguidance.gbnf_to_lark import ASTNode, GrammarParser, LiteralNode, RegexNode, RuleNode, RuleRefNode, resolve

LARK_SIGN = re.compile(r"^[ \t]*(%llguidance\b|start\s*:(?!:=))", re.MULTILINE)
ESCAPE = re.compile(r"\\(?:u([0-9A-Fa-f]{4})|U(000[0-9A-Fa-f]{5}|0010[0-9A-Fa-f]{4})|([]\[^-])|.)")


def to_lark(text: str) -> str:
    """A grammar that is in Lark already stays as it is."""
    text = text.removeprefix("\ufeff")
    if LARK_SIGN.search(text):
        return text
    given = GrammarParser().parse(ESCAPE.sub(_respell, text))
    names = {name: f"rule_{number}" for number, name in enumerate(given)}
    rules = {names[name]: RuleNode(names[name], rule.alternatives, "") for name, rule in given.items()}
    # Wrapped in a new root rule, a grammar without recursion becomes one lexeme, which is matched exactly.
    rules["root"] = RuleNode("root", RuleRefNode("root"), "")
    nodes: list[ASTNode] = list(rules.values())
    while nodes:
        _correct(node := nodes.pop(), names)
        nodes += node.children()
    resolve(rules)
    return "\n".join(["%llguidance {}", *map(str, rules.values()), ""])


def _correct(node: ASTNode, names: dict[str, str]) -> None:
    if isinstance(node, RuleRefNode):
        if node.name not in names:
            raise ValueError(f"there is no rule {node.name!r}")
        node.name = names[node.name]
    elif isinstance(node, LiteralNode):
        node.value = re.sub(r"[\x00-\x1f\x7f]", lambda control: _spell(ord(control[0])), node.value)
    elif isinstance(node, RegexNode):  # in Rust's classes, these are operators when doubled
        node.rx = "(?s:.)" if node.rx == "." else re.sub(r"[&~]|(?<=-)-", lambda sign: _spell(ord(sign[0])), node.rx)


def _respell(escape: re.Match[str]) -> str:
    short, long, sign = escape.groups()
    return _spell(ord(sign) if sign else int(short or long, 16)) if escape.lastindex else escape[0]


def _spell(code: int) -> str:
    """A spelling of a character that means the same in a string literal and in a character class."""
    return rf"\x{code:02x}" if code < 0x100 else chr(code)
