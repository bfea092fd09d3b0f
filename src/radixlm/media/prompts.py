"""Puts files into a prompt: each placeholder gives way to its file's pieces, which are text and runs of features."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from radixlm.media import MediaError
from radixlm.types import Marker, Media, MediaKind, Pieces, Placed

Encode = Callable[[str, bool], list[int]]  # of a text, and whether to add special tokens


class Item(NamedTuple):
    media: Media
    pieces: Pieces

    @property
    def lengths(self) -> list[int]:
        return [piece for piece in self.pieces if isinstance(piece, int)]


Items = Mapping[MediaKind, Sequence[Item]]  # by the kind of placeholder that they fill, in order


class Prompt(NamedTuple):
    token_ids: list[int]
    placed: tuple[Placed, ...]


class Placer:
    def __init__(
        self, markers: Mapping[MediaKind, Marker], encode: Encode, find_token: Callable[[str], int | None] | None
    ) -> None:
        """`find_token` gives the id of a token, if the tokenizer has it; without a tokenizer there is none."""
        self._markers = markers
        self._encode = encode
        self._find_token = find_token
        self._spellings = {marker.text: kind for kind, marker in reversed(list(markers.items()))}
        self._spellings |= {marker.written: kind for kind, marker in markers.items() if marker.replaces_frame}
        self._pattern = re.compile(f"({'|'.join(map(re.escape, sorted(self._spellings, key=len, reverse=True)))})")

    def place_in_text(self, text: str, items: Items, add_special_tokens: bool) -> Prompt:
        parts = self._pattern.split(text)
        ordered = self._order([self._spellings[spelling] for spelling in parts[1::2]], items)
        features = [self._markers[item.media.kind].feature for item in ordered]
        known = [self._find_token(feature) for feature in features] if self._find_token else [None]
        if None in known:  # the original LLaVA's way, whose tokenizer has no such token
            texts = [self._encode(part, add_special_tokens and not index) for index, part in enumerate(parts[::2])]
            return self._join(texts, ordered)

        # A piece of text may merge with its neighbour, so all is tokenised together, with one token for each run.
        for index, (item, feature) in enumerate(zip(ordered, features, strict=True)):
            parts[2 * index + 1] = "".join(piece if isinstance(piece, str) else feature for piece in item.pieces)
        token_ids = self._encode("".join(parts), add_special_tokens)
        texts, _ = _split(token_ids, {token for token in known if token is not None})
        if len(texts) - 1 != sum(len(item.lengths) for item in ordered):
            raise MediaError(f"the prompt holds a stray {features[0]}; remove it")
        return self._fill(texts, ordered)

    def place_in_ids(self, token_ids: Sequence[int], items: Items) -> Prompt:
        """`token_ids` hold a placeholder for each file, or all that transformers' processor makes of one."""
        markers, everything = self._markers, [item for group in items.values() for item in group]
        features = {marker.feature_id: kind for kind, marker in reversed(list(markers.items()))}
        texts, found = _split(token_ids, features)
        if len(found) == sum(sum(item.lengths) for item in everything):
            return self._adopt(texts, [features[token] for token in found], items)

        kinds = {marker.token_id: kind for kind, marker in reversed(list(markers.items()))}
        texts, found = _split(token_ids, kinds)
        ordered = self._order([kinds[token] for token in found], items)
        for index, token in enumerate(found):
            if (marker := markers[kinds[token]]).replaces_frame:
                before, after = self._encode(marker.before, False), self._encode(marker.after, False)
                if texts[index][-1:] == before and texts[index + 1][:1] == after:
                    del texts[index][-1], texts[index + 1][0]
        return self._join(texts, ordered)

    def _order(self, kinds: list[MediaKind], items: Items) -> list[Item]:
        """The item for each placeholder. Videos alone may use those of pictures, as older clients do."""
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

    def _join(self, texts: list[list[int]], ordered: list[Item]) -> Prompt:
        """`texts` lie around the items."""
        between = [texts[0]]
        for item, following in zip(ordered, texts[1:], strict=True):
            for piece in item.pieces:
                if isinstance(piece, int):
                    between.append([])
                else:
                    between[-1] += self._encode(piece, False)
            between[-1] += following
        return self._fill(between, ordered)

    def _adopt(self, texts: list[list[int]], kinds: list[MediaKind], items: Items) -> Prompt:
        """`texts` lie around single features, whose kinds are given."""
        queues = {kind: list(group) for kind, group in items.items()}
        ordered, between, at = [], [texts[0]], 0
        while at < len(kinds):
            ordered.append(next(queue for queue in (queues.get(kinds[at]), *queues.values()) if queue).pop(0))
            for length in ordered[-1].lengths:
                if any(texts[at + 1 : at + length]):
                    raise MediaError("the prompt's placeholders do not match its files; give one for each file")
                at += length
                between.append(texts[at])
        return self._fill(between, ordered)

    def _fill(self, texts: list[list[int]], ordered: list[Item]) -> Prompt:
        """`texts` lie around the runs."""
        token_ids, following, placed = texts[0], iter(texts[1:]), []
        for item in ordered:
            filler, runs = self._markers[item.media.kind].filler_id, []
            for length in item.lengths:
                runs.append((len(token_ids), len(token_ids) + length))
                token_ids += [filler] * length + next(following)
            placed.append(Placed(item.media, tuple(runs), filler))
        return Prompt(token_ids, tuple(placed))


def _split(token_ids: Sequence[int], separators: Iterable[int]) -> tuple[list[list[int]], list[int]]:
    """What lies around the separators, and which they were."""
    wanted = set(separators)
    places = [index for index, token in enumerate(token_ids) if token in wanted]
    ends = zip([-1, *places], [*places, len(token_ids)], strict=True)
    return [list(token_ids[last + 1 : end]) for last, end in ends], [token_ids[index] for index in places]
