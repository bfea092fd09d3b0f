"""Tied embeddings. As in transformers, a config's `tie_word_embeddings` holds only if no other head is stored."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from radixlm.layers import Decoder, VocabEmbedding
from radixlm.model_loader.weight_files import StoredTensor
from radixlm.model_loader.weight_names import Names, WeightNames, find_spelling

logger = logging.getLogger(__name__)

HEAD_MEMBERS = ("weight", "qweight", "weight_packed")  # a matrix has one of these, depending on its quantization
ROWS_AT_ONCE = 1024


def use_stored_head(model: Decoder, names: Names, tensors: Mapping[str, StoredTensor]) -> None:
    """Give a tied model, before it is loaded, a head of its own if the checkpoint has one that is not the embedding."""
    if model.head is None and (head := find_other_head(names, tensors)):
        logger.warning("The config ties the embeddings, but %s differs from them; using it as the head", head)
        model.head = VocabEmbedding(model.embedding.num_inputs, model.embedding.num_outputs)


def find_other_head(names: Names, tensors: Mapping[str, StoredTensor]) -> str | None:
    """The name of the head among `tensors`, unless it is a copy of the embedding among them."""
    head, embedding = find_matrix(names, "head", tensors), find_matrix(names, "embedding", tensors)
    if head is None or embedding is None:
        return head
    first, second = tensors[head], tensors[embedding]
    if first.shape != second.shape or not (_is_plain(first) and _is_plain(second)):
        return head
    pairs = zip(first.read().split(ROWS_AT_ONCE), second.read().split(ROWS_AT_ONCE), strict=True)
    return None if all(torch.equal(a.float(), b.to(a.device).float()) for a, b in pairs) else head


def find_matrix(names: Names, layer: str, tensors: Mapping[str, StoredTensor]) -> str | None:
    """How the matrix of the "embedding" or the "head" is spelled among `tensors`, if it is there."""
    prefixes = WeightNames(names).prefixes
    wanted = (f"{module}.{member}" for module in names.get(layer, ()) for member in HEAD_MEMBERS)
    return next((name for each in wanted if (name := find_spelling(each, tensors, prefixes)) in tensors), None)


def sum_rows(matrix: Tensor) -> Tensor:
    """A checksum for each row, of the bits of its values as float32. It is the same on every device."""
    weights = torch.arange(1, matrix.shape[1] + 1, device=matrix.device)
    return torch.cat([(rows.float().view(torch.int32) * weights).sum(1) for rows in matrix.split(ROWS_AT_ONCE)]).cpu()


def _is_plain(stored: StoredTensor) -> bool:
    """Whether it holds values, and not the codes of a quantized matrix."""
    dtype = stored.dtype
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1 and len(stored.shape) == 2
