"""BERT's encoder. It attends in both directions over a whole prompt, and normalises after each residual sum."""

from dataclasses import dataclass

from torch import Tensor

from radixlm.layers.attention import Attention
from radixlm.layers.batch import Batch
from radixlm.layers.blocks import MLP, Decoder
from radixlm.layers.linear import Linear
from radixlm.layers.norms import Normalization


@dataclass(eq=False)
class EncoderBlock:
    mixer: Attention
    ffn: MLP
    mixer_norm: Normalization
    ffn_norm: Normalization

    def mix(self, x: Tensor, batch: Batch, layer: int) -> Tensor:
        return batch.kernels.normalize(self.mixer(x, batch, layer, None, x), self.mixer_norm.norm)

    def feed_forward(self, x: Tensor, batch: Batch) -> Tensor:
        return batch.kernels.normalize(self.ffn(x, batch, None, x), self.ffn_norm.norm)


@dataclass(eq=False, kw_only=True)
class BertEncoder(Decoder):
    """`norm` is applied to the embeddings, and there is no final norm. Prompts are never chunked."""

    segments: Linear
    pad_token_id: int | None = None  # RoBERTa numbers positions from this id, and skips padding tokens

    def embed(self, batch: Batch) -> Tensor:
        assert self.positions is not None
        kernels, vocab_size = batch.kernels, self.embedding.num_outputs[0]
        token_ids, positions = batch.rows.token_ids, batch.rows.positions
        if self.pad_token_id is not None:
            counted = (token_ids != self.pad_token_id).int()
            counts = counted.cumsum(dim=0)
            before_prompt = ((counts - counted) * (positions == 0)).cummax(dim=0).values
            positions = ((counts - before_prompt) * counted + self.pad_token_id).int()
        x = kernels.embed(token_ids % vocab_size, self.embedding.matrix, 1.0)
        kernels.embed(token_ids // vocab_size, self.segments.matrix, 1.0, add_to=x)  # see `Pooling.has_segments`
        kernels.embed(positions, self.positions.matrix, 1.0, add_to=x)
        return kernels.normalize(x, self.norm.norm)
