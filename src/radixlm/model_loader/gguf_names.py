"""Maps a GGUF file's tensors back to those of the checkpoint that it was converted from.

llama.cpp's converter renames every tensor, and for some families also splits, reorders or shifts it. A `Recipe` undoes
that, so the families and LoRA adapters see the tensors that they know.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from radixlm.checkpoint.gguf_config import Size, count_layers, read_head_dim
from radixlm.gguf_file import GgufFile, GgufTensor

# Each table is by GGUF's name of a module or, where that does not keep its .weight or .bias, of a tensor.
DECODER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    **{name: name for name in ("dense_2", "dense_3")},
}
BLOCK = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    **dict.fromkeys(("ffn_norm", "post_attention_norm"), "post_attention_layernorm"),
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_exps.weight": f"mlp.experts.{part}_proj" for part in ("gate_up", "down")},
}
MIXTRAL_BLOCK = BLOCK | {
    "ffn_gate_inp": "block_sparse_moe.gate",
    **{f"ffn_{part}_exps.weight": f"block_sparse_moe.experts.{part}_proj" for part in ("gate_up", "down")},
}
GPT_OSS_BLOCK = BLOCK | {
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
    **{f"ffn_{part}_exps.bias": f"mlp.experts.{part}_proj_bias" for part in ("gate_up", "down")},
}
GEMMA_BLOCK = BLOCK | {
    "ffn_norm": "pre_feedforward_layernorm",
    **{f"post_ffw_norm{which}": f"post_feedforward_layernorm{which}" for which in ("", "_1", "_2")},
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{part}_exps.weight": f"experts.{part}_proj" for part in ("gate_up", "down")},
}
HYBRID_BLOCK = BLOCK | {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
MULTI_TOKEN_HEAD = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
BERT = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "cls": "pooler.dense",
    "cls.output": "classifier",
}
BERT_BLOCK = {
    **{f"attn_{part[0]}": f"attention.self.{part}" for part in ("query", "key", "value")},
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
HYBRIDS = ("qwen3next", "qwen35", "qwen35moe")
BLOCKS = {
    "llama": MIXTRAL_BLOCK,
    "gpt-oss": GPT_OSS_BLOCK,
    "bert": BERT_BLOCK,
    **dict.fromkeys(("gemma2", "gemma3", "gemma4", "gemma-embedding"), GEMMA_BLOCK),
    **dict.fromkeys(HYBRIDS, HYBRID_BLOCK),
}
ROTATE_PAIRS = ("llama", "smollm3")  # their queries and keys are stored for a RoPE that turns neighbouring rows
SHIFT_NORMS = ("gemma", "gemma2", "gemma3", "gemma-embedding", *HYBRIDS)  # their norms are stored as 1 + weight


@dataclass(frozen=True)
class Recipe:
    """How to make a checkpoint's tensor. Its rows run along all dimensions but the last, or are a vector's values."""

    sources: tuple[GgufTensor, ...]  # their rows follow each other
    shape: tuple[int, ...]
    is_vector: bool
    rows: Tensor | None = None  # those to take, in order
    column_runs: Tensor | None = None  # the order in which to take equal runs of columns
    convert: Callable[[Tensor], Tensor] | None = None  # of the values, in float32
    is_transposed: bool = False  # whether the checkpoint has the last two dimensions of `shape` swapped


def list_recipes(file: GgufFile) -> dict[str, Recipe]:
    """By the checkpoint's name of each tensor."""
    architecture, num_layers, recipes = file.architecture, count_layers(file), {}
    blocks, stem = BLOCKS.get(architecture, BLOCK), "encoder.layer" if architecture == "bert" else "model.layers"
    for name, recipe in _regroup(file):
        if block := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
            layer, member = int(block[1]), block[2]
            prefix = f"{stem}.{layer}." if layer < num_layers else f"mtp.layers.{layer - num_layers}."
            renamed = _rename(member, blocks, prefix) or _rename(member, MULTI_TOKEN_HEAD)
        else:
            member, renamed = name, _rename(name, BERT if architecture == "bert" else DECODER)
        if renamed is None or renamed in recipes:
            raise file.refuse(f"has the tensor {name!r:.100}, which radixlm has no place for", "use its safetensors")
        recipes[renamed] = _restore(file, member, recipe)
    return recipes


def _rename(name: str, table: dict[str, str], prefix: str = "") -> str | None:
    module, _, member = name.rpartition(".")
    if name in table:
        return prefix + table[name]
    return f"{prefix}{table[module]}.{member}" if module in table and member in ("weight", "bias") else None


