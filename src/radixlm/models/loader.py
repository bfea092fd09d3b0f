"""Fills a model's layers from safetensors files, or with random numbers."""

from __future__ import annotations

import logging
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from radixlm import hub
from radixlm.checkpoint import read_json
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.layers.weights import Weighted, WeightSource, find_weighted
from radixlm.models.family import Names
from radixlm.models.naming import Naming, Prefixed

logger = logging.getLogger(__name__)
INDEX = "model.safetensors.index.json"
NUM_COPY_THREADS = 8  # one thread cannot fill the bus to a GPU


class SafetensorsFiles:
    def __init__(self, folder: Path) -> None:
        paths = _list_shards(folder)
        if not paths:
            raise StartupError(f"{folder} has no .safetensors weights; convert them, or use --load-format dummy")
        self._paths: dict[str, Path] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    self._paths |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError) as error:
                raise StartupError(f"{path} cannot be read ({error}); download it again") from error
        self.unread = set(self._paths)

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._paths:
            raise StartupError(f"the checkpoint lacks the tensor {name}; check that config.json belongs to it")
        # A mapping of its own, which goes with the tensor, so that loaded weights are not in memory twice.
        with safe_open(self._paths[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape or tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise StartupError(
                f"{name} is {tensor.dtype} {list(tensor.shape)}, but the config needs 16-bit or 32-bit floats of "
                f"shape {list(shape)}; check that config.json belongs to this checkpoint"
            )
        self.unread.discard(name)
        return tensor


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
    folder = hub.fetch(args.model_path, ["model*.safetensors", INDEX], args)
    if absent := [path.name for path in _list_shards(folder) if not path.exists()]:  # the index has other names
        hub.fetch(args.model_path, absent, args)
    files = SafetensorsFiles(folder)
    naming = names if isinstance(names, Naming) else Naming(names)
    _fill(model, names, kernels, Prefixed(files, naming.prefixes))
    if unused := naming.find_unexpected(files.unread):
        logger.warning("the config has no place for %d of the checkpoint's tensors, such as %r", len(unused), unused[0])


def _list_shards(folder: Path) -> list[Path]:
    if (folder / INDEX).is_file():
        names = read_json(folder / INDEX).get("weight_map", {}).values()
        return sorted({folder / Path(name).name for name in names})
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors"))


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
