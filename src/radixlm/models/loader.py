"""Fills a model's layers from a checkpoint's files, or with random numbers."""

from __future__ import annotations

import logging
import zlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from tqdm import tqdm

from radixlm.config import ServerArgs
from radixlm.kernels import Kernels
from radixlm.layers.weights import Weighted, WeightSource, find_weighted
from radixlm.models.family import Names
from radixlm.models.files import open_weights, report_extra
from radixlm.models.hosted import HostedDecoder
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
    if isinstance(model, HostedDecoder):
        model.load(kernels, RandomWeights(kernels.device) if args.load_format == "dummy" else open_weights(args), ())
        return
    if args.load_format == "dummy":
        fill(model, names, kernels, RandomWeights(kernels.device))
        return
    files = open_weights(args)
    naming = Naming(names)
    fill(model, names, kernels, Prefixed(files, naming.prefixes))
    report_extra(naming.find_unexpected(files.unread), files.tensors.keys() - files.unread)


def fill(model: object, names: Names, kernels: Kernels, source: WeightSource) -> None:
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
