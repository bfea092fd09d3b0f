"""Compare two pipeline stages with one, on CPU ranks that have a core each.

    python benchmarks/pipeline.py [MODEL] [--stages 2]

The machine needs an idle core for every stage. Each figure is one run, after a short one that warms up.
"""

import argparse
import os
import random
import time

from workloads import uniform

import radixlm

# The requests, and the tokens in and out of each. All of them count.
WORKLOADS = [(1, 8, 64), (16, 8, 48), (64, 8, 24), (4, 512, 1)]


def measure(model, num_stages):
    """Tokens/s of each workload."""
    rng, speeds = random.Random(0), []
    with radixlm.Engine(model_path=model, device="cpu", pp_size=num_stages, max_total_tokens=8192) as engine:
        for count, num_in, num_out in [(2, 8, 4), *WORKLOADS]:
            [(prompts, sampling)] = uniform(rng, count, num_in, num_out)
            began = time.perf_counter()
            engine.generate(input_ids=prompts, sampling_params=sampling)
            speeds.append(count * (num_in + num_out) / (time.perf_counter() - began))
    return speeds[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--stages", type=int, default=2)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # before PyTorch is imported, here and in the other ranks

    single, several = measure(args.model, 1), measure(args.model, args.stages)
    print(f"| Requests | One stage, tokens/s | {args.stages} stages | Ratio |\n|---|--:|--:|--:|")
    for (count, num_in, num_out), one, more in zip(WORKLOADS, single, several, strict=True):
        print(f"| {count} x ({num_in} in, {num_out} out) | {one:.0f} | {more:.0f} | {more / one:.2f} |")


if __name__ == "__main__":
    main()
