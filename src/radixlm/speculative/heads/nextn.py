"""The multi-token prediction (MTP) heads that some families publish with the model. SGLang calls them NEXTN."""

from copy import deepcopy
from typing import Any, NamedTuple

from radixlm.errors import StartupError
from radixlm.layers import Block, Decoder, RMSNorm
from radixlm.model_loader.weight_files import WeightFiles
from radixlm.model_loader.weight_names import WeightNames
from radixlm.models.moe_blocks import V3_TYPES
from radixlm.models.registry import find_family
from radixlm.speculative.checkpoints import DraftCheckpoint
from radixlm.speculative.heads import deepseek_v4, qwen4
from radixlm.speculative.heads.base import Columns
from radixlm.speculative.heads.eagle import FusingHead

QWEN_TYPES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
TYPES_WITH_HEADS = (*V3_TYPES, *QWEN_TYPES, *qwen4.QWEN4_TYPES, "deepseek_v4", "nemotron_h")
WITH_HEADS = "DeepSeek V3 to V4, GLM-4.5 to 5.2, Qwen3-Next, Qwen3.5, Qwen4 and Nemotron-H"


class HeadLayout(NamedTuple):
    """Where a family stores its head."""

    num_blocks: int
    renamed: tuple[str, str]  # the prefix of the model's blocks, and that of the head's
    modules: list[str]  # the fusing matrix, the token's norm, the features' norm, and the final norm


def read_nextn(config: Any, model: Decoder, files: WeightFiles | None) -> DraftCheckpoint:
    """`config` is the model's, since the head's blocks are of its family. Only the first of several heads is used."""
    config = deepcopy(config)
    c, family = config.get_text_config(), find_family(config)
    if c.model_type in qwen4.QWEN4_TYPES:
        _check_stored(qwen4.TOKEN_MATRIX, files)
        return qwen4.read_qwen4_head(c, model, files)
    if c.model_type == "deepseek_v4":
        _check_stored(deepseek_v4.TOKEN_MATRIX, files)
        return deepseek_v4.read_deepseek_v4_head(c, model, files)
    num_blocks, renamed, modules = _describe_head(c, files)
    _check_stored(modules[0], files)

    built = family.build(config)
    blocks, norm = [block for block in built.blocks[-num_blocks:] if isinstance(block, Block)], built.norm
    assert isinstance(norm, RMSNorm) and len(blocks) == num_blocks
    columns = Columns.split(2, c.hidden_size, (c.hidden_size,), bias=False)
    head = FusingHead(columns, blocks, *(RMSNorm(norm.size, norm.eps, norm.offset) for _ in range(3)))
    head.body = Decoder(model.embedding, model.rope, blocks, model.norm, model.head)
    own = zip(("fuse.{}", "token_norm", "feature_norm", "norm"), modules, strict=True)
    names = {**family.find_names(config), **{path: (module,) for path, module in own}}
    return DraftCheckpoint(head, WeightNames(names, unread=("*",)), files, renamed)


def _check_stored(module: str, files: WeightFiles | None) -> None:
    if files is not None and f"{module}.weight" not in files:
        raise StartupError(f"it has no multi-token head ({module}.weight); give another --speculative-algorithm")


def _describe_head(c: Any, files: WeightFiles | None) -> HeadLayout:
    """It also changes the config, so that the last blocks that it describes are the head's."""
    if c.model_type in QWEN_TYPES:
        c.num_hidden_layers, c.layer_types = 1, ["full_attention"]
        modules = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
        return HeadLayout(1, ("model.layers.0.", "mtp.layers.0."), modules)
    if c.model_type in V3_TYPES:
        is_apart = files is not None and "model.layers.0.eh_proj.weight" in files
        prefix = f"model.layers.{0 if is_apart else c.num_hidden_layers}."
        c.num_hidden_layers += 1
        modules = [prefix + name for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
        return HeadLayout(1, ("model.layers.0.", prefix), modules)
    if c.model_type == "nemotron_h":
        c.layer_types = kinds = list(c.mtp_layers_block_type)
        if "linear_attention" in kinds or "full_attention" not in kinds:
            raise StartupError("its head must have attention and no Mamba layer; give another --speculative-algorithm")
        modules = [f"mtp.layers.0.{name}" for name in ("eh_proj", "enorm", "hnorm")]
        final_norm = f"mtp.layers.{len(kinds) - 1}.final_layernorm"
        return HeadLayout(len(kinds), ("backbone.layers.", "mtp.layers."), [*modules, final_norm])
    raise StartupError(f"NEXTN is for {WITH_HEADS}, and for Gemma 4's assistants; give another --speculative-algorithm")
