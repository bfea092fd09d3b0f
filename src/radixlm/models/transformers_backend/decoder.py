"""Wraps a transformers model so that the model runner can treat it as a `Decoder`."""

from collections.abc import Sequence
from contextlib import ExitStack
from copy import deepcopy
from typing import Any, cast

from torch import Tensor

from radixlm.config.args import ServerArgs
from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.layers import Batch, Decoder, NoRope, VocabEmbedding
from radixlm.layers.norms import IdentityNorm
from radixlm.layers.weights import Part, Weighted, WeightSource
from radixlm.model_loader.quantized_weights import QuantizedWeights
from radixlm.model_loader.weight_files import WeightFiles
from radixlm.models.transformers_backend.attention import AttentionHook, PagedAttention
from radixlm.models.transformers_backend.build import build_on_meta, explain_errors, find_class, load_model
from radixlm.models.transformers_backend.matrices import PackedLinear, StoredWeights, pack_matrices, warm_up_experts
from radixlm.models.transformers_backend.probe import probe_and_split


class TransformersDecoder(Decoder, Weighted):
    """The model's Python runs in every step, so it cannot use CUDA graphs or recorded CPU programs."""

    def __init__(self, config: Any, args: ServerArgs, context_length: int) -> None:
        if args.enable_deterministic_inference:
            raise StartupError("--enable-deterministic-inference does not work with transformers' layers; leave it out")
        config = deepcopy(config)
        self._config, self._positions = config, range(context_length)  # a number would be in the weights' hash
        text = config.get_text_config()
        schemes = [vars(part).pop("quantization_config", None) for part in (config, text)]  # transformers gets floats
        if any(scheme and scheme.get("quant_method") == "mxfp4" for scheme in schemes):
            raise StartupError("MXFP4 does not work with transformers' layers; use a checkpoint in another format")
        self._is_quantized = bool(args.quantization or args.torchao_config or any(schemes))
        for part in (config, text):  # what training may have left on
            part.update({"return_dict": True, "output_router_logits": False, "output_hidden_states": False})
        with explain_errors(config):
            self._class = find_class(config, args)
            self._model = build_on_meta(self._class, config)
        _check_context(text, context_length)
        norm = IdentityNorm(text.hidden_size)
        super().__init__(VocabEmbedding(text.hidden_size, (text.vocab_size,)), NoRope(), [], norm, None)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        """The probe runs on the CPU, where a bad index in the model's code cannot poison the CUDA context."""
        stored = StoredWeights(source, kernels.dtype) if isinstance(source, WeightFiles | QuantizedWeights) else None
        with explain_errors(self._config):
            self._model = load_model(self._class, self._config, kernels.dtype, stored).requires_grad_(False)
            self._hook = AttentionHook(self._model)
            split = probe_and_split(self._model, self._hook, len(self._positions))
        self._body, self._head, self._calls, called = split
        # For floats on a GPU, PyTorch's grouped products are faster than one expert after another.
        pack_matrices(self._body, called, kernels, stored, experts=self._is_quantized or kernels.backend == "cpu")
        self._model.to(kernels.device)
        kernels.prepare(lambda: warm_up_experts(self._body))
        for call in self._calls:
            call.sinks = None if call.sinks is None else call.sinks.to(kernels.device, copy=True)
        self.blocks = cast(Any, self._calls)  # only their caches are looked at

    def count_weights(self) -> int:
        return sum(parameter.numel() for parameter in self._model.parameters())

    def count_bytes(self) -> int:
        packed = (module.matrix for module in self._model.modules() if isinstance(module, PackedLinear))
        return sum(weight.nbytes for weight in (*self._model.parameters(), *packed))

    def __call__(self, batch: Batch) -> Tensor:
        """The hidden states of the batch's output rows, after the final norm."""
        # During warm-up, kernels are only collected for compiling and do not run, so these may hold garbage.
        tokens = batch.rows.token_ids.long().clamp_(0, self.embedding.num_outputs[0] - 1)
        positions = batch.rows.positions.long().clamp_(0, self._positions[-1])
        with self._hook.use(PagedAttention(self._calls, batch)), ExitStack() as hooks:
            if given := batch.embeddings:
                hook = self._model.get_input_embeddings().register_forward_hook(
                    lambda _, __, x: x.index_copy(1, given.rows, given.values[None].to(x.dtype))
                )
                hooks.enter_context(hook)
            output = self._body(input_ids=tokens[None], position_ids=positions[None], use_cache=False)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden if batch.output_rows is None else hidden.index_select(0, batch.output_rows)

    def logits(self, kernels: Kernels, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits.float().contiguous()


def _check_context(c: Any, context_length: int) -> None:
    """Refuse a context in which RoPE's frequencies change: transformers picks them per batch, not per request."""
    rope, longest = getattr(c, "rope_parameters", None), getattr(c, "max_position_embeddings", None)
    if not rope and longest and context_length > longest:
        raise StartupError(f"the model has weights for only {longest} positions; lower --context-length")
    for parameters in [rope, *rope.values()] if rope else ():
        if isinstance(parameters, dict) and (scaling := parameters.get("rope_type")) in ("dynamic", "longrope"):
            switch = longest if scaling == "dynamic" else parameters.get("original_max_position_embeddings", longest)
            if switch and context_length > switch:
                raise StartupError(
                    f"{scaling} RoPE past {switch} tokens does not work with transformers' layers; "
                    f"set --context-length {switch}"
                )
