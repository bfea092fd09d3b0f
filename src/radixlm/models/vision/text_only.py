"""Gemma 4 Unified, a vision-language checkpoint of which only the language model is served."""

from radixlm.models.vision.tower import vision_family

TOWERS = ("*vision_embedder.*", "*embed_vision.*", "*embed_audio.*")
FAMILIES = {"Gemma4UnifiedForConditionalGeneration": vision_family("gemma4_unified", None, unread=TOWERS)}
