"""Reads a LoRA adapter's folder as PEFT saves it: adapter_config.json, and the A and B matrices of each module."""

import hashlib
import math
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor

from radixlm.checkpoint import read_json
from radixlm.errors import StartupError
from radixlm.model_loader.weight_files import WeightFiles

PREFIX = "base_model.model."
# These options matter only in training, or say which tensors exist. Every other, even an unknown one, must be off.
HARMLESS = frozenset(
    {
        *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "lora_dropout"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
        *("eva_config", "megatron_core", "qalora_group_size", "runtime_config", "ensure_weight_tying"),
    }
)
ALLOWED = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # the others change the base model's weights
}

Rank = Annotated[int, Meta(ge=1)]


class Scaling(Struct):
    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}


class PeftAdapter:
    """A `WeightSource` of `MODULE.lora_A.weight` and `MODULE.lora_B.weight`. B is multiplied by the LoRA scale."""

    def __init__(self, folder: Path, *, is_trusted: bool = False) -> None:
        if not (folder / "adapter_config.json").is_file():
            raise StartupError(f"{folder} has no adapter_config.json; give the folder that PEFT saved")
        self._scaling = _check_config(read_json(folder / "adapter_config.json"))
        files = [path for kind in ("safetensors", "bin") if (path := folder / f"adapter_model.{kind}").is_file()]
        if not files:
            raise StartupError(f"{folder} has no adapter_model.safetensors; give the folder that PEFT saved")
        self._files = WeightFiles(files[:1], is_trusted=is_trusted)
        self._names = {name.removeprefix(PREFIX): name for name in self._files.tensors}
        self.ranks = {
            module: _look_up(self._scaling.rank_pattern, module, self._scaling.r)
            for name in self._names
            if (module := name.removesuffix(".lora_A.weight")) != name
        }

    @property
    def unread(self) -> list[str]:
        return sorted(name.removeprefix(PREFIX) for name in self._files.unread)

    def digest(self) -> bytes:
        """A hash of the scaling and all the tensors, from the file that is open, even if it has been replaced."""
        digest = hashlib.sha256(repr(self._scaling).encode())
        for name, stored in sorted(self._files.tensors.items()):
            tensor = stored.read()
            digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
            digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.digest()

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._names:
            raise StartupError(f"the adapter lacks the tensor {name}; save it again")
        if (found := self._files.tensors[self._names[name]].shape) != shape:
            raise StartupError(
                f"the adapter's {name} has the shape {list(found)}, but this model and its config need {list(shape)}; "
                "check that it was trained for this model"
            )
        tensor = self._files.read(self._names[name], shape).float()
        if (module := name.removesuffix(".lora_B.weight")) == name:
            return tensor
        scaling, rank = self._scaling, self.ranks[module]
        alpha = _look_up(scaling.alpha_pattern, module, scaling.lora_alpha)
        return tensor * float(alpha / (math.sqrt(rank) if scaling.use_rslora else rank))


def _check_config(config: dict[str, Any]) -> Scaling:
    for name, value in config.items():
        is_known = name in HARMLESS or name in Scaling.__struct_fields__ or value in ALLOWED.get(name, ())
        if value and not is_known:
            raise StartupError(
                f"the adapter's option {name[:100]}={repr(value)[:100]} is not supported; "
                "merge the adapter into the model, or train it without that option"
            )
    try:
        return msgspec.convert({name: value for name, value in config.items() if value is not None}, Scaling)
    except msgspec.ValidationError as error:
        raise StartupError(f"adapter_config.json is not as PEFT writes it ({error}); save it again") from None


def _look_up(patterns: dict[str, Any], module: str, default: Any) -> Any:
    """The value of the first pattern that matches the end of the module's dotted name, as in PEFT."""
    try:
        return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)
    except re.error as error:
        raise StartupError(f"adapter_config.json has a bad pattern ({error}); repair it") from None
