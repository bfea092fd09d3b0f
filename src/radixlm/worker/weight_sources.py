"""Where an update's tensors come from: a checkpoint, a file, the caller's memory, a trainer's GPU or its broadcasts.

All of this may wait for a long time, and runs on a thread of its own.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from radixlm import cuda_ipc
from radixlm.admin_tasks import NOT_SAFETENSORS, FromDisk, FromFile, FromGpus, FromGroup, FromMemory, Join, Origin
from radixlm.config import ServerArgs
from radixlm.errors import StartupError, first_line
from radixlm.hardware import measure_memory
from radixlm.model_loader.reload import Tensors, WeightUpdater
from radixlm.model_loader.weight_files import StoredTensor, WeightFiles, open_weights
from radixlm.models.registry import open_model

# Training leaves these changed in a config, and the layers are built from none of them.
INCIDENTAL = frozenset(
    {
        *("_name_or_path", "origin", "transformers_version", "auto_map", "dtype", "torch_dtype", "use_cache"),
        *("bos_token_id", "eos_token_id", "pad_token_id", "output_router_logits", "router_aux_loss_coef"),
        *("initializer_range", "attention_dropout", "transformers.js_config"),
    }
)


class WeightFetcher:
    def __init__(
        self, args: ServerArgs, config: Any, device: torch.device, weights: WeightUpdater | None, rank: int
    ) -> None:
        self._args, self._device, self._weights, self._rank = args, device, weights, rank
        self._settings = _list_settings(config.to_dict())
        self._stream: torch.cuda.Stream | None = None  # for broadcasts, so that no step waits for the trainer
        self._groups: dict[str, tuple[Any, torch.device]] = {}  # each with the device of its tensors
        self._mappings = ExitStack()  # of a trainer's GPU memory

    def fetch(self, origin: Origin) -> Tensors:
        match origin:
            case FromDisk():
                return self._open_checkpoint(origin)
            case FromFile(path):
                try:
                    return WeightFiles([Path(path)]).tensors
                except StartupError:
                    raise StartupError(NOT_SAFETENSORS) from None
            case FromMemory(named_tensors):
                return _as_table(named_tensors)
            case FromGroup():
                return _as_table(list(zip(origin.names, self._receive(origin), strict=True)))
            case FromGpus():
                return _as_table(self._map(origin))

    def unmap(self) -> None:
        """Give up the trainer's memory. The tensors of the last `fetch` must not be read afterwards."""
        self._mappings.close()

    def join(self, task: Join) -> None:
        """The store's keys are those of a trainer that makes its side as it would for SGLang."""
        distributed: Any = torch.distributed  # not every build has it
        name, device = task.group_name, self._device if task.backend == "nccl" else torch.device("cpu")
        if name in self._groups:
            raise StartupError(f"the group {name!r} exists already; destroy it first")
        if task.rank_offset + self._args.num_ranks > task.world_size:
            raise StartupError(f"the engine takes {self._args.num_ranks} ranks from rank_offset on; raise world_size")
        if task.backend == "nccl" and not (device.type == "cuda" and distributed.is_nccl_available()):
            raise StartupError("the backend nccl needs a GPU; use gloo")
        timeout, rank = timedelta(seconds=self._args.watchdog_timeout), task.rank_offset + self._rank
        try:
            store = distributed.TCPStore(task.master_address, task.master_port, task.world_size, False, timeout)
            for prefix in (name, f"{name}/", f"{device.type}/"):
                store = distributed.PrefixStore(prefix, store)
            if task.backend == "gloo":
                group = distributed.ProcessGroupGloo(store, rank, task.world_size, timeout)
            else:
                self._stream = self._stream or torch.cuda.Stream(device)
                options = distributed.ProcessGroupNCCL.Options()
                options._timeout = timeout
                group = distributed.ProcessGroupNCCL(store, rank, task.world_size, options)
        except RuntimeError as error:
            raise StartupError(f"the group cannot be joined ({first_line(error)}); check that rank 0 is up") from error
        self._groups[name] = group, device

    def leave(self, name: str) -> None:
        group, _ = self._find(name)
        del self._groups[name]
        group.abort()

    def _open_checkpoint(self, origin: FromDisk) -> Tensors:
        args = replace(self._args, model_path=origin.model_path, load_format=origin.load_format)
        args = replace(args, revision=origin.revision, resolved_revisions="{}")
        checkpoint = open_model(args)
        settings = _list_settings(checkpoint.config.to_dict())
        for name in sorted(settings.keys() & self._settings.keys()):
            if settings[name] != self._settings[name]:
                raise StartupError(
                    f"the checkpoint has {name}={settings[name]!r:.100}, and the running model "
                    f"{self._settings[name]!r:.100}; only weights can be updated, so restart instead"
                )
        files = open_weights(args, is_trusted=self._args.load_format == "pt")
        return self._weights.unpack(files, checkpoint.scheme) if checkpoint.scheme and self._weights else files.tensors

    def _map(self, origin: FromGpus) -> list[tuple[str, Tensor]]:
        entries, gpu = origin.cuda_tensors, cuda_ipc.name_gpu(self._device)
        if len({frozenset(shared.name for shared in entry.tensors) for entry in entries}) > 1:
            raise StartupError("the entries of cuda_tensors differ in their names; share the same tensors on every GPU")
        if len(own := [entry for entry in entries if entry.gpu == gpu]) != 1:
            raise StartupError(f"cuda_tensors has {len(own)} entries for {gpu}; give one for each of the engine's GPUs")
        tensors, allocations = [], dict[str, Tensor]()
        for shared in own[0].tensors:
            dtype, handle, first = _find_dtype(shared.dtype), shared.handle, shared.offset
            if handle not in allocations:
                allocations[handle] = self._mappings.enter_context(cuda_ipc.map_allocation(handle, self._device))
            end = first + math.prod(shared.shape) * dtype.itemsize
            if not first < end <= len(allocations[handle]) or first % dtype.itemsize:
                raise StartupError(
                    f"{shared.name[:200]} is empty, misaligned or past the end of its allocation; "
                    "describe it with radixlm.cuda_ipc.share_tensors"
                )
            tensors.append((shared.name, view_bytes(allocations[handle][first:end], dtype, shared.shape)))
        return tensors

    def _receive(self, origin: FromGroup) -> list[Tensor]:
        """Receive every tensor, even those that the model will refuse, so that the trainer's broadcasts complete."""
        group, device = self._find(origin.group_name)
        if not len(origin.names) == len(origin.dtypes) == len(origin.shapes):
            raise StartupError("names, dtypes and shapes must be equally long")
        kinds = list(zip(origin.shapes, map(_find_dtype, origin.dtypes), strict=True))
        num_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in kinds)
        fits = (place for place in (device, torch.device("cpu")) if num_bytes < measure_memory(place)[0] // 2)
        if (home := next(fits, None)) is None:
            raise StartupError(f"there is no room for {num_bytes >> 20} MiB of tensors; send them in several updates")

        tensors, is_flat = [], origin.load_format == "flattened_bucket"
        stream = self._stream if device.type == "cuda" else None
        try:
            with nullcontext() if stream is None else torch.cuda.stream(stream):
                for shape, dtype in [([num_bytes], torch.uint8)] if is_flat else kinds:
                    tensor = torch.empty(shape, dtype=dtype, device=device)
                    group.broadcast(tensor, 0).wait()
                    tensors.append(tensor.to(home))
                if stream is not None:
                    stream.synchronize()
        except RuntimeError as error:
            self.leave(origin.group_name)
            raise StartupError(f"a broadcast failed ({first_line(error)}); make the group again") from error
        if not is_flat:
            return tensors
        pieces = tensors[0].split([math.prod(shape) * dtype.itemsize for shape, dtype in kinds]) if kinds else ()
        return [view_bytes(piece, dtype, shape) for piece, (shape, dtype) in zip(pieces, kinds, strict=True)]

    def _find(self, name: str) -> tuple[Any, torch.device]:
        if name not in self._groups:
            raise StartupError(f"there is no group {name!r}; make it with init_weights_update_group")
        return self._groups[name]


def view_bytes(octets: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """A tensor of a flattened bucket. It is copied if its bytes do not start at a multiple of its elements' size."""
    return (octets.clone() if octets.storage_offset() % dtype.itemsize else octets).view(dtype).view(tuple(shape))


def _as_table(named_tensors: Sequence[tuple[str, Any]]) -> Tensors:
    table = {}
    for name, tensor in named_tensors:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_meta:
            raise StartupError(f"{name[:200]} is not a plain tensor with values; gather a sharded one first")
        if name in table:
            raise StartupError(f"{name[:200]} is given twice; give each tensor once")
        table[name] = StoredTensor(tensor.dtype, tuple(tensor.shape), tensor.detach)
    return table


def _find_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
        raise StartupError(f"{name[:50]!r} is not a dtype; name one such as bfloat16")
    return dtype


def _list_settings(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in config.items():
        if name not in INCIDENTAL:
            is_nested = isinstance(value, dict) and str(name).endswith("_config")
            settings |= _list_settings(value, f"{prefix}{name}.") if is_nested else {f"{prefix}{name}": value}
    return settings
