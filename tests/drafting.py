"""Tiny models with their drafters. The heads are plain PyTorch over transformers' layers, and save as published."""

import copy
import json
import shutil
from itertools import product

import torch
from safetensors.torch import load_file, save_file
from tiny import (
    DEEPSEEK_V4,
    GEMMA4,
    GEMMA4_E,
    GLM_FLASH,
    GLM_MOE,
    NGRAMS,
    QWEN4,
    SHAPE,
    load_oracle,
    make_checkpoint,
    randomize_buffers,
)
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama as llama

LATENT = {"num_key_value_heads": 4, "head_dim": 8, "kv_lora_rank": 32, "q_lora_rank": 24, "qk_nope_head_dim": 16}
LATENT |= {"qk_rope_head_dim": 8, "v_head_dim": 12, "first_k_dense_replace": 1, "n_routed_experts": 4, "n_group": 1}
LATENT |= {"topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
INDEXER = {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 9, "indexer_types": ["full", "shared"]}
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
NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 1, "ssm_state_size": 16, "n_routed_experts": 4}
NEMOTRON |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64}
TARGETS = {
    "llama": ("llama", {}),
    "shallow": ("llama", {"num_hidden_layers": 1}),
    "deep": ("llama", {"num_hidden_layers": 8}),
    "mistral": ("mistral", {"sliding_window": 12}),
    "gemma2": ("gemma2", {"sliding_window": 12, "tie_word_embeddings": False}),
    "deepseek": ("deepseek_v3", LATENT),
    "deepseek-v4": ("deepseek_v4", DEEPSEEK_V4),
    "glm-5": ("glm_moe_dsa", LATENT | INDEXER),
    "glm": ("glm4_moe", GLM_MOE | {"use_qk_norm": True}),
    "glm-flash": ("glm4_moe_lite", GLM_FLASH),
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "qwen3-next": ("qwen3_next", HYBRID | EXPERTS),
    "qwen4": ("qwen4_exp_text", HYBRID | EXPERTS | QWEN4 | NGRAMS),
    "nemotron": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "ME*", "time_step_min": 1e-9}),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4-e": ("gemma4_text", GEMMA4_E),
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


def _qwen3_config(target, **fields):
    shape = {name: getattr(target.config, name) for name in ("vocab_size", "hidden_size")}
    return AutoConfig.for_model("qwen3", **SHAPE | shape, use_sliding_window=True, **fields)


def _nest_config(folder, options):
    """Rewrite a head's config as the speculators library saves it."""
    inner = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(options | {"transformer_layer_config": inner}))


def _norm(c):
    return nn.RMSNorm(c.hidden_size, c.rms_norm_eps)


