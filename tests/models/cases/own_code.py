"""Families whose checkpoints ship their own code: an equivalent transformers model, saved as they are published."""

import json
import re

import torch
from families import generating, recomputing
from safetensors.torch import load_file, save_file
from tiny import load_oracle, make_checkpoint, oracle_logprobs

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "eos_token_id": 257, "torch_dtype": "float32"}
LLAMA = SIZES | {"vocab_size": 258, "intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 512}
MULTI_HEAD = {"num_key_value_heads": 4}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 500.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 32
NEVER_RUN = "raise SystemExit('the checkpoint\\'s code ran')\n"


def publish(folder, twin, architecture, config, renames=(), qkv=None, num_groups=1, code=""):
    """Save the weights in `twin` under other names, with queries, keys and values fused into the module `qkv`."""
    weights = load_file(twin / "model.safetensors")
    for name in [name for name in weights if qkv and ".q_proj." in name]:
        parts = [weights.pop(name.replace("q_proj", f"{part}_proj")).unflatten(0, (num_groups, -1)) for part in "qkv"]
        weights[name.replace("self_attn.q_proj", qkv)] = torch.cat(parts, dim=1).flatten(0, 1)
    for old, new in dict(renames).items():
        weights = {re.sub(old, new, name): tensor for name, tensor in weights.items()}
    save_file(weights, folder / "model.safetensors")
    module = f"modeling_{config.get('model_type')}"
    auto_map = {name: f"{module}.{name}" for name in ("AutoConfig", "AutoModelForCausalLM")}
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [architecture], "auto_map": auto_map}))
    if code is not None:
        (folder / f"{module}.py").write_text(NEVER_RUN + code)


def internlm2(folder):
    twin = make_checkpoint(folder / "twin", max_position_embeddings=32, rope_parameters=DYNAMIC)
    config = LLAMA | {"model_type": "internlm2", "bias": False, "num_key_value_heads": 2, "rope_theta": 500}
    config |= {"max_position_embeddings": 32, "rope_scaling": {"type": "dynamic", "factor": 4.0}}
    config |= {"attn_implementation": "flash_attention_2"}
    renames = {
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "self_attn.o_proj": "attention.wo",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "mlp": "feed_forward",
        "gate_proj": "w1",
        "down_proj": "w2",
        "up_proj": "w3",
    }
    publish(folder, twin, "InternLM2ForCausalLM", config, renames, "attention.wqkv", num_groups=2)
    return generating(twin)


GPT_NAMES = {
    "^model": "transformer",
    "embed_tokens": "wte",
    "layers": "h",
    r"\.norm": ".ln_f",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "down_proj": "c_proj",
}


def exaone(folder):
    twin = make_checkpoint(folder / "twin", rms_norm_eps=0.01, rope_parameters=LLAMA3 | {"rope_theta": 500.0})
    config = {key: value for key, value in LLAMA.items() if key != "num_hidden_layers"}
    config |= {"model_type": "exaone", "num_layers": 2, "num_key_value_heads": 2, "layer_norm_epsilon": 0.01}
    config |= {"activation_function": "silu", "rope_theta": 500.0, "rope_scaling": LLAMA3, "tie_word_embeddings": False}
    renames = {"self_attn": "attn.attention", "o_proj": "out_proj", "gate_proj": "c_fc_0", "up_proj": "c_fc_1"}
    publish(folder, twin, "ExaoneForCausalLM", config, GPT_NAMES | renames)
    return generating(twin)


def qwen1(folder):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    twin = make_checkpoint(folder / "twin", "qwen2", rms_norm_eps=0.01, rope_parameters=rope, **MULTI_HEAD)
    config = LLAMA | {"model_type": "qwen", "intermediate_size": 192, "kv_channels": 16, "layer_norm_epsilon": 0.01}
    config |= {"no_bias": True, "rotary_emb_base": 500, "rotary_pct": 1.0, "seq_length": 128, "use_logn_attn": True}
    renames = {"self_attn.o_proj": "attn.c_proj", "gate_proj": "w2", "up_proj": "w1"}
    publish(folder, twin, "QWenLMHeadModel", config, GPT_NAMES | renames, "attn.c_attn")
    return generating(twin)


