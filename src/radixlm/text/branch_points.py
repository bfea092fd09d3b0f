"""Finds the positions at which later prompts are likely to leave a chat's prompt, for snapshots of recurrent state.

It reads token ids, so it also works for clients that apply the template themselves. A wrong guess costs a snapshot.
"""

from __future__ import annotations

from array import array

from radixlm.text.tokenizer import Tokenizer

MAX_EMPTY_TOKENS = 2  # templates write this much whitespace into an empty block of reasoning


class BranchPoints:
    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.backend.get_added_tokens_decoder()
        (after_system,) = tokenizer.encode([tokenizer.chat.text_after_system], add_special_tokens=False)
        self._system_end = next((token for token in after_system if token in added), None)
        reasoning, find_id = tokenizer.chat.format.reasoning, tokenizer.backend.token_to_id
        self._opener: int | None = find_id(reasoning.opener) if reasoning else None
        self._closer: int | None = find_id(reasoning.closer) if reasoning else None

    def find(self, tokens: array[int]) -> tuple[int, ...]:
        """The end of the system prompt, which other chats share, and the first reasoning that the prompt still shows.

        Templates keep reasoning through a loop of tool calls, and drop it once the user writes again.
        """
        system_end = _find(tokens, self._system_end, 0)
        opener = _find(tokens, self._opener, system_end)
        while opener and self._closer in tokens[opener + 1 : opener + 2 + MAX_EMPTY_TOKENS]:
            opener = _find(tokens, self._opener, opener + 1)
        return tuple(filter(None, (system_end, opener)))


def _find(tokens: array[int], token: int | None, start: int) -> int:
    """Its first position from `start` on, or 0."""
    try:
        return 0 if token is None else tokens.index(token, start)
    except ValueError:
        return 0
