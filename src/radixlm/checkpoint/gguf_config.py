"""Turns a GGUF file's metadata into the config.json and generation_config.json that its model was converted from.

What llama.cpp's converter leaves out, such as Gemma's pattern of windows, gets the value that llama.cpp assumes.
"""

from collections.abc import Callable
from typing import Annotated

import numpy as np
from msgspec import Meta

from radixlm.checkpoint.custom_config import Fields
from radixlm.checkpoint.quantization import Scheme
from radixlm.gguf_file import GgufFile

Size = Annotated[int, Meta(ge=1, le=1 << 30)]
Count = Annotated[int, Meta(ge=1, le=4096)]  # of layers or experts
SizeOrZero = Annotated[int, Meta(ge=0, le=1 << 30)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
Factor = Annotated[float, Meta(ge=0, le=4096)]  # a scaling or a soft cap, which 0 turns off
FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}
POOLS_TO_RANK = 4
SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
SAMPLING |= {"penalty_repeat": "repetition_penalty"}
YARN = {"yarn_attn_factor": "attention_factor", "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}
# Keys that would change the arithmetic, with the values at which they do not.
NEUTRAL = {".rope.scaling.attn_factor": 1.0, ".rope.scaling.yarn_ext_factor": 1.0, ".rope.scaling.alpha": 0.0}
NEUTRAL |= {".rope.scaling.yarn_log_multiplier": 0.0, ".attention.scale": 0.0, ".expert_weights_scale": 1.0}
# A file has one EOS token where a generation config has several. llama.cpp knows the others by their text too.
STOP_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>"),
    *("<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<EOT>"),
}
NORMAL_TOKEN, CONTROL_TOKEN = 1, 3


def read_config(file: GgufFile) -> Fields:
    if (read := ARCHITECTURES.get(file.architecture)) is None:
        raise file.refuse(
            f"has the architecture {file.architecture!r:.60}, and GGUF is supported for {', '.join(ARCHITECTURES)}",
            "use the model's safetensors",
        )
    for key, neutral in NEUTRAL.items():
        if (value := file.get(key, float, neutral)) != neutral:
            raise file.refuse(f"sets {key[1:]} to {value}, which is not supported", "use the model's safetensors")
    if len(embedding := _get_shape(file, "token_embd.weight")) != 2:
        raise file.refuse("has a token_embd.weight that is not a matrix")
    config = {
        "vocab_size": embedding[0],
        "hidden_size": file.get(".embedding_length", Size),
        "num_hidden_layers": count_layers(file),
        "num_attention_heads": file.get(".attention.head_count", Size),
        "max_position_embeddings": file.get(".context_length", Annotated[int, Meta(ge=1, le=1 << 24)]),
        "dtype": FLOAT_TYPES.get(_find_main_type(file), "bfloat16"),
        **{f"{role}_token_id": None for role in ("bos", "eos", "pad")},
        "gguf_pooling": _read_pooling(file),
    }
    return config | read(file)


def read_generation_config(file: GgufFile) -> Fields:
    tokens, kinds = file.get("tokenizer.ggml.tokens", list, []), file.get("tokenizer.ggml.token_type", list, [])
    stops = [file.get(f"tokenizer.ggml.{role}_token_id", int, None) for role in ("eos", "eot", "eom")]
    stops += [
        index
        for index, (token, kind) in enumerate(zip(tokens, kinds, strict=False))
        if kind == CONTROL_TOKEN or (kind != NORMAL_TOKEN and token != "</s>")  # in Gemma that is an HTML tag
        if token in STOP_TOKENS
    ]
    sampling = {ours: file.get(f"general.sampling.{theirs}", int | float, None) for theirs, ours in SAMPLING.items()}
    return sampling | {"eos_token_id": stops}


def read_scheme(file: GgufFile) -> Scheme | None:
    """None for a file of floats, which --quantization can quantize as it does any other."""
    if all(tensor.type in FLOAT_TYPES for tensor in file.tensors.values()):
        return None
    num_bytes = sum(tensor.num_bytes for tensor in file.tensors.values())
    return Scheme("gguf", max(round(8 * num_bytes / sum(np.prod(t.shape) for t in file.tensors.values())), 4))


def _find_main_type(file: GgufFile) -> str:
    return max(file.tensors.values(), key=lambda tensor: tensor.num_bytes).type


