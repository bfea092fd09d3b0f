"""LLaVA in its authors' format, and Yi-VL: a flat config, other weight names, and a tower in a separate checkpoint."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from glob import escape
from pathlib import Path, PurePosixPath
from typing import Any

from torch import Tensor, nn

from radixlm import hub
from radixlm.checkpoint import read_json
from radixlm.checkpoint.custom_config import CustomConfig, Fields
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.layers.weights import WeightSource
from radixlm.model_loader.weight_files import open_weights
from radixlm.models.family import require
from radixlm.models.vision.llava import LlavaTower
from radixlm.models.vision.processor_config import FILES, ProcessorConfig, read_stored
from radixlm.models.vision.tower import VisionTower, vision_family

TEXT_TYPES = {
    "LlavaLlamaForCausalLM": "llama",
    "LlavaVidForCausalLM": "llama",
    "LlavaMistralForCausalLM": "mistral",
    "LlavaQwenForCausalLM": "qwen2",
}
IMAGE_TOKEN_ID = -200  # in the authors' code; no tokenizer has it
YI_PROJECTOR = "mlp2x_gelu_Norm"
RENAMES = {
    "multi_modal_projector.linear_1.": "model.mm_projector.0.",
    "multi_modal_projector.linear_2.": "model.mm_projector.2.",
    "multi_modal_projector.": "model.mm_projector.",
    "vision_resampler.": "model.vision_resampler.",
    "image_newline": "model.image_newline",
}


class OriginalConfig(CustomConfig):
    """Gives the flat config a `text_config`. transformers' own LLaVA, which has the same model type, passes through."""

    def translate(self, given: Fields) -> Fields:
        if (text_type := TEXT_TYPES.get((given.get("architectures") or [""])[0])) is None:
            return given
        parts = ("architectures", "text_config", "vision_config")
        flat = {key: value for key, value in given.items() if key not in parts} | (given.get("text_config") or {})
        whole = {key: given[key] for key in ("architectures", "dtype") if key in given}
        return whole | {"text_config": flat | {"model_type": text_type}}

    def create_config(self, fields: Fields) -> Any:
        from transformers import CONFIG_MAPPING

        return CONFIG_MAPPING["llava"](**fields)


@dataclass(eq=False)
class OriginalTower(LlavaTower):
    """`create_tower` converts the config to transformers' LLaVA format first."""

    home: tuple[ServerArgs, str]  # the tower's own checkpoint, and its folder in that

    def __post_init__(self) -> None:
        super().__post_init__()
        text, width = self.config.text_config, self.config.vision_config.hidden_size
        if not self._has_grid:
            del self.module.image_newline
            if self._is_onevision:
                del self.markers["video"]
        if text.mm_projector_type == YI_PROJECTOR:
            size = text.hidden_size
            layers = nn.Linear(width, size), nn.LayerNorm(size), nn.GELU(), nn.Linear(size, size), nn.LayerNorm(size)
            self.module.multi_modal_projector = nn.Sequential(*layers)
            self.markers["image"] = self._mark("<image_placeholder>", self.config.image_token_index, after="\n")
            self.markers.pop("video", None)
        if getattr(text, "mm_newline_position", None) not in (None, "one_token" if self._is_onevision else "no_token"):
            self.markers.pop("video", None)  # it lays frames out in some other way

    def _read(self, source: WeightSource, name: str, shape: tuple[int, ...]) -> Tensor:
        for ours, theirs in RENAMES.items():
            if name.startswith(ours):
                return source.read(theirs + name.removeprefix(ours), shape)
        rest = name.removeprefix("vision_tower.").removeprefix("vision_model.")
        for inside in f"model.vision_tower.vision_tower.vision_model.{rest}", f"model.vision_tower.vision_tower.{rest}":
            if inside in source:
                return source.read(inside, shape)
        return self._own_weights.read(rest if rest in self._own_weights else f"vision_model.{rest}", shape)

    @cached_property
    def _own_weights(self) -> WeightSource:
        return open_weights(*self.home)


