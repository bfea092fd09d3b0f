"""Splits a reply into reasoning and answer, with the server's parsers. They load when a program first needs them."""

from __future__ import annotations


def check_format(model_type: str | None) -> None:
    from radixlm.text.replies.formats import REASONING_FORMATS

    if model_type is not None and model_type not in REASONING_FORMATS:
        raise ValueError(f"model_type must be one of {', '.join(sorted(REASONING_FORMATS))}; got {model_type!r}")


def split(reply: str, prompt: str, template_source: str, model_type: str | None) -> tuple[str, str]:
    """The reasoning and the answer. The prompt may already have opened the reasoning."""
    from radixlm.text.replies import Outline, ReplyParser, Start, choose_dialect, texts_of

    dialect = choose_dialect("" if model_type else template_source, None, model_type)
    if dialect.reasoning is None:
        raise ValueError("the chat template shows no format of reasoning; give separate_reasoning a model_type")
    is_closed = not dialect.has_channels and dialect.reasoning.closer in reply
    start = Start.REASONING if is_closed else Start.after(prompt, dialect)
    pieces = ReplyParser(Outline(dialect, start)).feed(reply, is_last=True)
    return "".join(texts_of(pieces, "reasoning")), "".join(texts_of(pieces, "content"))
