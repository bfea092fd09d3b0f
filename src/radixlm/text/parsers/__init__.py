"""The tool-call and reasoning parsers.

`formats` describes how each model family writes calls and reasoning. From that one description, `parser` splits a reply
as it streams, and `grammar` writes the grammar that forces a valid call.
"""

from radixlm.text.parsers.formats import ReplyFormat, choose_format
from radixlm.text.parsers.grammar import reply_grammar
from radixlm.text.parsers.parser import ReplyParser
from radixlm.text.parsers.segments import Segment, joined, texts_of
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
