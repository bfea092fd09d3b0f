"""Splits a reply into reasoning and answer, with the server's parsers. They load when a program first needs them."""


def check_format(model_type: str | None) -> None:
    from radixlm.text.parsers.formats import REASONING_FORMATS

    if model_type is not None and model_type not in REASONING_FORMATS:
        raise ValueError(f"model_type must be one of {', '.join(sorted(REASONING_FORMATS))}; got {model_type!r}")


def split(reply: str, prompt: str, template_source: str, model_type: str | None) -> tuple[str, str]:
    """The reasoning and the answer. The prompt may already have opened the reasoning."""
    from radixlm.text.parsers import ReplyParser, ReplySpec, ReplyStart, choose_format, texts_of

    format = choose_format("" if model_type else template_source, None, model_type)
    if format.reasoning is None:
        raise ValueError("the chat template shows no format of reasoning; give separate_reasoning a model_type")
    is_closed = not format.has_channels and format.reasoning.closer in reply
    start = ReplyStart.REASONING if is_closed else ReplyStart.after(prompt, format)
    segments = ReplyParser(ReplySpec(format, start)).feed(reply, is_last=True)
    return "".join(texts_of(segments, "reasoning")), "".join(texts_of(segments, "content"))