def create_tower(c: Any, settings: ProcessorConfig) -> VisionTower:
    from transformers import CONFIG_MAPPING

    text = c.text_config
    require(text, mm_use_im_start_end=False, mm_vision_select_feature="patch", add_faster_video=False)
    if getattr(text, "mm_projector_type", None) not in ("mlp2x_gelu", YI_PROJECTOR):
        raise StartupError(f"the model's mm_projector_type is not supported; use one with mlp2x_gelu or {YI_PROJECTOR}")
    if getattr(text, "mm_resampler_type", None) not in (None, "spatial_pool"):
        raise StartupError(f"mm_resampler_type = {text.mm_resampler_type!r} is not supported; use a model with none")
    aspect, grids = getattr(text, "image_aspect_ratio", None) or "square", getattr(text, "image_grid_pinpoints", None)
    has_grid = aspect.startswith("anyres")
    if not re.fullmatch(r"square|pad|anyres(_max_\d+)?", aspect) or (has_grid and not isinstance(grids, list)):
        raise StartupError(f"image_aspect_ratio = {aspect!r} is not supported; use pad, or anyres with a list of grids")
    if has_grid and getattr(text, "mm_patch_merge_type", None) != "spatial_unpad":
        raise StartupError("with anyres, only mm_patch_merge_type = 'spatial_unpad' is supported; use such a model")

    home, folder = _find_home(c, getattr(text, "mm_vision_tower", None))
    vision = _read_vision_config(folder, getattr(text, "mm_vision_select_layer", -2))
    is_siglip = vision["model_type"].startswith("siglip")
    if is_siglip:
        style = {"vision_aspect_ratio": aspect if "max" in aspect else "anyres_max_10000"}
    elif "max" in aspect:
        raise StartupError(f"image_aspect_ratio = {aspect!r} needs a SigLIP tower; fix config.json")
    else:
        style = {"spatial_pool_mode": getattr(text, "mm_spatial_pool_mode", None) or "average"}
    config = CONFIG_MAPPING["llava_onevision" if is_siglip else "llava_next_video"](
        text_config=text,
        vision_config=vision,
        image_token_index=getattr(text, "image_token_index", IMAGE_TOKEN_ID),
        video_token_index=IMAGE_TOKEN_ID - 1,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full" if is_siglip else "default",
        image_grid_pinpoints=grids if has_grid else None,
        **style,
    )
    config.has_grid = has_grid
    size = vision.get("image_size", 224)
    stored = read_stored(folder) | {"do_center_crop": not is_siglip, "crop_size": {"height": size, "width": size}}
    stored |= {"size": stored["crop_size"] if is_siglip else {"shortest_edge": size}}
    stored |= {"image_grid_pinpoints": grids} if has_grid else {"do_pad": aspect == "pad"}
    return OriginalTower(config, replace(settings, stored=stored), home)


def _find_home(c: Any, name: object) -> tuple[tuple[ServerArgs, str], Path]:
    """Where the tower's weights are, as (checkpoint, subfolder), and the local folder with its configs."""
    if not isinstance(name, str) or not name:
        raise StartupError("the model's config lacks mm_vision_tower; fix config.json or its overrides")
    args, subfolder = ServerArgs(**c.origin), ""
    if name.startswith("./"):
        subfolder = str(PurePosixPath(name))
    else:
        args = replace(args, model_path=name, revision=None)
    patterns = [str(PurePosixPath(escape(subfolder), file)) for file in ("config.json", *FILES)]
    folder = hub.fetch(args.model_path, patterns, args) / subfolder
    if not read_stored(folder):
        raise StartupError(f"the vision tower {name!r} has no {FILES[0]}; override mm_vision_tower with its folder")
    return (args, subfolder), folder


def _read_vision_config(folder: Path, layer: int) -> Fields:
    """The tower's config, without the layers after `layer`. They are unused, and some checkpoints omit them."""
    stored = read_json(folder / "config.json")
    vision: Fields = stored.get("vision_config") or stored
    kind = str(stored.get("model_type")).removesuffix("_vision_model") + "_vision_model"
    count = layer if layer >= 0 else vision.get("num_hidden_layers", 12) + 1 + layer
    return vision | {"model_type": kind, "num_hidden_layers": count, "vision_use_head": False}


CUSTOM_CONFIGS = [OriginalConfig(model_type) for model_type in ("llava", "llava_llama", "llava_mistral", "llava_qwen")]
FAMILIES = dict.fromkeys(TEXT_TYPES, vision_family("llava", create_tower, unread=("model.vision_tower.*",)))
