"""Fills a model's layers from a checkpoint's files, or with random numbers."""

from __future__ import annotations

import logging
import re
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from tqdm import tqdm

from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.layers.weights import Weighted, WeightSource, find_weighted
from radixlm.models.family import Names
from radixlm.models.files import open_weights
from radixlm.models.naming import Naming, Prefixed

logger = logging.getLogger(__name__)
NUM_COPY_THREADS = 8  # one thread cannot fill the bus to a GPU


class RandomWeights:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __contains__(self, name: str) -> bool:
        return True

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        mean = 1.0 if len(shape) == 1 and name.endswith(".weight") else 0.0
        return torch.empty(shape, dtype=torch.bfloat16, device=self._device).normal_(mean, 0.02, generator=generator)


def load_weights(model: object, names: Names, kernels: Kernels, args: ServerArgs) -> None:
    if args.load_format == "dummy":
        _fill(model, names, kernels, RandomWeights(kernels.device))
        return
    files = open_weights(args)
    naming = Naming(names)
    _fill(model, names, kernels, Prefixed(files, naming.prefixes))
    report_extra(naming.find_unexpected(files.unread), files.tensors.keys() - files.unread)


def report_extra(extra: list[str], read: Iterable[str]) -> None:
    """Within a block or module in use, an extra tensor means arithmetic that is left out. Elsewhere it is harmless."""
    if not extra:
        return
    in_use = {_find_owner(name) for name in read}
    if misplaced := [name for name in extra if _find_owner(name) in in_use]:
        raise StartupError(
            f"the checkpoint has the tensor {misplaced[0]}, for which the config has no place ({len(misplaced)} such "
            "in all); check that config.json belongs to it"
        )
    logger.warning("the config has no place for %d of the checkpoint's tensors, such as %r", len(extra), extra[0])


def _find_owner(tensor: str) -> str:
    block = re.match(r".*?\.\d+\.", tensor)
    return block[0] if block else tensor.rpartition(".")[0] or tensor


def _fill(model: object, names: Names, kernels: Kernels, source: WeightSource) -> None:
    def load(entry: tuple[tuple[str | int, ...], Weighted]) -> None:
        path, layer = entry
        pattern = ".".join("{}" if isinstance(part, int) else part for part in path)
        indices = [part for part in path if isinstance(part, int)]
        layer.load(kernels, source, [name.format(*indices) for name in names[pattern]])

    layers = list(find_weighted(model))
    with ThreadPoolExecutor(1 if kernels.device.type == "cpu" else NUM_COPY_THREADS) as threads:
        quiet = not logger.isEnabledFor(logging.INFO)
        for _ in tqdm(threads.map(load, layers), "Loading weights", len(layers), leave=False, disable=quiet):
            pass
