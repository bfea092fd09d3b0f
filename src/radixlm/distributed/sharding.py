"""What start-up asks of a rank, in the order in which it asks."""

from __future__ import annotations

import logging
import re
import socket
from collections.abc import Sequence
from typing import Any, cast

import torch

from radixlm.distributed.collectives import AbsentBlock, Handover, JoinedKernels, Summed, WideNormAttention
from radixlm.distributed.partition import Seat
from radixlm.distributed.process_group import Circle, Group
from radixlm.distributed.sharded_layers import VocabularyPiece
from radixlm.distributed.teams import TeamSummed
from radixlm.distributed.tensor_parallel import cut_branch
from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.layers import Decoder
from radixlm.layers.caches import Elsewhere, Recurrent
from radixlm.layers.moe import MoE
from radixlm.model_loader.weight_names import Names, WeightNames
from radixlm.models.transformers_backend import TransformersDecoder
from radixlm.models.vision.tower import VisionDecoder

logger = logging.getLogger(__name__)


class Whole:
    """The only rank, which has nothing to do."""

    is_first = True
    can_capture = True  # whether the collectives fit in a CUDA graph
    num_sharers = 1  # the ranks on this device
    team: int | None = None  # with data-parallel attention: the one that this rank is in

    def cut(self, model: Decoder, names: Names) -> Names:
        """Leave the model only this rank's share. Returns the names to load it by."""
        return names

    def connect(self, kernels: Kernels) -> Kernels:
        """The kernels to use from now on."""
        return kernels

    def least(self, *numbers: int) -> list[int]:
        """Of each, over all ranks. Whatever shapes a step must come from numbers that they agree on."""
        return list(numbers)

    def join(self, model: Decoder) -> None:
        """Once it is loaded: make it compute what the whole model does."""


