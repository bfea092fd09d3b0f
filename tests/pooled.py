"""Tiny random checkpoints of the models that pool. Each case writes one, and returns transformers' answer for it."""

import json

import torch
from safetensors.torch import load_file, save_file
from tiny import SHAPE, make_checkpoint
from tokenizers import Tokenizer, models, pre_tokenizers
from tokenizers.processors import TemplateProcessing
from torch.nn import functional
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, PreTrainedTokenizerFast

PAD = 1
ENCODER = {key: value for key, value in SHAPE.items() if key not in ("num_key_value_heads", "head_dim")}
ENCODER |= {"max_position_embeddings": 66, "pad_token_id": PAD, "eos_token_id": None}


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def edit_config(folder, **fields):
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | fields)


def write_model(folder, kind, family, **overrides):
    """Norms and biases are random too, so that losing one shows."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **((ENCODER if "bert" in family else SHAPE) | overrides))
    model = kind.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model


def write_tokenizer(folder):
    """BERT's kind, with a token for each printable character."""
    pieces = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *map(chr, range(32, 127))]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", model_input_names=inputs)
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_modules(folder, *names, **pooling):
    """sentence-transformers' files, as its earlier releases wrote them."""
    paths = ["", *(f"{index}_{name}" for index, name in enumerate(("Pooling", *names), 1))]
    kinds = [f"sentence_transformers.models.{name}" for name in ("Transformer", "Pooling", *names)]
    modules = [{"name": str(i), "path": path, "type": kinds[i]} for i, path in enumerate(paths)]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling" / "config.json", {"word_embedding_dimension": SHAPE["hidden_size"], **pooling})


def states(model, prompt, *, two_way=False):
    """[position, hidden]"""
    mask = torch.zeros(1, 1, len(prompt), len(prompt)) if two_way else None
    return model(torch.tensor([prompt]), attention_mask=mask).last_hidden_state[0]


def embedder(family, position=-1, **overrides):
    def case(folder):
        model = write_model(folder, AutoModel, family, **overrides)
        two_way = overrides.get("is_causal") is False
        return lambda prompt: functional.normalize(states(model, prompt, two_way=two_way)[position], dim=0)

    return case


def classifier(family, **overrides):
    def case(folder):
        model = write_model(folder, AutoModelForSequenceClassification, family, **{"pad_token_id": PAD} | overrides)
        return lambda prompt: model(torch.tensor([prompt])).logits[0]

    return case


def causal(folder):
    """Whole, with its output head."""
    model = AutoModel.from_pretrained(make_checkpoint(folder, "llama", tie_word_embeddings=False)).requires_grad_(False)
    return lambda prompt: functional.normalize(states(model, prompt)[-1], dim=0)


def causal_without_head(folder):
    """As Qwen3-Embedding is published."""
    oracle = embedder("qwen3", tie_word_embeddings=False)(folder)
    edit_config(folder, architectures=["Qwen3ForCausalLM"])
    return oracle


def first_bert(folder):
    """As bert-base-uncased is published."""
    oracle, path = embedder("bert", 0)(folder), folder / "model.safetensors"
    tensors = {f"bert.{name}": tensor.clone() for name, tensor in load_file(path).items()}
    for new, old in ("Norm.weight", "Norm.gamma"), ("Norm.bias", "Norm.beta"):
        tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
    save_file(tensors, path)
    edit_config(folder, architectures=["BertForMaskedLM"])
    return oracle


def every_mode(family, **overrides):
    def case(folder):
        model = write_model(folder, AutoModel, family, **overrides)
        names = "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"
        write_modules(folder, **{f"pooling_mode_{name}": True for name in names})

        def oracle(prompt):
            x, ranks = states(model, prompt, two_way="is_causal" in overrides), torch.arange(1.0, len(prompt) + 1)
            return torch.cat([x[0], x.amax(0), x.mean(0), x.sum(0) / len(x) ** 0.5, ranks @ x / ranks.sum(), x[-1]])

        return oracle

    return case


