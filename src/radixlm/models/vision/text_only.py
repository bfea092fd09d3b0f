"""Vision-language checkpoints of which only the language model is served: Llama 4, Kimi K2.5, Gemma 4 Unified."""

from radixlm.models.vision.tower import vision_family

TOWERS: tuple[str, ...] = ("*vision_model.*", "*vision_tower.*", "*multi_modal_projector.*", "*mm_projector.*")
TOWERS += ("*vision_embedder.*", "*embed_vision.*", "*embed_audio.*")
FAMILIES = {
    "Gemma4UnifiedForConditionalGeneration": vision_family("gemma4_unified", None, unread=TOWERS),
    "Llama4ForConditionalGeneration": vision_family("llama4", None, unread=TOWERS),
    "KimiK25ForConditionalGeneration": vision_family("kimi_k25", None, unread=TOWERS),  # as it is published
    "Kimi_K25ForConditionalGeneration": vision_family("kimi_k25", None, unread=TOWERS),  # as transformers saves it
}
