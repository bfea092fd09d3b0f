"""The dense layers of an embedding or classification head. They run on each prompt's pooled vector, in float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from radixlm.kernels import Kernels
from radixlm.layers.weights import Part, Weighted, WeightSource, read_part

# By the name of PyTorch's module.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "ReLU": torch.relu,
    "GELU": functional.gelu,
    "Sigmoid": torch.sigmoid,
}


@dataclass(eq=False)
class Dense(Weighted):
    module: str  # of the checkpoint
    num_inputs: int
    num_outputs: int
    bias: bool = True
    activation: str = "Identity"
    open_source: Callable[[], WeightSource] | None = None  # if the weights are not with the model's
    _tensors: list[Tensor] = field(init=False, repr=False)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        source = self.open_source() if self.open_source else source
        tensors = [read_part(source, self.module, "weight", (self.num_outputs, self.num_inputs))]
        if self.bias:
            tensors.append(read_part(source, self.module, "bias", (self.num_outputs,)))
        self._tensors = [tensor.to(kernels.device, torch.float32, copy=True) for tensor in tensors]

    def __call__(self, x: Tensor) -> Tensor:
        parts = x.split(1) if x.is_cpu else [x]  # row by row, so that no result depends on the batch
        return torch.cat([ACTIVATIONS[self.activation](functional.linear(part, *self._tensors)) for part in parts])
