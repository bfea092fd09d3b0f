"""Tiny random checkpoints of each family, and transformers as their oracle."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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


def make_checkpoint(folder, family="llama", *, dtype=torch.float32, max_shard_size="1GB", **overrides):
    """One token per byte, then the two specials. Norms and biases are random too, so that losing one shows."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **(SHAPE | overrides)))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=SPECIALS[1], chat_template=CHATML)
    wrapped.save_pretrained(folder)
    return Path(folder)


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