class Shard(Whole):
    """Rank r is in stage r // tp_size, whose ranks divide its blocks. All ranks divide the vocabulary."""

    def __init__(self, group: Group) -> None:
        self._group, self._args = group, group.args
        self.is_first = group.rank == 0
        self._stage, place = divmod(group.rank, self._args.tp_size)
        self._seat = Seat(place, self._args.tp_size)
        team_size = self._args.tp_size // self._args.num_teams
        self.team = place // team_size if self._args.num_teams > 1 else None
        self._seats = {"mixer": Seat(place % team_size, team_size), "ffn": self._seat}  # by a block's field
        self._branches: list[tuple[Any, str]] = []  # that have been cut: the block, and its field
        self._stages: list[range] = []  # their blocks
        self._vocabularies: list[VocabularyPiece] = []
        self._has_wide_norms = False
        self._within: Circle  # the stage
        self._across: Circle  # the stages
        self._heads: Circle  # the ranks that divide attention's heads, if its norms span them

    def cut(self, model: Decoder, names: Names) -> Names:
        args, count = self._args, len(model.blocks)
        self._check(model)
        self._stages = [Seat(stage, args.pp_size).take(count, "layers", "--pp-size") for stage in range(args.pp_size)]
        blocks: list[Any] = list(model.blocks)
        for layer, block in enumerate(blocks):
            keeps_ffn = args.moe_dense_tp_size and not isinstance(block.ffn, MoE)
            divided = [] if args.tp_size == 1 else ["mixer"] if keeps_ffn else ["mixer", "ffn"]
            for name in divided:
                if self._seats[name].count > 1:
                    setattr(block, name, cut_branch(getattr(block, name), self._seats[name], args.ep_size))
            if layer in self._stages[self._stage]:
                self._branches += [(block, name) for name in divided]
            else:
                blocks[layer] = AbsentBlock(Elsewhere(block.mixer.cache))
        self._has_wide_norms = any(isinstance(block.mixer, WideNormAttention) for block in model.blocks)
        model.blocks = blocks

        everyone = Seat(self._group.rank, self._group.size)
        self._vocabularies = [VocabularyPiece.of(table, everyone) for table in (model.embedding, model.head) if table]
        model.embedding, model.head = self._vocabularies[0], self._vocabularies[1] if model.head else None
        absent = [layer for layer in range(count) if layer not in self._stages[self._stage]]
        return WeightNames(names, elsewhere=[f"*{stem}.{layer}.*" for stem in _find_stems(names) for layer in absent])

    def connect(self, kernels: Kernels) -> Kernels:
        group, device, tp_size = self._group, kernels.device, self._args.tp_size
        name = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else socket.gethostname()
        places = group.poll((device.type, name, f"{kernels.backend} kernels in {kernels.dtype}"), tuple[str, str, str])
        if len(kinds := sorted({f"{kind} ({precision})" for kind, _, precision in places})) > 1:
            raise StartupError(f"the ranks run on {' and '.join(kinds)}; use machines of one kind")
        names = [name for _, name, _ in places]
        self.num_sharers = names.count(name)
        self.can_capture = uses_nccl = device.type == "cuda" and len(set(names)) == len(names)
        if device.type == "cuda" and not uses_nccl:
            logger.warning("Ranks share a GPU, which NCCL does not allow; using gloo and no graphs, which is slow")
        kernels.share_device(self.num_sharers)

        def form(ranks: Sequence[int]) -> Circle:
            return group.form(ranks, device, uses_nccl=uses_nccl)

        self._within = self._across = everyone = form(range(group.size))
        if 1 < tp_size < group.size:
            self._within = form(range(self._stage * tp_size, (self._stage + 1) * tp_size))
            self._across = form(range(self._seat.place, group.size, tp_size))
        self._heads = self._within
        if self.team is not None and self._has_wide_norms:
            place, count = self._seats["mixer"]
            self._heads = form(range(group.rank - place, group.rank - place + count))
        return cast(Kernels, JoinedKernels(kernels, self._vocabularies, everyone))

    def least(self, *numbers: int) -> list[int]:
        answers = self._group.poll(list(map(int, numbers)), list[int])
        return [min(column) for column in zip(*answers, strict=True)]

    def join(self, model: Decoder) -> None:
        self._group.poll(None, None)  # so that no device waits for a rank that is still loading
        for block, name in self._branches:
            if isinstance(piece := getattr(block, name), WideNormAttention):
                piece.circle = self._heads
            joint = TeamSummed if self.team is not None and name == "mixer" else Summed
            setattr(block, name, joint(piece, self._within))
        blocks = list(model.blocks)
        for stage, layers in enumerate(self._stages if len(self._stages) > 1 else ()):
            blocks[layers[-1]] = Handover(blocks[layers[-1]], stage, self._across)
        model.blocks = blocks

    def _check(self, model: Decoder) -> None:
        args = self._args
        if isinstance(model, TransformersDecoder):
            raise StartupError("transformers' layers cannot be divided among ranks; remove --tp-size and --pp-size")
        if isinstance(model, VisionDecoder) and model.tower.keeps_on_device:
            raise StartupError("cross-attention cannot be divided among ranks; remove --tp-size and --pp-size")
        if self.team is not None and any(isinstance(block.mixer.cache, Recurrent) for block in model.blocks):
            raise StartupError("--enable-dp-attention does not cover recurrent layers; remove it and --dp-size")
        has_experts = any(isinstance(getattr(block, "ffn", None), MoE) for block in model.blocks)
        if not has_experts and (args.ep_size > 1 or args.moe_dense_tp_size):
            raise StartupError("this model has no experts; remove --ep-size and --moe-dense-tp-size")


def _find_stems(names: Names) -> set[str]:
    """The word before a block's number in the checkpoint, such as "layers"."""
    modules = (part if isinstance(part, str) else part.module for parts in names.values() for part in parts)
    return {found[1] for module in modules if (found := re.search(r"(\w+)\.\{\}", module))}
