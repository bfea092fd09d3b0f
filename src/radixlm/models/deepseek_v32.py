"""DeepSeek V3.2 and GLM-5: DeepSeek V3 with DeepSeek Sparse Attention (DSA)."""

from typing import Any

from radixlm.errors import StartupError
from radixlm.kernels.sparse_attention import IndexHeads
from radixlm.layers import Decoder
from radixlm.layers.mla import LatentAttention
from radixlm.layers.sparse_attention import LightningIndexer
from radixlm.model_loader.weight_names import Names, WeightNames
from radixlm.models.deepseek import ATTENTION, deepseek, deepseek_names
from radixlm.models.family import Family

KEY_EPS = 1e-6  # the published code does not give rms_norm_eps to the norm of the index keys
SIZES = ("index_n_heads", "index_head_dim", "index_topk", "q_lora_rank")
MODULES = {"query": "wq_b", "key": "wk", "key_norm": "k_norm", "weights": "weights_proj"}


def _list_shared(c: Any) -> list[int]:
    """The layers that reuse an earlier layer's selection, as three in four do in GLM-5.2."""
    kinds = list(getattr(c, "indexer_types", None) or ["full"])
    if kinds[0] != "full" or not set(kinds) <= {"full", "shared"}:
        raise StartupError("indexer_types must be 'full' or 'shared' for each layer, 'full' first; fix config.json")
    return [layer for layer, kind in enumerate(kinds) if kind == "shared"]


def deepseek_v32(c: Any) -> Decoder:
    if not all(isinstance(size := getattr(c, name), int) and size > 0 for name in SIZES):
        raise StartupError(f"the model's {', '.join(SIZES)} must be positive; fix config.json")
    if c.index_head_dim < c.qk_rope_head_dim or c.index_head_dim % 2:
        raise StartupError("index_head_dim must be even, and at least qk_rope_head_dim; fix config.json")
    model, index, shared = deepseek(c), IndexHeads(c.index_n_heads, c.index_head_dim, c.index_topk), _list_shared(c)
    interleaved = getattr(c, "indexer_rope_interleave", c.model_type == "glm_moe_dsa")
    for layer, block in enumerate(model.blocks):
        mixer = block.mixer
        assert isinstance(mixer, LatentAttention)
        mixer.index = index
        if layer not in shared:
            mixer.indexer = LightningIndexer.of(c.hidden_size, c.q_lora_rank, index, KEY_EPS, interleaved=interleaved)
    return model


def deepseek_v32_names(c: Any) -> Names:
    own = {f"blocks.{{}}.mixer.indexer.{field}": (f"{ATTENTION}indexer.{module}",) for field, module in MODULES.items()}
    names = WeightNames(deepseek_names(c), unread=[f"{ATTENTION.format(layer)}indexer.*" for layer in _list_shared(c)])
    names.update(own)
    return names


FAMILIES = {
    "DeepseekV32ForCausalLM": Family("deepseek_v32", deepseek_v32, deepseek_v32_names),
    "GlmMoeDsaForCausalLM": Family("glm_moe_dsa", deepseek_v32, deepseek_v32_names),
}
