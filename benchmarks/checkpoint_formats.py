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
from packers import fp4, fp8, int4
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

INT4_GROUP = 64
FORMATS = {  # a packer, and the quantization_config
    "Block-FP8": (lambda w: fp8(w, (128, 128)), {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "Per-row FP8": (lambda w: fp8(w, (1, w.shape[1])), {"quant_method": "fp8"}),
    "AWQ": (lambda w: int4(w, True, INT4_GROUP), {"quant_method": "awq", "bits": 4, "group_size": INT4_GROUP}),
    "GPTQ": (lambda w: int4(w, False, INT4_GROUP), {"quant_method": "gptq", "bits": 4, "group_size": INT4_GROUP}),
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
