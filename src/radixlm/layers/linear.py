"""Linear layers, and the embedding and output head."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Activation, Matrix
from radixlm.layers.weights import Part, Weighted, WeightSource, prepare_parts, read_matrix, read_part


@dataclass(eq=False)
class Linear(Weighted):
    """A linear layer. Matrices that read the same input, such as Q, K and V, are fused into one."""

    num_inputs: int
    num_outputs: tuple[int, ...]
    bias: bool = False
    gate: Activation | None = None
    activation: Activation | None = None
    matrix: Matrix = field(init=False, repr=False)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        sized = list(zip(parts, self.num_outputs, strict=True))
        weights = prepare_parts(kernels, [read_matrix(source, part, size, self.num_inputs) for part, size in sized])
        biases = [read_part(source, part, "bias", (size,)) for part, size in sized if self.bias]
        bias = torch.cat([each.to(biases[0].device) for each in biases]) if biases else None
        self.matrix = replace(kernels.pack(weights, bias, self.gate), activation=self.activation)

    def count_weights(self) -> int:
        return self.num_inputs * sum(self.num_outputs)

    def count_bytes(self) -> int:
        return self.matrix.nbytes


@dataclass(eq=False)
class VocabEmbedding(Linear):
    """A matrix with a row per token or position: an embedding, or the output head."""

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        (part,) = parts
        self.matrix = kernels.pack_vocabulary(read_matrix(source, part, self.num_outputs[0], self.num_inputs))
