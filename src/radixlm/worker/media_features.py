"""Puts the encoder's features of pictures and video into the steps that compute their positions."""

from array import array
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from radixlm.kernels.operands import Layout
from radixlm.kernels.transfer import upload
from radixlm.layers import Embeddings
from radixlm.model_runner.model_runner import ModelRunner
from radixlm.model_runner.mrope import Coordinates, GivenRotations, lay_out
from radixlm.models.vision.tower import CrossSpan, EncodedMedia, VisionTower
from radixlm.plan import Admission
from radixlm.types import Request


class FeatureRun(NamedTuple):
    start: int
    end: int
    digest: bytes
    first_feature: int


@dataclass(frozen=True)
class MediaPrompt:
    runs: list[FeatureRun]
    coordinates: Coordinates | None


class MediaSpan(NamedTuple):
    prompt: MediaPrompt
    start: int
    end: int
    first_row: int


class MediaFeatures:
    def __init__(self, tower: VisionTower, runner: ModelRunner) -> None:
        self.encoded: dict[bytes, EncodedMedia] = {}  # by digest; the encoder cache fills it for scheduled requests
        self._tower, self._mrope = tower, runner.mrope
        self._device, self._hidden_size = runner.kernels.device, runner.model.embedding.num_inputs
        self._prompts: dict[int, MediaPrompt] = {}  # by slot, for as long as its steps need more than tokens

    def fits(self, request: Request) -> bool:
        """Whether its M-RoPE positions fit. A long video's time coordinate can exceed the number of tokens."""
        rope = self._mrope
        return rope is None or self._lay_out(_list_runs(request))[1] <= rope.max_shift

    def admit(self, admission: Admission) -> Admission:
        """Returns the admission with real token ids in place of the prefix cache's negative keys for features."""
        slot, request, tokens, _ = admission
        rope = self._mrope
        self._prompts.pop(slot, None)
        if rope:
            rope.shifts[slot] = 0
        if not request.media:
            return admission
        runs, coordinates = _list_runs(request), None
        if rope:
            coordinates, shift = self._lay_out(runs)
            rope.shifts[slot] = shift
        self._prompts[slot] = MediaPrompt(runs, coordinates)
        tokens = tokens[:]
        for placed in request.media:
            for start, end in placed.runs:
                tokens[start:end] = array("i", [placed.filler_id]) * (end - start)
        return admission._replace(request=structs.replace(request, prompt=tokens[: len(request.prompt)]), tokens=tokens)

    def add_features(
        self, layout: Layout, given: Embeddings | None
    ) -> tuple[Layout, Embeddings | None, GivenRotations | None]:
        """The arguments for the model runner."""
        spans = self._find_spans(layout)
        if not spans:
            return layout, given, None
        rows, values = [], []
        lookahead = np.zeros(layout.lengths.sum(), np.int32)
        for prompt, start, end, row in spans:
            for run in prompt.runs:
                if (first := max(run.start, start)) < (last := min(run.end, end)):
                    rows.append(np.arange(first, last) + row - start)
                    offset = run.first_feature - run.start
                    values.append(self.encoded[run.digest].features[first + offset : last + offset])
                    lookahead[rows[-1]] = np.arange(last - first)[::-1]
        if self._tower.two_way_tokens and values:
            layout = replace(layout, lookahead=lookahead)

        embeddings = self._embed(rows, values, spans)
        if given is not None:
            both = torch.cat([embeddings.values.float(), given.values])
            embeddings = embeddings._replace(rows=torch.cat([embeddings.rows, given.rows]), values=both)
        rotations = None
        if rope := self._mrope:
            parts = [(row, p.coordinates[:, start:end]) for p, start, end, row in spans if p.coordinates is not None]
            turned = np.concatenate([row + np.arange(part.shape[1], dtype=np.int32) for row, part in parts])
            rotations = rope.rotate(turned, np.concatenate([part for _, part in parts], axis=1))
        return layout, embeddings, rotations

    def _find_spans(self, layout: Layout) -> list[MediaSpan]:
        """The spans that need encoder features or cross-attention."""
        spans = []
        for index in np.isin(layout.slots, list(self._prompts)).nonzero()[0] if self._prompts else ():
            slot, start = int(layout.slots[index]), int(layout.starts[index])
            if (prompt := self._prompts.get(slot)) is None:  # in a graph, each of a sequence's drafts is a span
                continue
            if start < prompt.runs[-1].end or self._tower.keeps_on_device:
                end = start + int(layout.lengths[index])
                spans.append(MediaSpan(prompt, start, end, int(layout.first_rows[index])))
            else:
                del self._prompts[slot]
        return spans

    def _embed(self, places: list[NDArray[np.int64]], values: list[Tensor], spans: list[MediaSpan]) -> Embeddings:
        device, dtype = self._device, self._tower.dtype
        if values:
            rows, is_cuda = upload(np.concatenate(places), device), device.type == "cuda"
            staged = torch.empty(len(rows), values[0].shape[1], dtype=dtype, pin_memory=is_cuda)
            first, *stack = torch.cat(values, out=staged).to(device, non_blocking=is_cuda).split(self._hidden_size, 1)
        else:
            rows = torch.empty(0, dtype=torch.int64, device=device)
            first, stack = torch.empty(0, self._hidden_size, dtype=dtype, device=device), []
        embeddings = Embeddings(rows, first, partial(_add_stack, rows, stack) if stack else None)
        if not self._tower.keeps_on_device:
            return embeddings
        crossing = (
            CrossSpan([(run.start, self.encoded[run.digest].memory) for run in prompt.runs], *rest)
            for prompt, *rest in spans
        )
        return self._tower.add_cross_attention(embeddings, crossing)

    def _lay_out(self, runs: list[FeatureRun]) -> tuple[Coordinates, int]:
        return lay_out(
            (start, coordinates[:, first : first + end - start])
            for start, end, digest, first in runs
            if (coordinates := self.encoded[digest].coordinates) is not None
        )


def _list_runs(request: Request) -> list[FeatureRun]:
    runs = []
    for placed in request.media:
        first = 0
        for start, end in placed.runs:
            runs.append(FeatureRun(start, end, placed.media.digest, first))
            first += end - start
    return runs


def _add_stack(rows: Tensor, stack: list[Tensor], layer: int, x: Tensor) -> None:
    """Qwen3-VL adds features from within its tower after each of its first layers."""
    if 0 < layer <= len(stack):
        x.index_add_(0, rows, stack[layer - 1].to(x.dtype))