def embedding_gemma(folder):
    """As published: attention in both directions, within 6 positions on most layers; mean pooling; two dense layers."""
    fields = {"use_bidirectional_attention": True, "layer_types": ["sliding_attention", "full_attention"]}
    write_model(folder, AutoModel, "gemma3_text", query_pre_attn_scalar=16, **fields)
    edit_config(folder, sliding_window=12)
    model = AutoModel.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)
    write_modules(folder, "Dense", "Dense", "Normalize", pooling_mode_mean_tokens=True)
    up, down = torch.randn(96, 64), torch.randn(64, 96)
    for path, weight in (folder / "2_Dense", up), (folder / "3_Dense", down):
        sizes = {"in_features": weight.shape[1], "out_features": len(weight), "bias": False}
        write_json(path / "config.json", sizes | {"activation_function": "torch.nn.modules.linear.Identity"})
        save_file({"linear.weight": weight}, path / "model.safetensors")
    return lambda prompt: functional.normalize(down @ up @ states(model, prompt).mean(0), dim=0)


def with_head(folder, architecture, name, head, rename=lambda tensors: tensors):
    """Adds `head` to the bare model in `folder`, as a publisher's own code would save it."""
    tensors = {f"model.{key}": value for key, value in load_file(folder / "model.safetensors").items()}
    tensors = rename(tensors) | {f"{name}.{key}": value for key, value in head.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, architectures=[architecture])
    return head.requires_grad_(False)


def qwen2_reward(folder):
    model = write_model(folder, AutoModel, "qwen2")
    layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    head = with_head(folder, "Qwen2ForRewardModel", "score", layers)
    return lambda prompt: head(states(model, prompt)[-1])


def internlm2_reward(folder):
    """Llama under other names, with each group's queries, key and value together in one matrix."""
    words = {"embed_tokens": "tok_embeddings", "self_attn.o_proj": "attention.wo", "input_layernorm": "attention_norm"}
    words |= {"post_attention_layernorm": "ffn_norm", "mlp.gate_proj": "feed_forward.w1"}
    words |= {"mlp.up_proj": "feed_forward.w3", "mlp.down_proj": "feed_forward.w2"}

    def rename(tensors):
        for layer in (f"model.layers.{index}" for index in range(2)):
            parts = [tensors.pop(f"{layer}.self_attn.{part}_proj.weight").view(2, -1, 64) for part in "qkv"]
            tensors[f"{layer}.attention.wqkv.weight"] = torch.cat(parts, dim=1).flatten(0, 1)
        for old, new in words.items():
            tensors = {key.replace(old, new): value for key, value in tensors.items()}
        return tensors

    model = write_model(folder, AutoModel, "llama")
    head = with_head(folder, "InternLM2ForRewardModel", "v_head", torch.nn.Linear(64, 1, bias=False), rename)
    edit_config(folder, model_type="internlm2", bias=False)
    return lambda prompt: head(states(model, prompt)[-1])


# For each: the function that writes it, and whether it can use the prefix cache.
CASES = {
    "BertForMaskedLM-gamma": (first_bert, False),
    "LlamaModel": (embedder("llama"), True),
    "MistralModel": (embedder("mistral", sliding_window=24), True),
    "Qwen2Model": (embedder("qwen2"), True),
    "Qwen3Model": (embedder("qwen3"), True),
    "LlamaForCausalLM": (causal, True),
    "Qwen3ForCausalLM": (causal_without_head, True),
    "Qwen3Model-every-mode": (every_mode("qwen3"), False),
    "Qwen2Model-two-way": (every_mode("qwen2", is_causal=False), False),
    "Gemma3TextModel": (embedding_gemma, False),
    "LlamaForSequenceClassification": (classifier("llama", num_labels=1), True),
    "Qwen2ForSequenceClassification": (classifier("qwen2", num_labels=3), True),
    "Qwen3ForSequenceClassification": (classifier("qwen3", num_labels=1), True),
    "Gemma2ForSequenceClassification": (classifier("gemma2", sliding_window=24, query_pre_attn_scalar=16), True),
    "Qwen2ForRewardModel": (qwen2_reward, True),
    "InternLM2ForRewardModel": (internlm2_reward, True),
    "BertModel": (embedder("bert", 0), False),
    "RobertaModel": (every_mode("roberta", type_vocab_size=1), False),
    "XLMRobertaModel": (embedder("xlm-roberta", 0, type_vocab_size=1), False),
    "BertForSequenceClassification": (classifier("bert", num_labels=1), False),
    "RobertaForSequenceClassification": (classifier("roberta", num_labels=3, type_vocab_size=1), False),
    "XLMRobertaForSequenceClassification": (classifier("xlm-roberta", num_labels=1, type_vocab_size=1), False),
}
