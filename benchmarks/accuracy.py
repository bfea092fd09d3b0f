"""Measure what each weight format costs: perplexity on a text, and logprobs against float32 transformers.

    python benchmarks/accuracy.py TEXT_FILE [--model MODEL] [--device cuda] [--formats 16-bit int8] [--windows 16]

Windows of 512 tokens are taken at even spaces through the text. Each is scored alone, from its second token on.
On a GPU, steps of few tokens use other kernels for quantized weights: `--chunk 32` scores the windows with those.
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from radixlm import Engine

FORMATS = {
    "16-bit": {},
    "float32": {"dtype": "float32"},
    **{name: {"quantization": name} for name in ("int8", "int4", "fp8")},
    **{name: {"torchao_config": name} for name in ("fp8dq-per_tensor", "fp8wo", "int8wo", "int4wo-32", "int4wo-128")},
    **{f"cache-{name}": {"kv_cache_dtype": f"fp8_{name}"} for name in ("e4m3", "e5m2")},
}
WINDOW = 512


def cut_windows(model, path, count):
    tokens = AutoTokenizer.from_pretrained(model).encode(path.read_text(encoding="utf-8"), verbose=False)
    if len(tokens) < count * WINDOW:
        sys.exit(f"{path} has {len(tokens)} tokens, and {count} windows need {count * WINDOW}")
    stride = len(tokens) // count
    return [tokens[index * stride :][:WINDOW] for index in range(count)]


def score_with_transformers(model, windows, device, dtype):
    return score_model(AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device), windows)


@torch.inference_mode()
def score_model(oracle, windows):
    rows = []
    for tokens in torch.tensor(windows, device=oracle.device):
        logprobs = oracle(tokens[None]).logits[0, :-1].float().log_softmax(dim=1)
        rows.append(logprobs.gather(1, tokens[1:, None])[:, 0])
    return torch.stack(rows).cpu()


def score_with_radixlm(model, windows, settings):
    """The logprobs, and the bytes that the weights take."""
    with Engine(model_path=model, max_total_tokens=16 * WINDOW, max_running_requests=16, **settings) as engine:
        results = engine.generate(None, {"max_new_tokens": 1}, windows, return_logprob=True, logprob_start_len=0)
        num_bytes = engine._frontend.ready.memory_bytes["weight"]
    return torch.tensor(
        [[entry[0] for entry in r["meta_info"]["input_token_logprobs"][1:]] for r in results]
    ), num_bytes


def perplexity(logprobs):
    return logprobs.double().mean().neg().exp().item()


def print_row(name, found, expected):
    change, errors = perplexity(found) / perplexity(expected) - 1, (found - expected).abs()
    print(
        f"| {name} | {perplexity(found):.3f} | {change:+.2%} | {errors.mean():.2g} | {errors.max():.2g} |", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--chunk", type=int, help="the most tokens in a step")
    parser.add_argument("--formats", nargs="+", default=list(FORMATS), choices=FORMATS)
    parser.add_argument("--windows", type=int, default=16)
    args = parser.parse_args()

    windows = cut_windows(args.model, args.text, args.windows)
    expected = score_with_transformers(args.model, windows, args.device, torch.float32)
    print("| Weights | Perplexity | Change | Mean logprob error | Largest |\n|---|--:|--:|--:|--:|")
    print(f"| float32 transformers | {perplexity(expected):.3f} | | | |", flush=True)
    if args.device != "cpu":  # a CPU computes in float32
        found = score_with_transformers(args.model, windows, args.device, torch.bfloat16)
        print_row("bfloat16 transformers", found, expected)
    settings = {"device": args.device} | ({"chunked_prefill_size": args.chunk} if args.chunk else {})
    for form in args.formats:
        print_row(form, score_with_radixlm(args.model, windows, settings | FORMATS[form])[0], expected)


if __name__ == "__main__":
    main()
