"""The structure inside a model's reply: reasoning, content and tool calls, in each model family's notation.

One description of a notation (`formats`) serves to read a reply (`parser`) and to constrain one (`grammar`).
"""

from radixlm.text.parsers.formats import ReplyFormat, choose_format
from radixlm.text.parsers.grammar import reply_grammar
from radixlm.text.parsers.parser import ReplyParser, Segment, joined, texts_of
from radixlm.text.parsers.spec import ReplySpec, ReplyStart, Tool

__all__ = [
    "ReplyFormat",
    "ReplyParser",
    "ReplySpec",
    "ReplyStart",
    "Segment",
    "Tool",
    "choose_format",
    "joined",
    "reply_grammar",
    "texts_of",
]
