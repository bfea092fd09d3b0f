"""Writes tiny checkpoints as GGUF files, in the layout of llama.cpp's converter, with the gguf package's names."""

import json
import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mixtral"), "llama"),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), "bert"),
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
}
# From a config's fields to the keys under the architecture's name.
KEYS = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "sliding_window": "attention.sliding_window",
    **dict.fromkeys(("num_experts", "num_local_experts"), "expert_count"),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), "expert_used_count"),
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    **{name: name for name in ("attn_logit_softcapping", "final_logit_softcapping")},
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
MULTI_TOKEN_HEAD = {"mtp.fc.weight": "eh_proj", "mtp.norm.weight": "shared_head_norm"}
MULTI_TOKEN_HEAD |= {"mtp.pre_fc_norm_embedding.weight": "enorm", "mtp.pre_fc_norm_hidden.weight": "hnorm"}
# For each type: the offsets of a block's float16 factors, and a size for them that gives weights of about 0.1.
FACTORS = {
    "Q4_0": ((0,), 0.02),
    "Q4_1": ((0, 2), 0.01),
    "Q5_0": ((0,), 0.01),
    "Q5_1": ((0, 2), 5e-3),
    "Q8_0": ((0,), 1e-3),
    "IQ4_NL": ((0,), 1e-3),
    "IQ4_XS": ((0,), 6e-5),
    "Q6_K": ((208,), 6e-5),
    "Q4_K": ((0, 2), 3e-4),
    "Q5_K": ((0, 2), 2e-4),
    "Q3_K": ((108,), 2e-3),
    "Q2_K": ((80, 82), 5e-3),
}


def make_blocks(kind, shape, seed=0):
    """Random bytes that are a valid matrix of this type, since the package cannot quantize to most types."""
    rng, (size, num_bytes) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // size, num_bytes), np.uint8)
    if kind == "MXFP4":
        blocks[..., 0] = rng.integers(120, 124, blocks.shape[:-1])
    for offset in FACTORS[kind][0] if kind in FACTORS else ():
        factors = rng.uniform(0.5, 1.5, (*blocks.shape[:-1], 1)) * rng.choice([-1, 1], (*blocks.shape[:-1], 1))
        blocks[..., offset : offset + 2] = (factors * FACTORS[kind][1]).astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def write_gguf(path, metadata, tensors=(), types=None, widened=False, seed=0, **options):
    """`types` maps patterns of names to types, whose matrices get random blocks. `widened` writes those as floats."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None and value != []:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for index, (name, tensor) in enumerate(dict(tensors).items()):
        kind = next((kind for pattern, kind in (types or {}).items() if re.search(pattern, name)), None)
        if kind is None or tensor.ndim == 1 or not name.endswith("weight") or re.search("conv1d|gate_inp", name):
            writer.add_tensor(name, tensor.contiguous().numpy())
            continue
        blocks, kind = make_blocks(kind, tensor.shape, seed + index), gguf.GGMLQuantizationType[kind]
        writer.add_tensor(
            name, gguf.dequantize(blocks, kind) if widened else blocks, raw_dtype=None if widened else kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert(folder, path=None, edits=None, **options):
    metadata, tensors = translate(folder)
    return write_gguf(path or folder / "model.gguf", metadata | (edits or {}), tensors, **options)


def translate(folder):
    """A checkpoint's metadata and tensors."""
    c, stored = AutoConfig.from_pretrained(folder), json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES.get(c.model_type, c.model_type.replace("_", ""))
    architecture = "gemma-embedding" if stored.get("use_bidirectional_attention") is True else architecture
    own = {key: stored[name] for name, key in KEYS.items() if stored.get(name)}
    tensors = dict(_convert_tensors(c, architecture, load_file(folder / "model.safetensors")))
    if architecture == "bert":
        skipped = 0 if c.model_type == "bert" else c.pad_token_id + 1
        tensors["position_embd.weight"] = tensors["position_embd.weight"][skipped:]
        own["context_length"] -= skipped
    else:
        own |= _describe_decoder(c, architecture, tensors)
    if (pooling := folder / "1_Pooling" / "config.json").exists():
        own["pooling_type"] = 1 if "mean" in pooling.read_text() else 3
    for dense in folder.glob("*_Dense"):
        tensors[f"dense_{dense.name[0]}.weight"] = load_file(dense / "model.safetensors")["linear.weight"]
    metadata = {f"{architecture}.{key}": value for key, value in own.items()} | _describe_tokenizer(folder)
    counts = {"tokenizer.ggml.token_type_count": stored.get("type_vocab_size")}
    return {"general.architecture": architecture} | metadata | counts, tensors


