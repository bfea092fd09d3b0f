"""Parses a config's `quantization_config`, and refuses the options that are not implemented.

The tensors themselves show which modules are quantized and to how many bits, so lists of modules to skip are not read.
A `Scheme` has only what is needed to decode the tensors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from radixlm.checkpoint.custom_config import Fields
from radixlm.errors import StartupError

# For each quant_method, the values of --quantization that agree with it.
SPELLINGS = {
    "fp8": ("fp8", "w8a8_fp8"),
    "awq": ("awq", "awq_marlin"),
    "gptq": ("gptq", "gptq_marlin"),
    "compressed-tensors": ("compressed-tensors", "w8a8_int8", "w8a8_fp8"),
    "mxfp4": ("mxfp4",),
    "modelopt": ("modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed"),
}
PACKINGS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
MODELOPT_CONFIG = "hf_quant_config.json"


@dataclass(frozen=True)
class Scheme:
    method: str
    bits: int  # of its smallest codes
    is_float: bool = False
    blocks: tuple[tuple[int, int], ...] = ()  # (rows, columns) of each block or group that shares a scale
    rounds_inputs: bool = False  # the activations of its 8-bit matrices are quantized too, to the same type
    lowers_zeros: bool = False  # GPTQ's first format stores each zero point minus one
    has_zeros: bool = False  # every integer matrix has zero points
    has_act_order: bool = False  # every matrix with several groups has a g_idx


# By ModelOpt's quant_algo. The others scale or rotate the inputs, or have groups of other sizes.
MODELOPT_SCHEMES = {
    **dict.fromkeys(("fp8", "fp8_per_channel_per_token"), Scheme("modelopt", 8, is_float=True, rounds_inputs=True)),
    "fp8_pb_wo": Scheme("modelopt", 8, is_float=True, blocks=((128, 128),)),
    "mxfp8": Scheme("modelopt", 8, is_float=True, blocks=((1, 32),)),
    "w8a16": Scheme("modelopt", 8),
    **dict.fromkeys(
        ("nvfp4", "w4a16_nvfp4", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"), Scheme("modelopt", 4, is_float=True)
    ),
}


def find_scheme(configs: Sequence[Any], modelopt: Fields | None) -> Scheme | None:
    """From a model's config and its text part, or else from the contents of ModelOpt's own file."""
    if fields := next(filter(None, (getattr(config, "quantization_config", None) for config in configs)), None):
        return parse_scheme(fields)
    for older in (getattr(config, "compression_config", None) for config in configs):
        if isinstance(older, dict):  # from compressed-tensors before 0.7. It may describe sparsity alone
            fields = older | (older.get("quantization_config") or {})
            if fields.get("config_groups"):
                return parse_scheme(fields | {"quant_method": "compressed-tensors"})
    return parse_scheme(modelopt and modelopt | {"quant_method": "modelopt"})


def parse_scheme(fields: Any) -> Scheme | None:
    if not fields:
        return None
    try:
        method = str(fields.get("quant_method")).lower().replace("_tensors", "-tensors")
        if method in SPELLINGS["modelopt"] or (method == "none" and "quant_algo" in fields):
            return _modelopt(fields.get("quantization") or fields)
        if method not in SPELLINGS:
            raise StartupError(
                f"the quantization method {method!r} is not supported; use a checkpoint in 16 bits, or in one of "
                + ", ".join(SPELLINGS)
            )
        if method == "mxfp4":
            return Scheme(method, 4, is_float=True)
        return {"fp8": _fp8, "awq": _awq, "gptq": _gptq}.get(method, _compressed)(fields)
    except StartupError:  # which is a ValueError
        raise
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise StartupError(f"quantization_config is malformed ({error!r}); fix config.json") from error


def _require(method: str, fields: Fields, **allowed: tuple[object, ...]) -> None:
    """Refuse a field whose value is not among those allowed. An absent, null or empty field passes."""
    for name, values in allowed.items():
        value = fields.get(name)
        if value not in (None, {}, [], *values) and str(value).lower() not in values:
            advice = f"{name} = {' or '.join(map(str, values))}" if values else f"no {name}"
            raise StartupError(f"{method} with {name} = {value!r:.80} is not supported; use a checkpoint with {advice}")


def _read_block(sizes: Any) -> tuple[int, int]:
    rows, columns = map(int, sizes.split("x") if isinstance(sizes, str) else sizes)
    if min(rows, columns) < 1:
        raise ValueError(f"blocks of {sizes}")
    return rows, columns


def _fp8(fields: Fields) -> Scheme:
    _require("fp8", fields, fmt=("e4m3", "float8_e4m3fn"), activation_scheme=("dynamic", "static"))
    _require("fp8", fields, expert_dtype=("fp8", "fp4"))
    blocks = (_read_block(sizes),) if (sizes := fields.get("weight_block_size")) else ()
    return Scheme(
        "fp8", 4 if fields.get("expert_dtype") == "fp4" else 8, is_float=True, blocks=blocks, rounds_inputs=True
    )


def _awq(fields: Fields) -> Scheme:
    gemm = ("gemm",)
    _require("awq", fields, bits=(4,), version=gemm, format=gemm, checkpoint_format=gemm, zero_point=(True,))
    _require("awq", fields, rotation=(), adapter=())
    return Scheme("awq", 4)


def _gptq(fields: Fields) -> Scheme:
    formats = ("gptq", "gptq_v2")
    _require("gptq", fields, bits=(4, 8), checkpoint_format=formats, format=formats, pack_dtype=("int32",))
    _require("gptq", fields, is_marlin_format=(False,), rotation=(), adapter=())
    stored = str(fields.get("checkpoint_format") or fields.get("format")).lower()
    has_act_order = bool(fields.get("desc_act")) and not fields.get("static_groups") and not fields.get("dynamic")
    return Scheme("gptq", int(fields["bits"]), lowers_zeros=stored != "gptq_v2", has_act_order=has_act_order)


def _modelopt(fields: Fields) -> Scheme | None:
    """None if only the KV cache is quantized."""
    is_mixed = str(fields["quant_algo"]).upper() == "MIXED_PRECISION"
    modules = [each for each in (fields["quantized_layers"].values() if is_mixed else [fields]) if each["quant_algo"]]
    for module in modules:
        _require("modelopt", module, quant_algo=tuple(MODELOPT_SCHEMES))
    if not (schemes := {MODELOPT_SCHEMES[module["quant_algo"].lower()] for module in modules}):
        return None
    bits, blocks = min(each.bits for each in schemes), tuple(sorted(b for each in schemes for b in each.blocks))
    rounds = any(each.rounds_inputs for each in schemes)
    return Scheme("modelopt", bits, all(each.is_float for each in schemes), blocks, rounds)


def _compressed(fields: Fields) -> Scheme:
    method = "compressed-tensors"
    _require(method, fields, format=(*PACKINGS, "mixed-precision"), transform_config=())
    _require(f"{method}' sparsity", fields.get("sparsity_config") or {}, format=("dense",))
    groups = [group for group in fields["config_groups"].values() if group.get("weights")]
    if not groups:
        raise StartupError(f"{method} that quantizes no weights is not supported; use the original checkpoint")
    blocks = []
    for group in groups:
        weights = group["weights"]
        _require(method, group, format=PACKINGS)
        _require(method, weights, type=("int", "float"), num_bits=(4, 8))
        _require(method, weights, strategy=("tensor", "channel", "group", "block", "tensor_group"))
        if (weights["type"], weights["num_bits"]) == ("float", 4):
            _require(f"{method}' FP4", weights, group_size=(16, 32), symmetric=(True,))
        if weights.get("block_structure"):
            blocks.append(_read_block(weights["block_structure"]))
        elif (weights.get("group_size") or 0) > 0:
            blocks.append((1, int(weights["group_size"])))
    floats = [group for group in groups if group["weights"]["type"] == "float"]
    bytewide = [group for group in groups if group["weights"]["num_bits"] == 8]
    rounds = {(group.get("input_activations") or {}).get("type") == group["weights"]["type"] for group in bytewide}
    formats = [group["weights"] for group in groups]
    return Scheme(
        method,
        min(each["num_bits"] for each in formats),
        floats == groups,
        tuple(blocks),
        rounds == {True},
        has_zeros=all(each.get("symmetric") is False for each in formats if each["type"] == "int"),
        has_act_order=all(each.get("actorder") in (True, "group", "dynamic") for each in formats),
    )
