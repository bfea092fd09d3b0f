"""Whisper. Its decoder is an ordinary one with cross-attention, and its encoder is a tower whose output is cached.

A request's audio is one window of 30 s, which takes no position in the prompt. The encoder is transformers' module. It
also computes each decoder layer's keys and values, once for the window.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from radixlm.checkpoint import fetch_files, read_json
from radixlm.checkpoint.custom_config import CustomConfig
from radixlm.errors import StartupError
from radixlm.kernels.operands import Heads
from radixlm.layers import MLP, Attention, Decoder, Embeddings, LayerNorm, Linear, NoRope, View, VocabEmbedding
from radixlm.layers.cross_attention import CrossAttentionBlock
from radixlm.layers.weights import WeightSource
from radixlm.media.audio import SAMPLE_RATE
from radixlm.model_loader.weight_names import Names, WeightNames
from radixlm.models.family import Family, find_activation
from radixlm.models.vision.processor_config import ProcessorConfig
from radixlm.models.vision.tower import CrossSpan, EncodedMedia, ProcessedMedia, VisionDecoder, VisionTower, building
from radixlm.types import Media, Speech

NORM_EPS = 1e-5
SAMPLES_PER_POSITION = 320  # of the encoder: two frames of the spectrogram
MULTILINGUAL_VOCAB_SIZE = 51865  # the English-only models have one token less
LAYER = "model.decoder.layers.{}."


@dataclass(eq=False)
class WhisperTower(VisionTower):
    keeps_on_device = True
    shapes_earlier_text = True

    def __post_init__(self) -> None:
        from transformers import WhisperFeatureExtractor
        from transformers.models.whisper.modeling_whisper import WhisperEncoder

        if find_spec("av") is None:
            raise StartupError("a speech model needs PyAV; in a clone of radixlm, run pip install '.[audio]'")
        c, self.markers = self.config, {}
        c._attn_implementation = "sdpa"
        with building():
            self.module = torch.nn.Module()
            self.module.encoder = WhisperEncoder(c)
            self.module.cross = torch.nn.ModuleList(
                torch.nn.ModuleDict(
                    {
                        name: torch.nn.Linear(c.d_model, c.d_model, bias=name == "v_proj")
                        for name in ("k_proj", "v_proj")
                    }
                )
                for _ in range(c.decoder_layers)
            )
        self.speech = _describe(c)
        self._extractor = WhisperFeatureExtractor(c.num_mel_bins)

    def make_sample(self, is_large: bool) -> Media:
        return Media(b"", "audio", bytes(2 * SAMPLE_RATE))

    def prepare(self, media: Media) -> ProcessedMedia:
        """The log-mel spectrogram of the window, padded with silence."""
        assert self.speech
        samples = np.frombuffer(media.data, "<i2").astype(np.float32) / 2**15
        length = self.speech.window_samples
        features = self._extractor(samples, sampling_rate=SAMPLE_RATE, max_length=length, return_tensors="np")
        return ProcessedMedia([0], features["input_features"])

    def encode(self, prepared: ProcessedMedia) -> EncodedMedia:
        c, (states,) = self.config, self.module.encoder(self._upload(prepared.pixels)).last_hidden_state
        num_heads = c.decoder_attention_heads
        memory = states.new_empty(c.decoder_layers, 2, num_heads, len(states), c.d_model // num_heads)
        for own, layer in zip(memory, self.module.cross, strict=True):
            for part, projection in zip(own, layer.values(), strict=True):
                part.copy_(projection(states).unflatten(1, (num_heads, -1)).transpose(0, 1))
        if memory.is_cuda:  # the encoder cache may evict it with a step in flight
            memory.record_stream(torch.cuda.default_stream(self.device))
        return EncodedMedia(torch.empty(0, c.d_model), memory=memory)

    def count_kept_bytes(self, num_features: int) -> int:
        c = self.config
        return int(c.decoder_layers * 2 * c.max_source_positions * c.d_model * self.dtype.itemsize)

    def scale_scratch(self, prepared: ProcessedMedia) -> float:
        return 1  # every window is padded to the same length

    def add_cross_attention(self, embeddings: Embeddings, spans: Iterable[CrossSpan]) -> Embeddings:
        windows = [(slice(each.first_row, each.first_row + each.end - each.start), each.files[0][1]) for each in spans]

        def attend(layer: int, queries: Tensor) -> Tensor:
            out = torch.zeros_like(queries)
            for rows, memory in windows:
                keys, values = memory[layer].split(1)  # each [1, head, position, dim]
                heads = queries[rows].to(keys.dtype).unflatten(1, (keys.shape[1], -1)).transpose(0, 1)[None]
                out[rows] = functional.scaled_dot_product_attention(heads, keys, values)[0].transpose(0, 1).flatten(1)
            return out

        return embeddings._replace(cross_attend=attend)

    def _read(self, source: WeightSource, name: str, shape: tuple[int, ...]) -> Tensor:
        if name.startswith("cross."):
            _, layer, rest = name.split(".", 2)
            return source.read(f"{LAYER.format(layer)}encoder_attn.{rest}", shape)
        return source.read(f"model.{name}", shape)


def _describe(c: Any) -> Speech:
    """Older checkpoints have these settings in config.json only."""
    path = fetch_files(c, "generation_config.json") / "generation_config.json"
    generation = read_json(path) if path.is_file() else {}

    def find_tokens(name: str) -> tuple[int, ...]:
        given: Sequence[object] = generation.get(name, getattr(c, name, None)) or ()
        return tuple(token for token in given if isinstance(token, int) and 0 <= token < c.vocab_size)

    return Speech(
        window_samples=c.max_source_positions * SAMPLES_PER_POSITION,
        samples_per_timestamp=SAMPLES_PER_POSITION,
        is_multilingual=bool(generation.get("is_multilingual", c.vocab_size >= MULTILINGUAL_VOCAB_SIZE)),
        suppressed=find_tokens("suppress_tokens"),
        suppressed_first=find_tokens("begin_suppress_tokens"),
        max_first_timestamp=int(generation.get("max_initial_timestamp_index") or c.max_source_positions),
    )


def whisper(c: Any) -> Decoder:
    size, num_heads = c.d_model, c.decoder_attention_heads
    if size % num_heads:
        raise StartupError("d_model must be a multiple of decoder_attention_heads; fix config.json")
    heads = Heads(num_heads, num_heads, size // num_heads, (size // num_heads) ** -0.5)

    def block() -> CrossAttentionBlock:
        return CrossAttentionBlock(
            Attention.of(size, heads, bias=True, out_bias=True),
            MLP.of(size, c.decoder_ffn_dim, find_activation(c.activation_function), bias=True),
            LayerNorm(size, NORM_EPS),
            LayerNorm(size, NORM_EPS),
            cross_norm=LayerNorm(size, NORM_EPS),
            cross_query=Linear(size, (size,), bias=True),
            cross_out=Linear(size, (size,), bias=True),
        )

    return VisionDecoder(
        embedding=VocabEmbedding(size, (c.vocab_size,)),
        rope=NoRope(c.max_target_positions),
        blocks=[block() for _ in range(c.decoder_layers)],
        norm=LayerNorm(size, NORM_EPS),
        head=None if c.tie_word_embeddings else VocabEmbedding(size, (c.vocab_size,)),
        positions=VocabEmbedding(size, (c.max_target_positions,)),
        tower=WhisperTower(c, ProcessorConfig.of(c)),
    )


NAMES: Names = WeightNames(
    {
        "embedding": ("model.decoder.embed_tokens",),
        "positions": ("model.decoder.embed_positions",),
        "blocks.{}.mixer_norm": (LAYER + "self_attn_layer_norm",),
        "blocks.{}.mixer.qkv": (
            LAYER + "self_attn.q_proj",
            View(LAYER + "self_attn.k_proj", has_bias=False),
            LAYER + "self_attn.v_proj",
        ),
        "blocks.{}.mixer.out": (LAYER + "self_attn.out_proj",),
        "blocks.{}.cross_norm": (LAYER + "encoder_attn_layer_norm",),
        "blocks.{}.cross_query": (LAYER + "encoder_attn.q_proj",),
        "blocks.{}.cross_out": (LAYER + "encoder_attn.out_proj",),
        "blocks.{}.ffn_norm": (LAYER + "final_layer_norm",),
        "blocks.{}.ffn.up": (LAYER + "fc1",),
        "blocks.{}.ffn.down": (LAYER + "fc2",),
        "norm": ("model.decoder.layer_norm",),
        "head": ("proj_out",),
        "tower": (),
    },
    unread=("proj_out.weight",),  # a stored copy of the embedding
)
CUSTOM_CONFIGS = [
    CustomConfig(
        "whisper", {"max_target_positions": 448}, {"max_target_positions": "max_position_embeddings"}, like="whisper"
    )
]
FAMILIES = {"WhisperForConditionalGeneration": Family("whisper", whisper, NAMES)}