def _describe_decoder(c, architecture, tensors):
    rope = c.rope_parameters.get("full_attention", c.rope_parameters)
    own = {"rope.freq_base": rope["rope_theta"]}
    own["rope.freq_base_swa"] = c.rope_parameters.get("sliding_attention", {}).get("rope_theta")
    if rope["rope_type"] in ("linear", "yarn"):
        own |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        own["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if rope["rope_type"] == "llama3":
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        plain = rope["rope_theta"] ** -(torch.arange(0, c.head_dim, 2) / c.head_dim)
        tensors["rope_freqs.weight"] = plain / ROPE_INIT_FUNCTIONS["llama3"](c)[0]
    if any(".nextn." in name for name in tensors):
        own |= {"block_count": c.num_hidden_layers + 1, "nextn_predict_layers": 1}
    if architecture == "gpt-oss":
        own["expert_feed_forward_length"] = c.intermediate_size
    if hasattr(c, "linear_value_head_dim"):
        own["ssm.inner_size"] = c.linear_value_head_dim * c.linear_num_value_heads
        own["rope.dimension_count"] = int(c.head_dim * rope["partial_rotary_factor"])
    if architecture == "gemma4":
        layers, dim = [c.per_layer_config[i] for i in range(c.num_hidden_layers)], c.per_layer_config[-1].head_dim
        own["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in c.layer_types]
        own["attention.head_count_kv"] = [layer.num_key_value_heads for layer in layers]
        own |= {"attention.key_length": dim, "attention.key_length_swa": layers[0].head_dim}
        own["feed_forward_length"] = [len(tensors[f"blk.{i}.ffn_up.weight"]) for i in range(len(layers))]
        tensors["rope_freqs.weight"] = torch.where(
            torch.arange(dim // 2) < dim * rope["partial_rotary_factor"] / 2, 1, 1e30
        )
    return own


def _describe_tokenizer(folder):
    """Of `make_checkpoint`'s byte-level tokenizer."""
    if not (folder / "tokenizer.json").exists():
        return {}
    stored = json.loads((folder / "tokenizer.json").read_text())
    plain, added = stored["model"]["vocab"], [token["content"] for token in stored["added_tokens"]]
    entries = {"model": "gpt2", "pre": "gpt-2", "tokens": [*sorted(plain, key=plain.get), *added]}
    entries |= {"token_type": [1] * len(plain) + [3] * len(added), "eos_token_id": len(plain) + len(added) - 1}
    template = {"tokenizer.chat_template": (folder / "chat_template.jinja").read_text()}
    return {f"tokenizer.ggml.{key}": value for key, value in entries.items()} | template


def _convert_tensors(c, architecture, stored):
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, c.num_hidden_layers + 1)
    for name, tensor in _stack_experts(stored).items():
        if own := MULTI_TOKEN_HEAD.get(name):
            yield f"blk.{c.num_hidden_layers}.nextn.{own}.weight", tensor + own.endswith("norm")
            continue
        name = name.replace("mtp.layers.0.", f"model.layers.{c.num_hidden_layers}.")
        name = re.sub(r"^(ro)?berta?\.", "", name)
        name = name if architecture == "bert" or name.startswith(("model.", "lm_head")) else f"model.{name}"
        if name.startswith("pooler."):
            continue
        for part, values in _convert_tensor(c, architecture, name, tensor):
            yield part if part.startswith("blk.") else names.get_name(part, (".weight", ".bias")), values.float()


def _stack_experts(stored):
    stacks = {}
    for name in sorted(stored, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(4), name)):
        stacks.setdefault(re.sub(r"(?<=experts)\.\d+", "", name), []).append(stored[name])
    return {name: stored[name] if name in stored else torch.stack(parts) for name, parts in stacks.items()}


def _convert_tensor(c, architecture, name, x):
    block = "blk." + "".join(re.findall(r"\d+", name)[:1])
    is_hybrid = hasattr(c, "linear_value_head_dim")
    if name.endswith("norm.weight") and "linear_attn" not in name:
        x = x + (is_hybrid or (architecture.startswith("gemma") and architecture != "gemma4"))
    if architecture in ("llama", "smollm3") and re.search(r"\.[qk]_proj\.", name):
        x = x.unflatten(0, (-1, 2, c.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if found := re.search(r"block_sparse_moe\.experts\.w(\d)", name):
        return [(f"{block}.ffn_{('gate', 'down', 'up')[int(found[1]) - 1]}_exps.weight", x)]
    if architecture == "gpt-oss" and ".experts." in name:
        member, x = ("bias", x) if name.endswith("bias") else ("weight", x.mT)
        parts = {"down": x} if "down" in name else {"gate": x[:, ::2], "up": x[:, 1::2]}
        return [(f"{block}.ffn_{part}_exps.{member}", values) for part, values in parts.items()]
    if name.endswith(("router.scale", "per_expert_scale")):
        return [(f"{block}.{'ffn_gate_inp' if name.endswith('.scale') else 'ffn_down_exps'}.scale", x)]
    if "linear_attn" in name:
        return _convert_delta(c, architecture, name, x.squeeze(), block)
    return [(name if name.endswith((".weight", ".bias")) else f"{name}.weight", x)]


def _convert_delta(c, architecture, name, x, block):
    num_keys, ratio = c.linear_num_key_heads, c.linear_num_value_heads // c.linear_num_key_heads
    if "qkvz" in name:
        sizes = [c.linear_key_head_dim] * 2 + [ratio * c.linear_value_head_dim] * 2
        *qkv, z = (part.flatten(0, 1) for part in x.unflatten(0, (num_keys, -1)).split(sizes, dim=1))
        return [(f"{block}.attn_qkv.weight", torch.cat(qkv)), (f"{block}.attn_gate.weight", z)]

    def tile(values):
        return values.unflatten(0, (num_keys, ratio, -1)).transpose(0, 1).flatten(0, 2)

    if architecture != "qwen3next" and "norm" not in name:
        first = 2 * num_keys * c.linear_key_head_dim if re.search("qkv|conv1d", name) else 0
        x = tile(x.T).T if "out_proj" in name else torch.cat([x[:first], tile(x[first:])])
    return [(name.replace("dt_bias", "dt_proj.bias"), -x.exp() if name.endswith("A_log") else x)]


def round_inputs(x):
    """The nearest rows that 8 bits and a scale for each 32 columns hold, which no kernel rounds further."""
    groups = x.split(32, dim=1)
    scales = [group.abs().amax(dim=1, keepdim=True) / 127 for group in groups]
    return torch.cat([(group / scale).round() * scale for group, scale in zip(groups, scales, strict=True)], dim=1)