def _get_shape(file: GgufFile, name: str) -> tuple[int, ...]:
    if name not in file.tensors:
        raise file.refuse(f"lacks the tensor {name}")
    return file.tensors[name].shape


def _has(file: GgufFile, ending: str) -> bool:
    return any(name.endswith(ending) for name in file.tensors)


def count_layers(file: GgufFile) -> int:
    """Without those of a multi-token head, which come last."""
    num_blocks: int = file.get(".block_count", Count)
    if (num_extra := int(file.get(".nextn_predict_layers", SizeOrZero, 0))) >= num_blocks:
        raise file.refuse(f"has {num_blocks} blocks, and gives {num_extra} to its multi-token head")
    return num_blocks - num_extra


def _read_by_layer(file: GgufFile, key: str, default: int) -> list[int]:
    value = file.get(key, Size | Annotated[list[Size], Meta(min_length=count_layers(file))], default)
    return value if isinstance(value, list) else [value] * count_layers(file)


def _read_pooling(file: GgufFile) -> Fields:
    """What sentence-transformers' files would say. `models/sentence_transformers.py` applies it."""
    dense = [(name, *file.tensors[key].shape) for name in ("dense_2", "dense_3") if _has(file, key := f"{name}.weight")]
    return {"mode": POOLING_MODES.get(file.get(".pooling_type", int, 0)), "dense": dense}


def read_head_dim(file: GgufFile) -> int:
    share = file.get(".embedding_length", Size) // file.get(".attention.head_count", Size)
    return int(file.get(".attention.key_length", Size, share))


