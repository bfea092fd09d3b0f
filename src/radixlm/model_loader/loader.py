"""Loads a model's weights at start-up, from a checkpoint's files or as random numbers (--load-format dummy)."""

import logging
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import torch
from torch import Tensor
from tqdm import tqdm

from radixlm.checkpoint.quantization import Scheme
from radixlm.config import ServerArgs
from radixlm.hub import QUIET_SECONDS
from radixlm.kernels import Kernels
from radixlm.layers.weights import Part, Path, QuantizedSource, Weighted, WeightSource, find_weighted
from radixlm.model_loader.quantized_weights import QuantizedWeights
from radixlm.model_loader.read_log import LoadedLayer, ReadLog
from radixlm.model_loader.unused_weights import check_unread
from radixlm.model_loader.weight_files import HASH_TABLE, WeightFiles, open_weights
from radixlm.model_loader.weight_names import Names, PrefixedSource, WeightNames

logger = logging.getLogger(__name__)
NUM_COPY_THREADS = 8  # one thread cannot fill the bus to a GPU

OnLoaded = Callable[[Weighted], None] | None  # gets each layer as soon as it is filled, on any thread


class DummyWeights:
    """Random weights. Later updates are rounded to their dtypes: the config's for matrices, float32 for vectors."""

    def __init__(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        self._device = device
        self._dtype = dtype if dtype in (torch.float16, torch.float32) else torch.bfloat16

    def __contains__(self, name: str) -> bool:
        return True

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith(HASH_TABLE):
            return torch.arange(shape[1]).expand(shape)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        mean = 1.0 if len(shape) == 1 and name.endswith(".weight") else 0.0
        values = torch.empty(shape, dtype=torch.bfloat16, device=self._device).normal_(mean, 0.02, generator=generator)
        return values.to(torch.float32 if len(shape) == 1 else self._dtype)


def load_weights(
    model: object,
    names: Names,
    kernels: Kernels,
    args: ServerArgs,
    scheme: Scheme | None = None,
    on_loaded: OnLoaded = None,
    stored: torch.dtype | None = None,
) -> list[LoadedLayer]:
    """`stored` is the config's dtype. Returns what each layer read, which a later weight update needs."""
    if isinstance(model, Weighted):  # the transformers backend, which loads itself on the host
        whole = None if args.load_format == "dummy" else open_weights(args)
        quantized = QuantizedWeights(whole, {}, scheme, torch.device("cpu")) if whole and scheme else None
        model.load(kernels, quantized or whole or DummyWeights(kernels.device), ())
        return []
    if args.load_format == "dummy":
        return fill(model, names, kernels, DummyWeights(kernels.device, stored), on_loaded)
    files = open_weights(args)
    naming = WeightNames(names)
    source = open_source(files, naming, scheme, kernels.device)
    layers = fill(model, names, kernels, source, on_loaded)
    check_unread(files, naming)
    return layers


def open_source(files: WeightFiles, naming: WeightNames, scheme: Scheme | None, device: torch.device) -> WeightSource:
    if isinstance(files, QuantizedSource):  # a GGUF file
        return files
    prefixes = naming.prefixes
    return QuantizedWeights(files, prefixes, scheme, device) if scheme else PrefixedSource(files, prefixes)


def list_layers(model: object, names: Names) -> Iterator[tuple[Path, Weighted, list[Part]]]:
    """Each layer that owns weights, with its path in the model and its module names in the checkpoint."""
    for path, layer in find_weighted(model):
        indices = [part for part in path if isinstance(part, int)]
        patterns = map(".".join, product(*((str(part), "{}") if isinstance(part, int) else (part,) for part in path)))
        modules = next(names[pattern] for pattern in patterns if pattern in names)
        yield path, layer, [name.format(*indices) for name in modules]


def fill(
    model: object, names: Names, kernels: Kernels, source: WeightSource, on_loaded: OnLoaded = None
) -> list[LoadedLayer]:
    """Load every layer of `model` from `source`, on several threads if the device is a GPU."""

    def load(entry: LoadedLayer) -> None:
        entry.layer.load(kernels, entry.reads, entry.parts)
        entry.reads.close()
        if on_loaded:
            on_loaded(entry.layer)

    layers = [LoadedLayer(layer, parts, ReadLog(source)) for _, layer, parts in list_layers(model, names)]
    with ThreadPoolExecutor(1 if kernels.device.type == "cpu" else NUM_COPY_THREADS) as threads:
        quiet = not logger.isEnabledFor(logging.INFO) or None  # None draws the bar on a terminal, and not in a log
        loaded = threads.map(load, layers)
        for _ in tqdm(loaded, "Loading weights", len(layers), leave=False, disable=quiet, delay=QUIET_SECONDS):
            pass
    return layers
