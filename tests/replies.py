"""Parses replies in every way that they can be cut up."""

import json

from radixlm.text.replies import ReplyParser, joined, texts_of


def parse(outline, text, *options, **named):
    """The pieces of a reply, which must be the same whole, cut anywhere, and a few characters at a time."""
    cuts = [[text[:at], text[at:]] for at in range(len(text) + 1)]
    cuts += [[text[at : at + size] for at in range(0, len(text), size)] for size in (1, 2, 3)]
    whole = ReplyParser(outline, *options, **named).feed(text, is_last=True)
    for chunks in cuts:
        parser = ReplyParser(outline, *options, **named)
        pieces = [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.feed("", is_last=True)
        assert joined(pieces) == whole, chunks
    return whole


def summary(pieces):
    """Reasoning, content, and the calls as (name, arguments)."""
    calls = list(zip(texts_of(pieces, "call"), map(json.loads, texts_of(pieces, "arguments")), strict=True))
    return "".join(texts_of(pieces, "reasoning")), "".join(texts_of(pieces, "content")), calls
