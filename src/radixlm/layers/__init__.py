"""The blocks that families are assembled from. They hold weights and call kernels, and keep no state of a step."""

from radixlm.layers.batch import Batch
from radixlm.layers.blocks import Attention, Block, Decoder, GatedMLP
from radixlm.layers.parameters import Linear, RMSNorm, Vocabulary
from radixlm.layers.rope import Rope

__all__ = ["Attention", "Batch", "Block", "Decoder", "GatedMLP", "Linear", "RMSNorm", "Rope", "Vocabulary"]
