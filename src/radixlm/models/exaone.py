"""EXAONE 3 and 3.5: Llama under other names."""

from radixlm.checkpoint.custom_config import CustomConfig
from radixlm.model_loader.weight_names import Names
from radixlm.models.family import Family
from radixlm.models.llama import llama

LAYER = "transformer.h.{}."
NAMES: Names = {
    "embedding": ("transformer.wte",),
    "blocks.{}.mixer_norm": (LAYER + "ln_1",),
    "blocks.{}.mixer.qkv": tuple(f"{LAYER}attn.attention.{part}_proj" for part in "qkv"),
    "blocks.{}.mixer.out": (LAYER + "attn.attention.out_proj",),
    "blocks.{}.ffn_norm": (LAYER + "ln_2",),
    "blocks.{}.ffn.gate_up": (LAYER + "mlp.c_fc_0", LAYER + "mlp.c_fc_1"),
    "blocks.{}.ffn.down": (LAYER + "mlp.c_proj",),
    "norm": ("transformer.ln_f",),
    "head": ("lm_head",),
}
DEFAULTS = {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
RENAMES = {"num_layers": "num_hidden_layers", "activation_function": "hidden_act", "layer_norm_epsilon": "rms_norm_eps"}

CUSTOM_CONFIGS = [CustomConfig("exaone", DEFAULTS, RENAMES, like="llama")]
FAMILIES = {"ExaoneForCausalLM": Family("exaone", llama, NAMES)}
