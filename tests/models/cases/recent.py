"""GLM-4.5 to 4.7, MiniMax M2, Ministral 3, Kimi K2, Llama 4 and Gemma 4 Unified."""

import json

from families import generating, like_transformers, recomputing
from tiny import (
    GEMMA4,
    GLM_FLASH,
    GLM_MOE,
    KIMI,
    LLAMA4,
    MINISTRAL3,
    SHAPE,
    make_checkpoint,
    oracle_logprobs,
    randomize_buffers,
)
from transformers import AutoConfig, AutoModelForImageTextToText

MINIMAX = {"num_local_experts": 6, "num_experts_per_tok": 2, "rotary_dim": 8}


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def kimi_k2(folder):
    """It names its own code, which is not there to run."""
    for each in folder, folder / "known":
        make_checkpoint(each, "deepseek_v3", **KIMI)
    edit_config(folder, model_type="kimi_k2", auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"})
    return generating(folder / "known")


def with_unused_tower(kind, text, vision, **published):
    def case(folder):
        make_checkpoint(folder)  # for its tokenizer
        config = AutoConfig.for_model(kind, text_config=SHAPE | text, vision_config=vision, tie_word_embeddings=False)
        model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
        randomize_buffers(model)
        model.save_pretrained(folder)
        edit_config(folder, **published)
        return recomputing(lambda tokens: oracle_logprobs(model, tokens))

    return case


TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA4_TOWER = TOWER | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32)
MAVERICK = LLAMA4 | {"interleave_moe_layer_step": 2, "use_qk_norm": False, "num_experts_per_tok": 1}
CASES = {
    "glm-4.5-air": like_transformers("glm4_moe", **GLM_MOE, attention_bias=True),
    "glm-4.7": like_transformers("glm4_moe", **GLM_MOE, attention_bias=True, use_qk_norm=True, n_group=2),
    "glm-4.7-flash": like_transformers("glm4_moe_lite", **GLM_FLASH),
    "minimax-m2": like_transformers("minimax_m2", **MINIMAX),
    "ministral3": like_transformers("ministral3", **MINISTRAL3),
    "kimi-k2": kimi_k2,
    "kimi-k2.5": with_unused_tower(
        "kimi_k25", KIMI | {"model_type": "kimi_k2"}, TOWER, architectures=["KimiK25ForConditionalGeneration"]
    ),
    "gemma4-unified": with_unused_tower(
        "gemma4_unified", GEMMA4 | {"pad_token_id": 0}, {"mm_embed_dim": 32, "output_proj_dims": 32}
    ),
    "llama4-scout": like_transformers("llama4_text", **LLAMA4),
    "llama4-maverick": with_unused_tower("llama4", MAVERICK, LLAMA4_TOWER),
}
