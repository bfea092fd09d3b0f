"""Tiny models with their drafters. The heads are plain PyTorch over transformers' layers, and save as published."""

import copy
import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from tiny import GLM_FLASH, GLM_MOE, load_oracle, make_checkpoint
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama as llama

LATENT = {"num_key_value_heads": 4, "head_dim": 8, "kv_lora_rank": 32, "q_lora_rank": 24, "qk_nope_head_dim": 16}
LATENT |= {"qk_rope_head_dim": 8, "v_head_dim": 12, "first_k_dense_replace": 1, "n_routed_experts": 4, "n_group": 1}
LATENT |= {"topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
HYBRID |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
TARGETS = {
    "llama": ("llama", {}),
    "shallow": ("llama", {"num_hidden_layers": 1}),
    "deep": ("llama", {"num_hidden_layers": 8}),
    "mistral": ("mistral", {"sliding_window": 12}),
    "gemma2": ("gemma2", {"sliding_window": 12, "tie_word_embeddings": False}),
    "deepseek": ("deepseek_v3", LATENT),
    "glm": ("glm4_moe", GLM_MOE | {"use_qk_norm": True}),
    "glm-flash": ("glm4_moe_lite", GLM_FLASH),
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "qwen3-next": ("qwen3_next", HYBRID | EXPERTS),
}


def make_target(folder, name, **overrides):
    family, shape = TARGETS[name]
    make_checkpoint(folder, family, **shape | overrides)
    slow = {key: torch.linspace(-5, 0, 4) for key in load_file(folder / "model.safetensors") if key.endswith("A_log")}
    add_tensors(folder, slow)  # or recurrent layers would forget a wrong draft by themselves
    return folder


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    own = load_file(path) if path.exists() else {}
    save_file({name: tensor.detach().clone() for name, tensor in (own | tensors).items()}, path, {"format": "pt"})


def make_lookalike(folder, target):
    """A draft model that often agrees with `target`."""
    shutil.copytree(target, folder)
    torch.manual_seed(1)
    add_tensors(folder, {n: w + 0.01 * torch.randn_like(w) for n, w in load_file(folder / "model.safetensors").items()})
    return folder


def _llama_config(target, **fields):
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "rms_norm_eps")
    shape = {name: getattr(target.config, name) for name in names}
    return LlamaConfig(**shape, num_key_value_heads=2, num_hidden_layers=1, attn_implementation="sdpa", **fields)


class Head(nn.Module):
    """Called with features [batch, position, hidden] and the token after each position: next features, and logits."""

    def __init__(self, target):
        super().__init__()
        self.__dict__["target"] = target.requires_grad_(False)

    def read(self, tokens):
        """What it takes from the target, and the target's logits."""
        hidden = self.target.model(tokens).last_hidden_state
        return hidden, self.target.lm_head(hidden)

    def fuse(self, taken):
        return taken

    @torch.no_grad()
    def draft(self, tokens, count):
        tokens = torch.tensor([tokens])
        features = self.fuse(self.read(tokens[:, :-1])[0])
        for _ in range(count):
            following, logits = self(features, tokens[:, 1:])
            features = torch.cat([features, following[:, -1:]], dim=1)
            tokens = torch.cat([tokens, logits[:, -1:].argmax(dim=2)], dim=1)
        return tokens[0, -count:].tolist()


