"""Convert a Hugging Face Llama-architecture checkpoint to GGUF, so llama.cpp can run it as a peer.

Usage: to_gguf.py MODEL_ID OUT.gguf [--type f16|q8_0|q4_0|q4_k_m]

MODEL_ID is a hub name or a local folder. Needs gguf and llama-cpp-python.
Handles byte-level BPE tokenizers and unscaled RoPE (SmolLM2); anything else is refused rather
than converted wrongly. The quantized types are made by llama.cpp's own quantizer, with its defaults.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers import AutoTokenizer

TOP_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def gguf_name(hf_name):
    module, kind = hf_name.rsplit(".", 1)
    if module in TOP_NAMES:
        return f"{TOP_NAMES[module]}.{kind}"
    parts = module.split(".", 3)
    if len(parts) != 4 or parts[3] not in LAYER_NAMES:
        sys.exit(f"unsupported tensor: {hf_name}")
    return f"blk.{parts[2]}.{LAYER_NAMES[parts[3]]}.{kind}"


def interleave_rope_rows(tensor, head_dim):
    """HF rotates a head's dimensions (i, i + d/2) together; GGUF's llama rotates (2i, 2i + 1)."""
    row = torch.arange(tensor.shape[0])
    within = row % head_dim
    return tensor[row - within + within // 2 + (within % 2) * (head_dim // 2)]


def pre_tokenizer_name(spec):
    """The name under which llama.cpp knows this tokenizer's splitting rules."""
    pre = spec.get("pre_tokenizer") or {}
    steps = pre.get("pretokenizers", [pre])
    kinds = [step.get("type") for step in steps]
    last = steps[-1]
    plain = last.get("use_regex", True) and not last.get("add_prefix_space")
    if spec["model"].get("type") == "BPE" and not spec.get("normalizer") and plain:
        if kinds == ["Digits", "ByteLevel"] and steps[0].get("individual_digits"):
            return "smollm"
        if kinds == ["ByteLevel"]:
            return "gpt-2"
    sys.exit(f"unsupported tokenizer (pre-tokenizers: {kinds})")


def add_hyperparameters(writer, config, head_dim):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        sys.exit(f"unsupported RoPE scaling: {rope}")
    heads = config["num_attention_heads"]
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(float(rope.get("rope_theta", config.get("rope_theta", 10000))))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def add_tokenizer(writer, folder, vocab_size):
    if not (folder / "tokenizer.json").exists():
        sys.exit("unsupported tokenizer: no tokenizer.json")
    spec = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer_name(spec))

    tokens = [f"<unused_{i}>" for i in range(vocab_size)]
    types = [gguf.TokenType.UNUSED] * vocab_size
    for text, i in spec["model"]["vocab"].items():
        tokens[i], types[i] = text, gguf.TokenType.NORMAL
    for added in spec.get("added_tokens", []):
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], types[added["id"]] = added["content"], kind
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    merges = spec["model"]["merges"]
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])

    tokenizer = AutoTokenizer.from_pretrained(folder)
    for role in ("bos", "eos", "unk", "pad"):
        token_id = getattr(tokenizer, f"{role}_token_id")
        if token_id is not None:
            getattr(writer, f"add_{role}_token_id")(token_id)
    probe = tokenizer.encode("a")
    writer.add_add_bos_token(probe[0] == tokenizer.bos_token_id)
    writer.add_add_eos_token(probe[-1] == tokenizer.eos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())


def add_weights(writer, folder, head_dim):
    shards = sorted(folder.glob("*.safetensors"))
    if not shards:
        sys.exit("no safetensors weights found")
    for shard in shards:
        with safe_open(shard, "pt") as weights:
            for hf_name in weights.offset_keys():
                if hf_name.endswith("rotary_emb.inv_freq"):
                    continue
                name, tensor = gguf_name(hf_name), weights.get_tensor(hf_name)
                if ".attn_q." in name or ".attn_k." in name:
                    tensor = interleave_rope_rows(tensor, head_dim)
                stored = tensor.float() if tensor.ndim == 1 else tensor.half()  # norms and biases must be float32
                writer.add_tensor(name, stored.numpy())


def convert(folder, out):
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    if config.get("model_type") != "llama":
        sys.exit(f"unsupported architecture: {config.get('model_type')}")
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]

    writer = gguf.GGUFWriter(out, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    add_hyperparameters(writer, config, head_dim)
    add_tokenizer(writer, folder, config["vocab_size"])
    add_weights(writer, folder, head_dim)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source, out, out_type):
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = gguf.LlamaFileType[f"MOSTLY_{out_type.upper()}"]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(out), params):
        sys.exit(f"llama.cpp could not quantize to {out_type}")
    return out


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", metavar="MODEL_ID")
    parser.add_argument("out", metavar="OUT.gguf", type=Path)
    parser.add_argument("--type", choices=["f16", "q8_0", "q4_0", "q4_k_m"], default="f16")
    args = parser.parse_args()

    folder = Path(args.model)
    if not folder.is_dir():
        wanted = ["config.json", "*token*.json", "chat_template.*", "model*.safetensors"]
        folder = Path(snapshot_download(args.model, allow_patterns=wanted))
    with tempfile.TemporaryDirectory(dir=args.out.parent) as scratch:  # so that no half-written file is left
        convert(folder, result := Path(scratch, "f16.gguf"))
        if args.type != "f16":
            result = quantize(result, Path(scratch, "quantized.gguf"), args.type)
        result.replace(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
