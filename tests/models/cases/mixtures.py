"""Mixtures of experts. Those that transformers lacks are held to one that it has, under their own names."""

import json
from functools import partial

import torch
from families import generating, like_transformers, recomputing
from safetensors.torch import load_file, save_file
from tiny import load_oracle, make_checkpoint, oracle_logprobs
from transformers import AutoConfig
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

QWEN = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}


def publish(source, folder, renames, config, drop=()):
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        for old, new in renames.items():
            name = name.replace(old, new)
        if not any(word in name for word in drop):
            tensors[name] = tensor
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def sizes(source):
    config = json.loads((source / "config.json").read_text())
    wanted = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    return {name: config[name] for name in (*wanted, "intermediate_size", "max_position_embeddings", "rms_norm_eps")}


def like_qwen(folder, renames, config, **overrides):
    """Qwen2-MoE with no biases, whose shared expert always has the weight 1."""
    source = make_checkpoint(folder / "source", "qwen2_moe", **QWEN, qkv_bias=False, **overrides)
    model = load_oracle(source)
    for name, module in model.named_modules():
        if name.endswith("shared_expert_gate"):
            module.register_forward_hook(lambda module, inputs, output: torch.full_like(output, torch.inf))
    publish(source, folder, {"shared_expert.": "shared_experts."} | renames, sizes(source) | config, ["expert_gate"])
    return recomputing(partial(oracle_logprobs, model))


def deepseek_moe(folder):
    config = {"model_type": "deepseek", "architectures": ["DeepseekForCausalLM"], "scoring_func": "softmax"}
    config |= {"n_routed_experts": 6, "n_shared_experts": 2, "first_k_dense_replace": 1, "moe_layer_freq": 1} | QWEN
    return like_qwen(folder, {}, config, mlp_only_layers=[0], shared_expert_intermediate_size=80)


def xverse_moe(folder):
    config = {"model_type": "xverse", "architectures": ["XverseForCausalLM"], "intermediate_size": 40}
    config |= {"num_experts": 6, "moe_top_k": 2, "num_shared_experts": 1}
    renames = {"mlp.gate.": "mlp.router."}
    return like_qwen(folder, renames, config, shared_expert_intermediate_size=40, norm_topk_prob=True)


def dbrx(folder):
    """The published config has RoPE's base in `attn_config` only, where transformers does not look."""
    attention = {"kv_n_heads": 2, "clip_qkv": 1.5, "rope_theta": 500.0}
    ffn = {"ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2}
    config = {"d_model": 64, "n_heads": 4, "n_layers": 2, "max_seq_len": 512, "attn_config": attention}
    config |= {"ffn_config": ffn, "vocab_size": 258}
    rope = {"rope_type": "default", "rope_theta": 500.0}
    source = make_checkpoint(folder / "source", "dbrx", **config, rope_parameters=rope)
    publish(source, folder, {}, config | {"model_type": "dbrx", "architectures": ["DbrxForCausalLM"]})
    return generating(source)


def grok(folder):
    """Gemma 2 has the same norms and caps. Here it gets Mixtral's experts, with weights that are not normalised."""
    settings = {"sliding_window": 512, "query_pre_attn_scalar": 25, "attn_logit_softcapping": 2.0}
    source = make_checkpoint(folder / "source", "gemma2", **settings, final_logit_softcapping=None)
    model, experts = load_oracle(source), {}
    shape = AutoConfig.for_model("mixtral", **sizes(source), num_local_experts=4, hidden_act="gelu")
    for index, layer in enumerate(model.model.layers):
        layer.mlp = block = MixtralSparseMoeBlock(shape)
        for parameter in block.parameters():
            parameter.data.normal_(std=0.15)
        block.gate.register_forward_hook(lambda _, __, out: (out[0], out[0].softmax(-1).gather(1, out[2]), out[2]))
        experts[f"model.layers.{index}.moe_block.gate.weight"] = block.gate.weight.data
        for expert, (both, down) in enumerate(zip(block.experts.gate_up_proj, block.experts.down_proj, strict=True)):
            for name, weight in zip(("linear", "linear_v", "linear_1"), (*both.chunk(2), down), strict=True):
                experts[f"model.layers.{index}.moe_block.experts.{expert}.{name}.weight"] = weight.data.clone()
    model.lm_head.register_forward_hook(lambda module, inputs, output: 0.6 * output)

    own = {name: t + 1 if "norm" in name else t for name, t in load_file(source / "model.safetensors").items()}
    save_file(own | experts, source / "model.safetensors")
    renames = {"self_attn": "attn", "norm.weight": "norm.scale", "input_layernorm": "pre_attn_norm"}
    renames |= {"post_attention_layernorm": "post_attn_norm", "feedforward_layernorm": "moe_norm"}
    config = {"model_type": "grok-1", "architectures": ["Grok1ModelForCausalLM"], "num_experts": 4}
    config |= {"num_experts_per_tok": 2, "attn_output_multiplier": 0.2, "max_attn_value": 2.0}
    config |= {"embedding_multiplier_scale": 8.0, "output_multiplier_scale": 0.6}
    publish(source, folder, renames, sizes(source) | config, [".mlp."])
    return recomputing(partial(oracle_logprobs, model))


def gpt_oss(folder):
    settings = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 9}
    make_checkpoint(folder, "gpt_oss", **settings, rope_parameters=YARN | {"truncate": False})
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("proj_bias"):  # large enough before the gate to meet its limit of 7
            tensor.normal_(std=5 if "gate_up" in name else 0.2)
        elif name.endswith("down_proj"):
            tensor /= 16
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return generating(folder)


CASES = {
    "mixtral": like_transformers("mixtral", num_local_experts=4, sliding_window=11),
    "qwen2-moe": like_transformers("qwen2_moe", **QWEN, shared_expert_intermediate_size=100, mlp_only_layers=[0]),
    "qwen3-moe": like_transformers("qwen3_moe", **QWEN, norm_topk_prob=True, dtype=torch.bfloat16),
    "olmoe": like_transformers("olmoe", num_experts=5, num_experts_per_tok=3, clip_qkv=1.5),
    "dbrx": dbrx,
    "deepseek-moe": deepseek_moe,
    "xverse-moe": xverse_moe,
    "grok-1": grok,
    "gpt-oss": gpt_oss,
}
