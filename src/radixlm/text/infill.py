"""Fill-in-the-middle: the prompts with which code models write the text between a prefix and a suffix."""

from collections.abc import Callable
from typing import NamedTuple

# Each is recognised by having all its markers as tokens.
FORMATS = (
    ("<|fim_prefix|>", "{prefix}", "<|fim_suffix|>", "{suffix}", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "{prefix}", "<fim_suffix>", "{suffix}", "<fim_middle>"),  # StarCoder, Granite 3, Stable Code
    ("<fim-prefix>", "{prefix}", "<fim-suffix>", "{suffix}", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "{prefix}", "<｜fim▁hole｜>", "{suffix}", "<｜fim▁end｜>"),  # noqa: RUF001 (DeepSeek)
    ("<|code_prefix|>", "{prefix}", "<|code_suffix|>", "{suffix}", "<|code_middle|>"),  # GLM
    ("[SUFFIX]", "{suffix}", "[PREFIX]", "{prefix}"),  # Codestral
)
# Besides a marker, these end the middle. A chat model's own EOS token is often another.
ENDINGS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>", "<|repo_name|>")


class InfillFormat(NamedTuple):
    template: str
    stop_token_ids: tuple[int, ...]

    def render(self, prefix: str, suffix: str) -> str:
        return self.template.format(prefix=prefix, suffix=suffix)


def find_infill_format(find_token: Callable[[str], int | None]) -> InfillFormat | None:
    for parts in FORMATS:
        markers = [find_token(part) for part in parts if not part.startswith("{")]
        if None not in markers:
            stops = [token for token in (*markers, *map(find_token, ENDINGS)) if token is not None]
            return InfillFormat("".join(parts), tuple(stops))
    return None
