"""Refuses a draft head that was trained for another model. Its drafts would fail, and only slow the model down."""

from typing import Any

from torch.nn import functional

from radixlm.errors import StartupError
from radixlm.layers import Decoder
from radixlm.model_loader.weight_files import FLOATS, WeightFiles
from radixlm.model_loader.weight_names import Names, WeightNames, find_spelling

NUM_COMPARED_TOKENS = 256
MIN_SIMILARITY = 0.2  # the cosine is near 0 for embeddings that were trained apart, and near 1 after fine-tuning
ADVICE = "choose the model's own head"


def check_sizes(model: Decoder, hidden_size: int, vocab_size: int, num_layers: int | None = None) -> None:
    """The sizes are those of the model that the head was trained for."""
    for name, wanted, found in [
        ("a hidden size of {}", hidden_size, model.embedding.num_inputs),
        ("a vocabulary of {}", vocab_size, model.embedding.num_outputs[0]),
        ("a model with {} layers", num_layers or len(model.blocks), len(model.blocks)),
    ]:
        if wanted != found:
            raise StartupError(f"it was trained for {name.format(wanted)}, and the model has {found}; {ADVICE}")


def check_tapped_layers(model: Decoder, ids: Any, field: str, *, are_outputs: bool) -> list[int]:
    """The blocks whose inputs a head reads. With `are_outputs`, its config names the blocks before those."""
    if model.input_scale != 1:
        raise StartupError("the model scales its residual stream, which is not supported; use NGRAM or STANDALONE")
    is_list = isinstance(ids, list) and all(type(layer) is int for layer in ids)
    layers, count = [layer + are_outputs for layer in ids] if is_list else [], len(model.blocks)
    if not layers or len(set(layers)) < len(layers) or min(layers) < 0 or max(layers) > count:
        raise StartupError(
            f"it reads the layers {ids}, which are not different layers of a model with {count}; {ADVICE}, or set "
            f"{field} in its config.json"
        )
    return layers


def check_embedding(head_files: WeightFiles, model_files: WeightFiles, model_names: Names) -> None:
    """Many heads store a copy of their model's embedding, which tells apart two models of one shape."""
    name = f"{model_names['embedding'][0]}.weight"
    theirs = model_files.tensors.get(find_spelling(name, model_files, WeightNames(model_names).prefixes))
    ours = next((stored for name, stored in head_files.tensors.items() if name.endswith("embed_tokens.weight")), None)
    if not (ours and theirs and ours.shape == theirs.shape and {ours.dtype, theirs.dtype} <= set(FLOATS.values())):
        return
    step = max(ours.shape[0] // NUM_COMPARED_TOKENS, 1)
    similarity = float(functional.cosine_similarity(ours.read()[::step].float(), theirs.read()[::step].float()).mean())
    if similarity < MIN_SIMILARITY:
        raise StartupError(
            f"it was trained for another model: its copy of the embedding has a cosine similarity of {similarity:.2f} "
            f"with the model's; {ADVICE}"
        )
