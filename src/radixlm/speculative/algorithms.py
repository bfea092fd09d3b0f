"""Opens the drafter that the flags name, and finds the reader for its algorithm."""

from dataclasses import replace
from typing import Any

from radixlm import hub
from radixlm.checkpoint import Checkpoint, open_checkpoint, read_json
from radixlm.checkpoint.custom_config import CustomConfig
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.gguf_file import find_gguf
from radixlm.layers import Decoder
from radixlm.model_loader.tied_embeddings import use_stored_head
from radixlm.model_loader.weight_files import WeightFiles, open_weights
from radixlm.model_loader.weight_names import Names
from radixlm.model_runner.recurrent_states import find_recurrent
from radixlm.models.registry import find_family, open_model
from radixlm.speculative.checkpoints import DraftCheckpoint
from radixlm.speculative.compatibility import check_embedding
from radixlm.speculative.heads.dflash import read_dflash
from radixlm.speculative.heads.eagle import read_eagle
from radixlm.speculative.heads.eagle3 import read_eagle3
from radixlm.speculative.heads.gemma4 import ASSISTANT_TYPES, read_assistant
from radixlm.speculative.heads.nextn import TYPES_WITH_HEADS, WITH_HEADS, read_nextn

MAX_VOCABULARY_PADDING = 1024  # by which two models with one tokenizer may differ
SPECULATORS_TYPES = ("eagle3", "dflash", "dflash2")
# By algorithm, the tensors that only its heads have.
DISTINCTIVE_TENSORS = {
    "EAGLE3": ("midlayer.hidden_norm.weight", "layers.0.hidden_norm.weight"),
    "DFLASH": ("hidden_norm.weight",),
}


def read_draft_checkpoint(
    args: ServerArgs, checkpoint: Checkpoint, model: Decoder, names: Names
) -> tuple[str, DraftCheckpoint]:
    """The algorithm, and its drafter. As in SGLang, EAGLE also stands for NEXTN."""
    algorithm, own_args = str(args.speculative_algorithm), args
    if path := args.speculative_draft_model_path:
        own = {"revision": args.speculative_draft_model_revision, "json_model_override_args": "{}"}
        own_args = replace(args, model_path=path, context_length=None, model_impl="auto", **own)  # type: ignore[arg-type]
    elif checkpoint.text_config.model_type not in TYPES_WITH_HEADS:
        raise StartupError(
            f"--speculative-algorithm {algorithm} needs --speculative-draft-model-path; only {WITH_HEADS} have heads "
            "of their own"
        )
    try:
        draft = _open_config(own_args) if path else checkpoint
        files = None if args.load_format == "dummy" else open_weights(own_args)
        is_assistant = draft.config.model_type in ASSISTANT_TYPES
        if algorithm == "EAGLE" and (is_assistant or draft.text_config.model_type in TYPES_WITH_HEADS):
            algorithm = "NEXTN"
        _check_algorithm(algorithm, files, is_assistant=is_assistant)
        if is_assistant:
            read = read_assistant(draft.config, model, files, checkpoint.config)
        elif algorithm == "NEXTN":
            read = read_nextn(checkpoint.config, model, files)
        else:
            readers = {
                "STANDALONE": _read_standalone,
                "EAGLE": read_eagle,
                "EAGLE3": read_eagle3,
                "DFLASH": read_dflash,
            }
            read = readers[algorithm](draft.config, model, files)
        if path and files and algorithm != "STANDALONE" and not is_assistant:
            check_embedding(files, open_weights(args), names)
        return algorithm, replace(read, scheme=draft.scheme)
    except StartupError as error:
        raise StartupError(f"the drafter {own_args.model_path!r} cannot be used: {error}") from error


def _open_config(args: ServerArgs) -> Checkpoint:
    """The `speculators` library nests the config of a head's blocks inside the head's. Here the two are merged."""
    if find_gguf(args.model_path, args):
        return open_model(args)
    path = hub.fetch(args.model_path, ["config.json"], args) / "config.json"
    stored = read_json(path) if path.is_file() else {}
    if (kind := stored.get("speculators_model_type")) is None:
        return open_model(args)
    if kind not in SPECULATORS_TYPES:
        raise StartupError(f"speculators' {kind!r} heads are not supported; use one of {', '.join(SPECULATORS_TYPES)}")
    inner = stored.get("transformer_layer_config")
    if not isinstance(inner, dict) or (like := inner.get("model_type", "qwen3")) not in ("llama", "qwen3"):
        raise StartupError("its transformer_layer_config must describe llama or qwen3 layers; fix its config.json")
    merged = {name: value for name, value in inner.items() if name != "model_type"}
    custom = CustomConfig(like, derive=lambda _: merged, like=like)
    return open_checkpoint(replace(args, json_model_override_args=f'{{"model_type": "{like}"}}'), {like: custom})


def _check_algorithm(algorithm: str, files: WeightFiles | None, *, is_assistant: bool) -> None:
    stored = {name.removeprefix("model.") for name in (files.tensors if files else ())}
    kinds = (kind for kind, tensors in DISTINCTIVE_TENSORS.items() if stored.intersection(tensors))
    found = "NEXTN" if is_assistant else next(kinds, None)
    if found and found != algorithm:
        raise StartupError(f"it is a head for {found}; give --speculative-algorithm {found}")
    if files and not found and algorithm in DISTINCTIVE_TENSORS:
        raise StartupError(f"it is not a head for {algorithm}; give another --speculative-algorithm")


def _read_standalone(c: Any, model: Decoder, files: WeightFiles | None) -> DraftCheckpoint:
    text, wanted = c.get_text_config(), model.embedding.num_outputs[0]
    stored, text.vocab_size = text.vocab_size, wanted
    if abs(stored - wanted) > MAX_VOCABULARY_PADDING:
        raise StartupError(f"it has {stored} tokens and the model {wanted}; choose one with the model's tokenizer")
    family = find_family(c)
    draft = family.build(c)
    if find_recurrent(draft) or type(draft) is not Decoder:
        raise StartupError(
            "it has recurrent layers or a vision tower; choose a plain text model, or use NEXTN or NGRAM"
        )
    names = family.find_names(c)
    use_stored_head(draft, names, files.tensors if files else {})
    return DraftCheckpoint(draft, names, files, vocabulary=(stored, wanted))