def _read_layers(target, tokens, layers):
    """The inputs of these layers side by side, and the logits. After the last layer comes the final norm."""
    last = []
    with target.model.norm.register_forward_pre_hook(lambda _, given: last.extend(given)):
        out = target(tokens, output_hidden_states=True)
    inputs = [*out.hidden_states[:-1], *last]
    return torch.cat([inputs[layer] for layer in layers], dim=2), out.logits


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
        del tensors["embed_tokens.weight"]  # the body's own, which is random and unused
        if self.target.name_or_path == str(target_folder):  # and not just a model of the same size
            tensors["embed_tokens.weight"] = self.target.model.embed_tokens.weight
        add_tensors(folder, tensors)
        return {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": str(folder)}


class Eagle3(Head):
    """With `speculators`, which holds that library's options, it has two Qwen3 layers and saves in that layout."""

    def __init__(self, target, layer_ids=None, speculators=None):
        super().__init__(target)
        c, depth = target.config, target.config.num_hidden_layers
        self.taps = [layer + (not speculators) for layer in layer_ids] if layer_ids else [2, depth // 2, depth - 3]
        kept = torch.tensor([token for token in range(c.vocab_size) if token % 8])
        self.options = {"draft_vocab_size": len(kept), **(speculators or {})}
        if speculators:
            self.options |= {"speculators_model_type": "eagle3", "eagle_aux_hidden_state_layer_ids": layer_ids}
            self.config = _qwen3_config(target, sliding_window=9, layer_types=["full_attention", "sliding_attention"])
        else:
            named = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": layer_ids}} if layer_ids else {}
            self.config = _llama_config(target, architectures=["LlamaForCausalLMEagle3"], **self.options, **named)
        self.register_buffer("d2t", kept - torch.arange(len(kept)))
        self.register_buffer("t2d", torch.isin(torch.arange(c.vocab_size), kept))
        width = len(self.taps) * c.hidden_size
        self.fc = nn.Linear(width, c.hidden_size, bias=False)
        self.input_norm = nn.RMSNorm(width, c.rms_norm_eps) if self.options.get("norm_before_fc") else nn.Identity()
        self.fc_norm = nn.ModuleList(_norm(c) if self.options.get("fc_norm") else nn.Identity() for _ in self.taps)
        self.layers = AutoModel.from_config(self.config).layers
        first = self.layers[0]
        for name in ("q_proj", "k_proj", "v_proj"):
            width = getattr(first.self_attn, name).out_features
            setattr(first.self_attn, name, nn.Linear(2 * c.hidden_size, width, bias=False))
        first.hidden_norm, self.norm = _norm(c), _norm(c)
        self.lm_head = nn.Linear(c.hidden_size, len(kept), bias=False)
        self.rope = llama.LlamaRotaryEmbedding(self.config)

    def read(self, tokens):
        return _read_layers(self.target, tokens, self.taps)

    def fuse(self, taken):
        parts = zip(self.fc_norm, self.input_norm(taken).chunk(len(self.taps), dim=2), strict=True)
        return self.fc(torch.cat([norm(part) for norm, part in parts], dim=2))

    def forward(self, features, tokens):
        (first, *others), positions = self.layers, torch.arange(tokens.shape[1])
        normalized, turns = first.hidden_norm(features), self.rope(features, positions[None])
        both = torch.cat([first.input_layernorm(self.target.model.embed_tokens(tokens)), normalized], 2)
        x = normalized if self.options.get("norm_before_residual") else features
        x = x + first.self_attn(both, position_embeddings=turns, attention_mask=None)[0]
        x = x + first.mlp(first.post_attention_layernorm(x))
        for layer in others:
            distances = (positions[:, None] - positions)[None, None]
            x = layer(x, (distances >= 0) & (distances < self.config.sliding_window), position_embeddings=turns)
        logits = x.new_full((*tokens.shape, len(self.t2d)), -1e4)
        logits[..., self.t2d] = self.lm_head(self.norm(x))
        return self.norm(x) if self.options.get("norm_output") else x, logits

    def save(self, folder, target_folder):
        self.config.save_pretrained(folder)
        if "speculators_model_type" in self.options:
            _nest_config(folder, self.options)
            add_tensors(folder, self.state_dict())
        else:
            add_tensors(folder, {name.replace("layers.0", "midlayer"): w for name, w in self.state_dict().items()})
        return {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": str(folder)}


class DFlash(Head):
    """Its first layer sees the whole block, and its second is causal within a window. DFlash2 is `version` 2."""

    def __init__(self, target, version=2, speculators=False):
        super().__init__(target)
        self.config = c = _qwen3_config(target, sliding_window=9, layer_types=["full_attention", "sliding_attention"])
        self.taps, self.is_speculators = [2, 1], speculators
        self.options = {"mask_token_id": 256, "block_size": 5}
        self.layers, self.rope = AutoModel.from_config(c).layers, llama.LlamaRotaryEmbedding(c)
        self.fc, self.hidden_norm, self.norm = nn.Linear(2 * c.hidden_size, c.hidden_size, False), _norm(c), _norm(c)
        if version == 1:
            return
        self.options |= {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 200}
        for layer, name in product(self.layers, ("attention_conv", "mlp_conv")):
            setattr(layer, name, conv := nn.Module())
            conv.base_kernel = nn.Parameter(torch.full((2, 2, c.hidden_size), 0.5))
            conv.kernel_projection = nn.Linear(c.hidden_size, 2 * 2 * c.hidden_size // 16, bias=False)
        self.candidate_selector = selector = nn.Module()
        selector.predecessor_codebook = nn.Parameter(0.6 * torch.randn(c.vocab_size, 8))
        selector.successor_codebook = nn.Parameter(0.6 * torch.randn(c.vocab_size, 8))
        selector.hidden_projection = nn.Linear(c.hidden_size, 8, bias=False)

    @torch.no_grad()
    def draft(self, tokens, count):
        context = self.hidden_norm(self.fc(_read_layers(self.target, torch.tensor([tokens[:-1]]), self.taps)[0]))
        x = self.target.model.embed_tokens(torch.tensor([[tokens[-1]] + [256] * count]))
        positions = torch.arange(len(tokens) + count)
        turns, distances = self.rope(x, positions[None]), (positions[:, None] - positions)[None, None]
        for layer, mask in zip(self.layers, (distances < 1000, (distances >= 0) & (distances < 9)), strict=True):

            def attend(y, layer=layer, mask=mask):
                return layer.self_attn(torch.cat([context, y], dim=1), turns, mask)[0][:, -count - 1 :]

            x = x + _convolve_around(attend, layer.input_layernorm(x), getattr(layer, "attention_conv", None))
            x = x + _convolve_around(layer.mlp, layer.post_attention_layernorm(x), getattr(layer, "mlp_conv", None))
        drafts = tokens[-1:]
        for hidden in self.norm(x)[0, 1:]:
            logits = self.target.lm_head(hidden)
            if selector := getattr(self, "candidate_selector", None):
                query = selector.predecessor_codebook[drafts[-1]] * selector.hidden_projection(hidden)
                logits = (logits + selector.successor_codebook @ query).where(logits >= logits.topk(200)[0][-1], -1e4)
            drafts.append(int(logits.argmax()))
        return drafts[1:]

    def save(self, folder, target_folder):
        if not self.is_speculators:
            self.config.dflash_config = self.options | {"target_layer_ids": [layer - 1 for layer in self.taps]}
        self.config.save_pretrained(folder)
        if self.is_speculators:
            kind = "dflash2" if "selector_rank" in self.options else "dflash"
            own = {"aux_hidden_state_layer_ids": self.taps, "sliding_window_non_causal": False}
            _nest_config(folder, self.options | own | {"speculators_model_type": kind})
        add_tensors(folder, self.state_dict())
        return {"speculative_algorithm": "DFLASH", "speculative_draft_model_path": str(folder)}


def _convolve_around(sublayer, x, conv):
    if conv is None:
        return sublayer(x)
    taps = conv.base_kernel + conv.kernel_projection(x)[0].view(x.shape[1], 2, 2, -1).repeat_interleave(16, dim=3)

    def convolve(y, side):
        return y * taps[:, side, 0] + nn.functional.pad(y, (0, 0, 1, -1)) * taps[:, side, 1]

    return convolve(sublayer(convolve(x, 0)), 1)


class Assistant(Head):
    """Gemma 4's. This one is transformers' own module."""

    def __init__(self, target, clusters=False):
        super().__init__(target)
        c = target.config
        text = {name: getattr(c, name) for name in ("vocab_size", "sliding_window", "attention_k_eq_v")}
        text = SHAPE | GEMMA4 | text | {"model_type": "gemma4_text", "hidden_size": 32, "num_attention_heads": 8}
        text |= {"vocab_size_per_layer_input": 0, "tie_word_embeddings": True, "num_kv_shared_layers": 3}
        own = {"use_ordered_embeddings": clusters, "num_centroids": 6, "centroid_intermediate_top_k": 2}
        config = AutoConfig.for_model("gemma4_assistant", text_config=text, backbone_hidden_size=c.hidden_size, **own)
        self.body = AutoModelForCausalLM.from_config(config)
        randomize_buffers(self.body)
        if clusters:
            self.body.masked_embedding.token_ordering.copy_(torch.randperm(c.vocab_size))

    @torch.no_grad()
    def draft(self, tokens, count):
        out = self.target.model(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
        features, shared, drafts = out.last_hidden_state[:, -1:], dict(out.shared_kv_states), tokens[-1:]
        window = self.target.config.sliding_window  # of the last token, which has no keys yet
        shared["sliding_attention"] = tuple(part[:, :, 1 - window :] for part in shared["sliding_attention"])
        for _ in range(count):
            both = torch.cat([self.target.model.embed_tokens(torch.tensor([drafts[-1:]])), features], dim=2)
            out = self.body(inputs_embeds=both, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=shared)
            features, drafts = out.last_hidden_state, [*drafts, int(out.logits.argmax())]
        return drafts[1:]

    def save(self, folder, target_folder):
        self.body.save_pretrained(folder)
        return {"speculative_algorithm": "NEXTN", "speculative_draft_model_path": str(folder)}


class NextN(Head):
    """It is saved into the target's own checkpoint."""

    def __init__(self, target):
        super().__init__(target)
        c = copy.deepcopy(target.config)
        own = ("eh_proj", "enorm", "hnorm")
        if c.model_type == "nemotron_h":
            c.layer_types, self.prefix = ["full_attention", "moe"], ("backbone.layers.", "mtp.layers.")
            self.names = [*(f"mtp.layers.0.{name}" for name in own), "mtp.layers.1.final_layernorm"]
        elif "qwen" in c.model_type:
            c.layer_types, self.prefix = ["full_attention"], ("model.layers.", "mtp.layers.")
            self.names = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
        else:
            self.prefix = "model.layers.0.", f"model.layers.{c.num_hidden_layers}."
            self.names = [self.prefix[1] + name for name in (*own, "shared_head.norm")]
            if c.model_type == "glm_moe_dsa":
                c.layer_types, c.indexer_types = c.layer_types[:1], ["full"]
        c.num_hidden_layers, c.first_k_dense_replace, c.mlp_layer_types = 1, 0, ["sparse"]
        self.body = AutoModelForCausalLM.from_config(c)
        self.norm = self.body.model.norm_f if c.model_type == "nemotron_h" else self.body.model.norm
        self.enorm, self.hnorm = (copy.deepcopy(self.norm) for _ in range(2))
        self.eh_proj = nn.Linear(2 * c.hidden_size, c.hidden_size, bias=False)

    def forward(self, features, tokens):
        both = torch.cat([self.enorm(self.target.get_input_embeddings()(tokens)), self.hnorm(features)], 2)
        following = self.body.model(inputs_embeds=self.eh_proj(both), use_cache=False).last_hidden_state
        return following, self.target.lm_head(following)

    def save(self, folder, target_folder):
        self.body.save_pretrained(folder)  # which gives the published names to its layers' tensors
        saved = load_file(folder / "model.safetensors").items()
        tensors = {name.replace(*self.prefix): w for name, w in saved if name.startswith(self.prefix[0])}
        own = zip(self.names, (self.eh_proj, self.enorm, self.hnorm, self.norm), strict=True)
        add_tensors(target_folder, tensors | {f"{name}.weight": module.weight for name, module in own})
        return {"speculative_algorithm": "NEXTN"}


class Qwen4NextN(Head):
    """Its features are the residual streams, which hooks take from transformers' model and put into it."""

    def __init__(self, target):
        super().__init__(target)
        c = copy.deepcopy(target.config)
        c.num_hidden_layers, c.layer_types, c.ple_layer_ids = 1, [c.layer_types[1]], []
        self.body = AutoModelForCausalLM.from_config(c)
        own_norm = self.body.model.hyper_connection_mixer.hc_norm
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = type(own_norm)(c.hidden_size), copy.deepcopy(own_norm)
        self.fc_embedding, self.fc_hidden = (nn.Linear(c.hidden_size, c.hidden_size, bias=False) for _ in range(2))

    def run(self, model, **inputs):
        streams = []
        with model.hyper_connection_mixer.register_forward_pre_hook(lambda _, given: streams.extend(given)):
            logits = self.target.lm_head(model(**inputs, use_cache=False).last_hidden_state)
        return streams[0], logits

    def read(self, tokens):
        return self.run(self.target.model, input_ids=tokens)

    def forward(self, features, tokens):
        token = self.fc_embedding(self.pre_fc_norm_embedding(self.target.get_input_embeddings()(tokens)))
        streams = self.fc_hidden(self.pre_fc_norm_hidden(features).unflatten(2, (-1, token.shape[2])))
        with self.body.model.layers[0].register_forward_pre_hook(lambda *_: (streams + token[:, :, None]).flatten(2)):
            return self.run(self.body.model, inputs_embeds=token)

    def save(self, folder, target_folder):
        self.body.save_pretrained(folder)
        saved = load_file(folder / "model.safetensors").items()
        tensors = {name.removeprefix("model."): w for name, w in saved if "layers." in name or "mixer" in name}
        tensors |= {name: weight for name, weight in self.named_parameters() if "fc_" in name}
        add_tensors(target_folder, {f"mtp.{name}": weight for name, weight in tensors.items()})
        return {"speculative_algorithm": "NEXTN"}


class DeepseekV4NextN(Head):
    """The same, with streams of [batch, position, stream, hidden]."""

    def __init__(self, target):
        super().__init__(target)
        c = copy.deepcopy(target.config)
        c.num_hidden_layers, c.layer_types, c.mlp_layer_types = 1, ["sliding_attention"], ["moe"]
        self.body, self.enorm, self.hnorm = AutoModelForCausalLM.from_config(c), _norm(c), _norm(c)
        self.e_proj, self.h_proj = (nn.Linear(c.hidden_size, c.hidden_size, bias=False) for _ in range(2))

    def run(self, model, tokens):
        streams = []
        with model.hc_head.register_forward_pre_hook(lambda _, given: streams.extend(given)):
            logits = self.target.lm_head(model(tokens, use_cache=False).last_hidden_state)
        return streams[0], logits

    def read(self, tokens):
        return self.run(self.target.model, tokens)

    def forward(self, features, tokens):
        token = self.e_proj(self.enorm(self.target.get_input_embeddings()(tokens)))
        streams = self.h_proj(self.hnorm(features)) + token[:, :, None]
        with self.body.model.layers[0].register_forward_pre_hook(lambda *_: streams):
            return self.run(self.body.model, tokens)

    def save(self, folder, target_folder):
        self.body.save_pretrained(folder)
        saved = load_file(folder / "model.safetensors").items()
        tensors = {name.removeprefix("model.").removeprefix("layers.0."): weight for name, weight in saved}
        tensors = {name.replace("hc_head.hc_", "hc_head_"): weight for name, weight in tensors.items()}
        tensors |= {name: weight for name, weight in self.named_parameters() if not name.startswith("body.")}
        add_tensors(target_folder, {f"mtp.0.{name}": weight for name, weight in tensors.items()})
        return {"speculative_algorithm": "NEXTN"}


NEXTN_WITH_STREAMS = {"qwen4_exp_text": Qwen4NextN, "deepseek_v4": DeepseekV4NextN}
HEADS = {"EAGLE": Eagle, "EAGLE3": Eagle3, "NEXTN": NextN, "DFLASH": DFlash, "assistant": Assistant}


def make_random_head(algorithm, target_folder, **options):
    """Every weight counts, so that losing one shows."""
    torch.manual_seed(2)
    target = load_oracle(target_folder)
    kind = NEXTN_WITH_STREAMS.get(target.config.model_type, NextN) if algorithm == "NEXTN" else HEADS[algorithm]
    head = kind(target, **options).eval()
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
