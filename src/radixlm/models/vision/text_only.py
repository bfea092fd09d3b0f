"""Vision-language checkpoints of which only the language model is served: Llama 4 and Kimi K2.5."""

from radixlm.models.vision.tower import vision_family

TOWERS = ("*vision_model.*", "*vision_tower.*", "*multi_modal_projector.*", "*mm_projector.*")
FAMILIES = {
    "Llama4ForConditionalGeneration": vision_family("llama4", None, unread=TOWERS),
    "KimiK25ForConditionalGeneration": vision_family("kimi_k25", None, unread=TOWERS),  # as it is published
    "Kimi_K25ForConditionalGeneration": vision_family("kimi_k25", None, unread=TOWERS),  # as transformers saves it
}
