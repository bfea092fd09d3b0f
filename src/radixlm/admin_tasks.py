"""Changes to the weights, the LoRA adapters and the device's memory. Each is sent in an `AdminCommand`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Size = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Shape = Annotated[list[Size], Meta(max_length=8)]
Tag = Literal["kv_cache", "weights", "cuda_graph"]
DEFAULT_GROUP = "weight_update_group"
DEFAULT_VERSION = "default"
NOT_SAFETENSORS = (
    "the tensors are not in the safetensors format, and pickle is never read; "
    "serialize them with radixlm.utils.serialize_tensors"
)


class LoadAdapter(Struct, frozen=True, tag=True):
    number: int  # the adapter's id; each load gets a new one
    folder: str
    is_pinned: bool
    replaces: int  # the id of the adapter to unload if this one loads, or 0


class UnloadAdapter(Struct, frozen=True, tag=True):
    number: int


class FromDisk(Struct, frozen=True, tag=True):
    model_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_format: Literal["auto", "safetensors", "pt"] = "auto"
    revision: Name | None = None  # of a hub id; the server turns it into a commit, so that every rank reads the same


class FromFile(Struct, frozen=True, tag=True):
    path: str  # of a safetensors file


class FromMemory(Struct, frozen=True, tag=True):
    """Tensors passed by reference, for an engine core that runs in the sender's process."""

    named_tensors: list[tuple[str, Any]]


class FromGroup(Struct, frozen=True, tag=True):
    """The trainer broadcasts these tensors over a weight update group, in this order."""

    names: list[str]
    dtypes: list[str]
    shapes: list[Shape]
    group_name: Name = DEFAULT_GROUP
    load_format: Literal["flattened_bucket"] | None = None  # if so, as one tensor of all their bytes


class SharedTensor(Struct, frozen=True):
    """A contiguous tensor in another process's GPU memory."""

    name: str
    dtype: str
    shape: Shape
    handle: Annotated[str, Meta(pattern=r"^[0-9a-f]{128}\Z")]  # the CUDA IPC handle of its allocation, in hexadecimal
    offset: Annotated[int, Meta(ge=0, le=2**53)]  # in bytes


class GpuTensors(Struct, frozen=True):
    gpu: Name  # its UUID
    tensors: list[SharedTensor]


class FromGpus(Struct, frozen=True, tag=True):
    """The same whole tensors on each of the engine's GPUs. A rank reads those on its own."""

    cuda_tensors: list[GpuTensors]


Origin = FromDisk | FromFile | FromMemory | FromGroup | FromGpus


class Update(Struct, frozen=True, tag=True):
    origin: Origin
    version: str | None  # None keeps the current weight version
    aborts: bool  # abort the requests in flight, instead of waiting for them
    may_hold: bool = False  # nothing is being computed, so part of a quantized matrix may wait for the next update


class CheckWeights(Struct, frozen=True, tag=True):
    """`complete` only asks whether any tensor is still missing. Each answers with a string, which may be empty."""

    action: Literal["checksum", "snapshot", "reset_tensors", "compare", "complete"] = "checksum"


class Rename(Struct, frozen=True, tag=True):
    version: str


class Join(Struct, frozen=True, tag=True):
    master_address: Name
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, Meta(ge=1, le=65535)]  # rank 0 is the trainer
    world_size: Annotated[int, Meta(ge=2, le=65536)]
    group_name: Name = DEFAULT_GROUP
    backend: Literal["nccl", "gloo"] = "nccl"


class Leave(Struct, frozen=True, tag=True):
    group_name: Name = DEFAULT_GROUP


class ReadWeight(Struct, frozen=True, tag=True):
    name: Name
    truncate_size: Size = 100


class Release(Struct, frozen=True, tag=True):
    tags: list[Tag]


class Reclaim(Struct, frozen=True, tag=True):
    tags: list[Tag]


Task = LoadAdapter | UnloadAdapter | Update | CheckWeights | Rename | Join | Leave | ReadWeight | Release | Reclaim


def changes_weights(task: Task) -> bool:
    return isinstance(task, Update) or task == CheckWeights("reset_tensors")


def list_announced(origin: Origin) -> list[str]:
    """The names that are known before the tensors have been fetched."""
    if isinstance(origin, FromGpus):
        return [shared.name for entry in origin.cuda_tensors for shared in entry.tensors]
    return origin.names if isinstance(origin, FromGroup) else []


def uses_trainers_group(task: Task) -> bool:
    return isinstance(task, Join | Leave) or (isinstance(task, Update) and isinstance(task.origin, FromGroup))
