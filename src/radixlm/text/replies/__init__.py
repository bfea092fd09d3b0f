"""The structure inside a model's reply: reasoning, content and tool calls, in each model family's notation.

One description of a notation (`formats`) serves to read a reply (`parser`) and to constrain one (`grammar`).
"""

from radixlm.text.replies.formats import Dialect, choose_dialect
from radixlm.text.replies.grammar import reply_grammar
from radixlm.text.replies.outline import Outline, Start, Tool
from radixlm.text.replies.parser import Piece, ReplyParser, joined, texts_of

__all__ = [
    "Dialect",
    "Outline",
    "Piece",
    "ReplyParser",
    "Start",
    "Tool",
    "choose_dialect",
    "joined",
    "reply_grammar",
    "texts_of",
]
