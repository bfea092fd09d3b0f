"""Check each quantized checkpoint format on a trained model: radixlm on the files, against transformers on the same
weights decoded to floats.

    python benchmarks/checkpoint_formats.py TEXT_FILE [--model MODEL] [--device cuda] [--windows 8]

The projections are rounded to the nearest code with no calibration, and written in the layout of the format's makers.
The text is scored as in `accuracy.py`.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from accuracy import cut_windows, perplexity, score_model, score_with_radixlm
from safetensors.torch import save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

E2M1 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
INT4_GROUP = 64


def fp8(weight, block):
    (height, width), (rows, columns) = weight.shape, block
    scales = functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0].clamp(min=1e-12) / 448
    spread = scales.repeat_interleave(rows, 0)[:height].repeat_interleave(columns, 1)[:, :width]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv" if rows > 1 else "weight_scale": scales}, codes.float() * spread


def pack_words(codes, order=range(8)):
    return (codes.long().unflatten(-1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()


def int4(weight, is_awq):
    groups = weight.unflatten(1, (-1, INT4_GROUP))
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=1e-6).half()
    zeros = (-low / scales).round().clamp(1, 15)  # GPTQ stores each minus one
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    decoded, codes, zeros = ((codes - zeros) * scales).flatten(1), codes.flatten(1), zeros.flatten(1).T
    if is_awq:
        words = [pack_words(each, (0, 2, 4, 6, 1, 3, 5, 7)) for each in (codes.T, zeros)]
    else:
        words = [pack_words(codes).T, pack_words(zeros - 1)]
    return {"qweight": words[0], "qzeros": words[1], "scales": scales.flatten(1).T}, decoded


def fp4(weight, is_mx):
    groups = weight.unflatten(1, (-1, 32 if is_mx else 16))
    needed = groups.abs().amax(2).clamp(min=1e-12) / 6
    if is_mx:
        scales = needed.log2().ceil().exp2()
        stored = {"weight_scale": (scales.log2() + 127).byte()}
    else:
        whole = needed.max() / 448
        stored = {"weight_scale": (needed / whole).clamp(2**-9, 448).to(torch.float8_e4m3fn), "weight_scale_2": whole}
        scales = stored["weight_scale"].float() * whole
    sizes = torch.bucketize(groups.abs() / scales[..., None], (E2M1[1:] + E2M1[:-1]) / 2)
    codes, decoded = (sizes + 8 * (groups < 0)).byte().flatten(1), E2M1[sizes].copysign(groups) * scales[..., None]
    return stored | {"weight": codes[:, ::2] | codes[:, 1::2] << 4}, decoded.flatten(1)


FORMATS = {  # a packer, which gives the stored tensors and the decoded weights, and the quantization_config
    "Block-FP8": (lambda w: fp8(w, (128, 128)), {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "Per-row FP8": (lambda w: fp8(w, (1, w.shape[1])), {"quant_method": "fp8"}),
    "AWQ": (lambda w: int4(w, True), {"quant_method": "awq", "bits": 4, "group_size": INT4_GROUP}),
    "GPTQ": (lambda w: int4(w, False), {"quant_method": "gptq", "bits": 4, "group_size": INT4_GROUP}),
    "MXFP4": (lambda w: fp4(w, True), {"quant_method": "modelopt", "quant_algo": "MXFP4"}),
    "NVFP4": (lambda w: fp4(w, False), {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}


@torch.no_grad()
def write_checkpoint(model, folder, pack, config):
    """Returns transformers' model with the decoded weights."""
    oracle, tensors = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), {}
    for name, weight in oracle.named_parameters():
        if name.endswith("_proj.weight"):
            stored, decoded = pack(weight)
            tensors |= {name.removesuffix("weight") + member: x.contiguous() for member, x in stored.items()}
            weight.copy_(decoded)
        else:
            tensors[name] = weight.bfloat16()
    save_file(tensors, folder / "model.safetensors")
    fields = oracle.config.to_dict() | {"dtype": "bfloat16", "quantization_config": config}
    (folder / "config.json").write_text(json.dumps(fields))
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return oracle


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--formats", nargs="+", default=list(FORMATS), choices=FORMATS)
    parser.add_argument("--windows", type=int, default=8)
    args = parser.parse_args()

    windows = cut_windows(args.model, args.text, args.windows)
    print("| Format | Decoded weights | radixlm | Difference | Mean logprob error | Largest |\n|---" + "|--:" * 5 + "|")
    for name in args.formats:
        with tempfile.TemporaryDirectory() as folder:
            expected = score_model(write_checkpoint(args.model, Path(folder), *FORMATS[name]).to(args.device), windows)
            found, _ = score_with_radixlm(folder, windows, {"device": args.device})
        theirs, ours, errors = perplexity(expected), perplexity(found), (found - expected).abs()
        cells = f"{theirs:.3f} | {ours:.3f} | {ours / theirs - 1:+.4%} | {errors.mean():.1g} | {errors.max():.1g}"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