def _regroup(file: GgufFile) -> Iterator[tuple[str, Recipe]]:
    """Join the experts' gate and up matrices, and split what a hybrid's file may have fused."""
    for name, tensor in file.tensors.items():
        recipe = Recipe((tensor,), tensor.shape, len(tensor.shape) == 1 or name.endswith(".bias"))
        prefix, _, module = name.rpartition(".")[0].rpartition(".")
        if module == "ffn_gate_exps" and (up := file.tensors.get(name.replace("_gate_", "_up_"))):
            yield name.replace("_gate_", "_gate_up_"), _join_experts(file, recipe, up)
        elif module == "ffn_up_exps" and name.replace("_up_", "_gate_") in file.tensors:
            continue
        elif module in ("ssm_in", "ssm_ba", "attn_qkv_gate", "ssm_beta_alpha") and file.architecture in HYBRIDS:
            yield from ((f"{prefix}.{part}.weight", each) for part, each in _split_inputs(file, module, recipe))
        elif name != "rope_freqs.weight":  # which is part of the config
            yield name, recipe


def _join_experts(file: GgufFile, gate: Recipe, up: GgufTensor) -> Recipe:
    """Each expert's gate comes before its up matrix, but in gpt-oss their rows alternate."""
    if up.shape != gate.shape or len(up.shape) < 2:
        raise file.refuse("has experts whose gate and up matrices differ in shape")
    count, inner, *rest = gate.shape
    sizes = (2, count * inner, 1) if file.architecture == "gpt-oss" else (2, count, inner)
    return replace(gate, sources=(*gate.sources, up), shape=(count, 2 * inner, *rest), rows=_swap(*sizes))


def _split_inputs(file: GgufFile, module: str, fused: Recipe) -> Iterator[tuple[str, Recipe]]:
    """Qwen3-Next fuses its inputs by key head, and Qwen3.5 puts them one after the other."""
    num_keys, num_values = file.get(".ssm.group_count", Size), file.get(".ssm.time_step_rank", Size)
    keys, values = num_keys * file.get(".ssm.state_size", Size), file.get(".ssm.inner_size", Size)
    sizes = [keys, keys, values, values] if module in ("ssm_in", "attn_qkv_gate") else [num_values, num_values]
    num_groups = num_keys if module in ("ssm_in", "ssm_ba") else 1
    if fused.shape[0] != sum(sizes) or num_values % num_keys:
        raise file.refuse(f"has a {module} that does not fit its heads")
    pieces = torch.arange(sum(sizes)).view(num_groups, -1).split([size // num_groups for size in sizes], dim=1)
    first, last = torch.cat([piece.flatten() for piece in pieces[:-1]]), pieces[-1].flatten()
    names = ("attn_qkv", "attn_gate") if sizes[2:] else ("ssm_beta", "ssm_alpha")
    for name, rows in zip(names, (first, last), strict=True):
        yield name, replace(fused, shape=(len(rows), *fused.shape[1:]), rows=rows)


def _restore(file: GgufFile, member: str, recipe: Recipe) -> Recipe:
    architecture, module = file.architecture, member.partition(".")[0]
    if architecture in ROTATE_PAIRS and module in ("attn_q", "attn_k"):
        dim = read_head_dim(file)
        if recipe.shape[0] % dim or dim % 2:
            raise file.refuse(f"has a {member} that does not fit its heads")
        return replace(recipe, rows=torch.arange(recipe.shape[0]).view(-1, dim // 2, 2).mT.flatten())
    if architecture in SHIFT_NORMS and member.endswith("norm.weight") and module != "ssm_norm":
        return replace(recipe, convert=lambda weight: weight - 1)
    if architecture == "gpt-oss" and member.endswith("_exps.weight"):
        return replace(recipe, is_transposed=True)
    if module == "ssm_a":
        recipe = replace(recipe, convert=lambda rates: (-rates).log())
    return _group_values(file, module, recipe) if architecture in ("qwen35", "qwen35moe") else recipe


def _group_values(file: GgufFile, module: str, recipe: Recipe) -> Recipe:
    """The file has each key head's first value head, then each one's second. A checkpoint has them by key head."""
    num_keys, num_values = file.get(".ssm.group_count", Size), file.get(".ssm.time_step_rank", Size)
    ratio, dim = num_values // num_keys, file.get(".ssm.inner_size", Size) // num_values
    if module == "ssm_out" and ratio > 1:
        return replace(recipe, column_runs=_swap(ratio, num_keys, 1))
    rows_per_head = dict.fromkeys(("attn_qkv", "attn_gate", "ssm_conv1d"), dim)
    rows_per_head |= dict.fromkeys(("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"), 1)
    if module not in rows_per_head or ratio == 1:
        return recipe
    rows = torch.arange(recipe.shape[0]) if recipe.rows is None else recipe.rows
    if len(rows) < len(order := _swap(ratio, num_keys, rows_per_head[module])):
        raise file.refuse(f"has a {module} that does not fit its heads")
    return replace(recipe, rows=torch.cat([rows[: -len(order)], rows[-len(order) :][order]]))  # the values come last


def _swap(outer: int, middle: int, inner: int) -> Tensor:
    """The order that turns rows of [outer, middle, inner] into [middle, outer, inner]."""
    return torch.arange(outer * middle * inner).view(outer, middle, inner).transpose(0, 1).flatten()
