"""Times a long prompt's first token when it is computed, cached on the device, and restored from host memory.

The device's pool holds one such prompt and a half, so two others push it out. For example:

    python benchmarks/tiers.py --model Qwen/Qwen3-8B --load-format dummy
    python benchmarks/tiers.py --model HuggingFaceTB/SmolLM2-135M-Instruct --num-tokens 1024
"""

import argparse
import random
import statistics
import time

from radixlm import Engine


def ask(engine, prompt):
    time.sleep(0.1)  # lets the previous request's copies end
    began = time.perf_counter()
    reply = engine.generate(input_ids=prompt, sampling_params={"max_new_tokens": 1, "temperature": 0})
    return 1000 * (time.perf_counter() - began), reply["meta_info"]["cached_tokens"], reply["output_ids"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--num-tokens", type=int, default=8192, help="of the prefix; the prompt has one more")
    parser.add_argument("--num-rounds", type=int, default=3)
    args, rng = parser.parse_args(), random.Random(0)
    prompts = [[first, *rng.choices(range(256), k=args.num_tokens)] for first in range(3)]
    settings = {"max_total_tokens": args.num_tokens * 3 // 2, "hicache_ratio": 2.5, "max_running_requests": 8}
    settings |= {"load_format": args.load_format, "skip_tokenizer_init": True, "enable_hierarchical_cache": True}

    runs = {"computed": [], "on the device": [], "from the host": []}
    with Engine(model_path=args.model, **settings) as engine:
        for _ in range(args.num_rounds):
            assert engine.flush_cache().success
            for prompt in prompts:
                runs["computed"].append(ask(engine, prompt))
                runs["on the device"].append(ask(engine, prompt))
            runs["from the host"] += [ask(engine, prompt) for prompt in prompts]
        info = engine.get_server_info()

    print(f"{args.model} on {info['device']} in {info['dtype']}, a prefix of {args.num_tokens} tokens")
    medians = {}
    for name, results in runs.items():
        times, cached, _ = zip(*results, strict=True)
        medians[name] = statistics.median(times)
        print(f"{name:>14}: {medians[name]:.1f} ms ({min(times):.1f} to {max(times):.1f}), {min(cached)} cached")
    num_same = sum(a[2] == b[2] for a, b in zip(runs["on the device"], runs["from the host"], strict=True))
    print(f"restoring is {medians['computed'] / medians['from the host']:.1f} times as fast as computing")
    print(f"{num_same} of {len(runs['from the host'])} tokens are those of a hit on the device")


if __name__ == "__main__":
    main()
