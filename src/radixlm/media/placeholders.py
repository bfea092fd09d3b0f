"""Expands each placeholder in a prompt, such as `<image>`, into the tokens that its file occupies.

A file's layout (`MediaLayout`) is a list of strings, such as the separators between tiles, and of integers. Each
integer is the length of a run of positions whose embeddings come from the vision encoder. They hold a filler token.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from radixlm.media import MediaError
from radixlm.types import Media, MediaKind, MediaLayout, MediaPlaceholder, PlacedMedia

Encode = Callable[[str, bool], list[int]]  # tokenises a text, with or without special tokens


class MediaItem(NamedTuple):
    media: Media
    pieces: MediaLayout

    @property
    def lengths(self) -> list[int]:
        """Of its runs of features."""
        return [piece for piece in self.pieces if isinstance(piece, int)]


MediaItems = Mapping[MediaKind, Sequence[MediaItem]]  # a prompt's files in order, by their kind of placeholder


class ExpandedPrompt(NamedTuple):
    token_ids: list[int]
    placed: tuple[PlacedMedia, ...]


class PlaceholderExpander:
    def __init__(
        self,
        markers: Mapping[MediaKind, MediaPlaceholder],
        encode: Encode,
        find_token: Callable[[str], int | None] | None,
    ) -> None:
        """`find_token` gives a token's id, or None if the tokenizer lacks it. It is None if there is no tokenizer."""
        self._markers = markers
        self._encode = encode
        self._find_token = find_token
        self._spellings = {marker.text: kind for kind, marker in reversed(list(markers.items()))}
        self._spellings |= {marker.written: kind for kind, marker in markers.items() if marker.replaces_frame}
        self._pattern = re.compile(f"({'|'.join(map(re.escape, sorted(self._spellings, key=len, reverse=True)))})")

    def expand_text(self, text: str, items: MediaItems, add_special_tokens: bool) -> ExpandedPrompt:
        parts = self._pattern.split(text)
        ordered = self._match_placeholders([self._spellings[spelling] for spelling in parts[1::2]], items)
        features = [self._markers[item.media.kind].feature for item in ordered]
        known = [self._find_token(feature) for feature in features] if self._find_token else [None]
        if None in known:  # the original LLaVA has no token for features, and tokenises the text around them apart
            texts = [self._encode(part, add_special_tokens and not index) for index, part in enumerate(parts[::2])]
            return self._join_files(texts, ordered)

        # Text in a layout may merge with the prompt's text, so both are tokenised together, with one token per run.
        for index, (item, feature) in enumerate(zip(ordered, features, strict=True)):
            parts[2 * index + 1] = "".join(piece if isinstance(piece, str) else feature for piece in item.pieces)
        token_ids = self._encode("".join(parts), add_special_tokens)
        texts, _ = _split(token_ids, {token for token in known if token is not None})
        if len(texts) - 1 != sum(len(item.lengths) for item in ordered):
            raise MediaError(f"the prompt holds a stray {features[0]}; remove it")
        return self._insert_runs(texts, ordered)

    def expand_ids(self, token_ids: Sequence[int], items: MediaItems) -> ExpandedPrompt:
        """`token_ids` hold one placeholder for each file, or are already expanded by transformers' processor."""
        markers, everything = self._markers, [item for group in items.values() for item in group]
        features = {marker.feature_id: kind for kind, marker in reversed(list(markers.items()))}
        texts, found = _split(token_ids, features)
        if len(found) == sum(sum(item.lengths) for item in everything):
            return self._match_expanded(texts, [features[token] for token in found], items)

        kinds = {marker.token_id: kind for kind, marker in reversed(list(markers.items()))}
        texts, found = _split(token_ids, kinds)
        ordered = self._match_placeholders([kinds[token] for token in found], items)
        for index, token in enumerate(found):
            if (marker := markers[kinds[token]]).replaces_frame:
                before, after = self._encode(marker.before, False), self._encode(marker.after, False)
                if texts[index][-1:] == before and texts[index + 1][:1] == after:
                    del texts[index][-1], texts[index + 1][0]
        return self._join_files(texts, ordered)

    def _match_placeholders(self, kinds: list[MediaKind], items: MediaItems) -> list[MediaItem]:
        """The file for each placeholder. With no pictures, videos may use picture placeholders, as in older clients."""
        counts, queues = Counter(kinds), {kind: list(items.get(kind, ())) for kind in self._markers}
        if counts["image"] and not counts["video"] and not queues["image"]:
            queues["image"] = queues.pop("video", [])
        for kind, queue in queues.items():
            if counts[kind] != len(queue):
                raise MediaError(
                    f"the prompt must hold one {self._markers[kind].text} for each {kind}, "
                    f"and has {counts[kind]} for {len(queue)}"
                )
        return [queues[kind].pop(0) for kind in kinds]

    def _join_files(self, texts: list[list[int]], ordered: list[MediaItem]) -> ExpandedPrompt:
        """`texts` are the token ids before, between and after the files."""
        between = [texts[0]]
        for item, following in zip(ordered, texts[1:], strict=True):
            for piece in item.pieces:
                if isinstance(piece, int):
                    between.append([])
                else:
                    between[-1] += self._encode(piece, False)
            between[-1] += following
        return self._insert_runs(between, ordered)

    def _match_expanded(self, texts: list[list[int]], kinds: list[MediaKind], items: MediaItems) -> ExpandedPrompt:
        """For ids that are already expanded. `texts` are the ids around each feature token, whose kinds are `kinds`."""
        queues = {kind: list(group) for kind, group in items.items()}
        ordered, between, at = [], [texts[0]], 0
        while at < len(kinds):
            ordered.append(next(queue for queue in (queues.get(kinds[at]), *queues.values()) if queue).pop(0))
            for length in ordered[-1].lengths:
                if any(texts[at + 1 : at + length]):
                    raise MediaError("the prompt's placeholders do not match its files; give one for each file")
                at += length
                between.append(texts[at])
        return self._insert_runs(between, ordered)

    def _insert_runs(self, texts: list[list[int]], ordered: list[MediaItem]) -> ExpandedPrompt:
        """`texts` are the token ids before, between and after the runs of features."""
        token_ids, following, placed = texts[0], iter(texts[1:]), []
        for item in ordered:
            filler, runs = self._markers[item.media.kind].filler_id, []
            for length in item.lengths:
                runs.append((len(token_ids), len(token_ids) + length))
                token_ids += [filler] * length + next(following)
            placed.append(PlacedMedia(item.media, tuple(runs), filler))
        return ExpandedPrompt(token_ids, tuple(placed))


def _split(token_ids: Sequence[int], separators: Iterable[int]) -> tuple[list[list[int]], list[int]]:
    """Like `str.split`, but it also returns the separators that it found."""
    wanted = set(separators)
    places = [index for index, token in enumerate(token_ids) if token in wanted]
    ends = zip([-1, *places], [*places, len(token_ids)], strict=True)
    return [list(token_ids[last + 1 : end]) for last, end in ends], [token_ids[index] for index in places]