class Eagle(Head):
    def __init__(self, target):
        super().__init__(target)
        self.config = _llama_config(target, architectures=["LlamaForCausalLM"])
        self.fc = nn.Linear(2 * self.config.hidden_size, self.config.hidden_size)
        self.body = llama.LlamaModel(self.config)
        self.body.layers[0].input_layernorm = self.body.norm = nn.Identity()

    def forward(self, features, tokens):
        fused = self.fc(torch.cat([self.target.model.embed_tokens(tokens), features], dim=2))
        following = self.body(inputs_embeds=fused, use_cache=False).last_hidden_state
        return following, self.target.lm_head(following)

    def save(self, folder, target_folder):
        self.config.save_pretrained(folder)
        tensors = {name.removeprefix("body."): tensor for name, tensor in self.state_dict().items()}
        add_tensors(folder, tensors | {"embed_tokens.weight": self.target.model.embed_tokens.weight})
        return {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": str(folder)}


class Eagle3(Head):
    def __init__(self, target, layer_ids=None):
        super().__init__(target)
        c, depth = target.config, target.config.num_hidden_layers
        self.taps = [layer + 1 for layer in layer_ids] if layer_ids else [2, depth // 2, depth - 3]
        kept = torch.tensor([token for token in range(c.vocab_size) if token % 8])
        named = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": layer_ids}} if layer_ids else {}
        self.config = _llama_config(
            target, architectures=["LlamaForCausalLMEagle3"], draft_vocab_size=len(kept), **named
        )
        self.register_buffer("d2t", kept - torch.arange(len(kept)))
        self.register_buffer("t2d", torch.isin(torch.arange(c.vocab_size), kept))
        self.fc = nn.Linear(3 * c.hidden_size, c.hidden_size, bias=False)
        self.midlayer = layer = llama.LlamaDecoderLayer(self.config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            width = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * c.hidden_size, width, bias=False))
        layer.hidden_norm, self.norm = (llama.LlamaRMSNorm(c.hidden_size, c.rms_norm_eps) for _ in range(2))
        self.lm_head = nn.Linear(c.hidden_size, len(kept), bias=False)
        self.rope = llama.LlamaRotaryEmbedding(self.config)

    def read(self, tokens):
        out = self.target(tokens, output_hidden_states=True)  # each layer's input
        return torch.cat([out.hidden_states[layer] for layer in self.taps], dim=2), out.logits

    def fuse(self, taken):
        return self.fc(taken)

    def forward(self, features, tokens):
        layer = self.midlayer
        both = torch.cat(
            [layer.input_layernorm(self.target.model.embed_tokens(tokens)), layer.hidden_norm(features)], 2
        )
        turns = self.rope(features, torch.arange(tokens.shape[1])[None])
        x = features + layer.self_attn(both, position_embeddings=turns, attention_mask=None)[0]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        logits = x.new_full((*tokens.shape, len(self.t2d)), -1e4)
        logits[..., self.t2d] = self.lm_head(self.norm(x))
        return x, logits

    def save(self, folder, target_folder):
        self.config.save_pretrained(folder)
        add_tensors(folder, self.state_dict())
        return {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": str(folder)}


class NextN(Head):
    """It is saved into the target's own checkpoint."""

    def __init__(self, target):
        super().__init__(target)
        c = copy.deepcopy(target.config)
        self.is_deepseek = "qwen" not in c.model_type
        c.num_hidden_layers, c.first_k_dense_replace, c.mlp_layer_types = 1, 0, ["sparse"]
        if not self.is_deepseek:
            c.layer_types = ["full_attention"]
        self.body = AutoModelForCausalLM.from_config(c)
        self.enorm, self.hnorm = (copy.deepcopy(self.body.model.norm) for _ in range(2))
        self.eh_proj = nn.Linear(2 * c.hidden_size, c.hidden_size, bias=False)

    def forward(self, features, tokens):
        fused = self.eh_proj(torch.cat([self.enorm(self.target.model.embed_tokens(tokens)), self.hnorm(features)], 2))
        following = self.body.model(inputs_embeds=fused, use_cache=False).last_hidden_state
        return following, self.target.lm_head(following)

    def save(self, folder, target_folder):
        self.body.save_pretrained(folder)  # which gives the published names to its layer's tensors
        own = [self.eh_proj, self.enorm, self.hnorm, self.body.model.norm]
        if self.is_deepseek:
            layer = f"model.layers.{json.loads((target_folder / 'config.json').read_text())['num_hidden_layers']}."
            names = [layer + name for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
        else:
            layer, names = (
                "mtp.layers.0.",
                ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"],
            )
        saved = load_file(folder / "model.safetensors").items()
        tensors = {name.replace("model.layers.0.", layer): w for name, w in saved if name.startswith("model.layers.")}
        add_tensors(target_folder, tensors | {f"{n}.weight": m.weight for n, m in zip(names, own, strict=True)})
        return {"speculative_algorithm": "NEXTN"}


HEADS = {"EAGLE": Eagle, "EAGLE3": Eagle3, "NEXTN": NextN}


def make_random_head(algorithm, target_folder, **options):
    """Every weight counts, so that losing one shows."""
    torch.manual_seed(2)
    head = HEADS[algorithm](load_oracle(target_folder), **options).eval()
    with torch.no_grad():
        for parameter in head.parameters():
            parameter.add_((0.2 if parameter.ndim == 1 else 0.1) * torch.randn_like(parameter))
    return head


def make_pair(folder, algorithm, name):
    """A target's folder, and the settings that give it an untrained drafter."""
    target, draft = make_target(folder / "target", name), folder / "draft"
    if algorithm in HEADS:
        return target, make_random_head(algorithm, target).save(draft, target)
    if algorithm == "NGRAM":
        return target, {"speculative_algorithm": algorithm}
    make_target(draft, "gemma2") if "qwen" in name else make_lookalike(draft, target)
    return target, {"speculative_algorithm": algorithm, "speculative_draft_model_path": str(draft)}
