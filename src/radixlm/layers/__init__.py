"""The building blocks of the models. They hold weights and call kernels; all per-step state is in the `Batch`."""

from radixlm.layers.attention import Attention, Sinks
from radixlm.layers.batch import Batch, Embeddings
from radixlm.layers.blocks import MLP, Block, Decoder, GatedMLP, ParallelBlock, PostNormBlock
from radixlm.layers.linear import Linear, VocabEmbedding
from radixlm.layers.norms import GroupNorm, LayerNorm, RMSNorm
from radixlm.layers.rope import NoRope, Rope
from radixlm.layers.weights import View

__all__ = [
    "MLP",
    "Attention",
    "Batch",
    "Block",
    "Decoder",
    "Embeddings",
    "GatedMLP",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "NoRope",
    "ParallelBlock",
    "PostNormBlock",
    "RMSNorm",
    "Rope",
    "Sinks",
    "View",
    "VocabEmbedding",
]