def _read_rope_divisors(file: GgufFile) -> list[float] | None:
    """The converter stores Llama 3's scaling, and Gemma 4's, as a divisor for each frequency."""
    if (tensor := file.tensors.get("rope_freqs.weight")) is None:
        return None
    if tensor.type != "F32" or tensor.shape != (read_head_dim(file) // 2,):
        raise file.refuse("has a rope_freqs.weight that does not fit its heads")
    return list(np.fromfile(tensor.path, np.float32, tensor.shape[0], offset=tensor.offset).tolist())


def _read_rope(file: GgufFile, *, truncates: bool = True) -> Fields:
    rope = {"rope_type": "default", "rope_theta": file.get(".rope.freq_base", Positive, 10000.0)}
    longest, kind = file.get(".context_length", Size), file.get(".rope.scaling.type", str, "linear")
    factor = file.get(".rope.scaling.factor", Factor, 0) or file.get(".rope.scale_linear", Factor, 0) or 1.0
    is_scaled, divisors = kind != "none" and factor != 1.0, _read_rope_divisors(file)
    if kind not in ("none", "linear", "yarn") or (is_scaled and divisors):
        raise file.refuse(f"has the RoPE scaling {kind!r:.40}, which is not supported", "use the model's safetensors")
    if divisors:  # LongRoPE is transformers' one way to give a divisor for each frequency
        rope |= {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors, "factor": 1.0}
        return rope | {"attention_factor": 1.0, "original_max_position_embeddings": longest}
    if is_scaled and kind == "yarn":
        rope["original_max_position_embeddings"] = file.get(".rope.scaling.original_context_length", Size, longest)
        rope["truncate"] = file.get(".rope.scaling.yarn_truncate", bool, truncates)
        rope |= {ours: value for key, ours in YARN.items() if (value := file.get(f".rope.scaling.{key}", float, None))}
    return rope | {"rope_type": kind, "factor": factor} if is_scaled else rope


def _read_layer_types(file: GgufFile, period: int) -> list[str]:
    """The last layer of each period has full attention."""
    pattern = file.get(".attention.sliding_window_pattern", Size | list[bool], period)
    slides = pattern if isinstance(pattern, list) else [(i + 1) % pattern for i in range(count_layers(file))]
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _decoder(file: GgufFile, model_type: str, stem: str) -> Fields:
    """The fields that all decoders share. `stem` begins the name of transformers' classes."""
    if (pooling := file.get(".pooling_type", int, 0)) == POOLS_TO_RANK:
        raise file.refuse("is a reranker that was converted without its output head", "use the model's safetensors")
    num_heads = file.get(".attention.head_count", Size)
    config = {
        "model_type": model_type,
        "architectures": [stem + ("Model" if pooling else "ForCausalLM")],
        "intermediate_size": _read_by_layer(file, ".feed_forward_length", 1)[0],
        "num_key_value_heads": _read_by_layer(file, ".attention.head_count_kv", num_heads)[0],
        "head_dim": read_head_dim(file),
        "rms_norm_eps": file.get(".attention.layer_norm_rms_epsilon", Positive),
        "rope_parameters": _read_rope(file),
        "attention_bias": _has(file, ".attn_output.bias"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }
    return config if file.get(".attention.causal", bool, True) else config | {"is_causal": False}


def _experts(file: GgufFile, count_key: str) -> Fields:
    return {count_key: file.get(".expert_count", Count), "num_experts_per_tok": file.get(".expert_used_count", Count)}


def _llama(file: GgufFile) -> Fields:
    """Mistral and Mixtral too. The converter leaves out their window, so they attend to the whole context."""
    if file.get(".rope.dimension_count", int, dim := read_head_dim(file)) != dim:
        raise file.refuse("rotates only a part of each head, which Llama does not")
    if file.get(".expert_count", int, 0):
        return _decoder(file, "mixtral", "Mixtral") | _experts(file, "num_local_experts") | {"sliding_window": None}
    return _decoder(file, "llama", "Llama") | {"mlp_bias": _has(file, ".ffn_down.bias")}


def _smollm3(file: GgufFile) -> Fields:
    usual = [(layer + 1) % 4 for layer in range(count_layers(file))]
    rotates = file.get(".attention.rope_pattern", list[bool], usual)
    return _decoder(file, "smollm3", "SmolLM3") | {"no_rope_layers": [int(bool(each)) for each in rotates]}


def _qwen_experts(file: GgufFile) -> Fields:
    config = _experts(file, "num_experts") | {"moe_intermediate_size": file.get(".expert_feed_forward_length", Size)}
    dense = [layer for layer in range(count_layers(file)) if f"blk.{layer}.ffn_down.weight" in file.tensors]
    config |= {"norm_topk_prob": file.get(".expert_weights_norm", bool, file.architecture != "qwen2moe")}
    shared = file.get(".expert_shared_feed_forward_length", Size) if _has(file, "_shexp.weight") else 0
    return config | {"mlp_only_layers": dense, "shared_expert_intermediate_size": shared}


def _qwen_hybrid(file: GgufFile) -> Fields:
    """Qwen3-Next is served as Qwen3.5, which it differs from only in how its checkpoints fuse matrices."""
    if file.get(".expert_count", int, 0):
        config = _decoder(file, "qwen3_5_moe_text", "Qwen3_5Moe") | _qwen_experts(file)
    else:
        config = _decoder(file, "qwen3_5_text", "Qwen3_5")
    num_values, layers = file.get(".ssm.time_step_rank", Size), range(count_layers(file))
    config["rope_parameters"]["partial_rotary_factor"] = file.get(".rope.dimension_count", Size) / config["head_dim"]
    return config | {
        "layer_types": ["linear_attention" if f"blk.{i}.ssm_a" in file.tensors else "full_attention" for i in layers],
        "linear_conv_kernel_dim": file.get(".ssm.conv_kernel", Size),
        "linear_key_head_dim": file.get(".ssm.state_size", Size),
        "linear_num_key_heads": file.get(".ssm.group_count", Size),
        "linear_num_value_heads": num_values,
        "linear_value_head_dim": file.get(".ssm.inner_size", Size) // num_values,
        "mtp_num_hidden_layers": file.get(".nextn_predict_layers", int, 0),
    }


def _gemma_windows(file: GgufFile, period: int, layers_of_27b: int) -> Fields:
    """The 27B sizes scale their attention differently, and only their number of layers shows it."""
    share = file.get(".embedding_length", Size) // file.get(".attention.head_count", Size)
    window = file.get(".attention.sliding_window", SizeOrZero, 4096 if file.architecture == "gemma2" else 0)
    return {
        "query_pre_attn_scalar": share if count_layers(file) == layers_of_27b else read_head_dim(file),
        "layer_types": _read_layer_types(file, period if window else 1),
        "sliding_window": window or 4096,
        "attn_logit_softcapping": file.get(".attn_logit_softcapping", Factor, None) or None,
        "final_logit_softcapping": file.get(".final_logit_softcapping", Factor, None) or None,
    }


def _two_ropes(file: GgufFile, full: Fields) -> Fields:
    local = {"rope_type": "default", "rope_theta": file.get(".rope.freq_base_swa", Positive, 10000.0)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}


def _gemma3(file: GgufFile) -> Fields:
    return _decoder(file, "gemma3_text", "Gemma3") | _gemma_windows(file, 6, 62) | _two_ropes(file, _read_rope(file))


def _embedding_gemma(file: GgufFile) -> Fields:
    return _gemma3(file) | {"architectures": ["Gemma3TextModel"], "use_bidirectional_attention": True}


def _gemma4(file: GgufFile) -> Fields:
    config, kinds = _decoder(file, "gemma4_text", "Gemma4"), _read_layer_types(file, 6)
    divisors = _read_rope_divisors(file) or [1.0]
    full = {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1.0) / len(divisors)}
    num_heads = _read_by_layer(file, ".attention.head_count_kv", config["num_key_value_heads"])
    by_kind, widths = dict(zip(kinds, num_heads, strict=False)), _read_by_layer(file, ".feed_forward_length", 1)
    first_full = kinds.index("full_attention") if "full_attention" in kinds else 0
    if file.get(".expert_count", int, 0):
        config |= {"enable_moe_block": True, "num_experts": file.get(".expert_count", Count)}
        config |= {"top_k_experts": file.get(".expert_used_count", Count)}
        config |= {"moe_intermediate_size": file.get(".expert_feed_forward_length", Size)}
    return config | {
        **_two_ropes(file, full | {"rope_theta": file.get(".rope.freq_base", Positive)}),
        "layer_types": kinds,
        "sliding_window": file.get(".attention.sliding_window", Size),
        "head_dim": file.get(".attention.key_length_swa", Size),
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": by_kind.get("sliding_attention", num_heads[0]),
        "num_global_key_value_heads": by_kind.get("full_attention"),
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": file.get(".attention.shared_kv_layers", SizeOrZero, 0),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": file.get(".embedding_length_per_layer_input", SizeOrZero, 0),
        "vocab_size_per_layer_input": _get_shape(file, "token_embd.weight")[0],
        "final_logit_softcapping": file.get(".final_logit_softcapping", Factor, None) or None,
    }


def _gpt_oss(file: GgufFile) -> Fields:
    return _decoder(file, "gpt_oss", "GptOss") | {
        **_experts(file, "num_local_experts"),
        "intermediate_size": file.get(".expert_feed_forward_length", Size),
        "layer_types": _read_layer_types(file, 2),
        "sliding_window": file.get(".attention.sliding_window", Size),
        "rope_parameters": _read_rope(file, truncates=False),
    }


def _bert(file: GgufFile) -> Fields:
    """RoBERTa and XLM-RoBERTa too: without the positions that they skip, which the converter drops, they are BERT."""
    config: Fields = {
        "model_type": "bert",
        "architectures": ["BertModel"],
        "intermediate_size": file.get(".feed_forward_length", Size),
        "layer_norm_eps": file.get(".attention.layer_norm_epsilon", Positive),
        "type_vocab_size": file.get("tokenizer.ggml.token_type_count", Size),
    }
    if not _has(file, "cls.weight") and not _has(file, "cls.output.weight"):
        return config
    if not _has(file, "cls.weight") or not _has(file, "cls.output.weight"):
        raise file.refuse("is a classifier that was converted without its pooler", "use the model's safetensors")
    shape = _get_shape(file, "cls.output.weight")
    usual = [f"LABEL_{index}" for index in range(shape[0] if len(shape) > 1 else 1)]
    labels = file.get(".classifier.output_labels", list[str], usual)
    return config | {"architectures": ["BertForSequenceClassification"], "id2label": dict(enumerate(labels))}


ARCHITECTURES: dict[str, Callable[[GgufFile], Fields]] = {
    "llama": _llama,
    "smollm3": _smollm3,
    "qwen2": lambda file: _decoder(file, "qwen2", "Qwen2"),
    "qwen2moe": lambda file: _decoder(file, "qwen2_moe", "Qwen2Moe") | _qwen_experts(file),
    "qwen3": lambda file: _decoder(file, "qwen3", "Qwen3"),
    "qwen3moe": lambda file: _decoder(file, "qwen3_moe", "Qwen3Moe") | _qwen_experts(file),
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), _qwen_hybrid),
    "gemma": lambda file: _decoder(file, "gemma", "Gemma"),
    "gemma2": lambda file: _decoder(file, "gemma2", "Gemma2") | _gemma_windows(file, 2, 46),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma-embedding": _embedding_gemma,
    "gpt-oss": _gpt_oss,
    "bert": _bert,
}
