"""The blocks that families are assembled from. They hold weights and call kernels, and keep no state of a step."""

from radixlm.layers.batch import Batch, Embeddings
from radixlm.layers.blocks import Attention, Block, Decoder, GatedMLP
from radixlm.layers.parameters import Linear, RMSNorm, Vocabulary
from radixlm.layers.rope import Rope
from radixlm.layers.weights import View

__all__ = [
    "Attention",
    "Batch",
    "Block",
    "Decoder",
    "Embeddings",
    "GatedMLP",
    "Linear",
    "RMSNorm",
    "Rope",
    "View",
    "Vocabulary",
]
