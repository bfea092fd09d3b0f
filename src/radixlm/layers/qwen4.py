"""Qwen4's block."""

from dataclasses import dataclass

from torch import Tensor

from radixlm.layers.batch import Batch
from radixlm.layers.blocks import FeedForward
from radixlm.layers.gated_delta_net import GatedAttention, GatedDeltaNet
from radixlm.layers.hyper_connections import HyperConnection
from radixlm.layers.ngram_embedding import NGramEmbedding, NGramGate


@dataclass(eq=False)
class Qwen4Block:
    """Its input and output are the residual streams. It may begin by adding n-gram embeddings to them."""

    mixer: GatedAttention | GatedDeltaNet
    ffn: FeedForward
    mixer_connection: HyperConnection
    ffn_connection: HyperConnection
    ngram_embedding: NGramEmbedding | None = None
    ngram_gate: NGramGate | None = None

    def mix(self, x: Tensor, batch: Batch, layer: int) -> Tensor:
        if self.ngram_embedding and self.ngram_gate:
            self.ngram_gate(x, self.ngram_embedding(x, batch, None), batch, layer)
        y, normalized = self.mixer_connection.read(x, batch.kernels)
        return self.mixer_connection.write(x, self.mixer(y, batch, layer, None, None), normalized, batch.kernels)

    def feed_forward(self, x: Tensor, batch: Batch) -> Tensor:
        y, normalized = self.ffn_connection.read(x, batch.kernels)
        return self.ffn_connection.write(x, self.ffn(y, batch, None, None), normalized, batch.kernels)