def xverse(folder):
    twin = make_checkpoint(folder / "twin", **MULTI_HEAD)
    publish(folder, twin, "XverseForCausalLM", LLAMA | {"model_type": "xverse"})
    return generating(twin)


def minicpm(folder):
    """Granite has the same multipliers. The first configs have no model_type."""
    multipliers = {"embedding_multiplier": 12.0, "residual_multiplier": 1.4 / 2**0.5, "logits_scaling": 64 / 16}
    twin = make_checkpoint(
        folder / "twin", "granite", attention_multiplier=0.25, tie_word_embeddings=True, **multipliers
    )
    config = LLAMA | {"num_key_value_heads": 2, "scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 16}
    publish(folder, twin, "MiniCPMForCausalLM", config)
    return generating(twin)


def chatglm(rope, code="", *, multi_query=True):
    def case(folder):
        settings = {"rope_parameters": {"partial_rotary_factor": 0.5} | rope} | ({} if multi_query else MULTI_HEAD)
        twin = make_checkpoint(folder / "twin", "glm", rms_norm_eps=0.01, **settings)
        config = SIZES | {"model_type": "chatglm", "padded_vocab_size": 258, "num_layers": 2, "ffn_hidden_size": 96}
        config |= {"kv_channels": 16, "layernorm_epsilon": 0.01, "seq_length": 512, "add_qkv_bias": True}
        config |= {"multi_query_attention": multi_query, "multi_query_group_num": 2, "rope_ratio": 16}
        renames = {
            "model.embed_tokens": "transformer.embedding.word_embeddings",
            "^model": "transformer.encoder",
            r"\.norm": ".final_layernorm",
            "lm_head": "transformer.output_layer",
            "self_attn.o_proj": "self_attention.dense",
            "gate_up_proj": "dense_h_to_4h",
            "down_proj": "dense_4h_to_h",
        }
        qkv = "self_attention.query_key_value"
        publish(folder, twin, "ChatGLMModel", config, renames, qkv, 1 if multi_query else 4, code)
        return generating(twin)

    return case


def baichuan(*, alibi, unit_head, code):
    """With `alibi`, Llama at position 0 throughout, under a mask that holds BLOOM's biases."""
    shape = {"hidden_size": 96, "num_attention_heads": 6}  # not a power of two, as 13B's 40 are not

    def case(folder):
        twin = make_checkpoint(folder / "twin", num_key_value_heads=6, **shape)
        config = LLAMA | shape | {"model_type": "baichuan", "model_max_length": 512}
        if alibi:
            del config["max_position_embeddings"]
        publish(folder, twin, "BaichuanForCausalLM", config, qkv="self_attn.W_pack", code=code)
        model = load_oracle(twin).requires_grad_(False)
        if unit_head:
            model.lm_head.weight /= model.lm_head.weight.norm(dim=1, keepdim=True)

        def with_alibi(tokens):
            from transformers.models.bloom.modeling_bloom import build_alibi_tensor

            ids = torch.tensor([tokens])
            mask = build_alibi_tensor(torch.ones_like(ids), 6, torch.float32)
            mask = mask + torch.full((len(tokens), len(tokens)), -torch.inf).triu(1)
            return model(ids, attention_mask=mask[None], position_ids=ids * 0).logits[0].log_softmax(-1)

        return recomputing(with_alibi if alibi else lambda tokens: oracle_logprobs(model, tokens))

    return case


CASES = {
    "internlm2": internlm2,
    "exaone3": exaone,
    "qwen1": qwen1,
    "xverse": xverse,
    "minicpm": minicpm,
    "chatglm3": chatglm({"rope_type": "default", "rope_theta": 160000.0}),
    "chatglm2-32k": chatglm(
        {"rope_type": "linear", "rope_theta": 10000.0, "factor": 16.0}, "positions / self.rope_ratio", multi_query=False
    ),
    "baichuan2-7b": baichuan(alibi=False, unit_head=True, code="RotaryEmbedding, NormHead"),
    "baichuan-13b": baichuan(alibi=True, unit_head=False, code=None),
}
