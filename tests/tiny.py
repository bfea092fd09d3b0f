"""Tiny random checkpoints of each family, and transformers as their oracle."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIALS = ["<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": 257,
    "pad_token_id": None,
}
GEMMA4 = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 10,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 5.0,
    "rms_norm_eps": 1e-2,  # large enough to show where it is added
    "tie_word_embeddings": False,
}
GEMMA4_EXPERTS = GEMMA4 | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA4_E = GEMMA4 | {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": SHAPE["vocab_size"],
}
GLM_MOE = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "routed_scaling_factor": 1.8}
GLM_FLASH = GLM_MOE | {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 24, "head_dim": 8}
GLM_FLASH |= {"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 32}
KIMI = GLM_FLASH | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 32.0, "original_max_position_embeddings": 16}
MINISTRAL3 = {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}}
LLAMA4 = {"num_hidden_layers": 4, "no_rope_layer_interval": 2, "attention_chunk_size": 14, "floor_scale": 9}
LLAMA4 |= {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 48, "intermediate_size_mlp": 96}
# A token attends to 2 blocks of 4 positions, and to the rest of its own.
QWEN4 = {"indexer_n_heads": 8, "indexer_kv_heads": 1, "indexer_head_dim": 24, "indexer_budget": 8}
QWEN4 |= {"indexer_compress_ratio": 4, "hc_lowrank": 32, "output_gate_type": "sigmoid"}
NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 3}
# A token sees 6 positions, and either 3 entries of 4 positions or all of 10. With fewer index heads, scores would tie.
DEEPSEEK_V4 = {"num_hidden_layers": 4, "num_key_value_heads": 1, "head_dim": 32, "qk_rope_head_dim": 8}
DEEPSEEK_V4 |= {"compress_ratios": [0, 4, 128, 4], "compress_rate_hca": 10, "sliding_window": 6, "q_lora_rank": 32}
DEEPSEEK_V4 |= {"index_n_heads": 24, "index_head_dim": 12, "index_topk": 3, "o_groups": 2, "o_lora_rank": 32}
DEEPSEEK_V4 |= {"n_routed_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32, "swiglu_limit": 1.5}
DEEPSEEK_V4 |= {"num_hash_layers": 1, "hc_sinkhorn_iters": 3, "hc_eps": 1e-2, "rms_norm_eps": 1e-2}
# The learned tensors that transformers holds as buffers, and a range for each.
BUFFERS = {"layer_scalar": (0.5, 1.2), "std_scale": (0.5, 1.5), "std_bias": (-1, 1)}
BUFFERS |= {"input_min": (-3, -2), "output_max": (1, 2), "e_score_correction_bias": (-0.2, 0.2)}


def randomize_buffers(model, ranges=BUFFERS):
    for name, buffer in model.named_buffers():
        if bounds := ranges.get(name.rpartition(".")[2]):
            buffer.uniform_(*bounds)
        elif name.endswith("tid2eid"):
            buffer[:] = torch.rand(len(buffer), model.config.n_routed_experts).topk(buffer.shape[1]).indices


def skip_if_unknown(family):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")


def make_checkpoint(folder, family="llama", *, dtype=torch.float32, max_shard_size="1GB", **overrides):
    """One token per byte, then the two specials. Norms and biases are random too, so that losing one shows."""
    skip_if_unknown(family)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **(SHAPE | overrides)))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name.endswith(("ple.conv1d.weight", "position_bias")):  # which begin as zeros
                parameter.add_(0.2 * torch.randn_like(parameter))
    randomize_buffers(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=SPECIALS[1], chat_template=CHATML)
    wrapped.save_pretrained(folder)
    return Path(folder)


def enlarge_keys(folder):
    """Give the keys of a Qwen2's first layer a large bias in RoPE's slowest dimensions, as Qwen2.5's have."""
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.0.self_attn.k_proj.bias"].view(-1, 8)[:, -1] += 400
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def add_first_token(folder):
    """Make the tokenizer add a first token, which its chat template also writes."""
    path = str(folder / "tokenizer.json")
    backend = Tokenizer.from_file(path)
    backend.post_processor = processors.TemplateProcessing(f"{SPECIALS[0]} $A", special_tokens=[(SPECIALS[0], 256)])
    backend.save(path)
    return folder


def load_oracle(folder):
    # Only the eager attention applies Gemma 2's logit cap.
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def oracle_logprobs(model, tokens):
    """[position, vocabulary]: the distribution of the token after each position."""
    return model(torch.tensor([tokens], device=model.device)).logits[0].float().log_softmax(-1).cpu()
