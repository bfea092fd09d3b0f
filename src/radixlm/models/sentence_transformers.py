"""Reads sentence-transformers' files (modules.json, pooling and dense configs), and refuses what is not implemented."""

from dataclasses import dataclass, field
from functools import partial
from glob import escape
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from radixlm.checkpoint import fetch_files
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.layers.pooling_head import ACTIVATIONS, Dense
from radixlm.model_loader.weight_files import open_weights

T = TypeVar("T")
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Size = Annotated[int, Meta(ge=1)]
Vector = Literal["sentence_embedding"]

# The older spelling has a switch for each mode. Their vectors are joined in this order.
SWITCHES: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
FILES = ("modules.json", "sentence_*_config.json", "config_sentence_transformers.json", "tokenizer_config.json")


@dataclass
class EmbeddingPipeline:
    """The steps around the transformer that turn a text into its vector."""

    modes: tuple[Mode, ...]  # their vectors are joined
    head: list[Dense] = field(default_factory=list)
    is_normalized: bool = False
    max_length: int | None = None
    prefix: str = ""
    lowercases: bool = False
    activation: str | None = None  # of a cross-encoder's score


# The files' fields. Where a type admits only the default, other values are not implemented.


class _Module(Struct):
    type: str
    path: Annotated[str, Meta(pattern=r"^(\w[\w.-]*)?$")] = ""


class _Model(Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: None = None


class _Transformer(Struct):
    max_seq_length: Annotated[int, Meta(ge=2)] | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification"] = "feature-extraction"
    modality_config: dict[Literal["text"], Any] = {}
    processing_kwargs: Annotated[dict[str, Any], Meta(max_length=0)] | None = None
    query_length: None = None
    document_length: None = None
    query_expansion: None = None


class _Tokenizer(Struct):
    model_max_length: float | None = None


class _Pooling(Struct):
    pooling_mode: Mode | Annotated[tuple[Mode, ...], Meta(min_length=1)] | None = None
    include_prompt: bool = True


class _Normalize(Struct):
    module_input_name: Vector = "sentence_embedding"
    module_output_name: Vector | None = None


class _Dense(_Normalize, kw_only=True):
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False


def apply_files(config: Any, args: ServerArgs, pipeline: EmbeddingPipeline, *, is_classifier: bool) -> None:
    """Change `pipeline`, which holds the architecture's defaults, as the checkpoint's files say."""
    if stored := getattr(config, "gguf_pooling", None):  # a GGUF file has these two settings, and no files
        pipeline.modes = (stored["mode"],) if stored["mode"] else pipeline.modes
        pipeline.head += [Dense(name, inputs, outputs, bias=False) for name, outputs, inputs in stored["dense"]]
        return
    folder = fetch_files(config, "config.json", *FILES)
    if not (folder / "modules.json").is_file():
        return
    modules = _read(folder / "modules.json", list[_Module])
    kinds = [module.type.rpartition(".")[2] for module in modules]
    last = ["Normalize"] if kinds[-1:] == ["Normalize"] else []
    expected = ["Transformer"] + ([] if is_classifier else ["Pooling", *["Dense"] * kinds.count("Dense"), *last])
    if kinds != expected or modules[0].path or not all(m.type.startswith("sentence_transformers.") for m in modules):
        wanted = "Transformer alone" if is_classifier else "Transformer, Pooling, any Dense and at most one Normalize"
        raise StartupError(
            f"modules.json lists {', '.join(module.type for module in modules)}, which is not supported; use a model "
            f"with sentence-transformers' own {wanted}, and the transformer in the top folder"
        )

    model = _read(folder / "config_sentence_transformers.json", _Model)
    transformer = _read(min(folder.glob("sentence_*_config.json"), default=folder / "absent"), _Transformer)
    longest = transformer.max_seq_length or _read(folder / "tokenizer_config.json", _Tokenizer).model_max_length
    pipeline.max_length = int(longest) if longest and longest >= 2 else None
    pipeline.prefix = model.prompts.get(model.default_prompt_name or "") or ""
    pipeline.lowercases = transformer.do_lower_case
    pipeline.activation = model.activation_fn or pipeline.activation
    if is_classifier:
        return

    fetch_files(config, *(f"{escape(module.path)}/config.json" for module in modules[1:]))
    pipeline.modes = _read_modes(folder / modules[1].path / "config.json", has_prefix=bool(pipeline.prefix))
    pipeline.is_normalized = bool(last)
    if last:
        _read(folder / modules[-1].path / "config.json", _Normalize)
    size = len(pipeline.modes) * config.get_text_config().hidden_size
    for module in modules[2 : len(modules) - len(last)]:
        pipeline.head.append(_read_dense(folder, module.path, size, args))
        size = pipeline.head[-1].num_outputs


def name_activation(path: str) -> str:
    """The class name in an import path such as torch.nn.modules.activation.Tanh. Nothing is imported."""
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in ACTIVATIONS:
        raise StartupError(f"the activation {path!r} is not supported; use a model with {', '.join(ACTIVATIONS)}")
    return name


def _read_modes(path: Path, *, has_prefix: bool) -> tuple[Mode, ...]:
    if not path.is_file():
        raise StartupError(f"{path} is missing, and modules.json needs it; download it again")
    pooling, fields = _read(path, _Pooling), _read(path, dict[str, Any])
    if has_prefix and not pooling.include_prompt:
        raise StartupError(f"{path} leaves the default prompt out of the pooling, which is not supported")
    modes = pooling.pooling_mode or tuple(mode for switch, mode in SWITCHES.items() if fields.get(switch)) or "mean"
    return (modes,) if isinstance(modes, str) else modes


def _read_dense(folder: Path, name: str, num_inputs: int, args: ServerArgs) -> Dense:
    dense = _read(path := folder / name / "config.json", _Dense)
    if dense.use_residual:
        raise StartupError(f"{path} asks for use_residual, which is not supported")
    if dense.in_features != num_inputs:
        raise StartupError(f"{path} has {dense.in_features} in_features, but gets {num_inputs}; download it again")
    source = None if args.load_format == "dummy" else partial(open_weights, args, name)
    activation = name_activation(dense.activation_function)
    return Dense("linear", num_inputs, dense.out_features, dense.bias, activation, source)


def _read(path: Path, kind: type[T]) -> T:
    """An absent file stands for the defaults."""
    try:
        return msgspec.json.decode(path.read_bytes() if path.is_file() else b"{}", type=kind)
    except (OSError, msgspec.DecodeError) as error:
        raise StartupError(f"{path} is damaged, or asks for something that is not supported ({error})") from None
